//! Latencies beside their baselines. Criterion reports each; a table at the end has the medians and
//! holds them to the targets. Arguments filter by name: `cargo bench -p emberd-bench -- embedded`.

#![allow(clippy::print_stdout, reason = "the report is this program's output")]

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use criterion::{Criterion, SamplingMode};
use emberd_bench::snippets::{self, Snippet};
use emberd_bench::{Samples, Setup, Subject, baselines, fronts};
use emberd_proto::Script;
use emberd_testkit::{Daemon, Mode, eventually};

/// Between requests, so that a spare is ready and the caches have cooled as they would in use.
const APART: Duration = Duration::from_millis(20);
const SCALES: [usize; 2] = [1, 10];

fn main() -> Result<ExitCode> {
    let setup = Setup::new()?;
    let filters = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let mut suite = Suite { criterion: Criterion::default(), filters, samples: BTreeMap::new() };
    measure_baselines(&mut suite, &setup)?;
    for mode in [Mode::EmbeddedRecycle, Mode::DockerRecycle] {
        let (daemon, address) = setup.serve(mode, &[])?;
        measure_runs(&mut suite, mode.runtime(), &daemon)?;
        suite.sample(mode.runtime(), "print over HTTP", APART, || {
            Ok(fronts::http(address, &snippets::print()))
        })?;
        measure_sessions(&mut suite, mode.runtime(), &daemon)?;
        measure_checkpoints(&mut suite, mode.runtime(), &daemon)?;
        measure_scaling(&mut suite, mode.runtime(), &daemon, address)?;
        drop(daemon);
        measure_cold_containers(&mut suite, &setup, mode)?;
    }
    Ok(if suite.report() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn measure_baselines(suite: &mut Suite, setup: &Setup) -> Result<()> {
    let print = &snippets::print();
    let quick =
        [snippets::print(), snippets::pandas(), snippets::chart(), snippets::million_lines()];
    for snippet in quick.iter().chain(&snippets::others()) {
        suite.sample("python3", &snippet.name, APART, || {
            Ok(baselines::unsandboxed(setup, snippet))
        })?;
    }
    let computation = || Ok(baselines::unsandboxed(setup, &snippets::computation()));
    suite.repeat("python3", "computation", 3, || (), computation)?;
    suite.sample("bubblewrap", "print", APART, || Ok(baselines::bubblewrap(setup, print)))?;
    suite.sample("docker run", "print", APART, || Ok(baselines::docker_run(print)))?;
    suite.sample("llm-sandbox", "print", APART, || baselines::llm_sandbox(setup, print))?;
    suite.sample("ipykernel", "first cell", APART, || baselines::new_kernel(setup, print))?;
    suite.sample("ipykernel", "warm cell", Duration::ZERO, || baselines::warm_kernel(setup, print))
}

fn measure_runs(suite: &mut Suite, runtime: &str, daemon: &Daemon) -> Result<()> {
    let socket = daemon.socket();
    let quick = [snippets::print(), snippets::pandas(), snippets::million_lines()];
    for snippet in quick.iter().chain(&snippets::others()) {
        suite.sample(runtime, &snippet.name, APART, || {
            settled(daemon, fronts::socket(socket, snippet)?)
        })?;
    }
    suite.repeat(
        runtime,
        "back to back",
        1000,
        || (),
        || fronts::socket(socket, &snippets::print()),
    )?;
    suite.repeat(
        runtime,
        "computation",
        3,
        || (),
        || fronts::socket(socket, &snippets::computation()),
    )?;
    let script = Script::new(snippets::print().code).requirements(["humanize"]);
    suite.sample(runtime, "cached requirements", APART, || {
        fronts::script(socket, &snippets::print(), script)
    })
}

fn measure_sessions(suite: &mut Suite, runtime: &str, daemon: &Daemon) -> Result<()> {
    let (socket, print) = (daemon.socket(), &snippets::print());
    suite.sample(runtime, "first cell", APART, || {
        settled(daemon, fronts::new_session(socket, print)?)
    })?;
    suite.sample(runtime, "chart", APART, || fronts::new_session(socket, &snippets::chart()))?;
    suite.sample(runtime, "warm cell", Duration::ZERO, || {
        fronts::warm_cell(socket, false, "", print)
    })?;
    let until_paused = || sleep(Duration::from_millis(1200));
    suite.repeat(runtime, "paused session", 5, until_paused, || {
        fronts::warm_cell(socket, false, "", print)
    })
}

/// Each with a large frame loaded.
fn measure_checkpoints(suite: &mut Suite, runtime: &str, daemon: &Daemon) -> Result<()> {
    let (socket, frame) = (daemon.socket(), snippets::LARGE_FRAME);
    let pause = || sleep(Duration::from_millis(100));
    let assignment = Snippet::new("assignment", "x = 1", "");
    let rewrite = Snippet::new("rewrite", "frame.loc[:, 'a'] = 2.0", "");
    for (snippet, count) in [(&assignment, 30), (&rewrite, 9)] {
        for (suffix, checkpoint) in [("", false), (", checkpoint", true)] {
            let subject = || fronts::warm_cell(socket, checkpoint, frame, snippet);
            suite.repeat(runtime, &format!("{}{suffix}", snippet.name), count, pause, subject)?;
        }
    }
    let subject = || fronts::warm_cell(socket, true, frame, &assignment);
    suite.repeat(runtime, "assignment, checkpoint, at once", 30, || (), subject)?;
    let next = Snippet::new("recovery", "print(len(frame))", "12500000\n");
    suite.repeat(runtime, "recovery", 15, pause, || fronts::recovery(socket, frame, &next))
}

/// The same work at its usual size and at ten times that.
fn measure_scaling(
    suite: &mut Suite,
    runtime: &str,
    daemon: &Daemon,
    address: SocketAddr,
) -> Result<()> {
    for scale in SCALES {
        let (bytes, done) = (scale * 500_000, "print('done')");
        let files =
            (0..scale * 100).fold(Script::new(done), |it, n| it.file(format!("{n}"), [7; 5000]));
        let stdin =
            Script::new(format!("import sys; sys.stdin.read(); {done}")).stdin(vec![7; bytes]);
        let output = Script::new(format!("import sys; sys.stderr.write('x' * {bytes}); {done}"));
        let code = Script::new("x = 1\n".repeat(scale * 1000) + done);
        for (what, script) in
            [("code", code), ("stdin", stdin), ("output", output), ("files", files)]
        {
            let subject =
                || fronts::script(daemon.socket(), &Snippet::new(what, "", "done\n"), script);
            suite.repeat(runtime, &format!("{what} x{scale}"), 9, || sleep(APART), subject)?;
        }
        let batch = || Ok(fronts::batch(address, scale * 50));
        suite.repeat(runtime, &format!("batch x{scale}"), 3, || await_rest(daemon), batch)?;
        let queue = || fronts::queue(daemon.socket(), scale * 50);
        suite.repeat(runtime, &format!("queue x{scale}"), 3, || await_rest(daemon), queue)?;
    }
    Ok(())
}

fn measure_cold_containers(suite: &mut Suite, setup: &Setup, mode: Mode) -> Result<()> {
    let (runtime, print) = (mode.runtime(), &snippets::print());
    let all_paused = [("EMBERD_POOL_THAWED", "0"), ("EMBERD_POOL_PAUSE_AFTER", "0.01")];
    let (daemon, _) = setup.serve(mode, &all_paused)?;
    let paused =
        || eventually("a paused pool", || daemon.pool().paused >= 4 && daemon.pool().ready == 0);
    suite.repeat(runtime, "paused container", 20, paused, || {
        fronts::socket(daemon.socket(), print)
    })?;

    let never = if mode.has_engine() { Mode::DockerNever } else { Mode::EmbeddedNever };
    let (daemon, _) = setup.serve(never, &[])?;
    let subject = || fronts::socket(daemon.socket(), print);
    suite.repeat(runtime, "never, warm", 15, || await_rest(&daemon), subject)?;
    suite.repeat(runtime, "never, back to back", 40, || (), subject)
}

/// `subject`, once the pool that it uses has filled.
fn settled(daemon: &Daemon, mut subject: Subject) -> Result<Subject> {
    subject()?;
    await_rest(daemon);
    Ok(subject)
}

fn await_rest(daemon: &Daemon) {
    let is_resting =
        || daemon.status().pools.iter().all(|pool| pool.starting + pool.recycling == 0);
    eventually("a pool at rest", is_resting);
    sleep(APART);
}

enum Target {
    /// The median is at most this share of a baseline's.
    Share(f64, &'static str),
    /// The median is at most this many milliseconds above another of the runtime's.
    Above(f64, &'static str),
    /// This percentile is under 50 ms.
    Prompt(usize),
}

const TARGETS: [(&str, Target); 16] = [
    ("print", Target::Share(1.0 / 8.0, "python3/print")),
    ("print", Target::Share(1.0 / 100.0, "docker run/print")),
    ("pandas", Target::Share(1.0 / 80.0, "python3/pandas")),
    ("first cell", Target::Share(1.0 / 100.0, "ipykernel/first cell")),
    ("warm cell", Target::Share(1.0 / 15.0, "ipykernel/warm cell")),
    ("chart", Target::Share(1.0 / 8.0, "python3/chart")),
    ("computation", Target::Share(1.03, "python3/computation")),
    ("million lines", Target::Share(1.5, "python3/million lines")),
    ("print over HTTP", Target::Above(0.5, "print")),
    ("cached requirements", Target::Above(50.0, "print")),
    ("assignment, checkpoint", Target::Above(1.0, "assignment")),
    ("recovery", Target::Prompt(50)),
    ("back to back", Target::Prompt(99)),
    ("paused container", Target::Prompt(50)),
    ("paused session", Target::Prompt(50)),
    ("never, warm", Target::Prompt(50)),
];

struct Suite {
    criterion: Criterion,
    filters: Vec<String>,
    samples: BTreeMap<String, Samples>,
}

impl Suite {
    /// The id and the subject for `group/name`, unless the filter leaves it out.
    fn begin(
        &mut self,
        group: &str,
        name: &str,
        make: impl FnOnce() -> Result<Subject>,
    ) -> Result<Option<(String, Subject)>> {
        let id = format!("{group}/{name}");
        if !self.filters.is_empty() && !self.filters.iter().any(|filter| id.contains(filter)) {
            return Ok(None);
        }
        Ok(Some((id, make()?)))
    }

    /// Has criterion sample a subject, with a pause before each request.
    fn sample(
        &mut self,
        group: &str,
        name: &str,
        pause: Duration,
        make: impl FnOnce() -> Result<Subject>,
    ) -> Result<()> {
        let Some((id, mut subject)) = self.begin(group, name, make)? else { return Ok(()) };
        subject()?;
        let samples = self.samples.entry(id).or_default();
        let mut group = self.criterion.benchmark_group(group);
        group.sampling_mode(SamplingMode::Flat).sample_size(10).nresamples(1001);
        group.warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_secs(2));
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|count| {
                let first = samples.0.len();
                for _ in 0..count {
                    sleep(pause);
                    samples.0.push(subject().expect("a wrong answer"));
                }
                samples.0[first..].iter().sum()
            });
        });
        group.finish();
        Ok(())
    }

    /// Takes `count` samples, for what is too slow for criterion or needs an exact number.
    fn repeat(
        &mut self,
        group: &str,
        name: &str,
        count: usize,
        before_each: impl Fn(),
        make: impl FnOnce() -> Result<Subject>,
    ) -> Result<()> {
        let Some((id, mut subject)) = self.begin(group, name, make)? else { return Ok(()) };
        for _ in 0..count {
            before_each();
            self.samples.entry(id.clone()).or_default().0.push(subject()?);
        }
        Ok(())
    }

    fn percentile(&mut self, id: &str, percent: usize) -> Option<f64> {
        Some(self.samples.get_mut(id)?.percentile(percent))
    }

    /// What was measured against `target`, and whether it meets it.
    fn judge(&mut self, runtime: &str, name: &str, target: &Target) -> Option<(String, bool)> {
        let id = format!("{runtime}/{name}");
        let median = self.percentile(&id, 50)?;
        Some(match *target {
            Target::Share(most, baseline) => {
                let share = median / self.percentile(baseline, 50)?;
                let show = |it: f64| {
                    if most < 1.0 { format!("1/{:.1}", 1.0 / it) } else { format!("{it:.3}") }
                };
                (
                    format!("{id}: {} of {baseline}, at most {}", show(share), show(most)),
                    share <= most,
                )
            }
            Target::Above(most, other) => {
                let more = median - self.percentile(&format!("{runtime}/{other}"), 50)?;
                (format!("{id}: {more:.2} ms above {other}, at most {most}"), more <= most)
            }
            Target::Prompt(percent) => {
                let took = self.percentile(&id, percent)?;
                (format!("{id}: p{percent} {took:.2} ms, under 50"), took < 50.0)
            }
        })
    }

    /// Prints the table, and returns whether every target that was measured is met.
    fn report(mut self) -> bool {
        println!("\n{:40} {:>7} {:>10} {:>10} {:>10}", "ms", "samples", "median", "mean", "p99");
        for (id, samples) in &mut self.samples {
            let (count, median, p99) =
                (samples.0.len(), samples.percentile(50), samples.percentile(99));
            let mean =
                samples.0.iter().sum::<Duration>() / u32::try_from(count).unwrap_or(u32::MAX);
            let mean = mean.as_secs_f64() * 1000.0;
            println!("{id:40} {count:7} {median:10.3} {mean:10.3} {p99:10.3}");
        }
        let mut verdicts = Vec::new();
        for runtime in ["embedded", "docker"] {
            verdicts.extend(
                TARGETS.iter().filter_map(|(name, target)| self.judge(runtime, name, target)),
            );
            for what in ["code", "stdin", "output", "files", "batch", "queue"] {
                let [usual, tenfold] =
                    SCALES.map(|it| self.percentile(&format!("{runtime}/{what} x{it}"), 50));
                verdicts.extend(usual.zip(tenfold).map(|(usual, tenfold)| {
                    let growth = tenfold / usual;
                    (
                        format!(
                            "{runtime}/{what}: ten times as much takes {growth:.1} times as long"
                        ),
                        growth <= 10.0,
                    )
                }));
            }
        }
        for (verdict, is_met) in &verdicts {
            println!("{} {verdict}", if *is_met { "met   " } else { "MISSED" });
        }
        verdicts.iter().all(|(_, is_met)| *is_met)
    }
}
