//! One address in the set: what is known of it, and the links to it that are not in use.

use std::io::ErrorKind::ConnectionRefused;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{io, iter};

use anyhow::{Result, anyhow, bail};
use emberd_proto::api::{Card, Failure, FromPeer, ReplicaId, ToPeer};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::handshake::WrongSecret;
use super::link::Link;
use crate::config::ReplicaSettings;

/// How long a link is kept for reuse. The listener waits longer, so a closed link means that it died.
pub(super) const LINK_IDLE: Duration = Duration::from_secs(30);

/// This replica.
pub(super) struct Me {
    pub(super) id: ReplicaId,
    pub(super) address: SocketAddr,
    pub(super) settings: ReplicaSettings,
    pub(super) has_joined: AtomicBool,
    pub(super) stopping: CancellationToken,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum PeerState {
    Up(Card),
    /// No replica is there, so no session is either.
    Gone,
    /// A replica may be there, with its sessions. `id` is the last one that was.
    Silent {
        id: Option<ReplicaId>,
    },
}

pub(super) struct Peer {
    me: Arc<Me>,
    address: SocketAddr,
    state: watch::Sender<PeerState>,
    links: Mutex<Links>,
}

#[derive(Default)]
struct Links {
    /// The most recently used last, each with the time of its last use.
    idle: Vec<(Link, ReplicaId, Instant)>,
    /// Whether it has closed a link since it last answered, as a process does when it ends.
    has_hung_up: bool,
    /// Counts its greetings, so that an attempt that began before the last one cannot mark it down.
    greetings: u64,
    /// Whether the log has said that it is out of reach.
    is_reported: bool,
    /// The replica of which it has said that it lacks TLS.
    in_the_clear: Option<ReplicaId>,
}

impl Me {
    pub(super) fn takes_sessions(&self) -> bool {
        self.has_joined.load(Relaxed) && !self.stopping.is_cancelled()
    }

    /// The card to send on `link`. Where the listener is bound to all addresses, it has the link's own.
    pub(super) fn card(&self, link: &Link) -> Card {
        let mut address = self.address;
        if address.ip().is_unspecified() {
            address.set_ip(link.own_address);
        }
        Card { id: self.id, address, takes_sessions: self.takes_sessions() }
    }
}

impl Peer {
    pub(super) fn new(me: Arc<Me>, address: SocketAddr) -> Arc<Self> {
        let state = watch::Sender::new(PeerState::Silent { id: None });
        Arc::new(Self { me, address, state, links: Mutex::default() })
    }

    pub(super) fn state(&self) -> PeerState {
        self.state.borrow().clone()
    }

    /// Completes when this is no longer known to be the replica `id`.
    pub(super) async fn until_down(&self, id: ReplicaId) {
        let _ = self.state.subscribe().wait_for(|state| !state.is_up(id)).await;
    }

    /// Takes note of a greeting that came from it.
    pub(super) fn welcome(&self, card: Card) {
        // That a replica reaches us does not show that we still reach it.
        if self.state().id() != Some(card.id) {
            self.record_up(card);
        }
    }

    /// Greets the replica, and updates its state.
    pub(super) async fn greet(&self) {
        if let Some((link, id)) = self.reach(self.idle_link().map(|(link, _)| link)).await {
            self.keep(link, id);
        }
    }

    /// A link to the replica `id`, unless that is no longer here or is out of reach.
    pub(super) async fn link(&self, id: ReplicaId) -> Option<Link> {
        if !self.state().is_up(id) {
            return None;
        }
        let (link, to) = match iter::from_fn(|| self.idle_link()).find(|(_, to)| *to == id) {
            Some(idle) => idle,
            None => self.reach(None).await?,
        };
        (to == id).then_some(link)
    }

    pub(super) fn keep(&self, link: Link, id: ReplicaId) {
        self.links.lock().idle.push((link, id, Instant::now()));
    }

    pub(super) fn note_hang_up(&self) {
        self.links.lock().has_hung_up = true;
    }

    /// The answer of the replica `id` to a question that changes nothing. `None` if it is gone.
    pub(super) async fn ask(
        &self,
        id: ReplicaId,
        question: &ToPeer,
    ) -> Result<Option<FromPeer>, Failure> {
        if let Some(mut link) = self.link(id).await {
            match timeout(self.me.settings.timeout, link.ask(question)).await {
                Ok(Ok(answer)) => {
                    self.keep(link, id);
                    return Ok(Some(answer));
                }
                Ok(Err(_)) => {
                    self.note_hang_up();
                    self.greet().await;
                }
                Err(_) => return Err(out_of_reach()),
            }
        }
        if self.state().may_be(id) { Err(out_of_reach()) } else { Ok(None) }
    }

    fn idle_link(&self) -> Option<(Link, ReplicaId)> {
        let mut links = self.links.lock();
        let stale = links.idle.partition_point(|(.., since)| since.elapsed() > LINK_IDLE);
        links.idle.drain(..stale);
        while let Some((mut link, id, _)) = links.idle.pop() {
            if !link.is_closed() {
                return Some((link, id));
            }
            links.has_hung_up = true;
        }
        None
    }

    /// Greets it on the `old` link or else a new one, and records what comes of that.
    async fn reach(&self, old: Option<Link>) -> Option<(Link, ReplicaId)> {
        let (greetings, settings) = (self.links.lock().greetings, &self.me.settings);
        let greeting = async {
            if let Some(link) = old {
                match self.exchange_cards(link).await {
                    Ok(greeted) => return Ok(greeted),
                    Err(_) => self.note_hang_up(),
                }
            }
            self.exchange_cards(Link::dial(self.address, &settings.secret).await?).await
        };
        let late = |_| Err(anyhow!("it did not answer within {:?}", settings.timeout));
        let greeted = timeout(settings.timeout, greeting).await.unwrap_or_else(late);
        greeted.inspect_err(|error| self.record_failure(error, greetings)).ok()
    }

    async fn exchange_cards(&self, mut link: Link) -> Result<(Link, ReplicaId)> {
        let ours = ToPeer::Greet(self.me.card(&link));
        let FromPeer::Card(card) = link.ask(&ours).await? else { bail!("it showed no card") };
        self.record_up(card);
        if !link.is_encrypted && self.links.lock().in_the_clear.replace(card.id) != Some(card.id) {
            tracing::warn!(address = %self.address, "an earlier release's replica is reached without TLS");
        }
        Ok((link, card.id))
    }

    fn record_up(&self, card: Card) {
        let mut links = self.links.lock();
        (links.has_hung_up, links.is_reported) = (false, false);
        links.greetings += 1;
        if !self.state.send_replace(PeerState::Up(card)).is_up(card.id) {
            tracing::info!(replica = %card.id, address = %self.address, "a replica is up");
        }
    }

    fn record_failure(&self, error: &anyhow::Error, greetings: u64) {
        let mut links = self.links.lock();
        if links.greetings != greetings {
            return;
        }
        let (before, address, why) = (self.state(), self.address, format!("{error:#}"));
        let is_refused = error.downcast_ref().map(io::Error::kind) == Some(ConnectionRefused);
        // An address often vanishes with its container, and then does not even refuse.
        let has_ended = is_refused || links.has_hung_up || before == PeerState::Gone;
        if has_ended && !error.is::<WrongSecret>() {
            self.state.send_replace(PeerState::Gone);
            if let Some(replica) = before.id() {
                tracing::info!(%replica, %address, why, "a replica is gone");
            }
        } else {
            self.state.send_replace(PeerState::Silent { id: before.id() });
            if !std::mem::replace(&mut links.is_reported, true) {
                tracing::warn!(%address, why, "a replica is out of reach");
            }
        }
    }
}

impl PeerState {
    pub(super) fn id(&self) -> Option<ReplicaId> {
        match self {
            Self::Up(card) => Some(card.id),
            Self::Gone => None,
            Self::Silent { id } => *id,
        }
    }

    pub(super) fn is_up(&self, id: ReplicaId) -> bool {
        matches!(self, Self::Up(card) if card.id == id)
    }

    /// Whether the replica `id` may still be alive here.
    pub(super) fn may_be(&self, id: ReplicaId) -> bool {
        matches!(self, Self::Silent { .. }) || self.is_up(id)
    }
}

/// The log has the address and the reason, which are not for clients.
pub(super) fn out_of_reach() -> Failure {
    Failure::unavailable("a replica is out of reach, and may have the session")
        .with_hint("try again shortly; runs, and sessions on the other replicas, are not affected")
}
