//! `emberd status`

use std::fmt::Write;
use std::process::ExitCode;

use anyhow::Result;
use emberd_proto::api::{DaemonStatus, PoolStatus};
use serde_json::{Map, Value, json};

use super::{connect, report, sessions, stdio};
use crate::config::{self, Sources};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(args: Args) -> Result<ExitCode> {
    let loaded = config::load(&Sources::default())?;
    let Some((_, status)) = connect::running(&loaded).await? else {
        report::note(connect::none_running(&loaded));
        return Ok(ExitCode::FAILURE);
    };
    let socket = loaded.settings.socket.to_string_lossy();
    let socket = loaded.settings.url.as_deref().unwrap_or(&socket);
    if args.json {
        stdio::print_json(&to_json(&status, socket))?;
    } else {
        stdio::print(to_text(&status, socket)?)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn counts(pool: &PoolStatus) -> [(&'static str, u32); 6] {
    [
        ("starting", pool.starting),
        ("ready", pool.ready),
        ("paused", pool.paused),
        ("busy", pool.busy),
        ("recycling", pool.recycling),
        ("queued", pool.queued),
    ]
}

fn to_text(status: &DaemonStatus, socket: &str) -> Result<String> {
    let DaemonStatus { version, pid, runtime, reuse, limits, python_version, .. } = status;
    let starter = if status.auto_started { "a client" } else { "`emberd serve`" };
    let mut text = String::new();
    writeln!(text, "daemon   emberd {version}, pid {pid}, started by {starter}")?;
    writeln!(text, "uptime   {}", sessions::clock(status.uptime))?;
    writeln!(text, "socket   {socket}")?;
    if let Some(address) = &status.http_address {
        writeln!(text, "{:9}{address}", if status.has_tls { "https" } else { "http" })?;
    }
    writeln!(text, "runtime  {runtime}\nreuse    {reuse}\nlimits   {limits}")?;
    if limits == "watchdog" {
        writeln!(
            text,
            "warning  a sandbox's memory has no hard limit; `emberd doctor` says how to get one"
        )?;
    }
    writeln!(text, "python   {python_version}")?;
    for pool in &status.pools {
        let counts = counts(pool).map(|(state, count)| format!("{count} {state}"));
        writeln!(text, "pool     {}: {}", pool.profile, counts.join(", "))?;
    }
    Ok(text)
}

fn to_json(status: &DaemonStatus, socket: &str) -> Value {
    let pool = |pool: &PoolStatus| {
        let mut fields = json!({"profile": pool.profile, "started_total": pool.started_total});
        for (state, count) in counts(pool) {
            fields[state] = count.into();
        }
        fields
    };
    let settings = status.settings.iter().map(|(key, value)| (key.clone(), value.as_str().into()));
    json!({
        "version": status.version,
        "pid": status.pid,
        "uptime_seconds": status.uptime.as_secs(),
        "auto_started": status.auto_started,
        "socket": socket,
        "http_address": status.http_address,
        "tls": status.has_tls,
        "runtime": status.runtime,
        "reuse": status.reuse,
        "limits": status.limits,
        "python_version": status.python_version,
        "pools": status.pools.iter().map(pool).collect::<Value>(),
        "settings": settings.collect::<Map<_, _>>(),
    })
}
