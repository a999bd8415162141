//! A session as E2B describes a sandbox, and the labels that hold what only E2B has.

use emberd_proto::api::SessionInfo;
use emberd_proto::units::MIB;
use serde_json::{Map, Value, json};

use super::access;
use crate::config::Settings;
use crate::front::http::compat::label;
use crate::front::http::requester::Requester;
use crate::types::timestamp;

/// Every sandbox has it, so it tells them from other sessions.
pub(super) const TEMPLATE: &str = "e2b.template";
/// Followed by the key.
pub(super) const METADATA: &str = "e2b.metadata.";
/// Followed by the context's id. Its value is the working directory.
pub(super) const CONTEXT: &str = "e2b.context.";
/// What a pause that the client has asked for keeps: `memory`, or only `files`.
pub(super) const PAUSED_WITH: &str = "e2b.paused_with";
/// The same, for a pause at the timeout.
pub(super) const TIMES_OUT_WITH: &str = "e2b.times_out_with";
/// The digest of the key that its creation had.
pub(super) const IDEMPOTENCY_KEY: &str = "e2b.idempotency_key";

/// In seconds.
pub(super) const USUAL_TIMEOUT: u64 = 300;
/// Clients choose their features by it.
const ENVD_VERSION: &str = "0.6.4";

/// The labels that start with `prefix`, without it.
pub(super) fn labelled<'a>(
    session: &'a SessionInfo,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a str, &'a str)> {
    session
        .labels
        .iter()
        .filter_map(move |(name, value)| Some((name.strip_prefix(prefix)?, &**value)))
}

pub(super) fn state(session: &SessionInfo) -> &'static str {
    if session.is_suspended && session.is_paused { "paused" } else { "running" }
}

/// Its processors, rounded up, and the bytes of its disk.
pub(super) fn size(session: &SessionInfo, settings: &Settings) -> (u32, u64) {
    let limits = settings.profiles.get(&session.profile).map_or(settings.limits, |it| it.limits);
    (limits.millicpus.div_ceil(1000), limits.disk_bytes)
}

pub(super) fn describe(session: &SessionInfo, settings: &Settings) -> Value {
    let (cpus, disk_bytes) = size(session, settings);
    let metadata: Map<_, _> =
        labelled(session, METADATA).map(|(key, value)| (key.into(), value.into())).collect();
    let idle_end = session.last_used.checked_add(session.idle_timeout);
    json!({
        "sandboxID": access::sandbox_id(&session.id),
        "templateID": label(session, TEMPLATE).unwrap_or(&session.profile),
        "alias": session.profile,
        "clientID": "emberd",
        "envdVersion": ENVD_VERSION,
        "state": state(session),
        "startedAt": timestamp(session.created_at),
        "endAt": timestamp(session.ends_at.or(idle_end).unwrap_or(session.last_used)),
        "expiresAt": idle_end.filter(|_| session.is_suspended).map(timestamp),
        "pausedRetentionSeconds": session.idle_timeout.as_secs(),
        "cpuCount": cpus,
        "memoryMB": session.memory_bytes / MIB,
        "diskSizeMB": disk_bytes / MIB,
        "metadata": metadata,
        "lifecycle": {
            "onTimeout": if session.suspend_at_end { "pause" } else { "kill" },
            "autoResume": session.resume_on_use,
        },
    })
}

/// The same, with what a client needs to use it.
pub(super) fn with_token(session: &SessionInfo, requester: &Requester) -> Value {
    let mut described = describe(session, &requester.service.settings());
    let token = access::token(&requester.caller, &session.id);
    described["envdAccessToken"] = token.clone().into();
    described["trafficAccessToken"] = token.into();
    described
}
