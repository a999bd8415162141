//! Puts one of emberd's fronts under load, and the alternatives under the same.

#![allow(clippy::print_stdout, reason = "the report is this program's output")]

mod drive;
mod plot;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use emberd_bench::{Setup, Subject, baselines, fronts, snippets};
use emberd_testkit::{Mode, host};
use serde_json::json;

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

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let setup = Setup::new()?;
    let snippet = if args.data { snippets::pandas() } else { snippets::print() };
    let mut results = Vec::new();
    for &runtime in &args.runtime {
        results.extend(measure_emberd(&args, &setup, runtime, &snippet)?);
    }
    if !args.no_baselines {
        results.extend(measure_baselines(&args, &setup, &snippet)?);
    }
    fs::create_dir_all(&args.out)?;
    let report = json!({ "code": snippet.code, "python": setup.python, "results": results });
    fs::write(args.out.join("loadtest.json"), format!("{report:#}\n"))?;
    fs::write(args.out.join("loadtest.svg"), plot::rates(&snippet.code, &results)?)?;

    let is_late = |it: &Measured| it.planned_rate.is_some() && it.p99_ms > P99_LIMIT_MS;
    let failed = results.iter().any(|it| it.wrong > 0 || is_late(it));
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn measure_emberd(
    args: &Args,
    setup: &Setup,
    runtime: Runtime,
    snippet: &snippets::Snippet,
) -> Result<Vec<Measured>> {
    let mode = match runtime {
        Runtime::Embedded => Mode::EmbeddedRecycle,
        Runtime::Docker => Mode::DockerRecycle,
        Runtime::DockerNever => Mode::DockerNever,
    };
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
