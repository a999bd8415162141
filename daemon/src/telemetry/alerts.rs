//! Suspicious activity: counted always, and announced at most once an interval.

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use emberd_proto::api::Limit;
use metrics::counter;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::outbox::Sink;
use super::post::Endpoint;
use super::{Ending, Record};
use crate::config::{AlertSettings, Secret};
use crate::tls::Trust;
use crate::types::timestamp;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum AlertKind {
    ForbiddenSyscall,
    DeniedHost,
    RepeatedLimits,
    FailedKeys,
}

/// One event, which may be too little for an alert.
pub(super) struct Suspicion {
    pub(super) kind: AlertKind,
    pub(super) detail: String,
    pub(super) caller: Option<Arc<str>>,
    pub(super) request_id: Option<String>,
}

pub(super) struct Alert {
    time: SystemTime,
    cause: Suspicion,
    text: String,
    /// The alerts like it that went unannounced since the last one.
    suppressed: u64,
}

pub(super) struct Alerts {
    settings: AlertSettings,
    /// Callers are the operator's names, so this is bounded.
    tallies: Mutex<HashMap<Subject, Tally>>,
}

type Subject = (AlertKind, Option<Arc<str>>);

#[derive(Default)]
struct Tally {
    since: Option<Instant>,
    events: u32,
    announced: Option<Instant>,
    suppressed: u64,
}

pub(super) struct Webhook(Endpoint);

impl AlertKind {
    const ALL: [Self; 4] =
        [Self::ForbiddenSyscall, Self::DeniedHost, Self::RepeatedLimits, Self::FailedKeys];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::ForbiddenSyscall => "forbidden_syscall",
            Self::DeniedHost => "denied_host",
            Self::RepeatedLimits => "repeated_limits",
            Self::FailedKeys => "failed_keys",
        }
    }
}

impl Suspicion {
    pub(super) fn all_in(record: &Record) -> impl Iterator<Item = Self> {
        let own = match &record.ending {
            // Using all of one's share of the processors is no fault.
            Ending::Ran { limits_hit, .. } => limits_hit
                .iter()
                .find(|&&limit| limit != Limit::Cpu)
                .map(|limit| (AlertKind::RepeatedLimits, limit.name().to_owned())),
            Ending::Failed { code: "unauthorized", .. } => {
                record.peer.map(|peer| (AlertKind::FailedKeys, peer.to_string()))
            }
            _ => None,
        };
        let incidents = record.incidents.iter().map(|it| (it.kind, it.detail.clone()));
        incidents.chain(own).map(|(kind, detail)| {
            let (caller, request_id) = (record.caller.clone(), Some(record.id.clone()));
            Self { kind, detail, caller, request_id }
        })
    }
}

impl Alerts {
    pub(super) fn new(settings: &AlertSettings) -> Self {
        for kind in AlertKind::ALL {
            counter!("emberd_alerts_total", "kind" => kind.name()).increment(0);
        }
        Self { settings: settings.clone(), tallies: Mutex::default() }
    }

    /// Counts and logs what `cause` amounts to. Returns the alert, where one is to be announced.
    pub(super) fn weigh(&self, cause: Suspicion) -> Option<Alert> {
        let suppressed = self.tally(&cause, Instant::now())?;
        let (Suspicion { kind, detail, caller, request_id }, count) = (&cause, self.needs(&cause));
        let within = format!("within {} s", self.settings.interval.as_secs_f64());
        let text = match kind {
            AlertKind::ForbiddenSyscall => format!("a sandbox tried the system call {detail}"),
            AlertKind::DeniedHost => format!("a sandbox was denied a host: {detail}"),
            AlertKind::RepeatedLimits => {
                format!("{count} requests met a limit {within}, the last on {detail}")
            }
            AlertKind::FailedKeys => {
                format!("{count} requests had no valid key {within}, the last from {detail}")
            }
        };
        let (alert, caller) = (kind.name(), caller.as_deref());
        tracing::warn!(alert, caller, request_id, suppressed, "{text}");
        Some(Alert { time: SystemTime::now(), cause, text, suppressed })
    }

    /// The events that make an alert. With 0, none do.
    fn needs(&self, cause: &Suspicion) -> u32 {
        match cause.kind {
            AlertKind::ForbiddenSyscall | AlertKind::DeniedHost => 1,
            AlertKind::RepeatedLimits => self.settings.limit_hits,
            AlertKind::FailedKeys => self.settings.failed_keys,
        }
    }

    /// Where an alert is due, how many before it were suppressed.
    fn tally(&self, cause: &Suspicion, now: Instant) -> Option<u64> {
        let is_past = |time: Option<Instant>| {
            time.is_none_or(|time| now.duration_since(time) >= self.settings.interval)
        };
        let mut tallies = self.tallies.lock();
        let tally = tallies.entry((cause.kind, cause.caller.clone())).or_default();
        if is_past(tally.since) {
            (tally.since, tally.events) = (Some(now), 0);
        }
        tally.events = tally.events.saturating_add(1);
        if tally.events != self.needs(cause) {
            return None;
        }
        tally.since = None;
        counter!("emberd_alerts_total", "kind" => cause.kind.name()).increment(1);
        if !is_past(tally.announced) {
            tally.suppressed += 1;
            return None;
        }
        tally.announced = Some(now);
        Some(take(&mut tally.suppressed))
    }
}

impl Alert {
    pub(super) fn fields(&self) -> Value {
        let Suspicion { kind, caller, request_id, .. } = &self.cause;
        json!({
            "alert": kind.name(), "text": self.text, "caller": caller.as_deref(),
            "request_id": request_id, "suppressed": self.suppressed,
        })
    }
}

impl Webhook {
    pub(super) const WEIGHT: usize = 4096;

    pub(super) fn new(url: &Secret, trust: &Trust) -> anyhow::Result<Self> {
        Endpoint::new(url.expose().into(), trust).map(Self)
    }
}

impl Sink for Webhook {
    type Item = Alert;
    const NAME: &str = "webhook";
    const CAPACITY: usize = 256 * Self::WEIGHT;
    const BATCH: usize = 1;
    const TRIES: u32 = 3;

    fn deliver(&mut self, alerts: &[Alert], _lost: u64) -> anyhow::Result<()> {
        alerts.iter().try_for_each(|alert| {
            let mut body = alert.fields();
            body["version"] = 1.into();
            body["time"] = timestamp(alert.time).into();
            self.0.post(&body)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// What each event, at its second and from its caller, leads to.
    fn tallied(kind: AlertKind, events: &[(u64, &str)]) -> Vec<Option<u64>> {
        let interval = Duration::from_mins(1);
        let settings = AlertSettings { webhook: None, interval, limit_hits: 3, failed_keys: 0 };
        let (alerts, start) = (Alerts::new(&settings), Instant::now());
        let tally = |&(second, caller): &(u64, &str)| {
            let caller = Some(caller.into());
            let cause = Suspicion { kind, detail: String::new(), caller, request_id: None };
            alerts.tally(&cause, start + Duration::from_secs(second))
        };
        events.iter().map(tally).collect()
    }

    #[test]
    fn each_caller_gets_one_announcement_an_interval_which_counts_the_rest() {
        let events = [(0, "a"), (1, "a"), (2, "b"), (59, "a"), (60, "a"), (200, "a")];
        let expected = [Some(0), None, Some(0), None, Some(2), Some(0)];
        assert_eq!(tallied(AlertKind::DeniedHost, &events), expected);
    }

    #[test]
    fn repeats_count_only_within_an_interval_and_zero_turns_them_off() {
        let events = [0, 1, 61, 62, 63].map(|second| (second, "a"));
        assert_eq!(tallied(AlertKind::RepeatedLimits, &events), [None, None, None, None, Some(0)]);
        assert_eq!(tallied(AlertKind::FailedKeys, &events), [None; 5]);
    }
}
