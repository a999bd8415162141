//! Real programs, each in a fresh sandbox. Every front and peer runs one before the next is taken.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use emberd_bench::sdk::{self, Call};
use emberd_bench::snippets::{self, Snippet};
use emberd_bench::{Samples, Setup, Subject, Workload, baselines, fronts};

use crate::server::Server;
use crate::suite::Suite;
use crate::{APART, await_rest};

const NAME: &str = "real programs";
/// Rounds of `print` before the programs, which no subject has then seen.
const WARM_UP: usize = 3;

/// What became of each program under one subject.
struct Row {
    label: &'static str,
    times: Vec<Result<Duration>>,
}

pub(crate) fn measure(suite: &mut Suite, setup: &Setup, server: &Server) -> Result<()> {
    let Some(id) = suite.id(NAME) else { return Ok(()) };
    let Some(programs) = &setup.programs else {
        println!("SKIPPED {id}: BENCH_PROGRAMS does not name a file of them");
        return Ok(());
    };
    let all = [vec![snippets::print(); WARM_UP], programs.clone()].concat();
    let work = || Workload::from(&*all);
    let rows = take_turns(
        server,
        programs.len(),
        [
            ("socket", fronts::socket(server.socket(), work())?),
            ("HTTP", fronts::http(server.address(), work())),
            ("SDK", sdk::call(setup, server.socket(), Call::Run, work())?),
            ("async SDK", sdk::call(setup, server.socket(), Call::AsyncRun, work())?),
            ("python3", baselines::unsandboxed(setup, work())?),
            ("bubblewrap", baselines::bubblewrap(setup, work())?),
            ("sandlock", baselines::sandlock(setup, work())?),
            ("pydantic-monty", baselines::monty(setup, work())?),
        ],
    );
    let [socket, http, sdk, async_sdk, python, .., monty] = &rows;
    print_table(&id, &rows, sdk);
    for row in &rows {
        row.print_failures(programs);
    }
    // A peer may be unable to run a program, but neither emberd nor Python may.
    for row in [socket, http, sdk, async_sdk, python] {
        row.check().with_context(|| format!("a wrong answer from {}", row.label))?;
    }
    for (ours, baseline) in [(http, python), (sdk, monty)] {
        let (name, (our_times, their_times)) =
            (format!("{NAME}, {}", ours.label), ours.beside(baseline).unzip());
        suite.record(&name, "", Samples(our_times));
        suite.record(&name, baseline.label, Samples(their_times));
    }
    Ok(())
}

fn take_turns<const N: usize>(
    server: &Server,
    count: usize,
    subjects: [(&'static str, Subject); N],
) -> [Row; N] {
    let mut rows = subjects.map(|(label, subject)| (Row { label, times: Vec::new() }, subject));
    for (_, subject) in &mut rows {
        // Whatever fails here fails again below, where it is reported.
        (0..WARM_UP).for_each(|_| drop(subject()));
    }
    await_rest(server);
    for _ in 0..count {
        for (row, subject) in &mut rows {
            sleep(APART);
            row.times.push(subject());
        }
    }
    rows.map(|(row, _)| row)
}

fn print_table(id: &str, rows: &[Row], sdk: &Row) {
    println!("\n{id:28}   ran    median       p90   slowest      mean   faster than the SDK on");
    for row in rows {
        let mut samples = Samples(row.times.iter().flatten().copied().collect());
        let [median, p90, slowest] = [50, 90, 100].map(|percent| samples.percentile(percent));
        let (label, ran, mean) = (row.label, samples.0.len(), samples.mean());
        let wins = row.beside(sdk).filter(|(its, sdks)| its < sdks).count();
        println!("    {label:24} {ran:5} {median:9.3} {p90:9.3} {slowest:9.1} {mean:9.2}   {wins}");
    }
}

impl Row {
    /// This row's time and the other's, for each program that both ran.
    fn beside(&self, other: &Self) -> impl Iterator<Item = (Duration, Duration)> {
        let pairs = self.times.iter().zip(&other.times);
        pairs.filter_map(|(one, other)| Some((*one.as_ref().ok()?, *other.as_ref().ok()?)))
    }

    fn check(&self) -> Result<()> {
        let failure = self.times.iter().find_map(|time| time.as_ref().err());
        failure.map_or(Ok(()), |error| Err(anyhow::anyhow!("{error:#}")))
    }

    /// A line for each kind of error, with its first case.
    fn print_failures(&self, programs: &[Snippet]) {
        let mut kinds = BTreeMap::new();
        for (program, time) in programs.iter().zip(&self.times) {
            if let Err(error) = time {
                let message = format!("{error:#}");
                let (kind, detail) = message.split_once(": ").unwrap_or((&message, ""));
                kinds.entry(kind.to_owned()).or_insert((0, &program.name, detail.to_owned())).0 +=
                    1;
            }
        }
        for (kind, (count, name, detail)) in kinds {
            println!("{} cannot run {count}: {kind}, as in {name}: {detail}", self.label);
        }
    }
}
