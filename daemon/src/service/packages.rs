//! Which packages a request gets.

use std::sync::Arc;
use std::time::{Duration, Instant};

use emberd_proto::api::{Event, Failure, FailureKind, Language, RunRequest};
use tokio::sync::mpsc;

use super::Service;
use super::sessions::SessionUse;
use crate::config::{Profile, Settings};
use crate::environments::{Environment, InlineMetadata};
use crate::runtime;
use crate::types::Requirements;

/// How long sessions do without the `data` profile before it is tried again.
const RETRY_AFTER: Duration = Duration::from_mins(1);

/// What a run asks for beside its profile.
pub(super) struct Dependencies {
    pub(super) requirements: Requirements,
    script: InlineMetadata,
}

/// When and why the `data` profile last failed to build.
pub(super) type BuildFailure = Option<(Instant, Failure)>;

impl Dependencies {
    /// The request has the last word on a package that its script names too.
    pub(super) fn of(request: &RunRequest) -> Result<Self, Failure> {
        let script = InlineMetadata::of(&request.code)?;
        let asked = Requirements::parse(&request.requirements)?;
        Ok(Self {
            requirements: Requirements::parse(&script.dependencies)?.overridden_by(&asked),
            script,
        })
    }

    /// Adds what `language` is run with, unless the profile or the request has chosen its version.
    pub(super) fn add_for(&mut self, language: Language, profile: &Profile) -> Result<(), Failure> {
        if language == Language::Pytest {
            let pytest = Requirements::parse(&["pytest".to_owned()])?;
            if pytest.overridden_by(&profile.packages) != profile.packages {
                self.requirements = pytest.overridden_by(&self.requirements);
            }
        }
        Ok(())
    }
}

impl Service {
    /// Has the default profile's pool ready before its first request.
    pub(super) fn warm_up(self: &Arc<Self>) {
        let service = self.clone();
        tokio::spawn(async move {
            let settings = service.settings();
            let Ok(profile) = settings.profile_named(None) else { return };
            if let Err(failure) = service.pools.get(profile, &mpsc::channel(1).0).await {
                tracing::warn!(profile = profile.name, "the profile is not ready: {failure}");
            }
        });
    }

    pub(super) async fn check_python(
        &self,
        profile: &Profile,
        needs: &Dependencies,
    ) -> Result<(), Failure> {
        if !needs.script.names_a_python() {
            return Ok(());
        }
        needs.script.check_python(self.pools.target(profile).python_version().await?)
    }

    /// The profile of a new session: the one that is named, else `data` where that can be built.
    pub(super) async fn session_profile(
        &self,
        name: Option<&str>,
        events: &mpsc::Sender<Event>,
    ) -> Result<Profile, Failure> {
        let settings = self.settings();
        if name.is_some() || settings.profile.is_some() {
            return settings.profile_named(name).cloned();
        }
        let data = settings.profile_named(Some("data"))?;
        let failure = if let Some(failure) = self.recent_data_failure() {
            failure
        } else {
            let Err(failure) = self.pools.get(data, events).await else { return Ok(data.clone()) };
            tracing::warn!("sessions will have the profile default, not data: {failure}");
            self.data_failure.lock().insert((Instant::now(), failure)).1.clone()
        };
        let notice = format!("this session has only the standard library: {failure}");
        let _ = events.send(Event::Progress(notice)).await;
        settings.profile_named(Some("default")).cloned()
    }

    /// What [`Self::session_profile`] will give, as far as can be told without a build.
    pub(super) fn likely_session_profile(&self, name: Option<&str>) -> Result<Profile, Failure> {
        let settings = self.settings();
        let usual = if self.recent_data_failure().is_some() { "default" } else { "data" };
        settings.profile_named(name.or(settings.profile.as_deref()).or(Some(usual))).cloned()
    }

    /// Whether a session that names no profile could start without waiting for a build.
    pub fn is_session_profile_ready(&self) -> bool {
        let profile = self.likely_session_profile(None);
        profile
            .is_ok_and(|profile| profile.packages.is_empty() || self.pools.is_open(&profile.name))
    }

    /// What each build of a profile's own packages is doing. Those of requests are their callers'.
    pub fn profile_builds(&self) -> Vec<String> {
        self.pools.profile_builds()
    }

    fn recent_data_failure(&self) -> Option<Failure> {
        let (at, failure) = self.data_failure.lock().clone()?;
        (at.elapsed() < RETRY_AFTER).then_some(failure)
    }

    /// Installs `packages` into a session, and says what that did.
    pub(super) async fn install(
        &self,
        session: &SessionUse,
        packages: Vec<String>,
        timeout: Option<Duration>,
        events: &mpsc::Sender<Event>,
    ) -> Result<String, Failure> {
        let added = Requirements::parse_typed(&packages)?;
        if added.is_empty() {
            return Err(Failure::invalid("no package is named"));
        }
        let (lease, profile) = (&session.sandbox.lease, &session.sandbox.profile);
        let _installing = session.sandbox.installing.lock().await;
        let before = lease.environment();
        let build =
            self.pools.extend(&session.session().owner, profile, before.clone(), &added, events);
        let limit = timeout.unwrap_or(Duration::MAX);
        let after = tokio::time::timeout(limit, build).await.map_err(|_| {
            let (what, seconds) = (added.summary(), limit.as_secs_f64());
            Failure::new(FailureKind::Busy, format!("{what} did not install within {seconds} s"))
                .with_hint("the build goes on, and the session is unchanged: ask again")
        })??;
        let store = &self.pools.environments.store;
        let lock = |environment: &Option<Arc<Environment>>| {
            let lock = environment.as_ref().map(|it| store.lock(it.id())).transpose();
            lock.map(Option::unwrap_or_default).map_err(Failure::internal)
        };
        let summary = summary(&added, &lock(&before)?, &lock(&after)?, session.has_run_code());
        lease.attach(after.as_ref()).await?;
        session.save();
        Ok(summary)
    }
}

/// What a session's user has to know about the change from one lock to another.
fn summary(
    asked: &Requirements,
    old: &Requirements,
    new: &Requirements,
    has_run_code: bool,
) -> String {
    let lacking = |from: &Requirements, other: &Requirements| -> Requirements {
        let others = other.brief();
        from.iter().filter(|it| !others.contains(&it.brief())).cloned().collect()
    };
    let (added, replaced) = (lacking(new, old), lacking(old, new));
    if added.is_empty() {
        return format!("Already installed: {}", asked.summary());
    }
    let installed = format!("Installed {}", added.brief().join(", "));
    if replaced.is_empty() {
        return installed;
    }
    let installed = format!("{installed} in place of {}", replaced.brief().join(", "));
    if !has_run_code {
        return installed;
    }
    format!(
        "{installed}. What is already imported or preloaded stays at its old version until the \
         interpreter restarts. To restart it, run `%restart`: files and packages \
         stay, and variables are lost."
    )
}

/// Has the index checked by `ca_file` too, unless it has roots of its own. uv takes only one file.
pub(super) fn trust_ca_file(settings: &mut Settings) -> Result<(), Failure> {
    if settings.trust.ca_file.is_none() {
        return Ok(());
    }
    let roots = settings.trust.bundle().map_err(Failure::invalid)?;
    let file = runtime::daemon_folder(settings).join("run/roots.pem");
    runtime::public_file(&file, roots.as_bytes(), 0o444).map_err(Failure::unavailable)?;
    settings.packages.ca_bundle.get_or_insert(file);
    Ok(())
}
