//! The task that pauses an idle session, expires it, and gives its container back.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until};

use super::session::{End, Session, Tenancy};
use crate::json::milliseconds;
use crate::telemetry;

/// Cells that come closer together than this never pay for waking.
const PAUSE_AFTER: Duration = Duration::from_secs(1);
/// The longest idle timeout of a session without a tether.
pub(super) const LONGEST_IDLE: Duration = Duration::from_hours(7 * 24);
/// How long visitors of a session that has ended have to notice.
const LEAVING_TIME: Duration = Duration::from_secs(3);

pub(super) async fn keep(session: Arc<Session>, tenancy: Arc<Tenancy>) {
    tokio::select! {
        () = session.ended() => {}
        () = session.tether.cancelled() => session.end(End::Untethered),
        () = tenancy.container.died() => session.end(End::Failed("its container died".into())),
        () = idle(&session, &tenancy) => {}
    }
    session.interrupt();
    tenancy.seat.lock().take();
    tenancy.vacated.cancel();
    session.home.lock().await.take();
    give_back(&session, tenancy).await;
    note_totals(&session);
}

fn note_totals(session: &Session) {
    let Some(id) = &session.id else { return };
    let (info, facts) = (session.info(), session.facts.lock());
    let fields = json!({
        "session_id": id, "caller": &*session.owner.name(), "profile": info.profile,
        "reason": info.ended, "cells": info.execution_count, "wall_ms": milliseconds(facts.wall),
        "cpu_ms": milliseconds(info.cpu), "peak_memory_bytes": facts.peak_memory_bytes,
    });
    telemetry::note("session_end", fields);
}

/// Completes when the session has ended for being idle too long.
async fn idle(session: &Session, tenancy: &Tenancy) {
    let mut look_again = Instant::now() + PAUSE_AFTER.min(tenancy.idle_timeout);
    loop {
        tokio::select! {
            () = sleep_until(look_again) => {}
            () = session.woken.notified() => {}
        }
        // A visitor counts itself before it takes this, so it is either seen or finds what we did.
        let _home = session.home.lock().await;
        let (idle_for, is_paused) = {
            let facts = session.facts.lock();
            let idle_for =
                if facts.visitors == 0 { facts.last_used.elapsed() } else { Duration::ZERO };
            (idle_for, facts.info.is_paused)
        };
        if idle_for >= tenancy.idle_timeout {
            return session.end(End::Idle(tenancy.idle_timeout));
        }
        let should_be_paused = is_paused || idle_for >= PAUSE_AFTER;
        if should_be_paused && !is_paused {
            session.facts.lock().info.is_paused = true;
            if let Err(failure) = tenancy.container.set_paused(true).await {
                return session.end(End::Failed(failure.message));
            }
        }
        let next = if should_be_paused { Duration::MAX } else { PAUSE_AFTER };
        let wait = next.min(tenancy.idle_timeout).saturating_sub(idle_for);
        look_again = Instant::now() + wait.min(LONGEST_IDLE);
    }
}

/// Recycles the container once the last visitor has left it. In any doubt it is destroyed.
async fn give_back(session: &Session, mut shared: Arc<Tenancy>) {
    let deadline = Instant::now() + LEAVING_TIME;
    let tenancy = loop {
        match Arc::try_unwrap(shared) {
            Ok(tenancy) => break tenancy,
            Err(visited) if Instant::now() > deadline => return visited.container.destroy().await,
            Err(visited) => shared = visited,
        }
        sleep(Duration::from_millis(5)).await;
    };
    let (is_paused, is_spoiled) = {
        let facts = session.facts.lock();
        (facts.info.is_paused, facts.is_spoiled)
    };
    if is_spoiled
        || tenancy.container.incidents.is_suspect()
        || matches!(session.ending(), Some(End::Failed(_)))
    {
        return;
    }
    if !is_paused || tenancy.container.set_paused(false).await.is_ok() {
        tenancy.container.release();
    }
}
