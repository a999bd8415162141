//! Puts one of emberd's fronts under load, and the alternatives under the same.

#![allow(clippy::print_stdout, reason = "the report is this program's output")]

mod drive;
mod machine;
mod plot;
mod replicas;
mod sessions;
mod soak;

use std::fs;
use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use emberd_bench::{Setup, Subject, baselines, fronts, snippets};
use emberd_testkit::{Mode, host};
use serde_json::{Value, json};

use self::drive::{Load, Measured};

const P99_LIMIT_MS: f64 = 50.0;
/// The share of the sustained rate at which latency is judged, where no rate is given.
const JUDGED_SHARE: f64 = 0.7;

/// Measures the sustained rate in a closed loop, then latency at a fixed arrival rate. Exits with 1
/// where an answer is wrong, or p99 at that rate passes 50 ms.
#[derive(Parser)]
struct Args {
    #[arg(long, value_enum, default_value = "socket")]
    front: Front,
    /// Repeat it to measure several in one run.
    #[arg(long, value_enum, default_values = ["embedded", "docker"])]
    runtime: Vec<Runtime>,
    /// Run the pandas snippet in the `data` profile, instead of `print(1+1)`.
    #[arg(long)]
    data: bool,
    /// Clients in the closed loop.
    #[arg(long, default_value_t = 4)]
    clients: usize,
    /// Requests a second. This skips the closed loop; without it, the rate is 70% of that loop's.
    #[arg(long)]
    rate: Option<f64>,
    /// The length of the closed loop. The fixed rate runs for half as long, each baseline a tenth.
    #[arg(long, default_value_t = 60)]
    seconds: u64,
    #[arg(long)]
    no_baselines: bool,
    /// Instead, make this many `data` sessions in shared containers, and measure what they cost.
    #[arg(long, value_name = "COUNT", conflicts_with = "soak")]
    sessions: Option<NonZero<usize>>,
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

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let setup = Setup::new()?;
    fs::create_dir_all(&args.out)?;
    let passed = if let Some(count) = args.sessions {
        on_each_runtime(&args, |runtime| sessions::measure(&setup, runtime.shared(), count.get()))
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
        measure_rates(&args, &setup)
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

fn measure_rates(args: &Args, setup: &Setup) -> Result<bool> {
    let snippet = if args.data { snippets::pandas() } else { snippets::print() };
    let mut results = Vec::new();
    for &runtime in &args.runtime {
        results.extend(measure_emberd(args, setup, runtime, &snippet)?);
    }
    if !args.no_baselines {
        results.extend(measure_baselines(args, setup, &snippet)?);
    }
    let report = json!({ "code": snippet.code, "python": setup.python, "results": results });
    fs::write(args.out.join("loadtest.json"), format!("{report:#}\n"))?;
    fs::write(args.out.join("loadtest.svg"), plot::rates(&snippet.code, &results)?)?;

    let is_late = |it: &Measured| it.planned_rate.is_some() && it.p99_ms > P99_LIMIT_MS;
    Ok(!results.iter().any(|it| it.wrong > 0 || is_late(it)))
}

fn measure_emberd(
    args: &Args,
    setup: &Setup,
    runtime: Runtime,
    snippet: &snippets::Snippet,
) -> Result<Vec<Measured>> {
    let mode = runtime.mode();
    let (daemon, address) = setup.serve(mode, &[("EMBERD_PROFILE", snippet.profile())])?;
    let subject = || match args.front {
        Front::Socket => fronts::socket(daemon.socket(), snippet),
        Front::Http => Ok(fronts::http(address, snippet)),
        Front::Mcp => Ok(fronts::mcp(address, snippet)),
    };
    let name = format!("emberd, {} {}", mode.runtime(), mode.reuse());
    let measure = |load: Load| -> Result<Measured> {
        let mut measured = load.drive(&name, &subject)?;
        measured.daemon_peak_bytes = Some(host::memory(daemon.pid(), "VmHWM"));
        println!("{measured}");
        Ok(measured)
    };
    let time = Duration::from_secs(args.seconds);
    // Lets the pool grow to the load.
    Load::Closed { clients: args.clients, time: time / 20 }.drive(&name, &subject)?;
    let mut results = Vec::new();
    if args.rate.is_none() {
        results.push(measure(Load::Closed { clients: args.clients, time })?);
    }
    let rate = args.rate.unwrap_or_else(|| results[0].rate * JUDGED_SHARE);
    results.push(measure(Load::Open { rate, time: time / 2 })?);
    Ok(results)
}

fn measure_baselines(
    args: &Args,
    setup: &Setup,
    snippet: &snippets::Snippet,
) -> Result<Vec<Measured>> {
    type Maker<'a> = &'a dyn Fn() -> Result<Subject>;
    let makers: [(&str, Maker); 5] = [
        ("unsandboxed python3", &|| Ok(baselines::unsandboxed(setup, snippet))),
        ("bubblewrap", &|| Ok(baselines::bubblewrap(setup, snippet))),
        ("new ipykernel", &|| baselines::new_kernel(setup, snippet)),
        ("docker run", &|| Ok(baselines::docker_run(snippet))),
        ("llm-sandbox pool", &|| baselines::llm_sandbox(setup, snippet)),
    ];
    // The image has no pandas.
    let usable = &makers[..if snippet.needs_data { 3 } else { 5 }];
    let load = Load::Closed { clients: args.clients, time: Duration::from_secs(args.seconds) / 10 };
    let measure =
        |(name, maker): &(&str, Maker)| load.drive(name, maker).inspect(|it| println!("{it}"));
    usable.iter().map(measure).collect()
}
