//! Fresh sandboxes a second beside bubblewrap's, and latency at a fixed rate.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use emberd_bench::snippets::{self, Snippet};
use emberd_bench::{Setup, Subject, Workload, await_rest, baselines, fronts};
use emberd_testkit::{Daemon, host};
use serde_json::json;

use crate::drive::{Clients, Load, Measured};
use crate::{Args, Front, P99_LIMIT_MS, Runtime, Work, judge, plot};

/// The share of the sustained rate at which latency is judged, where no rate is given.
const JUDGED_SHARE: f64 = 0.7;
/// emberd and bubblewrap take this many turns each, since a shared machine's speed drifts.
const TURNS: u32 = 3;

type Maker<'a> = &'a dyn Fn() -> Result<Subject>;

impl Work {
    fn snippets(self, setup: &Setup) -> Option<Vec<Snippet>> {
        match self {
            Self::Print => Some(vec![snippets::print()]),
            Self::Pandas => Some(vec![snippets::pandas()]),
            Self::Programs => setup.programs.clone(),
        }
    }

    /// The least multiple of bubblewrap's rate.
    fn target(self) -> Option<f64> {
        match self {
            Self::Print => Some(4.0),
            Self::Programs => Some(4.5),
            Self::Pandas => None,
        }
    }
}

/// Writes the figures and the first work's chart, and returns whether all targets are met.
pub(crate) fn measure(args: &Args, setup: &Setup) -> Result<bool> {
    let (mut reports, mut all_are_met) = (Vec::new(), true);
    for &work in &args.work {
        let Some(snippets) = work.snippets(setup) else {
            println!("SKIPPED the real programs: BENCH_PROGRAMS does not name a file of them");
            continue;
        };
        let title = match &*snippets {
            [snippet] => snippet.code.clone(),
            programs => format!("{} real programs", programs.len()),
        };
        println!("\n{title}");
        let mut results = Vec::new();
        for &runtime in &args.runtime {
            all_are_met &= measure_emberd(args, setup, runtime, work, &snippets, &mut results)?;
        }
        if let [snippet] = &*snippets
            && !args.quick
        {
            results.extend(measure_others(args, setup, snippet)?);
        }
        all_are_met &= results.iter().all(|it| it.wrong == 0);
        if reports.is_empty() {
            fs::write(args.out.join("loadtest.svg"), plot::rates(&title, &results)?)?;
        }
        reports.push(json!({ "work": title, "results": results }));
    }
    let report = json!({ "python": setup.python, "works": reports });
    fs::write(args.out.join("loadtest.json"), format!("{report:#}\n"))?;
    Ok(all_are_met)
}

/// Adds to `results`, and returns whether this runtime meets the targets.
fn measure_emberd(
    args: &Args,
    setup: &Setup,
    runtime: Runtime,
    work: Work,
    snippets: &[Snippet],
    results: &mut Vec<Measured>,
) -> Result<bool> {
    let (daemon, address) =
        setup.serve(runtime.mode(), &[("EMBERD_PROFILE", snippets[0].profile())])?;
    let (ours, theirs) = (Workload::from(snippets), Workload::from(snippets));
    let subject = || match args.front {
        Front::Socket => fronts::socket(daemon.socket(), ours.clone()),
        Front::Http => Ok(fronts::http(address, ours.clone())),
        Front::Mcp => Ok(fronts::mcp(address, ours.clone())),
    };
    let (name, time) = (format!("emberd, {runtime}"), Duration::from_secs(args.seconds));
    let mut keep = |measured: Measured| {
        println!("{measured}");
        results.push(measured);
    };
    // Lets the pool grow to the load.
    Load::closed(args.clients, time / 5).drive(&name, &subject)?;

    let (mut rate, mut is_met) = (args.rate, true);
    if rate.is_none() {
        let turn =
            Load::Closed { clients: args.clients, time: time / TURNS, round: snippets.len() };
        let mut emberd = Clients::new(turn, &subject)?;
        let mut bubblewrap = Clients::new(turn, &|| baselines::bubblewrap(setup, theirs.clone()))?;
        for _ in 0..TURNS {
            emberd.send();
            await_rest(&daemon);
            bubblewrap.send();
        }
        let (emberd, bubblewrap) = (emberd.measured(&name)?, bubblewrap.measured("bubblewrap")?);
        let times = emberd.rate / bubblewrap.rate;
        // Some of the real programs compute for longer than the limit on latency.
        rate = (snippets.len() == 1 && !args.quick).then_some(emberd.rate * JUDGED_SHARE);
        keep(with_peak(emberd, &daemon));
        keep(bubblewrap);
        let least = work.target().filter(|_| runtime.mode().recycles()).unwrap_or_default();
        is_met &= judge(times >= least, &format!("{times:.2} times bubblewrap, at least {least}"));
    }
    if let Some(rate) = rate {
        let measured = Load::Open { rate, time }.drive(&name, &subject)?;
        let p99 = measured.p99_ms;
        keep(with_peak(measured, &daemon));
        is_met &= judge(p99 <= P99_LIMIT_MS, &format!("p99 {p99:.1} ms, at most {P99_LIMIT_MS}"));
    }
    Ok(is_met)
}

fn with_peak(measured: Measured, daemon: &Daemon) -> Measured {
    Measured { daemon_peak_bytes: Some(host::memory(daemon.pid(), "VmHWM")), ..measured }
}

fn measure_others(args: &Args, setup: &Setup, snippet: &Snippet) -> Result<Vec<Measured>> {
    let makers: [(&str, Maker); 4] = [
        ("unsandboxed python3", &|| baselines::unsandboxed(setup, snippet)),
        ("new ipykernel", &|| baselines::new_kernel(setup, snippet)),
        ("docker run", &|| Ok(baselines::docker_run(snippet))),
        ("llm-sandbox pool", &|| baselines::llm_sandbox(setup, snippet)),
    ];
    // The image has no pandas.
    let usable = &makers[..if snippet.needs_data { 2 } else { 4 }];
    let load = Load::closed(args.clients, Duration::from_secs(args.seconds) / 2);
    let measure =
        |(name, maker): &(&str, Maker)| load.drive(name, maker).inspect(|it| println!("{it}"));
    usable.iter().map(measure).collect()
}
