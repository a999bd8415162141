//! New sessions that begin as copies of a live one, or of a snapshot.

use std::sync::Arc;

use emberd_proto::api::{Failure, Fork, Forked, SessionOptions};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use super::transfer::{Image, Target};
use crate::sandbox::cancelled;
use crate::scheduler::{ContainerId, Lane};
use crate::service::sessions::idle::LONGEST_IDLE;
use crate::service::sessions::session::{End, Session};
use crate::service::{Caller, Service};
use crate::types::{Streams, input_of};

const MAX_COUNT: u32 = 256;
/// How many branches of one request are being made at a time.
const AT_ONCE: usize = 4;

/// New sessions, which end if this is dropped before they are whole.
struct Branches(Vec<Arc<Session>>);

impl Service {
    pub(super) async fn fork(
        &self,
        caller: &Caller,
        fork: Fork,
        streams: Streams,
    ) -> Result<Forked, Failure> {
        if !(1..=MAX_COUNT).contains(&fork.count.unwrap_or(1)) {
            return Err(Failure::invalid(format!("`count` must be from 1 to {MAX_COUNT}")));
        }
        let mut branches = Branches(Vec::new());
        if let Err(failure) = self.make_branches(caller, &fork, &mut branches, streams).await {
            // So that the client can use their places as soon as it has the answer.
            branches.end(&failure);
            join_all(branches.0.iter().map(|session| session.remove(true))).await;
            return Err(failure);
        }
        let made = std::mem::take(&mut branches.0).into_iter();
        Ok(Forked { session_ids: made.filter_map(|session| session.id.clone()).collect() })
    }

    async fn make_branches(
        &self,
        caller: &Caller,
        fork: &Fork,
        branches: &mut Branches,
        mut streams: Streams,
    ) -> Result<(), Failure> {
        let reseeds = !fork.keep_random_state;
        if let Some(name) = &fork.snapshot {
            let snapshot = self.find_snapshot(caller, &fork.id, name)?;
            charge(caller, fork).await?;
            self.register(caller, fork, (&snapshot.session, &snapshot.image.profile), branches)?;
            return self.load_each(&snapshot.image, branches, reseeds, &mut streams).await;
        }
        let parent = self.sessions.find(caller.owner(), &fork.id)?;
        charge(caller, fork).await?;
        let (turn, source) = self.take_turn(&parent, &mut streams).await?;
        self.register(caller, fork, (&parent, &source.sandbox.profile.name), branches)?;
        if let [only] = &branches.0[..] {
            branches.prefer(source.sandbox.lease.container());
            let in_use = &self.wake(only, &mut streams).await?;
            let image = self.copy(&source, Target { in_use, reseeds }, &streams.cancel).await?;
            in_use.inherit_cells(image.execution_count);
            return Ok(());
        }
        let image = self.save(&source, &streams.cancel).await?;
        drop((turn, source));
        self.load_each(&image, branches, reseeds, &mut streams).await
    }

    /// Makes the sessions, as yet without sandboxes.
    fn register(
        &self,
        caller: &Caller,
        fork: &Fork,
        (parent, profile): (&Session, &str),
        branches: &mut Branches,
    ) -> Result<(), Failure> {
        let mut options =
            SessionOptions { profile: Some(profile.into()), ..parent.options.clone() };
        // A snapshot that is kept may have outlived the client that its session was tethered to.
        if parent.tether.is_cancelled() {
            options.tether = None;
            options.idle_timeout.take_if(|time| *time > LONGEST_IDLE);
        }
        options.idle_timeout = fork.idle_timeout.or(options.idle_timeout);
        options.lifetime = fork.lifetime.or(options.lifetime);
        options.labels.clone_from(&fork.labels);
        options.suspend_at_end = fork.suspend_at_end.unwrap_or(options.suspend_at_end);
        options.resume_on_use = fork.resume_on_use.unwrap_or(options.resume_on_use);
        let options = self.checked(caller, options)?;
        let replica = self.tool_calls.id_suffix.get().map_or("", String::as_str);
        for _ in 0..fork.count.unwrap_or(1) {
            let id = format!("{}{replica}", uuid::Uuid::new_v4());
            branches.0.push(self.sessions.create(caller, Some(id), options.clone())?);
        }
        self.renew(caller).map(drop)
    }

    async fn load_each(
        &self,
        image: &Image,
        branches: &Branches,
        reseeds: bool,
        streams: &mut Streams,
    ) -> Result<(), Failure> {
        branches.prefer(image.container);
        let (events, cancel) = (&streams.events, &streams.cancel.child_token());
        let load = |session: Arc<Session>| async move {
            let (input, events) = (input_of(Vec::new()), events.clone());
            let mut streams = Streams { input, events, cancel: cancel.clone() };
            let _turn = session.turn.lock().await;
            let in_use = self.wake(&session, &mut streams).await?;
            self.load(image, Target { in_use: &in_use, reseeds }, cancel).await?;
            in_use.inherit_cells(image.execution_count);
            Ok(in_use)
        };
        let mut loads = stream::iter(branches.0.clone()).map(load).buffer_unordered(AT_ONCE);
        // Each stays in use until the last is whole, so that none expires before the client has its id.
        let (mut loaded, mut first_failure) = (Vec::new(), None);
        while let Some(result) = loads.next().await {
            match result {
                Ok(in_use) => loaded.push(in_use),
                // The others are cancelled and not dropped, which would cost their containers.
                Err(failure) => {
                    first_failure.get_or_insert(failure);
                    cancel.cancel();
                }
            }
        }
        first_failure.map_or(Ok(()), Err)
    }
}

/// Each new session counts toward the key's rate.
async fn charge(caller: &Caller, fork: &Fork) -> Result<(), Failure> {
    for _ in 0..fork.count.unwrap_or(1) {
        caller.charge(Lane::Interactive).await?;
    }
    Ok(())
}

impl Branches {
    fn prefer(&self, container: Option<ContainerId>) {
        let Some(container) = container else { return };
        for session in &self.0 {
            session.preferred_container.get_or_init(|| container);
        }
    }

    fn end(&self, why: &Failure) {
        self.0.iter().for_each(|session| session.end(End::NotCreated(why.clone())));
    }
}

impl Drop for Branches {
    fn drop(&mut self) {
        self.end(&cancelled());
    }
}
