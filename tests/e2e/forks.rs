//! Snapshots of sessions, going back to them, and forks.

mod fidelity;
mod fronts;
mod guards;
mod refusals;
mod snapshots;

use emberd_proto::api::{CreateSnapshot, Failure, Fork, Restore, SnapshotInfo};
use emberd_testkit::Session;

fn try_fork(session: &Session, fork: Fork) -> Result<Vec<Session>, Failure> {
    let (forked, _) = session.call(|id| Fork { id, ..fork }, b"")?;
    Ok(forked.session_ids.into_iter().map(|id| session.sibling(id)).collect())
}

#[track_caller]
fn fork<const COUNT: usize>(session: &Session) -> [Session; COUNT] {
    let count = COUNT.try_into().ok();
    try_fork(session, Fork { count, ..Fork::default() }).unwrap().try_into().unwrap()
}

fn fork_snapshot(session: &Session, name: &str) -> Result<Session, Failure> {
    let fork = Fork { snapshot: Some(name.into()), ..Fork::default() };
    Ok(try_fork(session, fork)?.remove(0))
}

pub(crate) fn snapshot(session: &Session, name: &str) -> Result<SnapshotInfo, Failure> {
    let create = |id| CreateSnapshot { id, name: name.into(), ..CreateSnapshot::default() };
    Ok(session.call(create, b"")?.0)
}

pub(crate) fn restore(session: &Session, name: &str) -> Result<(), Failure> {
    session.call(|id| Restore { id, name: name.into() }, b"").map(drop)
}
