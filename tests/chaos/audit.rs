//! Reads what the workloads left in Datastore, without the library, and adds it up.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::{
    history::{Call, Effect, Effects, Rule, Violation, Workload},
    support::Target,
    workloads::{ACCOUNTS, COUNTER, EDITION, MERCHANTS, TOTALS, account, journal_kind, merchant},
};

/// Integer properties, by entity name.
type Entities = BTreeMap<String, BTreeMap<String, i64>>;

/// The effects in the journals, and the totals that disagree with them.
pub async fn audit(target: &Target, calls: &[Call]) -> (Effects, Vec<Violation>) {
    let books = [
        (Workload::Counter, vec![COUNTER.to_owned()]),
        (Workload::Transfers, (0..ACCOUNTS).map(account).collect()),
        (Workload::Payments, (0..MERCHANTS).map(merchant).collect()),
        (Workload::Editions, vec![EDITION.to_owned()]),
        (Workload::Permits, Vec::new()),
    ];
    let (mut effects, mut violations) = (Effects::new(), Vec::new());
    for (workload, names) in books {
        let operations = calls.iter().filter(|call| call.workload == workload).map(|call| &call.operation);
        let journal = read(target, &journal_kind(workload), operations.collect()).await;
        let totals = read(target, TOTALS, names.iter().collect()).await;
        let problems = discrepancies(workload, &names, &journal, &totals);
        violations.extend(problems.into_iter().map(|detail| Violation {
            workload,
            rule: Rule::TotalsAddUp,
            detail,
        }));
        for (operation, entry) in journal {
            effects.insert((workload, operation), Effect { times: entry["times"], value: entry["value"] });
        }
    }
    (effects, violations)
}

fn discrepancies(workload: Workload, names: &[String], journal: &Entities, totals: &Entities) -> Vec<String> {
    let total = |name: &String| totals.get(name).map_or(0, |entity| entity["total"]);
    let mut problems = Vec::new();
    for name in names {
        let expected: i64 = journal.values().filter_map(|entry| entry.get(name)).sum();
        if total(name) != expected {
            problems.push(format!("{name} is {}, but its journal adds up to {expected}", total(name)));
        }
    }
    let sum: i64 = names.iter().map(total).sum();
    if workload == Workload::Transfers && sum != 0 {
        problems.push(format!("the accounts add up to {sum}, not 0"));
    }
    let values: BTreeSet<_> = journal.values().map(|entry| entry["value"]).collect();
    if workload == Workload::Counter && !values.into_iter().eq(1..=journal.len() as i64) {
        problems.push(format!("the {} increments did not each write the next number", journal.len()));
    }
    problems
}

async fn read(target: &Target, kind: &str, names: BTreeSet<&String>) -> Entities {
    let mut keys: Vec<Value> = names.into_iter().map(|name| target.key(kind, name)).collect();
    let mut entities = Entities::new();
    while !keys.is_empty() {
        let batch = keys.split_off(keys.len().saturating_sub(250));
        let (status, reply) = target.call("lookup", &json!({"keys": batch})).await;
        assert_eq!(status, 200, "{reply}");
        keys.extend(reply["deferred"].as_array().into_iter().flatten().cloned());
        for entity in reply["found"].as_array().into_iter().flatten().map(|found| &found["entity"]) {
            let properties = entity["properties"].as_object().unwrap().iter();
            let integer = |value: &Value| value["integerValue"].as_str().unwrap().parse().unwrap();
            let name = entity["key"]["path"][0]["name"].as_str().unwrap().to_owned();
            entities.insert(name, properties.map(|(name, value)| (name.clone(), integer(value))).collect());
        }
    }
    entities
}
