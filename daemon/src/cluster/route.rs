//! Which replica a request is for.

use std::sync::Arc;
use std::time::Duration;

use emberd_proto::api::{
    AnswerTool, CreateSession, Failure, FromPeer, ListSnapshots, ReplicaId, Reply, Request,
    SessionList, SessionOptions, SnapshotList, Sought, ToPeer,
};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use uuid::Uuid;

use super::claims::{Claim, Claims};
use super::forward::{forward, lost, unexpected};
use super::id;
use super::members::{Member, Members, View};
use super::peer::out_of_reach;
use crate::service::{Caller, RequestRecord, Service, check_id};
use crate::types::{Owner, Streams};

/// How often a request looks again for its session's replica, while the set is changing.
const ATTEMPTS: u32 = 8;

pub(super) struct Replicas {
    pub(super) members: Members,
    pub(super) claims: Claims,
}

pub(super) struct Router<'a> {
    pub(super) service: &'a Arc<Service>,
    pub(super) replicas: &'a Replicas,
    pub(super) caller: &'a Caller,
}

enum Location {
    Here,
    There(Member),
}

/// Whether a request may go ahead on this replica.
pub(super) enum Permission<'a> {
    /// With the claim to hold meanwhile, if it may make a session.
    Granted(Option<Claim<'a>>),
    Declined,
}

impl<'a> Router<'a> {
    pub(super) async fn serve(
        &self,
        asked: Request,
        mut streams: Streams,
        record: &mut RequestRecord,
    ) -> Result<Reply, Failure> {
        let _work = self.service.begin_work()?;
        if let Request::ListSessions(list) = asked {
            return Ok(self.list(list.include_ended).await?.into());
        }
        if let Request::ListSnapshots(ListSnapshots { id: None }) = asked {
            return Ok(self.list_snapshots(&mut streams).await?.into());
        }
        for attempt in 1..=ATTEMPTS {
            let mut request = asked.clone();
            match self.locate(&mut request).await? {
                Location::Here => {
                    if let Permission::Granted(_claim) = self.permission(&request).await? {
                        return self.service.dispatch(self.caller, request, streams, record).await;
                    }
                }
                Location::There(member) => {
                    let (owner, evicted) = (self.caller.owner(), self.service.evicted());
                    let passed = forward(&member, owner, request, &mut streams, evicted);
                    if let Some(reply) = passed.await? {
                        return Ok(reply);
                    }
                }
            }
            // The delay is random, so that two replicas that both declined do not collide again.
            let step = Duration::from_micros(40) * u32::from(Uuid::new_v4().as_bytes()[0]);
            tokio::time::sleep(step * attempt).await;
        }
        Err(Failure::unavailable("the replicas did not agree on which of them makes the session")
            .with_hint("try again shortly"))
    }

    /// Where `request` should go. A request to make a session without an id is given one.
    async fn locate(&self, request: &mut Request) -> Result<Location, Failure> {
        let members = &self.replicas.members;
        if let Request::CreateSession(CreateSession { id: id @ None, options }) = request {
            members.check_joined()?;
            let location = match options.tether {
                None => Location::Here,
                Some(_) => self.placement(&Uuid::new_v4().to_string(), options).await?,
            };
            *id = Some(id::generate(self.id_of(&location)));
            return Ok(location);
        }
        if let Request::AnswerTool(AnswerTool { call_id, .. }) = request {
            let replica = id::replica_of(call_id);
            return replica.map_or(Ok(Location::Here), |replica| self.named(replica, call_id));
        }
        let Some(id) = request.session() else { return Ok(Location::Here) };
        members.check_joined()?;
        check_id(id)?;
        if let Some(replica) = id::replica_of(id) {
            return self.named(replica, id);
        }
        let sought = Sought::Session(id.into());
        if self.replicas.has(self.service, self.caller.owner(), &sought) {
            return Ok(Location::Here);
        }
        match (self.find(sought).await?, options_of(request)) {
            (Some(member), _) => Ok(Location::There(member)),
            (None, Some(options)) => self.placement(id, options).await,
            (None, None) => Ok(Location::Here),
        }
    }

    /// The replica that the generated `id` names.
    fn named(&self, replica: ReplicaId, id: &str) -> Result<Location, Failure> {
        let members = &self.replicas.members;
        if replica == members.me.id {
            return Ok(Location::Here);
        }
        match members.view().up.into_iter().find(|member| member.card.id == replica) {
            Some(member) => Ok(Location::There(member)),
            None if members.may_hide(replica) => Err(out_of_reach()),
            None => Err(lost(id)),
        }
    }

    /// Where a new session goes: beside its tether, or else to the replica with the greatest
    /// [`id::weight`] among those that take sessions.
    async fn placement(&self, id: &str, options: &SessionOptions) -> Result<Location, Failure> {
        let (members, owner) = (&self.replicas.members, self.caller.owner());
        if let Some(tether) = options.tether.map(Sought::Tether) {
            if self.replicas.has(self.service, owner, &tether) {
                return Ok(Location::Here);
            }
            return Ok(self.find(tether).await?.map_or(Location::Here, Location::There));
        }
        let others = members.view().up.into_iter().filter(|member| member.card.takes_sessions);
        let locations = others.map(Location::There).chain([Location::Here]);
        Ok(locations
            .max_by_key(|location| id::weight(self.id_of(location), owner, id))
            .unwrap_or(Location::Here))
    }

    /// A session with a chosen id is made here only once every other replica has denied having it.
    pub(super) async fn permission(&self, request: &Request) -> Result<Permission<'a>, Failure> {
        let chosen = request.session().filter(|id| id::replica_of(id).is_none());
        let Some(id) = chosen.filter(|_| options_of(request).is_some()) else {
            return Ok(Permission::Granted(None));
        };
        let claim = self.replicas.claims.claim(self.caller.owner(), id);
        if !self.service.sessions().has(self.caller.owner(), id)
            && (!self.replicas.members.me.takes_sessions()
                || self.find(Sought::Session(id.into())).await?.is_some())
        {
            return Ok(Permission::Declined);
        }
        Ok(Permission::Granted(Some(claim)))
    }

    /// The other replica that has what is `sought`. `None` only where all have said that they do not.
    async fn find(&self, sought: Sought) -> Result<Option<Member>, Failure> {
        let (View { mut up, is_whole }, owner) =
            (self.replicas.members.view(), self.caller.owner());
        if let Sought::Session(id) = &sought {
            up.sort_by_cached_key(|member| id::weight(member.card.id, owner, id));
        }
        let question = ToPeer::Find { owner: owner.0.to_string(), sought };
        let mut denial = if is_whole { Ok(None) } else { Err(out_of_reach()) };
        // Unless the set has changed, the replica with the greatest weight has it, so that is asked first.
        let likeliest = up.pop();
        for round in [Vec::from_iter(likeliest), up] {
            // In tasks, so that an early answer does not cost the others their links.
            let ask = |member: Member| {
                let question = question.clone();
                tokio::spawn(
                    async move { (member.peer.ask(member.card.id, &question).await, member) },
                )
            };
            let mut answers: FuturesUnordered<_> = round.into_iter().map(ask).collect();
            while let Some(answered) = answers.next().await {
                match answered.map_err(Failure::internal)? {
                    (Ok(Some(FromPeer::Found(true))), member) => return Ok(Some(member)),
                    (Ok(Some(FromPeer::Found(false)) | None), _) => {}
                    (Ok(Some(_)), _) => denial = Err(unexpected()),
                    (Err(failure), _) => denial = Err(failure),
                }
            }
        }
        denial
    }

    /// The sessions of every replica. A list that lacked some would say that they had ended.
    async fn list(&self, include_ended: bool) -> Result<SessionList, Failure> {
        self.replicas.members.check_joined()?;
        let (View { up, is_whole }, owner) = (self.replicas.members.view(), self.caller.owner());
        if !is_whole {
            return Err(out_of_reach());
        }
        let question = ToPeer::List { owner: owner.0.to_string(), include_ended };
        let answers = up.iter().map(|member| member.peer.ask(member.card.id, &question));
        let mut sessions = self.service.sessions().list(owner, include_ended);
        for answer in try_join_all(answers).await?.into_iter().flatten() {
            let FromPeer::Reply(Ok(Reply::SessionList(theirs))) = answer else {
                return Err(unexpected());
            };
            sessions.extend(theirs.sessions);
        }
        sessions.sort_by_key(|session| session.created_at);
        Ok(SessionList { sessions })
    }

    /// The snapshots of every replica.
    async fn list_snapshots(&self, streams: &mut Streams) -> Result<SnapshotList, Failure> {
        self.replicas.members.check_joined()?;
        let (View { up, is_whole }, owner) = (self.replicas.members.view(), self.caller.owner());
        if !is_whole {
            return Err(out_of_reach());
        }
        let mut snapshots = self.service.snapshots().list(owner, None);
        for member in &up {
            let request = ListSnapshots { id: None }.into();
            match forward(member, owner, request, streams, self.service.evicted()).await? {
                Some(Reply::SnapshotList(theirs)) => snapshots.extend(theirs.snapshots),
                _ => return Err(out_of_reach()),
            }
        }
        snapshots.sort_by_key(|snapshot| snapshot.created_at);
        Ok(SnapshotList { snapshots })
    }

    fn id_of(&self, location: &Location) -> ReplicaId {
        match location {
            Location::Here => self.replicas.members.me.id,
            Location::There(member) => member.card.id,
        }
    }
}

impl Replicas {
    /// Whether this replica has what is `sought`.
    pub(super) fn has(&self, service: &Service, owner: &Owner, sought: &Sought) -> bool {
        match sought {
            // In this order, since a claim is dropped only after its session is made.
            Sought::Session(id) => {
                self.claims.has(owner, id)
                    || service.sessions().has(owner, id)
                    || service.snapshots().has_any(owner, id)
            }
            Sought::Tether(tether) => service.sessions().has_tether(owner, *tether),
        }
    }
}

/// How `request` would make its session, if it may.
fn options_of(request: &Request) -> Option<&SessionOptions> {
    match request {
        Request::CreateSession(create) => Some(&create.options),
        Request::Cell(cell) => cell.create.as_ref(),
        Request::Suspendable(it) => it.cell.as_ref()?.create.as_ref(),
        _ => None,
    }
}
