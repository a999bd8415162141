//! A long mix of runs, after which the daemon must hold no more than it did early on.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use emberd_bench::Setup;
use emberd_bench::fronts::{Connection, Session};
use emberd_proto::session::State;
use emberd_proto::units::MIB;
use emberd_proto::{Script, Status};
use emberd_testkit::{Daemon, Mode, engine, eventually, host};
use serde_json::{Value, json};

use crate::machine;

const ROUNDS: usize = 10;
const CLIENTS: usize = 4;
/// What the allocator may keep of a peak.
const MEMORY_SLACK: u64 = 4 * MIB;

type Holdings = BTreeMap<&'static str, u64>;

/// What was held after each tenth of the runs, and whether that stayed flat.
pub(crate) fn measure(setup: &Setup, mode: Mode, count: usize) -> Result<(Value, bool)> {
    // The pools go back to their size whenever they are looked at.
    let (daemon, _) = setup.serve(mode, &[("EMBERD_POOL_SHRINK_AFTER", "2")])?;
    let (started, mut rounds) = (Instant::now(), Vec::new());
    for _ in 0..ROUNDS {
        let client = || (0..count.div_ceil(ROUNDS * CLIENTS)).try_for_each(|n| request(&daemon, n));
        thread::scope(|scope| {
            let clients: Vec<_> = (0..CLIENTS).map(|_| scope.spawn(client)).collect();
            clients.into_iter().try_for_each(|client| client.join().expect("a client panicked"))
        })?;
        rounds.push(holdings(&daemon)?);
    }
    let (early, last) = (&rounds[1], &rounds[ROUNDS - 1]);
    let slack = |what: &str| if what.ends_with("bytes") { MEMORY_SLACK } else { 0 };
    let is_flat = last.iter().all(|(what, &held)| held <= early[what] + slack(what));
    let seconds = started.elapsed().as_secs();
    let runtime = mode.runtime();
    Ok((json!({"runtime": runtime, "runs": count, "seconds": seconds, "held": rounds}), is_flat))
}

/// Each on a connection of its own. The kinds that cost a container or much time are rare.
fn request(daemon: &Daemon, number: usize) -> Result<()> {
    let mut connection = Connection::open(daemon.socket())?;
    let (script, expected) = match (number % 1000, number % 10) {
        (1, _) => (Script::new("x = b'x' * (100 << 20)").memory_mb(32), Status::MemoryLimit),
        (2 | 502, _) => {
            (Script::new("while 1: pass").timeout(Duration::from_millis(20)), Status::Timeout)
        }
        (3 | 503, _) => {
            let session = Session::new(true);
            connection.cell(&session, "x = 1", State::Kept)?;
            connection.cell(&session, "import os; os.abort()", State::RolledBack)?;
            return connection.remove(&session);
        }
        (_, 4) => (Script::new("1 / 0"), Status::Error),
        (_, 5) => (Script::new("import os; os.abort()"), Status::Killed),
        (_, 6) => {
            (Script::new("open('b', 'w').write(open('a').read())").file("a", "x"), Status::Ok)
        }
        (_, 7) => (Script::new("print(input())").stdin("x".repeat(50_000)), Status::Ok),
        (_, 8) => (Script::new("import os, time; os.fork() or time.sleep(9)"), Status::Ok),
        _ => (Script::new("print(1 + 1)"), Status::Ok),
    };
    let status = connection.status_of(script)?;
    ensure!(status == expected, "run {number} was {status:?}, not {expected:?}");
    Ok(())
}

fn holdings(daemon: &Daemon) -> Result<Holdings> {
    let containers = || {
        let pools = daemon.status().pools;
        let is_at_rest = pools.iter().all(|it| it.starting + it.busy + it.recycling == 0);
        is_at_rest.then(|| pools.iter().map(|it| u64::from(it.ready + it.paused)).sum::<u64>())
    };
    thread::sleep(Duration::from_secs(4));
    eventually("the pools are at rest", || containers().is_some());
    let in_pools = containers().unwrap_or_default();
    let pid = daemon.pid();
    let in_engine = if daemon.mode.has_engine() { daemon.containers().len() } else { 0 };
    // Until the daemon has closed the connections that asked, they would be counted.
    thread::sleep(Duration::from_millis(500));
    let members = processes(daemon)?;
    let descriptors = members.iter().map(|&member| machine::descriptors(member));
    Ok(BTreeMap::from([
        ("daemon_bytes", host::memory(pid, "VmRSS")),
        ("descriptors", machine::descriptors(pid)?),
        ("mounts", machine::mounts(pid)?),
        ("cgroups", machine::cgroups(Path::new("/sys/fs/cgroup"))?),
        ("processes", members.len() as u64),
        ("container_bytes", members.iter().map(|&it| host::memory(it, "RssAnon")).sum()),
        ("container_descriptors", descriptors.sum::<Result<_>>()?),
        ("containers", in_pools.max(in_engine as u64)),
    ]))
}

/// The daemon's children, and everything in its containers.
fn processes(daemon: &Daemon) -> Result<Vec<u32>> {
    let mut all = host::descendants(daemon.pid());
    let in_engine = daemon.mode.has_engine().then(|| daemon.containers());
    for container in in_engine.into_iter().flatten() {
        let inspected = engine::docker(["inspect", "--format={{.State.Pid}}", &container.id]);
        let agent = inspected.ok().trim().parse()?;
        all.push(agent);
        all.extend(host::descendants(agent));
    }
    Ok(all)
}
