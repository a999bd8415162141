//! Making, pausing, resuming and ending sandboxes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use axum::Json;
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode, Uri};
use emberd_proto::api::{
    CreateSession, DescribeProfile, Failure, FailureKind, GetSession, ListCommands, ListSessions,
    MeasureSession, RemoveSession, SessionInfo, SessionOptions, SignalCommand, UpdateSession,
};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::access::session_id;
use super::description::{
    self, IDEMPOTENCY_KEY, METADATA, PAUSED_WITH, TEMPLATE, TIMES_OUT_WITH, USUAL_TIMEOUT,
    with_token,
};
use super::errors::unsupported;
use super::snapshots;
use crate::front::http::body::JsonBody;
use crate::front::http::compat::{cell, label, query};
use crate::front::http::error::Result;
use crate::front::http::requester::Requester;
use crate::front::json;
use crate::types::timestamp;

pub(super) const FIXED_NETWORK: &str = "a sandbox's network is that of its profile in the daemon's settings, and no request can change it";
/// The templates that clients ask for by themselves. They stand for the usual profile.
const USUAL_TEMPLATES: [&str; 2] = ["base", "code-interpreter-v1"];
/// The most that a session may be idle. A paused sandbox is kept for so long.
const RETENTION: Duration = Duration::from_hours(7 * 24);
/// Between the two measurements that give the share of the processors.
const CPU_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    mcp: Option<IgnoredAny>,
    iam: Option<IgnoredAny>,
    volume_mounts: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

/// Its other fields are about ports, which emberd does not publish.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Network {
    allow_out: Option<Vec<IgnoredAny>>,
    deny_out: Option<Vec<IgnoredAny>>,
    rules: Option<BTreeMap<String, Vec<IgnoredAny>>>,
    egress_proxy: Option<IgnoredAny>,
}

#[derive(Deserialize)]
pub(super) struct Change {
    timeout: Option<u64>,
    /// With `false`, only the files are kept across a pause.
    memory: Option<bool>,
}

#[derive(Deserialize)]
struct Period {
    start: Option<u64>,
    end: Option<u64>,
}

pub(super) async fn create(
    requester: Requester,
    headers: HeaderMap,
    JsonBody(new): JsonBody<NewSandbox>,
) -> Result<(StatusCode, Json<Value>)> {
    let is_profile = requester.service.settings().profiles.contains_key(&new.template);
    let mut profile =
        (is_profile || !USUAL_TEMPLATES.contains(&&*new.template)).then(|| new.template.clone());
    let mut snapshot = None;
    if !is_profile && profile.is_some() {
        snapshot = snapshots::find(&requester, &new.template).await?;
        profile = snapshot.as_ref().map(|it| it.profile.clone()).or(profile);
    }
    new.check_support(&requester, profile.clone()).await?;
    let mut options = new.into_options(profile)?;
    let mut earlier = None;
    if let Some(key) = headers.get("idempotency-key") {
        let mark = (IDEMPOTENCY_KEY.to_owned(), hex::encode(Sha256::digest(key)));
        let sessions = requester.api.ask(ListSessions::default()).await?.sessions;
        // One that has no idle timeout yet is still waiting for its sandbox, and may never get it.
        earlier =
            sessions.into_iter().find(|it| it.labels.contains(&mark) && !it.idle_timeout.is_zero());
        options.labels.push(mark);
    }
    let session = match (earlier, snapshot) {
        (Some(session), _) => session,
        (None, Some(snapshot)) => snapshots::start(&requester, snapshot, options).await?,
        (None, None) => requester.api.ask(CreateSession { id: None, options }).await?,
    };
    Ok((StatusCode::CREATED, Json(with_token(&session, &requester))))
}

impl NewSandbox {
    async fn check_support(&self, requester: &Requester, profile: Option<String>) -> Result<()> {
        if self.mcp.is_some() {
            return Err(unsupported(
                "Failed to start MCP gateway: it needs root, and E2B's template",
            ));
        }
        if self.iam.is_some() || has_any(self.volume_mounts.as_deref()) {
            return Err(unsupported("emberd has neither identity tokens nor volumes"));
        }
        let none = Network::default();
        let Network { allow_out, deny_out, rules, egress_proxy } =
            self.network.as_ref().unwrap_or(&none);
        let widens = has_any(allow_out.as_deref())
            || rules.as_ref().is_some_and(|rules| !rules.is_empty())
            || egress_proxy.is_some();
        let narrows = self.allow_internet_access == Some(false) || has_any(deny_out.as_deref());
        // A profile without a network already denies whatever is asked.
        if widens
            || narrows && !requester.api.ask(DescribeProfile { profile }).await?.network.is_empty()
        {
            return Err(Failure::new(FailureKind::Forbidden, FIXED_NETWORK).into());
        }
        Ok(())
    }

    fn into_options(self, profile: Option<String>) -> Result<SessionOptions, Failure> {
        let metadata = self.metadata.into_iter().flatten();
        let mut labels = vec![(TEMPLATE.into(), self.template)];
        labels.extend(metadata.map(|(key, value)| (format!("{METADATA}{key}"), value)));
        if self.auto_pause_memory == Some(false) {
            labels.push((TIMES_OUT_WITH.into(), "files".into()));
        }
        Ok(SessionOptions {
            profile,
            labels,
            idle_timeout: Some(RETENTION),
            lifetime: Some(Duration::from_secs(self.timeout.unwrap_or(USUAL_TIMEOUT))),
            memory_bytes: self.memory_mb.map(json::memory_bytes).transpose()?,
            env: self.env_vars.into_iter().flatten().collect(),
            suspend_at_end: self.auto_pause == Some(true),
            resume_on_use: self.auto_resume.is_some_and(|it| it.enabled),
            mount_home: true,
            ..SessionOptions::default()
        })
    }
}

fn has_any<T>(list: Option<&[T]>) -> bool {
    list.is_some_and(|list| !list.is_empty())
}

pub(super) async fn get(requester: Requester, Path(id): Path<String>) -> Result<Json<Value>> {
    let session = requester.api.ask(GetSession { id: session_id(&id) }).await?;
    Ok(Json(with_token(&session, &requester)))
}

pub(super) async fn kill(requester: Requester, Path(id): Path<String>) -> Result<StatusCode> {
    requester.api.ask(RemoveSession { id: session_id(&id), force: true }).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn set_timeout(
    requester: Requester,
    Path(id): Path<String>,
    JsonBody(Change { timeout, .. }): JsonBody<Change>,
) -> Result<StatusCode> {
    let seconds = timeout.ok_or_else(|| Failure::invalid("`timeout` is missing"))?;
    let lifetime = Some(Duration::from_secs(seconds));
    requester
        .api
        .ask(UpdateSession { id: session_id(&id), lifetime, ..UpdateSession::default() })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn pause(
    requester: Requester,
    Path(id): Path<String>,
    JsonBody(Change { memory, .. }): JsonBody<Change>,
) -> Result<StatusCode> {
    let (id, kept) = (session_id(&id), if memory == Some(false) { "files" } else { "memory" });
    if memory == Some(false)
        && requester.api.ask(GetSession { id: id.clone() }).await?.resume_on_use
    {
        return Err(
            Failure::invalid("a sandbox that resumes by itself has to keep its memory").into()
        );
    }
    let labels = vec![(PAUSED_WITH.into(), Some(kept.into()))];
    requester
        .api
        .ask(UpdateSession { id, suspended: Some(true), labels, ..UpdateSession::default() })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn connect(
    requester: Requester,
    Path(id): Path<String>,
    JsonBody(Change { timeout, memory }): JsonBody<Change>,
) -> Result<Json<Value>> {
    let id = session_id(&id);
    let before = requester.api.ask(GetSession { id: id.clone() }).await?;
    let resume = UpdateSession {
        id,
        lifetime: Some(Duration::from_secs(timeout.unwrap_or(USUAL_TIMEOUT))),
        only_extend: true,
        suspended: Some(false),
        labels: vec![(PAUSED_WITH.into(), None)],
    };
    let session = requester.api.ask(resume).await?;
    let paused_with = label(&before, PAUSED_WITH).or(label(&before, TIMES_OUT_WITH));
    if before.is_suspended && (memory == Some(false) || paused_with == Some("files")) {
        reboot(&requester, &session).await?;
    }
    Ok(Json(with_token(&session, &requester)))
}

/// Ends its commands and its interpreters, and keeps its files.
async fn reboot(requester: &Requester, SessionInfo { id, .. }: &SessionInfo) -> Result<()> {
    let api = &requester.api;
    let commands = api.ask(ListCommands { id: id.clone() }).await?.commands;
    for command in commands.into_iter().filter(|it| it.outcome.is_none()) {
        let kill = SignalCommand { id: id.clone(), command_id: command.command_id, signal: 9 };
        match api.ask(kill).await {
            Err(failure) if failure.errno.is_none() => return Err(failure.into()),
            // It may have ended meanwhile.
            _ => {}
        }
    }
    Ok(cell::restart(requester, id, None).await?)
}

/// emberd keeps no history, so the answer is the present measurement or none.
pub(super) async fn metrics(
    requester: Requester,
    Path(id): Path<String>,
    uri: Uri,
) -> Result<Json<Value>> {
    let (Period { start, end }, id) = (query(&uri)?, session_id(&id));
    let session = requester.api.ask(GetSession { id: id.clone() }).await?;
    let now = SystemTime::now();
    let unix = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    // The client's "now" is a moment earlier.
    if session.is_suspended
        || start > Some(unix)
        || end.is_some_and(|end| end.saturating_add(5) < unix)
    {
        return Ok(Json(json!([])));
    }
    let (earlier, began) =
        (requester.api.ask(MeasureSession { id: id.clone() }).await?, Instant::now());
    tokio::time::sleep(CPU_INTERVAL).await;
    let used = requester.api.ask(MeasureSession { id }).await?;
    let (cpus, disk_bytes) = description::size(&session, &requester.service.settings());
    let share = used.cpu.saturating_sub(earlier.cpu).div_duration_f64(began.elapsed() * cpus);
    Ok(Json(json!([{
        "timestamp": timestamp(now), "timestampUnix": unix,
        "cpuCount": cpus, "cpuUsedPct": (100.0 * share).min(100.0),
        "memTotal": session.memory_bytes, "memUsed": used.memory_bytes, "memCache": 0,
        "diskTotal": disk_bytes, "diskUsed": used.disk_bytes,
    }])))
}
