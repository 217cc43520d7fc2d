//! `completions` and `man`: what is generated from the definition of the command line.

use std::io::Write;

use clap::CommandFactory;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::args::Cli;
use crate::exit::{self, Outcome};
use crate::output;

pub fn completions(shell: clap_complete::Shell) -> Outcome {
    // Into memory first, because the generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "dslock", &mut script);
    output::write(script)?;
    Ok(exit::OK)
}

/// One page for all commands, where the generator would refer to a page for each.
pub fn man_page() -> Outcome {
    let cli = Cli::command();
    let man = Man::new(cli.clone());
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_options_section(&mut page)?;

    let mut roff = Roff::new();
    roff.control("SH", ["COMMANDS"]);
    for command in cli.get_subcommands() {
        let name = format!("dslock {}", command.get_name());
        let help = command.clone().bin_name(&name).disable_help_flag(true).term_width(72).render_long_help();
        verbatim(roff.control("SS", [name.as_str()]), &help.to_string());
    }
    verbatim(
        roff.control("SH", ["NOTES"]),
        &cli.get_after_help().map(ToString::to_string).unwrap_or_default(),
    );
    page.write_all(roff.to_roff().as_bytes())?;
    output::write(page)?;
    Ok(exit::OK)
}

fn verbatim(roff: &mut Roff, text: &str) {
    roff.control("nf", []);
    for line in text.lines() {
        roff.text([roman(line)]);
    }
    roff.control("fi", []);
}
