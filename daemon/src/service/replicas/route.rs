//! Which replica a request is for.

use std::time::Duration;

use emberd_proto::replica::{FromPeer, ReplicaId, Sought, ToPeer};
use emberd_proto::session::{Cell, SessionOptions, SessionReply, SessionRequest};
use emberd_proto::{Failure, FailureKind};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use uuid::Uuid;

use super::claims::Claim;
use super::forward::forward;
use super::members::{Member, View};
use super::peer::out_of_reach;
use super::{Replicas, id};
use crate::pool::Owner;
use crate::service::attempt::Attempt;
use crate::service::sessions::check_id;
use crate::service::{Caller, Exchange, Service};

/// How often a request looks again for its session's replica, while the set is changing.
const ATTEMPTS: u32 = 8;

pub(super) struct Router<'a> {
    pub(super) service: &'a Service,
    pub(super) replicas: &'a Replicas,
    pub(super) caller: &'a Caller,
}

enum Home {
    Here,
    There(Member),
}

/// Whether a request may go ahead on this replica.
pub(super) enum Leave<'a> {
    /// With the claim to hold meanwhile, if it may make a session.
    Granted(Option<Claim<'a>>),
    Declined,
}

impl<'a> Router<'a> {
    pub(super) async fn serve(
        &self,
        asked: SessionRequest,
        mut exchange: Exchange,
        record: &mut Attempt,
    ) -> Result<SessionReply, Failure> {
        if let SessionRequest::List { include_ended } = asked {
            return self.list(include_ended).await;
        }
        for attempt in 1..=ATTEMPTS {
            let mut request = asked.clone();
            match self.home(&mut request).await? {
                Home::Here => {
                    if let Leave::Granted(_claim) = self.leave(&request).await? {
                        return self
                            .service
                            .session_here(self.caller, request, exchange, record)
                            .await;
                    }
                }
                Home::There(member) => {
                    let (owner, evicted) = (&self.caller.owner, &self.service.activity.evicted);
                    let passed = forward(&member, owner, request, &mut exchange, evicted);
                    if let Some(reply) = passed.await? {
                        return Ok(reply);
                    }
                }
            }
            // At random, so that two who gave way to each other do not meet again.
            let step = Duration::from_micros(40) * u32::from(Uuid::new_v4().as_bytes()[0]);
            tokio::time::sleep(step * attempt).await;
        }
        Err(Failure::unavailable("the replicas did not agree on which of them makes the session")
            .with_hint("try again shortly"))
    }

    /// Where `request` should go. One that leaves its session's id to us is given one.
    async fn home(&self, request: &mut SessionRequest) -> Result<Home, Failure> {
        let members = &self.replicas.members;
        if let SessionRequest::Create { id: id @ None, options } = request {
            members.check_joined()?;
            let home = match options.tether {
                None => Home::Here,
                Some(_) => self.birthplace(&Uuid::new_v4().to_string(), options).await?,
            };
            *id = Some(id::generate(self.id_of(&home)));
            return Ok(home);
        }
        let Some(id) = session_of(request) else { return Ok(Home::Here) };
        members.check_joined()?;
        check_id(id)?;
        if let Some(replica) = id::home_of(id) {
            return self.named(replica, id);
        }
        let sought = Sought::Session(id.into());
        if self.replicas.has(self.service, &self.caller.owner, &sought) {
            return Ok(Home::Here);
        }
        match (self.find(sought).await?, options_of(request)) {
            (Some(member), _) => Ok(Home::There(member)),
            (None, Some(options)) => self.birthplace(id, options).await,
            (None, None) => Ok(Home::Here),
        }
    }

    /// The replica that the generated `id` names.
    fn named(&self, replica: ReplicaId, id: &str) -> Result<Home, Failure> {
        let members = &self.replicas.members;
        if replica == members.me.id {
            return Ok(Home::Here);
        }
        match members.view().up.into_iter().find(|member| member.card.id == replica) {
            Some(member) => Ok(Home::There(member)),
            None if members.may_hide(replica) => Err(out_of_reach()),
            None => Err(lost(id)),
        }
    }

    /// Where a new session goes: beside its tether, or else to the heaviest replica that will stay.
    async fn birthplace(&self, id: &str, options: &SessionOptions) -> Result<Home, Failure> {
        let (members, owner) = (&self.replicas.members, &self.caller.owner);
        if let Some(tether) = options.tether.map(Sought::Tether) {
            if self.replicas.has(self.service, owner, &tether) {
                return Ok(Home::Here);
            }
            return Ok(self.find(tether).await?.map_or(Home::Here, Home::There));
        }
        let others = members.view().up.into_iter().filter(|member| member.card.takes_sessions);
        let homes = others.map(Home::There).chain([Home::Here]);
        Ok(homes.max_by_key(|home| id::weight(self.id_of(home), owner, id)).unwrap_or(Home::Here))
    }

    /// A session with a chosen id is made here only once every other replica has denied having it.
    pub(super) async fn leave(&self, request: &SessionRequest) -> Result<Leave<'a>, Failure> {
        let chosen = session_of(request).filter(|id| id::home_of(id).is_none());
        let Some(id) = chosen.filter(|_| options_of(request).is_some()) else {
            return Ok(Leave::Granted(None));
        };
        let claim = self.replicas.claims.claim(&self.caller.owner, id);
        if !self.service.sessions.has(&self.caller.owner, id)
            && (!self.replicas.members.me.takes_sessions()
                || self.find(Sought::Session(id.into())).await?.is_some())
        {
            return Ok(Leave::Declined);
        }
        Ok(Leave::Granted(Some(claim)))
    }

    /// The other replica that has what is `sought`. `None` only where all have said that they do not.
    async fn find(&self, sought: Sought) -> Result<Option<Member>, Failure> {
        let (View { mut up, is_whole }, owner) = (self.replicas.members.view(), &self.caller.owner);
        if let Sought::Session(id) = &sought {
            up.sort_by_cached_key(|member| id::weight(member.card.id, owner, id));
        }
        let question = ToPeer::Find { owner: owner.0.to_string(), sought };
        let mut denial = if is_whole { Ok(None) } else { Err(out_of_reach()) };
        // Unless the set has changed, the heaviest has it, and the rest need not be troubled.
        let heaviest = up.pop();
        for round in [Vec::from_iter(heaviest), up] {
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
    async fn list(&self, include_ended: bool) -> Result<SessionReply, Failure> {
        self.replicas.members.check_joined()?;
        let (View { up, is_whole }, owner) = (self.replicas.members.view(), &self.caller.owner);
        if !is_whole {
            return Err(out_of_reach());
        }
        let question = ToPeer::List { owner: owner.0.to_string(), include_ended };
        let answers = up.iter().map(|member| member.peer.ask(member.card.id, &question));
        let mut sessions = self.service.sessions.list(owner, include_ended);
        for answer in try_join_all(answers).await?.into_iter().flatten() {
            let FromPeer::Reply(Ok(SessionReply::Sessions(theirs))) = answer else {
                return Err(unexpected());
            };
            sessions.extend(theirs);
        }
        sessions.sort_by_key(|session| session.created_at);
        Ok(SessionReply::Sessions(sessions))
    }

    fn id_of(&self, home: &Home) -> ReplicaId {
        match home {
            Home::Here => self.replicas.members.me.id,
            Home::There(member) => member.card.id,
        }
    }
}

impl Replicas {
    /// Whether this replica has what is `sought`.
    pub(super) fn has(&self, service: &Service, owner: &Owner, sought: &Sought) -> bool {
        match sought {
            // In this order, since a claim is dropped only after its session is made.
            Sought::Session(id) => self.claims.has(owner, id) || service.sessions.has(owner, id),
            Sought::Tether(tether) => service.sessions.has_tether(owner, *tether),
        }
    }
}

/// The session that `request` is about.
pub(super) fn session_of(request: &SessionRequest) -> Option<&str> {
    match request {
        SessionRequest::Create { id, .. } | SessionRequest::Execute(Cell { session: id, .. }) => {
            id.as_deref()
        }
        SessionRequest::Get { id }
        | SessionRequest::Remove { id, .. }
        | SessionRequest::Interrupt { id }
        | SessionRequest::Undo { id }
        | SessionRequest::Install { id, .. }
        | SessionRequest::WriteFile { id, .. }
        | SessionRequest::ReadFile { id, .. }
        | SessionRequest::ListFiles { id, .. }
        | SessionRequest::DeleteFile { id, .. } => Some(id),
        SessionRequest::List { .. } | SessionRequest::Describe { .. } => None,
    }
}

/// How `request` would make its session, if it may.
fn options_of(request: &SessionRequest) -> Option<&SessionOptions> {
    match request {
        SessionRequest::Create { options, .. } => Some(options),
        SessionRequest::Execute(cell) => cell.create.as_ref(),
        _ => None,
    }
}

pub(super) fn lost(id: &str) -> Failure {
    let message = format!(
        "the session {id:?} was lost: its replica stopped; its variables and files are gone"
    );
    Failure::new(FailureKind::Expired, message)
        .with_hint("make a new session, and run its earlier code again")
}

pub(super) fn unexpected() -> Failure {
    Failure::internal("a replica gave an answer of the wrong kind")
}
