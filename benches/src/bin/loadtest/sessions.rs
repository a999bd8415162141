//! Many live sessions: what each costs, and what they cost the others.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use emberd_bench::fronts::{self, Connection, Session};
use emberd_bench::{Samples, Setup, await_rest, snippets};
use emberd_proto::session::State;
use emberd_testkit::{Daemon, Mode, eventually};
use serde_json::{Value, json};

use crate::{P99_LIMIT_MS, judge, machine};

const MOST_BYTES_EACH: u64 = 3_000_000;
/// The median first answer of the last tenth, as a multiple of the first tenth's.
const MOST_SLOWDOWN: f64 = 1.25;
/// With over 1% of the answers this late, each session is probably getting a container of its own.
/// Going on would take minutes, and the machine's memory.
const HOPELESS: Duration = Duration::from_millis(250);
const IDLE_TIME: Duration = Duration::from_secs(3);

/// The figures, and whether they are within the targets.
pub(crate) fn measure(setup: &Setup, mode: Mode, count: usize) -> Result<(Value, bool)> {
    let began = Instant::now();
    let progress = |step: &str| println!("{:6.1} s  {step}", began.elapsed().as_secs_f64());
    let most = (count + 100).to_string();
    let room = [("EMBERD_MAX_SANDBOXES", &*most), ("EMBERD_IDLE_TIMEOUT", "3600")];
    progress(&format!("starting {}, which may have to build `data`", mode.runtime()));
    let (daemon, _) = setup.serve(mode, if mode.shares() { &room } else { &[] })?;
    let mut connection = Connection::open(daemon.socket())?;
    let trial = Session::new(false);
    connection.cell(&trial, "import pandas", State::Kept)?;
    connection.remove(&trial)?;
    let run_before = run_latency(&daemon)?;
    await_rest(&daemon);
    let memory_before = machine::memory_in_use()?;

    let (tenth, mut answers, mut late) = (count.div_ceil(10), Vec::new(), 0);
    for made in 0..count {
        if made % tenth == 0 {
            progress(&format!("{made} sessions"));
        }
        let started = Instant::now();
        let answer = connection.cell(&Session::new(false), "x = 1", State::Kept);
        answer.with_context(|| format!("only {made} of {count} sessions could be made"))?;
        answers.push(started.elapsed());
        late += usize::from(answers[made] > HOPELESS);
        ensure!(
            late <= count.div_ceil(100),
            "{late} of {} answers took over {HOPELESS:?}",
            made + 1
        );
    }
    progress("waiting until all are paused");
    await_rest(&daemon);
    eventually("all are paused", || daemon.sessions(false).iter().all(|it| it.is_paused));
    let live = daemon.sessions(false).len();
    let bytes_each = machine::memory_in_use()?.saturating_sub(memory_before) / count as u64;
    let cpu_before = machine::cpu_time(daemon.pid())?;
    sleep(IDLE_TIME);
    let idle_cpu = machine::cpu_time(daemon.pid())?.saturating_sub(cpu_before);
    let idle_percent = 100.0 * idle_cpu.div_duration_f64(IDLE_TIME);
    let run_after = run_latency(&daemon)?;
    progress("stopping");
    drop(daemon);
    progress("stopped");

    let percentile = |answers: &[Duration], percent| Samples(answers.into()).percentile(percent);
    let p99 = percentile(&answers, 99);
    let (first, last) =
        (percentile(&answers[..tenth], 50), percentile(&answers[count - tenth..], 50));
    let slowdown = last / first;
    let verdicts = [
        judge(live == count, &format!("{live} of {count} sessions are alive")),
        judge(p99 < P99_LIMIT_MS, &format!("first answer p99 {p99:.1} ms, under {P99_LIMIT_MS}")),
        judge(
            slowdown <= MOST_SLOWDOWN,
            &format!("the last tenth {slowdown:.2} of the first, at most {MOST_SLOWDOWN}"),
        ),
        judge(
            bytes_each <= MOST_BYTES_EACH,
            &format!("{bytes_each} bytes each, at most {MOST_BYTES_EACH}"),
        ),
        judge(idle_percent < 1.0, &format!("{idle_percent:.2}% of a core when idle, under 1")),
    ];
    let figures = json!({
        "runtime": mode.runtime(),
        "settings": if mode.shares() { "share" } else { "default" },
        "sessions": live,
        "bytes_each": bytes_each,
        "p50_ms": percentile(&answers, 50),
        "p99_ms": p99,
        "max_ms": percentile(&answers, 100),
        "first_tenth_p50_ms": first,
        "last_tenth_p50_ms": last,
        "idle_daemon_cpu_percent": idle_percent,
        "run_p50_ms_before": run_before,
        "run_p50_ms_after": run_after,
    });
    Ok((figures, !verdicts.contains(&false)))
}

fn run_latency(daemon: &Daemon) -> Result<f64> {
    let mut run = fronts::socket(daemon.socket(), &snippets::print())?;
    let samples = (0..50).map(|_| {
        sleep(Duration::from_millis(20));
        run()
    });
    Ok(Samples(samples.collect::<Result<_>>()?).percentile(50))
}
