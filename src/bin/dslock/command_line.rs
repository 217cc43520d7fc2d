//! The command that `run` or `once` was given: what to execute, and what to call it in public.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use crate::args::CommandLine;
use crate::exit::Failure;

const MAX_NAME_CHARS: usize = 255;

impl CommandLine {
    /// The program and its arguments.
    pub fn words(&self) -> Result<Vec<OsString>, Failure> {
        if let Some(script) = &self.script {
            return Ok(vec![shell(), "-c".into(), script.clone()]);
        }
        // In `dslock run $UNSET -- nice job`, "nice" must not become the lock's name.
        if env::args_os().rev().nth(self.command.len() + 1).is_some_and(|word| word == "--") {
            return Err(Failure::usage("the name is missing; it goes before `--`"));
        }
        Ok(self.command.clone())
    }

    /// The program's name alone, because arguments and assignments can hold secrets.
    pub fn name(&self) -> String {
        let name = match (&self.script, self.command.first().map(Path::new)) {
            (Some(script), _) => first_word(script).or_else(|| first_word(&shell())),
            (_, Some(path)) if path.is_file() => path.file_name().map(|name| name.to_string_lossy().into()),
            (_, path) => path.and_then(|path| first_word(path.as_os_str())),
        };
        name.unwrap_or_default().chars().take(MAX_NAME_CHARS).collect()
    }
}

fn shell() -> OsString {
    env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or_else(|| "/bin/sh".into())
}

/// The program that `line` starts with, if that takes no shell to tell.
fn first_word(line: &OsStr) -> Option<String> {
    let line = line.to_string_lossy();
    let word = line.split(|it: char| it.is_whitespace() || it == ';').find(|word| !word.is_empty())?;
    let is_plain = word.chars().all(|it| it.is_alphanumeric() || "_-+./~".contains(it));
    word.rsplit('/').next().filter(|_| is_plain).map(str::to_owned)
}
