//! Who is asking, and what their API key lets them do.

use std::sync::Arc;
use std::time::{Duration, Instant};

use emberd_proto::api::{Failure, FailureKind};
use hmac::{Hmac, KeyInit, Mac};
use parking_lot::{Mutex, RwLock};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::RequestSource;
use crate::config::{KeySettings, Settings};
use crate::scheduler::{Admission, Admitted, Lane};
use crate::telemetry::{Front, Peer};
use crate::types::Owner;

const RATE_PERIOD: Duration = Duration::from_mins(1);

/// Who is asking. Two callers are equal where they have the same sessions.
#[derive(Debug, Clone)]
pub struct Caller {
    pub(super) owner: Owner,
    key: Option<Arc<Key>>,
    pub(super) source: Arc<RequestSource>,
}

#[derive(Debug)]
struct Key {
    /// What it was made from, so that a reload can tell whether it has changed.
    settings: KeySettings,
    profiles: Option<Vec<String>>,
    concurrency: Option<Semaphore>,
    rate: Option<Rate>,
    sessions: Option<usize>,
}

/// The daemon's keys, each known only by its digest.
pub(super) struct Keys(RwLock<Vec<([u8; 32], Caller)>>);

/// So many requests a minute, of which a whole minute's may come at once.
#[derive(Debug)]
struct Rate {
    per_minute: u32,
    /// When the allowance will be whole again.
    restored: Mutex<Instant>,
}

impl Caller {
    /// Whoever may open the daemon's socket, or reach a daemon that has no keys.
    pub fn local() -> Self {
        let source = RequestSource::connection(Front::Socket, None).into();
        Self { owner: Owner("".into()), key: None, source }
    }

    /// The same caller, on a new request or connection.
    #[must_use]
    pub fn with_source(self, source: Arc<RequestSource>) -> Self {
        source.identify(&self);
        Self { source, ..self }
    }

    pub fn source(&self) -> &RequestSource {
        &self.source
    }

    pub fn owner(&self) -> &Owner {
        &self.owner
    }

    /// Stands for this caller's key, but only for one session. Every replica makes the same, and it
    /// ends with the key.
    pub fn session_token(&self, session: &str) -> String {
        let key = self.key_settings().map_or("", |settings| settings.key.expose());
        let mac = Hmac::<Sha256>::new_from_slice(key.as_bytes()).expect("it takes any length");
        hex::encode(
            mac.chain_update("session token:").chain_update(session).finalize().into_bytes(),
        )
    }

    pub(super) fn max_sessions(&self) -> Option<usize> {
        self.key.as_ref()?.sessions
    }

    pub fn may_use(&self, profile: &str) -> bool {
        self.profiles().is_none_or(|allowed| allowed.iter().any(|name| name == profile))
    }

    /// The profile to ask for, given the one that a request named. A key that has a list of
    /// profiles gets the first of them where it names none.
    pub(super) fn profile<'a>(
        &'a self,
        named: Option<&'a str>,
    ) -> Result<Option<&'a str>, Failure> {
        let Some(allowed) = self.profiles() else { return Ok(named) };
        match named {
            Some(name) if !self.may_use(name) => {
                let message = format!("this key may not use the profile {name:?}");
                Err(Failure::new(FailureKind::Forbidden, message)
                    .with_hint(format!("its profiles are {}", allowed.join(", "))))
            }
            _ => Ok(named.or(allowed.first().map(String::as_str))),
        }
    }

    fn key_settings(&self) -> Option<&KeySettings> {
        self.key.as_ref().map(|key| &key.settings)
    }

    fn profiles(&self) -> Option<&[String]> {
        self.key.as_ref()?.profiles.as_deref()
    }

    /// Counts a request against the key's rate. Past it, a batch slows down and all else is refused.
    pub(super) async fn charge(&self, lane: Lane) -> Result<(), Failure> {
        let Some(rate) = self.key.as_ref().and_then(|key| key.rate.as_ref()) else { return Ok(()) };
        while let Err(wait) = rate.take(Instant::now()) {
            if lane != Lane::Batch {
                let message = format!("this key is past its {} requests a minute", rate.per_minute);
                let hint = format!("try again in {:.1} s", wait.as_secs_f64());
                return Err(Failure::new(FailureKind::Busy, message).with_hint(hint));
            }
            tokio::time::sleep(wait).await;
        }
        Ok(())
    }

    /// Lets a request in once the key's rate and concurrency allow it. Safe to cancel.
    pub(super) async fn enter<'a>(
        &'a self,
        admission: &'a Admission,
        lane: Lane,
    ) -> Result<(Admitted<'a>, Option<SemaphorePermit<'a>>), Failure> {
        let admitted = admission.join(&self.owner, lane)?;
        self.charge(lane).await?;
        let Some(concurrency) = self.key.as_ref().and_then(|key| key.concurrency.as_ref()) else {
            return Ok((admitted, None));
        };
        Ok((admitted, concurrency.acquire().await.ok()))
    }
}

impl PartialEq for Caller {
    fn eq(&self, other: &Self) -> bool {
        self.owner == other.owner
    }
}

impl Eq for Caller {}

impl Keys {
    pub(super) fn new(settings: &Settings) -> Self {
        let entry = |(name, settings): (String, KeySettings)| {
            let key = Key {
                settings: settings.clone(),
                profiles: settings.profiles,
                concurrency: settings.concurrency.map(Semaphore::new),
                rate: settings.rate.map(Rate::new),
                sessions: settings.sessions,
            };
            let (owner, key) = (Owner(name.into()), Some(Arc::new(key)));
            (digest(settings.key.expose()), Caller { owner, key, ..Caller::local() })
        };
        Self(settings.all_keys().map(entry).collect::<Vec<_>>().into())
    }

    /// A key that has not changed keeps what it has used up. Returns the owners of removed keys.
    pub(super) fn replace(&self, settings: &Settings) -> Vec<Owner> {
        let (mut fresh, mut known) = (Self::new(settings).0.into_inner(), self.0.write());
        let mut withdrawn = Vec::new();
        for (_, old) in known.drain(..) {
            match fresh.iter_mut().find(|(_, new)| new.owner == old.owner) {
                Some((_, new)) if new.key_settings() == old.key_settings() => *new = old,
                Some(_) => {}
                None => withdrawn.push(old.owner),
            }
        }
        *known = fresh;
        withdrawn
    }

    pub(super) fn renew(&self, caller: &Caller) -> Result<Caller, Failure> {
        let needs_no_key = caller.source.front == Front::Replica
            || !matches!(caller.source.peer, Some(Peer::Address(_)));
        let current = match caller.key_settings() {
            Some(settings) => self.holder_of(settings.key.expose().as_bytes()),
            None => (needs_no_key || self.is_empty()).then(|| caller.clone()),
        };
        let current = current.filter(|current| current == caller).ok_or_else(|| {
            Failure::new(FailureKind::Forbidden, "the daemon's keys have changed")
                .with_hint("connect again, with a key that it has now")
        })?;
        Ok(Caller { key: current.key, ..caller.clone() })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.read().is_empty()
    }

    /// The caller whose sessions are `owner`'s.
    pub(super) fn named(&self, owner: &Owner) -> Option<Caller> {
        let known = self.0.read();
        let callers = known.iter().map(|(_, caller)| caller.clone());
        callers.chain([Caller::local()]).find(|caller| caller.owner == *owner)
    }

    /// The caller of each key or, where there are no keys, the one that needs none.
    pub(super) fn callers(&self) -> Vec<Caller> {
        let known: Vec<_> = self.0.read().iter().map(|(_, caller)| caller.clone()).collect();
        if known.is_empty() { vec![Caller::local()] } else { known }
    }

    /// Digests are all of one length, and each is compared in full, so timing reveals nothing.
    pub(super) fn holder_of(&self, key: &[u8]) -> Option<Caller> {
        let offered = digest(key);
        let is_offered = |(known, _): &&([u8; 32], Caller)| bool::from(known.ct_eq(&offered));
        self.0.read().iter().filter(is_offered).fold(None, |_, (_, caller)| Some(caller)).cloned()
    }
}

fn digest(key: impl AsRef<[u8]>) -> [u8; 32] {
    Sha256::digest(key).into()
}

impl Rate {
    fn new(per_minute: u32) -> Self {
        Self { per_minute, restored: Instant::now().into() }
    }

    /// Takes one request from the allowance, or says how long it is until there is one.
    fn take(&self, now: Instant) -> Result<(), Duration> {
        let mut restored = self.restored.lock();
        let next = now.max(*restored) + RATE_PERIOD / self.per_minute;
        if next > now + RATE_PERIOD {
            return Err(next - (now + RATE_PERIOD));
        }
        *restored = next;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minutes_requests_may_come_at_once_and_are_restored_evenly() {
        let (rate, start) = (Rate::new(3), Instant::now());
        let at =
            |seconds| rate.take(start + Duration::from_secs(seconds)).map_err(|it| it.as_secs());
        assert_eq!([at(0), at(0), at(0), at(0)], [Ok(()), Ok(()), Ok(()), Err(20)]);
        assert_eq!([at(19), at(20), at(20)], [Err(1), Ok(()), Err(20)]);
        assert_eq!([at(900), at(900), at(900), at(900)], [Ok(()), Ok(()), Ok(()), Err(20)]);
    }
}
