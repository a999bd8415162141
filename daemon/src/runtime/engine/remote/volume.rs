//! The daemon's volume in the engine, with a copy of each thing that a container has mounted.
//!
//! | Folder | Holds | Until |
//! |---|---|---|
//! | `environments` | Those of the store, under their own names | They leave the store |
//! | `shared` | What else never changes, such as the agent | The next daemon starts |
//! | `own` | One container's copy of a folder that may change | The container is gone |
//!
//! A container mounts them by their paths on the engine's host, since only newer engines can mount
//! part of a volume.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bollard::Docker;
use bollard::models::{ContainerCreateBody, VolumeCreateRequest};
use bollard::query_parameters::RemoveVolumeOptions;
use emberd_proto::link::Mount;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::{MappedMutexGuard, MutexGuard};

use super::archive::Copy;
use super::caretaker::Caretaker;
use crate::runtime::daemon_dir::DaemonDir;
use crate::runtime::engine::{OWNER_LABEL, SOCKET_LABEL};
use crate::runtime::system::Processors;

const ENVIRONMENTS: &str = "environments";
const SHARED: &str = "shared";
const OWN: &str = "own";

pub(crate) struct Volume {
    api: Docker,
    dir: Arc<DaemonDir>,
    image: String,
    /// The store's folder of environments.
    store: PathBuf,
    /// Where the volume is on the engine's host.
    mount_point: PathBuf,
    /// Held for each change.
    caretaker: tokio::sync::Mutex<Option<Caretaker>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The places in `environments` and `shared` whose copies are whole.
    whole: HashSet<PathBuf>,
    /// Profiles' environments, with which others share most of their files.
    bases: Vec<Copy>,
    processors: Processors,
}

/// What one container has in the volume. Dropping it removes what is the container's own.
pub(crate) struct Copies {
    volume: Arc<Volume>,
    own: Vec<Copy>,
}

impl Volume {
    pub(crate) async fn open(
        api: Docker,
        dir: Arc<DaemonDir>,
        image: String,
        store: PathBuf,
    ) -> Result<Arc<Self>> {
        let mount_point = create(&api, &dir).await?;
        let (caretaker, state) = Default::default();
        let volume = Self { api, dir, image, store, mount_point, caretaker, state };
        let mut caretaker = volume.caretaker().await?;
        for earlier in [SHARED, OWN] {
            caretaker.remove(earlier.as_ref()).await?;
        }
        volume.state.lock().whole.retain(|place| place.starts_with(ENVIRONMENTS));
        volume.remove_evicted(&mut caretaker).await?;
        drop(caretaker);
        Ok(volume.into())
    }

    pub(crate) fn processors(&self) -> Processors {
        self.state.lock().processors.clone()
    }

    /// Copies what `mounts` show, and points them at the copies.
    pub(crate) async fn provide(self: &Arc<Self>, mounts: &mut [Mount]) -> Result<Copies> {
        // An engine that has restarted may have lost the volume. One that is busy has not.
        if self.caretaker.try_lock().is_ok() {
            drop(self.caretaker().await?);
        }
        let mut copies = Copies { volume: self.clone(), own: Vec::new() };
        for mount in mounts {
            ensure!(!mount.writable, "the engine cannot write to {}", mount.source);
            let place = copies.add(mount.source.as_ref()).await;
            let place =
                place.with_context(|| format!("cannot copy {} to the engine", mount.source))?;
            mount.source = self.mount_point.join(place).to_string_lossy().into_owned();
        }
        Ok(copies)
    }

    /// Call it once every container is gone. A volume with packages is kept for the next daemon.
    pub(crate) async fn close(&self) -> Result<()> {
        let empty = Path::new(ENVIRONMENTS).join("empty");
        if self.state.lock().whole.iter().all(|place| place.starts_with(SHARED) || *place == empty)
        {
            self.api.remove_volume(&name(&self.dir), None::<RemoveVolumeOptions>).await?;
        }
        Ok(())
    }

    /// The place of the copy that all containers share, if `source` never changes.
    fn shared_place(&self, source: &Path) -> Result<Option<PathBuf>> {
        if let Ok(name) = source.strip_prefix(&self.store) {
            return Ok(Some(Path::new(ENVIRONMENTS).join(name)));
        }
        let it = source.metadata()?;
        let is_fixed =
            it.is_file() || source.starts_with(self.dir.path("run")) || source.starts_with("/nix");
        let version =
            format!("{} {} {} {}", source.display(), it.ino(), it.mtime(), it.mtime_nsec());
        Ok(is_fixed.then(|| Path::new(SHARED).join(hex::encode(&Sha256::digest(version)[..16]))))
    }

    async fn copy_once(self: &Arc<Self>, copy: Copy) -> Result<()> {
        if self.state.lock().whole.contains(&copy.place) {
            return Ok(());
        }
        // An upload that a request abandoned could go on beside the next, and undo part of it.
        let volume = self.clone();
        let upload = async move {
            let mut caretaker = volume.caretaker().await?;
            if !volume.state.lock().whole.contains(&copy.place) {
                volume.remove_evicted(&mut caretaker).await?;
                caretaker.upload(copy.clone(), volume.bases()).await?;
                caretaker.mark(&copy.place).await?;
                volume.state.lock().whole.insert(copy.place);
            }
            Ok(())
        };
        tokio::spawn(upload).await?
    }

    async fn copy_again(self: &Arc<Self>, copy: Copy) -> Result<()> {
        let volume = self.clone();
        tokio::spawn(async move { volume.caretaker().await?.upload(copy, volume.bases()).await })
            .await?
    }

    fn bases(&self) -> Vec<Copy> {
        let state = self.state.lock();
        state.bases.iter().filter(|base| state.whole.contains(&base.place)).cloned().collect()
    }

    /// Removes the environments that have left the store, which no sandbox therefore has.
    async fn remove_evicted(&self, caretaker: &mut Caretaker) -> Result<()> {
        let is_evicted = |place: &PathBuf| {
            place.strip_prefix(ENVIRONMENTS).is_ok_and(|name| !self.store.join(name).exists())
        };
        let evicted: Vec<_> = self.state.lock().whole.extract_if(is_evicted).collect();
        self.state.lock().bases.retain(|base| !evicted.contains(&base.place));
        for place in evicted {
            caretaker.remove(&place).await?;
        }
        Ok(())
    }

    /// Starts another if it has ended, and then learns anew what the volume holds.
    async fn caretaker(&self) -> Result<MappedMutexGuard<'_, Caretaker>> {
        let mut slot = self.caretaker.lock().await;
        if slot.as_mut().is_none_or(Caretaker::has_ended) {
            *slot = None;
            create(&self.api, &self.dir).await?;
            let labels = Some([(OWNER_LABEL.into(), self.dir.id.clone())].into());
            let base = ContainerCreateBody {
                image: Some(self.image.clone()),
                labels,
                ..Default::default()
            };
            let started = Caretaker::start(&self.api, base, &name(&self.dir)).await;
            let (caretaker, inventory) = started.context("cannot open the daemon's volume")?;
            let mut state = self.state.lock();
            (state.whole, state.processors) =
                (inventory.marks.into_iter().collect(), inventory.processors);
            *slot = Some(caretaker);
        }
        Ok(MutexGuard::map(slot, |slot| slot.as_mut().expect("it has just been filled")))
    }
}

fn name(dir: &DaemonDir) -> String {
    format!("emberd-{}", dir.id)
}

/// Makes the volume unless it is there, and returns its path on the engine's host.
async fn create(api: &Docker, dir: &DaemonDir) -> Result<PathBuf> {
    let labels = [(SOCKET_LABEL.into(), dir.socket.to_string_lossy().into_owned())];
    let request = VolumeCreateRequest {
        name: Some(name(dir)),
        labels: Some(labels.into()),
        ..Default::default()
    };
    Ok(api.create_volume(request).await.context("cannot make a volume")?.mountpoint.into())
}

impl Copies {
    async fn add(&mut self, source: &Path) -> Result<PathBuf> {
        let volume = &self.volume;
        // Each environment is copied when a sandbox is first given it.
        if source == volume.store {
            return Ok(ENVIRONMENTS.into());
        }
        let Some(place) = volume.shared_place(source)? else {
            let place = Path::new(OWN).join(uuid::Uuid::new_v4().simple().to_string());
            let copy = Copy { source: source.into(), place: place.clone() };
            self.own.push(copy.clone());
            return volume.copy_again(copy).await.map(|()| place);
        };
        let copy = Copy { source: source.into(), place: place.clone() };
        volume.copy_once(copy.clone()).await?;
        let mut state = volume.state.lock();
        if place.starts_with(ENVIRONMENTS) && !state.bases.contains(&copy) {
            state.bases.push(copy);
        }
        Ok(place)
    }

    /// Shows the container what is now at `source`: a folder of its own, or an environment.
    pub(crate) async fn update(&self, source: &Path) -> Result<()> {
        if let Some(own) = self.own.iter().find(|own| own.source == source) {
            return self.volume.copy_again(own.clone()).await;
        }
        let place =
            self.volume.shared_place(source)?.context("the container has no such folder")?;
        self.volume.copy_once(Copy { source: source.into(), place }).await
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        let (volume, own) = (self.volume.clone(), std::mem::take(&mut self.own));
        let remove = async move {
            // What is left goes when the next daemon starts.
            if let Some(caretaker) = volume.caretaker.lock().await.as_mut() {
                for copy in own {
                    let _ = caretaker.remove(&copy.place).await;
                }
            }
        };
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(remove);
        }
    }
}
