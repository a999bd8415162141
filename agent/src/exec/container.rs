//! Starting a container's long-lived processes.

use std::path::Path;

use emberd_proto::api::Failure;
use emberd_proto::link::{Greeting, Setup, paths};

use super::connection::Connection;
use super::meter::Hierarchy;
use crate::confine::template::LoadedTemplate;
use crate::confine::{self, Confiner};

/// A container that is ready to make sandboxes.
pub(crate) struct Container {
    pub(super) setup: Setup,
    pub(crate) greeting: Greeting,
    /// Its own cgroup or, where it is shared, the parent of its sandboxes'.
    pub(super) cgroup: Option<Hierarchy>,
    pub(super) confiner: Confiner,
    pub(super) template: LoadedTemplate,
}

impl Container {
    pub(crate) fn start(setup: Setup, daemon: &Connection) -> Result<Self, Failure> {
        let [link, lifeline] = daemon.link_and_lifeline();
        confine::enter_container(&setup, lifeline).map_err(Failure::unavailable)?;
        // The cgroup's files are opened now, since the next step hides them.
        let folder =
            Path::new(if setup.is_shared { paths::SANDBOX_CGROUPS } else { paths::CGROUP });
        let cgroup = setup.has_cgroup.then(|| Hierarchy::open(folder)).transpose();
        let cgroup = cgroup.map_err(Failure::unavailable)?;
        let confiner = Confiner::start(&setup).map_err(Failure::unavailable)?;
        let template = LoadedTemplate::start(&setup, Some(link)).map_err(Failure::invalid)?;
        confine::drop_capabilities().map_err(Failure::unavailable)?;

        let own = cgroup.as_ref().map(Hierarchy::of_container).transpose();
        let greeting = Greeting {
            python_version: template.python_version.clone(),
            baseline_bytes: own.map_err(Failure::unavailable)?.map_or(0, |it| it.baseline_bytes),
        };
        Ok(Self { setup, greeting, cgroup, confiner, template })
    }
}
