//! What the daemon tells its operator, as `docs/operations.md` describes it.
//!
//! Each request ends in one `record`, which feeds the `metrics`, the `alerts`, the `audit` log and
//! the `traces`. A request only counts and queues: formatting and every write happen on
//! the thread of an `outbox`. Like the `log`, all of this belongs to the process.

mod alerts;
mod audit;
mod escape;
mod incident;
mod journal;
mod log;
pub mod metrics;
mod outbox;
mod post;
mod record;
mod traces;

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use emberd_proto::api::Failure;
use serde_json::{Value, json};

pub use self::alerts::AlertKind;
use self::alerts::{Alerts, Suspicion, Webhook};
use self::audit::{Audit, Entry};
pub use self::escape::{escape, excerpt};
pub use self::incident::{Incident, Incidents};
pub use self::log::{Guard, init};
use self::outbox::Outbox;
pub use self::record::{Code, Ending, Front, Peer, Record};
pub use self::traces::TraceParent;
use self::traces::Traces;
use crate::config::{AuditMode, AuditSettings, Settings};

static TELEMETRY: OnceLock<Telemetry> = OnceLock::new();

struct Telemetry {
    audit: Option<Outbox<Audit>>,
    audit_settings: AuditSettings,
    traces: Option<Outbox<Traces>>,
    webhook: Option<Outbox<Webhook>>,
    alerts: Alerts,
}

/// Delivers what is still queued when it is dropped.
#[must_use = "the last records are lost unless this is dropped at exit"]
pub struct TelemetryGuard(&'static Telemetry);

/// Starts everything but the log. A process does so once, before it makes a pool.
pub fn watch(settings: &Settings) -> Result<TelemetryGuard> {
    let (audit, alerts, traces) = (&settings.audit, &settings.alerts, &settings.traces);
    ensure!(TELEMETRY.get().is_none(), "this process has a daemon already");
    metrics::install()?;
    let log = (audit.mode != AuditMode::Off).then(|| Audit::open(audit)).transpose()?;
    let traces =
        traces.endpoint.as_ref().map(|url| Traces::new(url, &settings.trust)).transpose()?;
    let webhook =
        alerts.webhook.as_ref().map(|url| Webhook::new(url, &settings.trust)).transpose()?;
    let watch = TELEMETRY.get_or_init(|| Telemetry {
        audit: log.map(Outbox::start),
        audit_settings: audit.clone(),
        traces: traces.map(Outbox::start),
        webhook: webhook.map(Outbox::start),
        alerts: Alerts::new(alerts),
    });
    note("start", json!({"emberd": env!("CARGO_PKG_VERSION")}));
    Ok(TelemetryGuard(watch))
}

impl Drop for TelemetryGuard {
    fn drop(&mut self) {
        note("stop", json!({}));
        let Telemetry { audit, traces, webhook, .. } = self.0;
        std::thread::scope(|scope| {
            scope.spawn(|| traces.as_ref().map(Outbox::close));
            scope.spawn(|| webhook.as_ref().map(Outbox::close));
            audit.as_ref().map(Outbox::close);
        });
    }
}

/// Takes the record of a request that has ended.
pub fn record(record: Record) {
    let Some(watch) = TELEMETRY.get() else { return };
    metrics::count(&record);
    let record = Arc::new(record);
    if let Some(audit) = &watch.audit {
        audit.push(Entry::Request(record.clone()), record.weight());
    }
    if let Some(traces) = &watch.traces {
        traces.push(record.clone(), record.weight());
    }
    for suspicion in Suspicion::all_in(&record) {
        watch.suspect(suspicion);
    }
}

/// Puts something that is no request into the audit log. `fields` is an object.
pub fn note(event: &'static str, fields: Value) {
    /// More than any event's fields take.
    const WEIGHT: usize = 4096;
    if let Some(audit) = TELEMETRY.get().and_then(|watch| watch.audit.as_ref()) {
        audit.push(Entry::Event(SystemTime::now(), event, fields), WEIGHT);
    }
}

/// Fails where the audit log is required, and could not take the record of more work.
pub fn check_audit() -> Result<(), Failure> {
    let required = TELEMETRY.get().filter(|watch| watch.audit_settings.mode == AuditMode::Required);
    if required.and_then(|watch| watch.audit.as_ref()).is_some_and(Outbox::is_in_trouble) {
        return Err(Failure::unavailable("the audit log is required, and cannot be written")
            .with_hint("the daemon's log says why"));
    }
    Ok(())
}

impl Telemetry {
    fn suspect(&self, suspicion: Suspicion) {
        let Some(alert) = self.alerts.weigh(suspicion) else { return };
        note("alert", alert.fields());
        if let Some(webhook) = &self.webhook {
            webhook.push(alert, Webhook::WEIGHT);
        }
    }
}
