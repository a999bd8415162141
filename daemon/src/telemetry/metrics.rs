//! Prometheus metrics. Every label's value is the operator's or emberd's own, never a user's.

use std::fs;
use std::sync::OnceLock;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use metrics::{Label, counter, describe_counter, describe_gauge, describe_histogram};
use metrics::{gauge, histogram};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use rustix::process::{Resource, getrlimit};

use super::{Ending, Record};

const SECONDS: [f64; 18] = [
    0.000_25, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
    30.0, 120.0, 600.0,
];

const COUNTERS: &[(&str, &str)] = &[
    ("emberd_requests_total", "Requests, by front and operation."),
    ("emberd_failures_total", "Requests that were refused, or failed by emberd's fault."),
    ("emberd_runs_total", "Runs and cells, by how their code ended."),
    ("emberd_limit_hits_total", "Limits that runs and cells met."),
    ("emberd_alerts_total", "Alerts, announced or not."),
    ("emberd_egress_total", "Connections that sandboxes asked the proxy for."),
    ("emberd_request_memory_waits_total", "Large requests that waited for memory."),
    ("emberd_environment_builds_total", "Builds of environments."),
    ("emberd_reloads_total", "Reloads of the settings."),
    ("emberd_sink_lost_total", "Audit records, spans' records and webhook calls that were lost."),
    ("emberd_pool_started_total", "Containers started."),
    ("emberd_pool_failed_starts_total", "Containers that did not start."),
    ("emberd_pool_destroyed_total", "Containers destroyed, by reason."),
    ("emberd_pool_refused_total", "Requests that a pool refused."),
];

const GAUGES: &[(&str, &str)] = &[
    ("emberd_info", "The version, runtime and reuse, as labels."),
    ("emberd_sandboxes", "Live runs and sessions."),
    ("emberd_max_sandboxes", "The setting max_sandboxes."),
    ("emberd_sessions", "Live sessions."),
    ("emberd_queued", "Requests that wait for a core, a sandbox or a container."),
    ("emberd_engine_up", "Whether the container engine answers, where there is one."),
    ("emberd_reload_failed", "Whether the last reload was refused."),
    ("emberd_sink_failing", "Whether the last delivery to a sink failed."),
    ("emberd_pool_containers", "Containers, by state."),
    ("emberd_pool_queued", "Requests that wait for a container."),
    ("process_start_time_seconds", "When the daemon started, in Unix time."),
    ("process_resident_memory_bytes", "The daemon's own memory."),
    ("process_open_fds", "The daemon's open descriptors."),
    ("process_max_fds", "The limit on them."),
];

const HISTOGRAMS: &[(&str, &str)] = &[
    ("emberd_run_seconds", "The wall-clock time of a run's or a cell's code."),
    ("emberd_run_queue_seconds", "The time from a request's arrival to the start of its code."),
    ("emberd_run_cpu_seconds", "The CPU time of a run or a cell."),
    ("emberd_run_peak_memory_bytes", "The peak memory of a run or a cell."),
    ("emberd_pool_wait_seconds", "The wait for a container."),
    ("emberd_pool_call_seconds", "The time to start, pause, thaw or recycle a container."),
];

static HANDLE: OnceLock<PrometheusHandle> = OnceLock::new();

pub(super) fn install() -> Result<()> {
    let bytes: Vec<f64> = (20..=34).step_by(2).map(|power| 2_f64.powi(power)).collect();
    let builder = PrometheusBuilder::new().set_buckets(&SECONDS)?;
    let builder = builder.set_buckets_for_metric(Matcher::Suffix("_bytes".into()), &bytes)?;
    let handle = builder.install_recorder()?;
    HANDLE.get_or_init(|| handle);
    for &(name, help) in COUNTERS {
        describe_counter!(name, help);
    }
    for &(name, help) in GAUGES {
        describe_gauge!(name, help);
    }
    for &(name, help) in HISTOGRAMS {
        describe_histogram!(name, help);
    }
    // A rate misses the first event of a series that does not exist until then.
    for kind in ["busy", "internal", "unavailable"] {
        counter!("emberd_failures_total", "kind" => kind).increment(0);
    }
    gauge!("emberd_reload_failed").set(0);
    gauge!("process_start_time_seconds").set(SystemTime::now().duration_since(UNIX_EPOCH)?);
    Ok(())
}

pub(super) fn count(record: &Record) {
    let (front, operation) = (record.front.name(), record.operation);
    counter!("emberd_requests_total", "front" => front, "operation" => operation).increment(1);
    match &record.ending {
        Ending::Ran { status, usage, limits_hit, .. } => {
            // A cell that has no profile here ran on another replica, which counts it.
            let Some(profile) = record.profile.clone() else { return };
            let profile = [Label::new("profile", profile)];
            let with = |key: &'static str, value: &'static str| {
                vec![profile[0].clone(), Label::new(key, value)]
            };
            counter!("emberd_runs_total", with("status", status.name())).increment(1);
            for limit in limits_hit {
                counter!("emberd_limit_hits_total", with("limit", limit.name())).increment(1);
            }
            histogram!("emberd_run_seconds", profile.iter()).record(usage.wall);
            histogram!("emberd_run_queue_seconds", profile.iter()).record(usage.queue);
            histogram!("emberd_run_cpu_seconds", profile.iter()).record(usage.cpu);
            let peak = figure(usage.peak_memory_bytes);
            histogram!("emberd_run_peak_memory_bytes", profile.iter()).record(peak);
        }
        Ending::Failed { code, .. } => {
            counter!("emberd_failures_total", "kind" => *code).increment(1);
        }
        Ending::Done | Ending::Abandoned => {}
    }
}

/// Folds samples into their buckets. Where nobody scrapes, they would otherwise pile up.
pub fn tidy() {
    HANDLE.get().inspect(|handle| handle.run_upkeep());
}

/// Every metric, in Prometheus's text format.
pub fn render() -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    let resident = resident.and_then(|kibibytes| kibibytes.trim().parse::<u64>().ok());
    let open = fs::read_dir(crate::platform::OWN_DESCRIPTORS).map(|entries| entries.count() as u64);
    for (name, value) in [
        ("process_resident_memory_bytes", resident.map(|kibibytes| kibibytes << 10)),
        ("process_open_fds", open.ok()),
        ("process_max_fds", getrlimit(Resource::Nofile).current),
    ] {
        value.inspect(|&value| gauge!(name).set(figure(value)));
    }
    HANDLE.get().map(PrometheusHandle::render).unwrap_or_default()
}

#[expect(clippy::cast_precision_loss, reason = "a metric need not be exact past 2^53")]
pub fn figure(count: u64) -> f64 {
    count as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names() -> impl Iterator<Item = &'static str> {
        COUNTERS.iter().chain(GAUGES).chain(HISTOGRAMS).map(|(name, _)| *name)
    }

    #[test]
    fn the_manual_has_a_row_for_every_metric() {
        let manual = include_str!("../../../docs/operations.md");
        for name in names() {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }

    #[test]
    fn the_rules_and_the_dashboard_use_only_metrics_that_exist() {
        let rules = include_str!("../../../deploy/prometheus/rules.yml");
        for text in [rules, include_str!("../../../deploy/grafana/emberd.json")] {
            let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
            for word in words.filter(|it| it.starts_with("emberd_") || it.starts_with("process_")) {
                let series = ["_bucket", "_sum", "_count"].map(|end| word.strip_suffix(end));
                let is_known = names().any(|name| name == word || series.contains(&Some(name)));
                assert!(is_known, "{word}");
            }
        }
    }
}
