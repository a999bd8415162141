//! What a client can change about a session as a whole: its labels, its lifetime, and whether it is
//! suspended. [`super::idle`] acts on the last two.

use std::time::{Duration, SystemTime};

use emberd_proto::api::{Failure, FailureKind, SessionInfo, UpdateSession};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::idle::LONGEST_IDLE;
use super::session::{Session, SessionState};
use crate::sandbox::cancelled;

/// For all of a session's names and values.
const MAX_LABEL_BYTES: usize = 16 << 10;
const MAX_LABELS: usize = 256;
const FREEZE_CHECK: Duration = Duration::from_millis(2);

pub(super) fn check_labels(labels: &[(String, String)]) -> Result<(), Failure> {
    let bytes: usize = labels.iter().map(|(name, value)| name.len() + value.len()).sum();
    (labels.len() <= MAX_LABELS && bytes <= MAX_LABEL_BYTES)
        .then_some(())
        .ok_or_else(too_many_labels)
}

fn too_many_labels() -> Failure {
    let message = format!("a session may have up to {MAX_LABELS} labels, of 16 KiB in all");
    Failure::new(FailureKind::TooLarge, message)
}

pub(super) fn check_lifetime(lifetime: Option<Duration>) -> Result<(), Failure> {
    if lifetime <= Some(LONGEST_IDLE) {
        return Ok(());
    }
    Err(Failure::invalid(format!(
        "a session's lifetime may be at most {} s",
        LONGEST_IDLE.as_secs()
    )))
}

impl Session {
    /// A session that is to be suspended is frozen by the time that this returns.
    pub(in crate::service) async fn update(
        &self,
        update: UpdateSession,
        cancel: &CancellationToken,
    ) -> Result<SessionInfo, Failure> {
        check_lifetime(update.lifetime)?;
        if update.labels.len() > MAX_LABELS {
            return Err(too_many_labels());
        }
        let is_to_freeze = update.suspended == Some(true);
        self.apply(update)?;
        self.woken.notify_one();
        if let Some(sandbox) = self.stored_sandbox().await {
            self.save(&sandbox);
        }
        loop {
            // Nothing is being frozen or thawed while this is held.
            let slot = self.slot.lock().await;
            let info = self.info();
            drop(slot);
            if info.ended.is_some() {
                return Err(self.ended_failure());
            } else if is_to_freeze && !info.is_suspended {
                return Err(Failure::new(
                    FailureKind::Busy,
                    "another request has resumed the session",
                ));
            } else if !is_to_freeze || info.is_paused {
                return Ok(info);
            }
            let waited = cancel.run_until_cancelled(tokio::time::sleep(FREEZE_CHECK)).await;
            waited.ok_or_else(cancelled)?;
        }
    }

    fn apply(&self, update: UpdateSession) -> Result<(), Failure> {
        let SessionState { info, last_used, .. } = &mut *self.state.lock();
        if info.is_suspended && update.suspended == Some(true) {
            return Err(suspended());
        }
        let mut labels = info.labels.clone();
        for (name, value) in update.labels {
            labels.retain(|(known, _)| *known != name);
            labels.extend(value.map(|value| (name, value)));
            check_labels(&labels)?;
        }
        (info.labels, info.last_used, *last_used) = (labels, SystemTime::now(), Instant::now());
        if let Some(lifetime) = update.lifetime {
            let kept = info.ends_at.filter(|_| update.only_extend && !info.is_suspended);
            info.ends_at = kept.max(Some(SystemTime::now() + lifetime));
        }
        match update.suspended {
            Some(true) => info.is_suspended = true,
            Some(false) if update.lifetime.is_none() => self.resume(info),
            Some(false) => info.is_suspended = false,
            None => {}
        }
        self.is_suspended.send_replace(info.is_suspended);
        Ok(())
    }

    /// Fails for a suspended session, unless using it resumes it.
    pub(super) fn check_not_suspended(&self) -> Result<(), Failure> {
        let info = &mut self.state.lock().info;
        if info.is_suspended && info.resume_on_use {
            self.resume(info);
            self.woken.notify_one();
        }
        if info.is_suspended { Err(suspended()) } else { Ok(()) }
    }

    /// With its first lifetime, since the last one may have run out meanwhile.
    fn resume(&self, info: &mut SessionInfo) {
        if std::mem::take(&mut info.is_suspended) {
            let renewed = self.options.lifetime.map(|lifetime| SystemTime::now() + lifetime);
            info.ends_at = renewed.or(info.ends_at.filter(|&end| end > SystemTime::now()));
            self.is_suspended.send_replace(false);
        }
    }

    /// Completes once it is suspended, with the failure for the requests that it was serving.
    pub(super) async fn suspended(&self) -> Failure {
        let _ = self.is_suspended.subscribe().wait_for(|&is_suspended| is_suspended).await;
        suspended()
    }

    /// How much of its lifetime is left. A suspended session has none that could run out.
    pub(super) fn time_left(&self) -> Option<Duration> {
        let info = &self.state.lock().info;
        let end = info.ends_at.filter(|_| !info.is_suspended)?;
        Some(end.duration_since(SystemTime::now()).unwrap_or_default())
    }

    pub(super) fn suspend(&self) {
        // One that is suspended already stays so.
        let _ = self.apply(UpdateSession { suspended: Some(true), ..UpdateSession::default() });
    }
}

fn suspended() -> Failure {
    let failure = Failure::new(FailureKind::Conflict, "the session is suspended");
    Failure { errno: Some("EHOSTDOWN".into()), ..failure }
}
