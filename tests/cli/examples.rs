//! Every example of the manual and of `--help` works, in a terminal and in cron's environment.

use datastore_lock::idempotency::IfInterrupted;

use crate::host::Host;
use crate::manual::{COMMANDS, output};
use crate::pty::Terminal;
use crate::support::Target;

on_one_emulator!(in_a_terminal, under_cron, a_fleet_runs_the_readmes_cron_line_once_and_in_silence);

const PAGE: &str = include_str!("../../docs/cli.md");
const README: &str = include_str!("../../README.md");
/// What cron sets, and what a crontab has to: the path, and the target.
const CRON: &str = "env -i HOME=$PWD LOGNAME=ann SHELL=/bin/sh PATH=$(dirname $(command -v dslock)):/usr/bin:/bin \
    $(env | grep -E '^(DATASTORE_|GCE_METADATA_HOST)') /bin/sh";

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split(&format!("```{language}\n")).skip(1).map(|rest| rest.split_once("```").unwrap().0).collect()
}

fn cron_command(page: &str) -> &str {
    blocks(page, "crontab")[0].splitn(6, ' ').last().unwrap()
}

/// The page as one script, and one for each command's help.
fn scripts() -> Vec<String> {
    let helps = COMMANDS.split(' ').map(|command| output(&[command, "--help"])).chain([output(&["--help"])]);
    let examples =
        helps.map(|help| help.split_once("Examples:\n").unwrap().1.split("\n\n").next().unwrap().to_owned());
    let readme: Vec<_> = README.lines().filter(|line| line.starts_with("dslock ")).collect();
    let pages = [blocks(PAGE, "sh").concat() + cron_command(PAGE), readme.join("\n")];
    // `set -e` overlooks a failure before `&&`. A watch is ended once it has reported.
    let watch = "--watch >seen & until [ -s seen ]; do kill -0 $!; sleep 0.05; done; kill $!";
    examples
        .chain(pages)
        .map(|script| script.replace(" && ./send.sh", "; ./send.sh").replace("--watch", watch))
        .collect()
}

/// A fresh store and folder, with the scripts and the interrupted payment that the examples speak of.
async fn host_for(script: &str, target: &Target) -> Host {
    let host = Host::new(Target::new(target.backend)).await;
    host.write("example", script);
    host.write("job", "#!/bin/sh\necho $0 >>ran");
    host.ok("for name in backup deploy encode migrate report send; do install job $name.sh; done").await;
    if script.contains("order-7") {
        let client = host.target.client().await;
        drop(client.idempotency("payments").key::<()>("order-7").begin(IfInterrupted::Refuse).await.unwrap());
        client.shutdown().await;
    }
    host
}

async fn in_a_terminal(target: Target) {
    for script in scripts() {
        let host = host_for(&script, &target).await;
        let mut terminal = Terminal::open(&host).await;
        terminal.press("LOGNAME=ann bash -ex example\n").expect_status(0).await;
    }
}

async fn under_cron(target: Target) {
    for script in scripts() {
        host_for(&script, &target).await.ok(&format!("{CRON} -ex example")).await;
    }
}

async fn a_fleet_runs_the_readmes_cron_line_once_and_in_silence(target: Target) {
    let host = host_for(cron_command(README), &target).await;
    assert_eq!(host.race(5, &format!("{CRON} example >>mail 2>&1")).await, [0; 5]);
    let days = host.json("dslock jobs --json").await.as_array().unwrap().len();
    assert_eq!((host.lines("ran", 1).await.len(), &*host.read("mail")), (days, ""));
}
