//! Help, completions and the man page. They need no store.

use std::process::Command;

use crate::host::DSLOCK;

pub const COMMANDS: &str = "run acquire renew release status list once jobs forget interrupted resolve limit doctor gc completions man";

pub fn output(arguments: &[&str]) -> String {
    let output = Command::new(DSLOCK).args(arguments).output().unwrap();
    assert!(output.status.success(), "{arguments:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_command_has_help_with_an_example_and_a_part_of_the_man_page() {
    let page = output(&["man"]);
    for command in COMMANDS.split(' ') {
        let help = output(&[command, "--help"]);
        assert!(help.split_once("Examples:").unwrap().1.contains(&format!("dslock {command}")), "{help}");
        assert!(page.contains(&format!(".SS \"dslock {command}\"")), "{command}");
    }
}

#[test]
fn completions_know_the_options() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(output(&["completions", shell]).contains("retry-interrupted"), "{shell}");
    }
}

#[test]
fn a_closed_pipe_is_no_panic() {
    for arguments in [&["man"][..], &["completions", "bash"], &["--help"]] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = Command::new(DSLOCK).args(arguments).stdout(writer).output().unwrap();
        assert!(output.stderr.is_empty() && matches!(output.status.code(), Some(0 | 141)), "{output:?}");
    }
}

#[test]
fn every_exit_status_is_in_both_tables() {
    let constants = include_str!("../../src/bin/dslock/exit.rs")
        .lines()
        .filter_map(|line| line.strip_prefix("pub const ")?.split_once(": u8 = ")?.1.strip_suffix(';'));
    let statuses: Vec<_> = constants.chain(["128+N"]).collect();
    assert!(statuses.contains(&"124"), "{statuses:?}");
    let (help, page) = (output(&["--help"]), include_str!("../../docs/cli.md"));
    for status in statuses {
        assert!(
            help.contains(&format!("\n  {status} ")) && page.contains(&format!("\n| {status} |")),
            "{status}"
        );
    }
}
