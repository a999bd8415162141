//! Sessions: sandboxes that are kept across calls.

mod cell;
mod commands;
mod files;
mod fs;
mod idle;
mod installer;
mod magics;
mod registry;
mod restart;
mod session;
mod snapshots;
mod update;
mod workspace;

use std::sync::Arc;

use emberd_proto::api::{
    CreateSession, Event, Failure, Install, Installed, ProfileInfo, SessionInfo, SessionOptions,
};
use emberd_proto::link::JobLimits;
use tokio::sync::mpsc;

pub use self::registry::{Sessions, TetherGuard, check_id};
pub(super) use self::restart::{Found, Store};
pub use self::restart::{end_waiting_sessions, has_waiting_sessions};
pub(super) use self::session::SessionUse;
use self::session::{End, Session, SessionSandbox};
pub use self::snapshots::Snapshots;
use super::{Caller, Service, validation};
use crate::runtime::SandboxLimits;
use crate::sandbox::cancelled;
use crate::scheduler::{Lane, stopping};
use crate::types::Streams;

impl Service {
    pub(super) async fn create_session(
        &self,
        caller: &Caller,
        CreateSession { id, options }: CreateSession,
        mut streams: Streams,
    ) -> Result<SessionInfo, Failure> {
        let options = self.checked(caller, options)?;
        caller.charge(Lane::Interactive).await?;
        let session = self.sessions.create(caller, id, options)?;
        self.confirm(caller, &session)?;
        self.wake(&session, &mut streams).await?;
        Ok(session.info())
    }

    pub(super) async fn install_in(
        &self,
        caller: &Caller,
        session: &Arc<Session>,
        Install { packages, timeout, .. }: Install,
        mut streams: Streams,
    ) -> Result<Installed, Failure> {
        let cancel = streams.cancel.clone();
        caller.charge(Lane::Interactive).await?;
        let install = async {
            let _turn = session.turn.lock().await;
            let in_use = self.wake(session, &mut streams).await?;
            self.install(&in_use, packages, timeout, &streams.events).await
        };
        tokio::select! {
            biased;
            () = session.ended() => Err(session.ended_failure()),
            () = cancel.cancelled() => Err(cancelled()),
            message = install => Ok(Installed { message: message? }),
        }
    }

    /// Ends a new session whose key was withdrawn while it was being made.
    fn confirm(&self, caller: &Caller, session: &Session) -> Result<(), Failure> {
        self.renew(caller).map(drop).inspect_err(|why| session.end(End::NotCreated(why.clone())))
    }

    /// `options`, with a profile that the caller may use.
    fn checked(
        &self,
        caller: &Caller,
        mut options: SessionOptions,
    ) -> Result<SessionOptions, Failure> {
        options.profile = caller.profile(options.profile.as_deref())?.map(Into::into);
        self.check_options(&options).map(|()| options)
    }

    fn check_options(&self, options: &SessionOptions) -> Result<(), Failure> {
        let limits = self.settings().profile_named(options.profile.as_deref())?.limits;
        let memory_bytes = options.memory_bytes.unwrap_or(limits.memory_bytes);
        let job_limits = JobLimits { timeout: limits.timeout, cpu_timeout: None, memory_bytes };
        validation::check_job_limits(&self.settings(), &job_limits)?;
        validation::check_command_line(&[], &options.env)?;
        update::check_labels(&options.labels)?;
        update::check_lifetime(options.lifetime)?;
        match options.idle_timeout {
            Some(idle) if idle.is_zero() => {
                Err(Failure::invalid("the idle timeout must be above 0"))
            }
            Some(idle) if idle > idle::LONGEST_IDLE && options.tether.is_none() => {
                let longest = idle::LONGEST_IDLE.as_secs();
                Err(Failure::invalid(format!("the idle timeout may be at most {longest} s")))
            }
            _ => Ok(()),
        }
    }

    /// Resumes the session's sandbox. Its first use gets it one.
    async fn wake(
        &self,
        session: &Arc<Session>,
        streams: &mut Streams,
    ) -> Result<SessionUse, Failure> {
        self.wake_for(session, streams, false).await
    }

    async fn wake_for(
        &self,
        session: &Arc<Session>,
        streams: &mut Streams,
        is_cell: bool,
    ) -> Result<SessionUse, Failure> {
        let Streams { events, cancel, .. } = streams;
        let acquire = async {
            tokio::select! {
                biased;
                sandbox = Box::pin(self.acquire(session, events)) => sandbox,
                () = cancel.cancelled() => Err(cancelled()),
                () = session.ended() => Err(session.ended_failure()),
                () = self.activity.evicted.cancelled() => Err(stopping()),
            }
        };
        let was_suspended = *session.is_suspended.borrow();
        let in_use = session.wake(acquire).await?;
        if was_suspended {
            in_use.save();
        }
        self.begin_storing(session, &in_use.sandbox);
        in_use.give_notice(events, is_cell).map(|()| in_use)
    }

    async fn acquire(
        &self,
        session: &Session,
        events: &mpsc::Sender<Event>,
    ) -> Result<SessionSandbox, Failure> {
        self.acquire_with(session, &session.options, false, events).await
    }

    /// One that `is_moving` after a restart has its place already.
    async fn acquire_with(
        &self,
        session: &Session,
        options: &SessionOptions,
        is_moving: bool,
        events: &mpsc::Sender<Event>,
    ) -> Result<SessionSandbox, Failure> {
        let profile = &self.session_profile(options.profile.as_deref(), events).await?;
        let pool = self.pools.get(profile, events).await?;
        let permit = match session.id {
            Some(_) if is_moving => self.quota.for_earlier_session(),
            Some(_) => self.quota.for_session().await?,
            None => self.quota.for_run(&profile.name).await?,
        };
        let preferred = session.preferred_container.get().copied();
        let lease = pool.acquire_from(&session.owner, preferred).await?;
        lease.attach(pool.environment().as_ref()).await?;
        if options.mount_home {
            lease.sandbox().mount_home().await?;
        }
        let memory_bytes = options.memory_bytes.unwrap_or(profile.limits.memory_bytes);
        lease
            .sandbox()
            .set_limits(SandboxLimits {
                memory_bytes,
                checkpoints: options.checkpoint,
                stdin_bytes: 0,
            })
            .await?;
        let idle_timeout = options.idle_timeout.unwrap_or(self.settings().idle_timeout);
        Ok(SessionSandbox::new(lease, permit, profile.clone(), memory_bytes, idle_timeout))
    }

    pub(super) fn describe(
        &self,
        caller: &Caller,
        name: Option<&str>,
    ) -> Result<ProfileInfo, Failure> {
        let profile = self.likely_session_profile(caller.profile(name)?)?;
        Ok(ProfileInfo {
            name: profile.name.clone(),
            python_version: profile
                .python
                .as_ref()
                .map_or_else(|| self.status().python_version, |own| own.version.clone()),
            packages: profile.packages.brief(),
            timeout: profile.limits.timeout,
            max_timeout: self.settings().max_timeout,
            idle_timeout: self.settings().idle_timeout,
            memory_bytes: profile.limits.memory_bytes,
            disk_bytes: profile.limits.disk_bytes,
            network: profile.grants.network.rules().iter().map(ToString::to_string).collect(),
            folders: profile
                .grants
                .folders
                .iter()
                .map(crate::config::Folder::as_seen_inside)
                .collect(),
            secrets: profile
                .grants
                .secrets
                .iter()
                .map(crate::config::SecretGrant::as_seen_inside)
                .collect(),
        })
    }
}
