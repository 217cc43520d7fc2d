//! The cases that have a target.

use std::fmt;

use crate::case::Filter;
use crate::figures::Figures;
use crate::run_all;
use Must::{Dollars, NoErrors, Passed, Rate, Release, Wait};

/// Besides these, no case may have an error. They are samples, so tune to none of them: the sweep
/// runs other sizes, holds, timings and seeds.
const TARGETS: [(&str, &[Must]); 19] = [
    ("loop relay 8 10", &[Rate(24.0)]),
    ("loop region 2 10", &[Rate(8.5), Passed(3.0)]),
    ("loop region 8 10", &[Rate(13.0), Wait(1.3), Passed(1.0)]),
    ("loop region 50 10", &[Rate(13.0), Wait(6.0), Dollars(10.0)]),
    ("loop region 8 1000", &[Dollars(11.0)]),
    ("loop far 50 10", &[Rate(2.0)]),
    ("herd region 200 10", &[Rate(10.0)]),
    ("herd far 200 10", &[Rate(1.3)]),
    ("distant 400/15/80 4 10", &[Wait(10.0)]),
    ("holders region 400 240000", &[Release(1.0)]),
    ("holders far 100 120000", &[Release(3.0)]),
    ("readers region 20 100", &[Rate(25.0), Release(1.0)]),
    ("readers far 200 10", &[Rate(50.0), Wait(10.0)]),
    ("permits region 40 1000", &[Rate(12.0), Release(1.0)]),
    ("permits far 20 1000", &[Rate(3.5), Release(3.0)]),
    ("outage region 4 10", &[]),
    ("blocked region 1 90000", &[]),
    ("distant-limit region 2 40", &[Wait(1.5)]),
    ("distant-limit 100/15/80 2 40", &[Wait(3.0)]),
];

/// A bound on the figure of the same name.
#[derive(Clone, Copy)]
enum Must {
    Rate(f64),
    Wait(f64),
    Release(f64),
    Passed(f64),
    Dollars(f64),
    NoErrors,
}

impl Must {
    fn is_met_by(self, figures: &Figures) -> bool {
        match self {
            Rate(least) => figures.rate >= least,
            Wait(most) => figures.wait <= most,
            Release(most) => figures.release <= most,
            Passed(most) => figures.passed <= most,
            Dollars(most) => figures.dollars <= most,
            NoErrors => figures.errors == 0,
        }
    }
}

impl fmt::Display for Must {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Rate(least) => write!(f, "{least}/s"),
            Wait(most) => write!(f, "wait {most} s"),
            Release(most) => write!(f, "release {most} s"),
            Passed(most) => write!(f, "{most}% passed"),
            Dollars(most) => write!(f, "${most}"),
            NoErrors => f.write_str("no errors"),
        }
    }
}

pub fn report(filter: &Filter) {
    println!("### Contention on a modelled database\n\n{}\n", Figures::LEGEND);
    println!("| Arguments | {} | Must | Met |\n{}|", Figures::HEAD, "|---".repeat(10));
    let list = |musts: &[Must]| musts.iter().map(Must::to_string).collect::<Vec<_>>().join(", ");
    let targets = TARGETS.into_iter().map(|(case, musts)| (case.parse().unwrap(), musts));
    let (cases, musts): (Vec<_>, Vec<_>) = targets.filter(|(case, _)| filter.admits(case)).unzip();
    let mut met = 0;
    run_all(&cases, |index, figures| {
        let (case, musts) = (cases[index], [musts[index], &[NoErrors]].concat());
        let missed: Vec<_> = musts.iter().copied().filter(|must| !must.is_met_by(&figures)).collect();
        let verdict = if missed.is_empty() { "yes".into() } else { format!("**missed** {}", list(&missed)) };
        met += usize::from(missed.is_empty());
        println!("| `{case}` | {} | {} | {verdict} |", figures.cells(), list(&musts));
    });
    println!("\n{met} of {} rows meet their Musts.", cases.len());
}
