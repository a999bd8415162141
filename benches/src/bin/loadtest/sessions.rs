//! Many live sessions in shared containers: what each costs, and what they cost the others.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use emberd_bench::fronts::{self, Connection, Session};
use emberd_bench::{Samples, Setup, snippets};
use emberd_proto::session::State;
use emberd_testkit::{Daemon, Mode, eventually};
use serde_json::{Value, json};

use crate::{P99_LIMIT_MS, machine};

const MOST_BYTES_EACH: u64 = 4_000_000;
const IDLE_TIME: Duration = Duration::from_secs(10);

/// The figures, and whether they are within the targets.
pub(crate) fn measure(setup: &Setup, mode: Mode, count: usize) -> Result<(Value, bool)> {
    let most = (count + 100).to_string();
    let settings = [("EMBERD_MAX_SANDBOXES", &*most), ("EMBERD_IDLE_TIMEOUT", "3600")];
    let (daemon, _) = setup.serve(mode, &settings)?;
    fronts::socket(daemon.socket(), &snippets::pandas())?()?;
    await_rest(&daemon);
    let run_before = run_latency(&daemon)?;
    let memory_before = machine::memory_in_use()?;

    let mut connection = Connection::open(daemon.socket())?;
    let first_answer = |_| {
        let started = Instant::now();
        connection.cell(&Session::new(false), "x = 1", State::Kept).map(|_| started.elapsed())
    };
    let answers = (0..count).map(first_answer).collect::<Result<Vec<_>>>()?;
    await_rest(&daemon);
    eventually("all are paused", || daemon.sessions(false).iter().all(|it| it.is_paused));
    let live = daemon.sessions(false).len();
    let bytes_each = machine::memory_in_use()?.saturating_sub(memory_before) / count as u64;
    let cpu_before = machine::cpu_time(daemon.pid())?;
    sleep(IDLE_TIME);
    let idle_cpu = machine::cpu_time(daemon.pid())?.saturating_sub(cpu_before);
    let idle_percent = 100.0 * idle_cpu.div_duration_f64(IDLE_TIME);

    let tenth = count.div_ceil(10);
    let percentile = |answers: &[Duration], percent| Samples(answers.into()).percentile(percent);
    let p99 = percentile(&answers, 99);
    let figures = json!({
        "runtime": mode.runtime(),
        "sessions": live,
        "bytes_each": bytes_each,
        "p50_ms": percentile(&answers, 50),
        "p99_ms": p99,
        "max_ms": percentile(&answers, 100),
        "first_tenth_p50_ms": percentile(&answers[..tenth], 50),
        "last_tenth_p50_ms": percentile(&answers[count - tenth..], 50),
        "idle_daemon_cpu_percent": idle_percent,
        "run_p50_ms_before": run_before,
        "run_p50_ms_after": run_latency(&daemon)?,
    });
    let is_lean = bytes_each <= MOST_BYTES_EACH && idle_percent < 1.0;
    Ok((figures, live == count && is_lean && p99 < P99_LIMIT_MS))
}

fn await_rest(daemon: &Daemon) {
    let is_resting = || daemon.status().pools.iter().all(|it| it.starting + it.recycling == 0);
    eventually("the pools are at rest", is_resting);
}

fn run_latency(daemon: &Daemon) -> Result<f64> {
    let mut run = fronts::socket(daemon.socket(), &snippets::print())?;
    let samples = (0..100).map(|_| {
        sleep(Duration::from_millis(20));
        run()
    });
    Ok(Samples(samples.collect::<Result<_>>()?).percentile(50))
}
