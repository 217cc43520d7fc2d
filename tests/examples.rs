//! The examples do what they say, in memory and on Datastore.

mod support;

use std::process::Command;

use support::{Target, example_path, on_emulators};

fn output(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn check_examples(store: &str, command: impl Fn(&str) -> Command) {
    let [points, contend, sql] = ["points", "contend", "fenced_sql"].map(|name| output(command(name)));
    assert!([&points, &contend, &sql].iter().all(|text| text.starts_with(store)));
    let totals: Vec<u32> =
        points.lines().skip(2).map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
    assert!(totals[0] < 200 && totals[1] == 200, "{points}");
    assert!(contend.matches("has the lock").count() == 4 && contend.contains("dies"), "{contend}");
    assert!(sql.contains("is stale") && sql.ends_with("The balance is 150.\n"), "{sql}");
}

#[test]
fn the_examples_need_only_rust() {
    check_examples("Running in memory", |name| {
        let mut command = Command::new(example_path(name));
        command.env_clear();
        command
    });
}

on_emulators!(the_examples_run_on_datastore);
async fn the_examples_run_on_datastore(target: Target) {
    check_examples("Running on Datastore", |name| target.command(example_path(name)));
    assert!(output(target.command(example_path("lock"))).starts_with("holding the lock"));
    assert_eq!(output(target.command(example_path("blocking"))).lines().count(), 3);
}
