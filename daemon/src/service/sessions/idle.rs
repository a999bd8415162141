//! The task that pauses an idle or suspended session, expires it, and gives its container back.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until};

use super::session::{End, Session, SessionSandbox};
use crate::sandbox::Taint;
use crate::telemetry;
use crate::types::milliseconds;

/// Cells that come closer together than this never pay for waking.
const PAUSE_AFTER: Duration = Duration::from_secs(1);
/// The longest idle timeout of a session without a tether.
pub(super) const LONGEST_IDLE: Duration = Duration::from_hours(7 * 24);
/// How often a suspended session is checked for requests that have yet to leave.
const LEAVING_CHECK: Duration = Duration::from_millis(10);
/// How long requests may go on using a session that has ended, before its sandbox is destroyed.
const LEAVING_TIME: Duration = Duration::from_secs(3);

pub(super) async fn watch(session: Arc<Session>, sandbox: Arc<SessionSandbox>) {
    tokio::select! {
        biased;
        () = session.handed_over.cancelled() => return,
        () = session.ended() => {}
        () = session.tether.cancelled() => session.end(End::Untethered),
        () = sandbox.handle().died() => session.end(End::Failed("its container died".into())),
        () = idle(&session, &sandbox) => {}
    }
    session.remove_record();
    session.interrupt();
    sandbox.permit.lock().take();
    sandbox.released.cancel();
    session.slot.lock().await.take();
    give_back(&session, sandbox).await;
    note_totals(&session);
}

pub(super) fn note_totals(session: &Session) {
    let Some(id) = &session.id else { return };
    let (info, state) = (session.info(), session.state.lock());
    let fields = json!({
        "session_id": id, "caller": &*session.owner.name(), "profile": info.profile,
        "reason": info.ended, "cells": info.execution_count, "wall_ms": milliseconds(state.wall),
        "cpu_ms": milliseconds(info.cpu), "peak_memory_bytes": state.peak_memory_bytes,
    });
    telemetry::note("session_end", fields);
}

/// Completes when the session has ended for being idle too long, or with its lifetime.
async fn idle(session: &Session, sandbox: &SessionSandbox) {
    let mut look_again = Instant::now() + PAUSE_AFTER.min(sandbox.idle_timeout);
    loop {
        let end = session.time_left().map(|left| Instant::now() + left);
        tokio::select! {
            () = sleep_until(end.map_or(look_again, |end| end.min(look_again))) => {}
            () = session.woken.notified() => {}
        }
        match session.time_left() {
            Some(Duration::ZERO) if session.options.suspend_at_end => session.suspend(),
            Some(Duration::ZERO) => return session.end(End::LifetimeOver),
            _ => {}
        }
        // A request raises `users` before it takes this lock. So either we see it and leave the
        // sandbox alone, or it comes after us and finds the sandbox paused.
        let _slot = session.slot.lock().await;
        let (idle_for, is_paused, is_suspended, is_in_use) = {
            let state = session.state.lock();
            let idle_for =
                if state.users == 0 { state.last_used.elapsed() } else { Duration::ZERO };
            (idle_for, state.info.is_paused, state.info.is_suspended, state.users > 0)
        };
        if idle_for >= sandbox.idle_timeout {
            return session.end(End::Idle(sandbox.idle_timeout));
        }
        if is_suspended && is_in_use && !is_paused {
            // Freezing under a request would look like a failure of the agent.
            session.interrupt();
            look_again = Instant::now() + LEAVING_CHECK;
            continue;
        }
        let is_due = !is_paused && (is_suspended || idle_for >= PAUSE_AFTER);
        if is_due && !is_suspended && sandbox.handle().is_at_work(sandbox.memory_bytes).await {
            look_again =
                Instant::now() + PAUSE_AFTER.min(sandbox.idle_timeout.saturating_sub(idle_for));
            continue;
        }
        let should_be_paused = is_paused || is_due;
        if should_be_paused && !is_paused {
            session.save(sandbox);
            session.state.lock().info.is_paused = true;
            if let Err(failure) = sandbox.handle().set_paused(true).await {
                return session.end(End::Failed(failure.message));
            }
        }
        let next = if should_be_paused { Duration::MAX } else { PAUSE_AFTER };
        let wait = next.min(sandbox.idle_timeout).saturating_sub(idle_for);
        look_again = Instant::now() + wait.min(LONGEST_IDLE);
    }
}

/// Drops the lease once no request is using it. One that lingers has the sandbox destroyed.
async fn give_back(session: &Session, mut shared: Arc<SessionSandbox>) {
    let deadline = Instant::now() + LEAVING_TIME;
    let sandbox = loop {
        match Arc::try_unwrap(shared) {
            Ok(sandbox) => break sandbox,
            Err(in_use) if Instant::now() > deadline => return in_use.handle().destroy().await,
            Err(in_use) => shared = in_use,
        }
        sleep(Duration::from_millis(5)).await;
    };
    let handle = sandbox.handle();
    if matches!(session.ending(), Some(End::Failed(_))) {
        handle.add_taint(Taint::Unfinished);
    }
    if handle.taint() == Some(Taint::Paused) {
        // A failure leaves the taint in place.
        let _ = handle.set_paused(false).await;
    }
}
