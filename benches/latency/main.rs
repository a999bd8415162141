//! Latencies beside their baselines. Criterion reports each; a table at the end has the medians and
//! holds them to the targets. Arguments filter by name: `cargo bench -p emberd-bench -- embedded`.

#![allow(clippy::print_stdout, reason = "the report is this program's output")]

mod programs;
mod server;
mod suite;
mod targets;

use std::process::ExitCode;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use emberd_bench::sdk::{self, Call};
use emberd_bench::snippets::{self, Snippet};
use emberd_bench::{Setup, Subject, baselines, commands, fronts};
use emberd_proto::Script;
use emberd_proto::api::Command;
use emberd_testkit::{Daemon, Mode, eventually, host};

use self::server::Server;
use self::suite::Suite;

/// Between requests, so that a spare is ready and the caches have cooled as they would in use.
const APART: Duration = Duration::from_millis(20);

fn main() -> Result<ExitCode> {
    let setup = &Setup::new()?;
    let filters = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let (mut suite, print) = (Suite::new(filters), &snippets::print());
    suite.group = "others";
    suite.sample("bubblewrap", APART, || Ok(vec![("", baselines::bubblewrap(setup, print)?)]))?;
    suite.sample("docker run", APART, || Ok(vec![("", baselines::docker_run(print))]))?;
    suite.sample("llm-sandbox", APART, || Ok(vec![("", baselines::llm_sandbox(setup, print)?)]))?;
    for mode in [Mode::EmbeddedRecycle, Mode::DockerRecycle] {
        suite.group = mode.runtime();
        let daemon = Server::new(setup, mode, &[]);
        programs::measure(&mut suite, setup, &daemon)?;
        measure_runs(&mut suite, setup, &daemon)?;
        measure_sdk(&mut suite, setup, &daemon)?;
        measure_sessions(&mut suite, setup, &daemon)?;
        measure_commands(&mut suite, &daemon)?;
        measure_checkpoints(&mut suite, &daemon)?;
        measure_scaling(&mut suite, &daemon)?;
        drop(daemon);
        measure_cold_containers(&mut suite, setup, mode)?;
    }
    ensure!(!suite.is_empty(), "nothing was measured");
    suite.print();
    Ok(if targets::judge(&mut suite) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn measure_runs(suite: &mut Suite, setup: &Setup, daemon: &Server) -> Result<()> {
    let print = &snippets::print();
    let beside_python = |snippet: &Snippet| {
        let ours = settled(daemon, fronts::socket(daemon.socket(), snippet)?)?;
        Ok(vec![("", ours), ("python3", baselines::unsandboxed(setup, snippet)?)])
    };
    let quick = [snippets::print(), snippets::pandas()];
    for snippet in quick.iter().chain(&snippets::others()) {
        suite.sample(&snippet.name, APART, || beside_python(snippet))?;
    }
    suite.repeat("million lines", 3, || (), || beside_python(&snippets::million_lines()))?;
    suite.repeat(
        "computation",
        5,
        || (),
        || {
            // Two seconds' worth, on this machine.
            let twenty_million = baselines::unsandboxed(setup, &snippets::computation(20))?()?;
            let work = &snippets::computation(40_000 / u64::try_from(twenty_million.as_millis())?);
            Ok(vec![
                ("", fronts::socket(daemon.socket(), work)?),
                ("python3", baselines::unsandboxed(setup, work)?),
            ])
        },
    )?;
    suite.repeat(
        "back to back",
        1000,
        || (),
        || Ok(vec![("", fronts::socket(daemon.socket(), print)?)]),
    )?;

    let beside_socket =
        |other| Ok(vec![("", other), ("plain", fronts::socket(daemon.socket(), print)?)]);
    suite.sample("HTTP", APART, || beside_socket(fronts::http(daemon.address(), print)))?;
    let script = Script::new(print.code.clone()).requirements(["humanize"]);
    suite.sample("cached requirements", APART, || {
        beside_socket(fronts::script(daemon.socket(), print, script)?)
    })
}

fn measure_sdk(suite: &mut Suite, setup: &Setup, daemon: &Server) -> Result<()> {
    let print = &snippets::print();
    suite.sample("warm cell, SDK", Duration::ZERO, || {
        let ours = |call| settled(daemon, sdk::call(setup, daemon.socket(), call, print)?);
        Ok(vec![
            ("", ours(Call::Cell)?),
            ("async", ours(Call::AsyncCell)?),
            ("ipykernel", baselines::warm_kernel(setup, print)?),
        ])
    })?;
    suite.sample("import emberd", APART, || {
        let process =
            |code, stdout| sdk::process(setup, daemon, &Snippet::new("SDK", code, stdout));
        // The package imports its parts on first use, so the import alone says little.
        let named = "import emberd, os; client = emberd.Client(socket=os.environ['EMBERD_SOCKET'])
print(client.run('print(2)').stdout, end='')";
        let found = "import emberd; print(emberd.run('print(2)').stdout, end='')";
        Ok(vec![
            ("", process("import emberd", "")?),
            ("and a first run on a named socket", settled(daemon, process(named, "2\n")?)?),
            ("and a first emberd.run", process(found, "2\n")?),
            ("python3", process("pass", "")?),
        ])
    })
}

fn measure_sessions(suite: &mut Suite, setup: &Setup, daemon: &Server) -> Result<()> {
    let (print, chart) = (&snippets::print(), &snippets::chart());
    suite.sample("first cell", APART, || {
        let ours = settled(daemon, fronts::new_session(daemon.socket(), print)?)?;
        Ok(vec![("", ours), ("ipykernel", baselines::new_kernel(setup, print)?)])
    })?;
    suite.sample("E2B", APART, || {
        let e2b =
            |has_client| settled(daemon, sdk::e2b(setup, daemon.address(), has_client, print)?);
        Ok(vec![("", e2b(false)?), ("with its client", e2b(true)?)])
    })?;
    suite.sample("chart", APART, || {
        Ok(vec![
            ("", settled(daemon, fronts::new_session(daemon.socket(), chart)?)?),
            ("python3", baselines::unsandboxed(setup, chart)?),
            // The drawing alone, which no sandbox can save.
            ("warm ipykernel", baselines::warm_kernel(setup, chart)?),
        ])
    })?;
    let warm_cell = || settled(daemon, fronts::warm_cell(daemon.socket(), false, "", print)?);
    suite.sample("warm cell", Duration::ZERO, || {
        Ok(vec![("", warm_cell()?), ("ipykernel", baselines::warm_kernel(setup, print)?)])
    })?;
    suite.sample("many files", Duration::ZERO, || {
        let among_files = fronts::warm_cell(daemon.socket(), false, snippets::MANY_FILES, print)?;
        Ok(vec![("", settled(daemon, among_files)?), ("plain", warm_cell()?)])
    })?;
    let until_paused = || sleep(Duration::from_millis(1200));
    suite.repeat("paused session", 5, until_paused, || Ok(vec![("", warm_cell()?)]))
}

fn measure_commands(suite: &mut Suite, daemon: &Server) -> Result<()> {
    suite.sample("warm command", Duration::ZERO, || {
        let ours = |command| settled(daemon, commands::warm(daemon.socket(), command)?);
        Ok(vec![
            ("", ours(Command::argv(["true"]))?),
            ("through bash", ours(Command::shell("true"))?),
            ("docker exec", commands::docker_exec()),
        ])
    })?;
    suite.sample("first command", APART, || {
        Ok(vec![("", settled(daemon, commands::first(daemon.socket())?)?)])
    })
}

/// Each with a large frame loaded.
fn measure_checkpoints(suite: &mut Suite, daemon: &Server) -> Result<()> {
    let frame = snippets::LARGE_FRAME;
    let pause = || sleep(Duration::from_millis(100));
    let with_and_without = |code| {
        let cell = |on| {
            settled(
                daemon,
                fronts::warm_cell(daemon.socket(), on, frame, &Snippet::new("cell", code, ""))?,
            )
        };
        Ok(vec![("", cell(true)?), ("plain", cell(false)?)])
    };
    suite.repeat("checkpoint", 40, pause, || with_and_without("x = 1"))?;
    suite.repeat("checkpoint, at once", 30, || (), || with_and_without("x = 1"))?;
    let rewrite = || with_and_without("frame.loc[:, 'a'] = 2.0");
    suite.repeat("checkpoint, rewrite", 9, pause, rewrite)?;
    let next = Snippet::new("recovery", "print(len(frame))", "12500000\n");
    suite.repeat("recovery", 25, pause, || {
        Ok(vec![("", settled(daemon, fronts::recovery(daemon.socket(), frame, &next)?)?)])
    })
}

/// The same work at ten times its usual size, and at that size.
fn measure_scaling(suite: &mut Suite, daemon: &Server) -> Result<()> {
    const DONE: &str = "print('done')";
    let script =
        |script| fronts::script(daemon.socket(), &Snippet::new("scaled", "", "done\n"), script);
    let code = |scale| script(Script::new("x = 1\n".repeat(scale * 1000) + DONE));
    let stdin = |scale| {
        let code = format!("import sys; sys.stdin.read(); {DONE}");
        script(Script::new(code).stdin(vec![7; scale * 500_000]))
    };
    let output = |scale| {
        script(Script::new(format!(
            "import sys; sys.stderr.write('x' * {scale} * 500_000); {DONE}"
        )))
    };
    let files = |scale| {
        script((0..scale * 100).fold(Script::new(DONE), |it, n| it.file(format!("{n}"), [7; 5000])))
    };
    let batch = |scale| Ok(fronts::batch(daemon.address(), scale * 100));
    // Both sizes hold their connections at once, and the socket takes 1,024.
    let queue = |scale| fronts::queue(daemon.socket(), scale * 80);
    let kinds: [&dyn Fn(usize) -> Result<Subject>; _] =
        [&code, &stdin, &output, &files, &batch, &queue];
    for (name, make) in targets::SCALED.into_iter().zip(kinds) {
        let count = if matches!(name, "batch" | "queue") { 1 } else { 9 };
        suite.repeat(
            name,
            count,
            || await_rest(daemon),
            || {
                for scale in [1, 10] {
                    // Starts the high-water mark anew.
                    std::fs::write(format!("/proc/{}/clear_refs", daemon.pid()), "5")?;
                    make(scale)?()?;
                    let peak = host::memory(daemon.pid(), "VmHWM") >> 20;
                    println!("{name} x{scale}: the daemon's peak is {peak} MiB");
                }
                Ok(vec![("", make(10)?), ("a tenth", make(1)?)])
            },
        )?;
    }
    Ok(())
}

fn measure_cold_containers(suite: &mut Suite, setup: &Setup, mode: Mode) -> Result<()> {
    let print =
        |daemon: &Daemon| Ok(vec![("", fronts::socket(daemon.socket(), &snippets::print())?)]);
    let all_paused = [("EMBERD_POOL_THAWED", "0"), ("EMBERD_POOL_PAUSE_AFTER", "0.01")];
    let daemon = Server::new(setup, mode, &all_paused);
    let paused =
        || eventually("a paused pool", || daemon.pool().paused >= 4 && daemon.pool().ready == 0);
    suite.repeat("paused container", 20, paused, || print(&daemon))?;

    let never = if mode.has_engine() { Mode::DockerNever } else { Mode::EmbeddedNever };
    let daemon = Server::new(setup, never, &[]);
    suite.repeat("never, warm", 15, || await_rest(&daemon), || print(&daemon))?;
    suite.repeat("never, back to back", 40, || (), || print(&daemon))
}

/// `subject`, once the pool that it uses has filled.
fn settled(daemon: &Daemon, mut subject: Subject) -> Result<Subject> {
    subject()?;
    await_rest(daemon);
    Ok(subject)
}

fn await_rest(daemon: &Daemon) {
    emberd_bench::await_rest(daemon);
    sleep(APART);
}
