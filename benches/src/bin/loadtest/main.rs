//! Puts one of emberd's fronts under load, and the alternatives under the same.

#![allow(clippy::print_stdout, reason = "the report is this program's output")]

mod drive;
mod machine;
mod plot;
mod rates;
mod replicas;
mod sessions;
mod soak;

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use std::{fmt, fs};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use emberd_bench::Setup;
use emberd_testkit::Mode;
use serde_json::{Value, json};

const P99_LIMIT_MS: f64 = 50.0;

/// Measures the sustained rate in a closed loop, in turns with bubblewrap's, then latency at a
/// fixed arrival rate. Exits with 1 where an answer is wrong or a target is missed.
#[derive(Parser)]
struct Args {
    #[arg(long, value_enum, default_value = "http")]
    front: Front,
    /// Repeat it to measure several in one run.
    #[arg(long, value_enum, default_values = ["embedded", "docker"])]
    runtime: Vec<Runtime>,
    /// What the sandboxes run. Repeat it to measure several.
    #[arg(long, value_enum, default_values = ["print", "programs"])]
    work: Vec<Work>,
    /// Clients in the closed loop.
    #[arg(long, default_value_t = 4)]
    clients: usize,
    /// Requests a second. This skips the closed loop; without it, the rate is 70% of that loop's.
    #[arg(long)]
    rate: Option<f64>,
    /// The length of each closed loop and of the fixed rate. Other baselines get half of it.
    #[arg(long, default_value_t = 6)]
    seconds: u64,
    /// Measure only the closed loops of emberd and bubblewrap.
    #[arg(long, alias = "no-baselines")]
    quick: bool,
    /// Instead, make this many `data` sessions, and measure what they cost.
    #[arg(long, value_name = "COUNT", conflicts_with = "soak")]
    sessions: Option<NonZero<usize>>,
    /// Make the sessions under `reuse = "share"` with room for them all, not under the defaults.
    #[arg(long, requires = "sessions")]
    share: bool,
    /// Instead, do this many mixed runs, and check that the daemon holds no more for them.
    #[arg(long, value_name = "COUNT")]
    soak: Option<NonZero<usize>>,
    /// Instead, measure what it costs to pass a cell to another replica.
    #[arg(long, conflicts_with_all = ["sessions", "soak", "runtime"])]
    replicas: bool,
    /// Where to write loadtest.json and loadtest.svg.
    #[arg(long, default_value = "target")]
    out: PathBuf,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Front {
    Socket,
    Http,
    Mcp,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Work {
    /// `print(1+1)`.
    Print,
    /// The real programs in the file that `BENCH_PROGRAMS` names.
    Programs,
    /// Imports pandas and sums three rows, in the `data` profile.
    Pandas,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Runtime {
    Embedded,
    Docker,
    DockerNever,
}

impl Runtime {
    fn mode(self) -> Mode {
        match self {
            Self::Embedded => Mode::EmbeddedRecycle,
            Self::Docker => Mode::DockerRecycle,
            Self::DockerNever => Mode::DockerNever,
        }
    }

    fn shared(self) -> Mode {
        if self.mode().has_engine() { Mode::DockerShare } else { Mode::EmbeddedShare }
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reuse = if self.mode().recycles() { "" } else { ", never reused" };
        write!(formatter, "{}{reuse}", self.mode().runtime())
    }
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let setup = Setup::new()?;
    fs::create_dir_all(&args.out)?;
    let passed = if let Some(count) = args.sessions {
        on_each_runtime(&args, |runtime| {
            let mode = if args.share { runtime.shared() } else { runtime.mode() };
            sessions::measure(&setup, mode, count.get())
        })
    } else if let Some(count) = args.soak {
        on_each_runtime(&args, |runtime| soak::measure(&setup, runtime.mode(), count.get()))
    } else if args.replicas {
        let results = replicas::measure(&setup, Duration::from_secs(args.seconds))?;
        fs::write(
            args.out.join("loadtest.json"),
            format!("{:#}\n", json!({ "results": results })),
        )?;
        Ok(results.iter().all(|measured| measured.wrong == 0))
    } else {
        rates::measure(&args, &setup)
    };
    Ok(if passed? { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn on_each_runtime(
    args: &Args,
    measure: impl Fn(Runtime) -> Result<(Value, bool)>,
) -> Result<bool> {
    let measured = args.runtime.iter().map(|&runtime| measure(runtime));
    let (results, verdicts): (Vec<_>, Vec<_>) = measured.collect::<Result<_>>()?;
    let report = format!("{:#}\n", json!({ "results": results }));
    print!("{report}");
    fs::write(args.out.join("loadtest.json"), report)?;
    Ok(!verdicts.contains(&false))
}

/// Prints a verdict, and returns it.
fn judge(is_met: bool, figure: &str) -> bool {
    println!("{} {figure}", if is_met { "met   " } else { "MISSED" });
    is_met
}
