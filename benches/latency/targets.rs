//! What the figures must reach.

use crate::suite::Suite;

/// The kinds of work that are measured at two sizes.
pub(crate) const SCALED: [&str; 6] = ["code", "stdin", "output", "files", "batch", "queue"];

#[derive(Clone, Copy)]
enum Target {
    /// The median is at most this many times that of the baseline with this label.
    Times(f64, &'static str),
    /// The same, for one of the others.
    TimesOther(f64, &'static str),
    /// The median is at most this many milliseconds above that of the plain request.
    Above(f64),
    /// The median is under this many milliseconds.
    Under(f64),
    /// This percentile is under 50 ms.
    Prompt(usize),
}

const TARGETS: &[(&str, Target)] = &[
    ("real programs, HTTP", Target::Times(1.0 / 12.0, "python3")),
    ("real programs, SDK", Target::Times(1.5, "pydantic-monty")),
    ("warm cell, SDK", Target::Times(1.0 / 15.0, "ipykernel")),
    // The whole process, its own start included.
    ("import emberd", Target::Times(2.0, "python3")),
    ("print", Target::Times(1.0 / 8.0, "python3")),
    ("print", Target::TimesOther(1.0 / 100.0, "others/docker run")),
    ("pandas", Target::Times(1.0 / 80.0, "python3")),
    ("first cell", Target::Times(1.0 / 100.0, "ipykernel")),
    ("warm cell", Target::Times(1.0 / 15.0, "ipykernel")),
    ("warm command", Target::Times(1.0 / 20.0, "docker exec")),
    ("E2B", Target::Under(20.0)),
    ("first command", Target::Prompt(50)),
    ("chart", Target::Times(1.0 / 8.0, "python3")),
    ("chart", Target::Times(1.1, "warm ipykernel")),
    ("computation", Target::Times(1.03, "python3")),
    ("million lines", Target::Times(1.5, "python3")),
    ("many files", Target::Above(0.5)),
    ("HTTP", Target::Above(0.5)),
    ("cached requirements", Target::Above(50.0)),
    ("checkpoint", Target::Above(1.0)),
    ("recovery", Target::Prompt(50)),
    ("back to back", Target::Prompt(99)),
    ("paused container", Target::Prompt(50)),
    ("paused session", Target::Prompt(50)),
    ("never, warm", Target::Prompt(50)),
];

/// Prints a verdict on each target that was measured, and returns whether all are met.
pub(crate) fn judge(suite: &mut Suite) -> bool {
    let scaled = SCALED.map(|name| (name, Target::Times(10.0, "a tenth")));
    let mut all_are_met = true;
    for runtime in ["embedded", "docker"] {
        for (name, target) in TARGETS.iter().copied().chain(scaled) {
            let id = format!("{runtime}/{name}");
            if let Some((figure, is_met)) = target.measure(suite, &id) {
                println!("{} {id}: {figure}", if is_met { "met   " } else { "MISSED" });
                all_are_met &= is_met;
            }
        }
    }
    all_are_met
}

impl Target {
    fn measure(self, suite: &mut Suite, id: &str) -> Option<(String, bool)> {
        let median = suite.percentile(id, "", 50)?;
        let times = |most: f64, name: &str, baseline: f64| {
            let show = |it: f64| {
                if most < 1.0 { format!("1/{:.1}", 1.0 / it) } else { format!("{it:.3}") }
            };
            let ratio = median / baseline;
            (format!("{} of {name}, at most {}", show(ratio), show(most)), ratio <= most)
        };
        Some(match self {
            Self::Times(most, label) => times(most, label, suite.percentile(id, label, 50)?),
            Self::TimesOther(most, other) => times(most, other, suite.percentile(other, "", 50)?),
            Self::Above(most) => {
                let more = median - suite.percentile(id, "plain", 50)?;
                (format!("{more:.2} ms more, at most {most}"), more <= most)
            }
            Self::Under(most) => (format!("{median:.2} ms, under {most}"), median < most),
            Self::Prompt(percent) => {
                let took = suite.percentile(id, "", percent)?;
                (format!("p{percent} {took:.2} ms, under 50"), took < 50.0)
            }
        })
    }
}
