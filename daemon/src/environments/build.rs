//! From requirements to an environment in the store.

use std::collections::HashSet;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use emberd_proto::units::Size;
use tokio::task::spawn_blocking;

use super::store::{self, Held, OWN_FOLDER, Record, SIZE_FILE};
use super::target::{Identity, Target};
use super::uv::{self, Uv};
use super::{Environment, Environments, Progress, Tool, source, tree};
use crate::types::Requirements;

/// Where a build step finds the environment that is being built. Python does not look there, so its
/// `.pth` files stay unread.
const STAGE: &str = "/.emberd/stage";
/// Within a tree.
const WHEELS: &str = ".emberd/wheels";
const FONT_CACHE: &str = ".emberd/matplotlib";

pub(super) struct Build {
    pub(super) environments: Arc<Environments>,
    pub(super) target: Arc<Target>,
    pub(super) key: String,
    /// The base's requirements and the request's.
    pub(super) wanted: Requirements,
    pub(super) base: Option<Arc<Environment>>,
    pub(super) progress: Progress,
}

impl Build {
    pub(super) async fn run(&self) -> Result<(Held, Record)> {
        let Environments { store, tools, settings, .. } = &*self.environments;
        let (scratch, downloads) = (store.scratch()?, store.downloads()?);
        let program = tools.get(Tool::Uv).await?;
        let uv = Uv {
            program,
            on_host: tools.uv_on_host().await?,
            settings,
            progress: &self.progress,
            python: self.target.stand_in(program, scratch.path()).await?,
            folder: scratch.path(),
            cache: &downloads.path,
            wheels: scratch.path().join("wheels"),
        };
        match self.base.as_ref().map(|base| base.path().join(WHEELS)).filter(|it| it.is_dir()) {
            Some(inherited) => tree::link(&inherited, &uv.wheels)?,
            None => tree::make_folder(&uv.wheels)?,
        }

        let lock = self.lock(&uv).await?;
        let python = self.target.identity().await?;
        let id = store::id_of(&python.name, &lock);
        let locked = lock.clone();
        let from_source = in_tree(&uv.wheels, move |it| keep_locked_wheels(it, &locked)).await?;
        let held = match store.hold(&id) {
            Some(held) => held,
            None => self.make(&uv, python, &id, &lock).await?,
        };
        store.write_lock(&id, &lock)?;
        let requirements = self.wanted.brief();
        let record =
            Record { environment: id, python: python.name.clone(), requirements, from_source };
        Ok((held, record))
    }

    /// The lock that these requirements had before, or else a new one.
    async fn lock(&self, uv: &Uv<'_>) -> Result<Requirements> {
        let store = &self.environments.store;
        let preferred = match (store.record(&self.key), &self.base) {
            (Some(record), _) if !record.from_source => return store.lock(&record.environment),
            (Some(record), _) => store.lock(&record.environment)?.brief().join("\n"),
            (None, Some(base)) => store.lock(base.id())?.to_string(),
            (None, None) => String::new(),
        };
        self.progress.say(format!("resolving {}", self.wanted.summary()));
        match uv.resolve(&self.wanted, &preferred).await {
            Err(why) if uv::lacks_wheels(&why) => {
                source::build_wheels(self, uv, &preferred, why).await?;
                uv.resolve(&self.wanted, &preferred).await
            }
            resolved => resolved,
        }
    }

    async fn make(
        &self,
        uv: &Uv<'_>,
        python: &Identity,
        id: &str,
        lock: &Requirements,
    ) -> Result<Held> {
        let root = uv.folder.join("tree");
        tree::make_folder(&root.join(&python.site))?;
        let foundation = self.foundation(lock)?;
        let lacking: Requirements = match &foundation {
            Some((_, had)) => {
                lock.iter().filter(|it| !had.iter().any(|had| had == *it)).cloned().collect()
            }
            None => lock.clone(),
        };
        let count = lacking.iter().count();
        self.progress
            .say(format!("installing {count} package{}", if count == 1 { "" } else { "s" }));
        uv.install(&lacking, &root).await?;

        let (tag, wheels) = (python.cache_tag.clone(), uv.wheels.clone());
        let (base, most) = (self.base.clone(), self.environments.settings.store_bytes);
        let sources = in_tree(&root, move |root| {
            ensure!(!root.join(OWN_FOLDER).exists(), "a package installs a folder {OWN_FOLDER}");
            tree::sanitise(root)?;
            tree::link(&wheels, &root.join(WHEELS))?;
            let sources = tree::share_with(root, base.as_deref().map(Environment::path), &tag)?;
            if let Some((base, _)) = foundation {
                let replaced =
                    sources.iter().map(|it| tree::bytecode_of(it, &tag)).collect::<HashSet<_>>();
                let is_inherited = |name: &Path| {
                    !name.starts_with(WHEELS) && name != SIZE_FILE && !replaced.contains(name)
                };
                tree::fill_from(base.path(), root, is_inherited)?;
            }
            let size = Size(tree::size(root));
            ensure!(size.0 <= most, "it takes {size}, and `packages.store_size` is {}", Size(most));
            Ok(sources)
        });
        self.compile(&root, python, sources.await?).await.context("cannot compile its modules")?;
        if lock.iter().any(|locked| locked.name == "matplotlib")
            && !root.join(FONT_CACHE).exists()
            && let Err(error) = self.list_fonts(&root, python).await
        {
            tracing::warn!("matplotlib will list its fonts in each sandbox: {error:#}");
        }
        // `pip` asks for this package before it installs a project from a session's own files.
        let projects = root.join(&python.site).join("_emberd_projects.pth");
        if lock.iter().any(|locked| locked.name == "installer") && !projects.exists() {
            tree::write(&projects, &include_bytes!("python/projects.pth")[..])?;
        }
        let (store, id) = (self.environments.store.clone(), id.to_owned());
        in_tree(&root, move |root| store.commit(&id, root)).await
    }

    /// The base and its lock, where `lock` only adds to that. The rest need then not be installed.
    fn foundation(&self, lock: &Requirements) -> Result<Option<(Arc<Environment>, Requirements)>> {
        let Some(base) = self.base.clone() else { return Ok(None) };
        let had = self.environments.store.lock(base.id())?;
        let is_kept = had.iter().all(|old| lock.iter().any(|new| new == old));
        Ok(is_kept.then_some((base, had)))
    }

    /// No package's code runs in this step, which is why other environments can reuse its output.
    async fn compile(&self, root: &Path, python: &Identity, sources: Vec<PathBuf>) -> Result<()> {
        if sources.is_empty() {
            return Ok(());
        }
        if sources.len() > 500 {
            self.progress.say(format!("compiling {} modules", sources.len()));
        }
        let build_sandbox = self.target.build_sandbox.clone().showing(root, STAGE);
        let input = serde_json::to_vec(&sources)?;
        let archive = build_sandbox.run(include_str!("python/compile.py"), &input).await?;
        let mut expected: HashSet<_> =
            sources.iter().map(|source| tree::bytecode_of(source, &python.cache_tag)).collect();
        in_tree(root, move |root| tree::unpack(archive, root, |name| expected.remove(name))).await
    }

    /// Fills matplotlib's cache of fonts, and has each interpreter start with it.
    async fn list_fonts(&self, root: &Path, python: &Identity) -> Result<()> {
        let build_sandbox = self.target.build_sandbox.clone().showing(root, STAGE);
        let archive = build_sandbox.run(include_str!("python/list_fonts.py"), b"").await?;
        let mut names = 0..1;
        let is_the_list = move |name: &Path| is_file_named(name, "json") && names.next().is_some();
        let unpack = move |cache: &Path| tree::unpack(archive.take(16 << 20), cache, is_the_list);
        in_tree(&root.join(FONT_CACHE), unpack).await?;
        let site = root.join(&python.site);
        tree::write(&site.join("_emberd_fonts.py"), &include_bytes!("python/use_fonts.py")[..])?;
        Ok(tree::write(&site.join("_emberd_fonts.pth"), &b"import _emberd_fonts\n"[..])?)
    }
}

/// Whether `name` is a bare file name with this `ending`.
pub(super) fn is_file_named(name: &Path, ending: &str) -> bool {
    name.file_name() == Some(name.as_os_str()) && name.extension().is_some_and(|it| it == ending)
}

/// Removes the built wheels that `lock` does not name. Returns whether any are left.
fn keep_locked_wheels(folder: &Path, lock: &Requirements) -> Result<bool> {
    let mut any = false;
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let hash = format!("sha256:{}", hex::encode(tree::digest(&path)?));
        if lock.iter().any(|locked| locked.hashes.contains(&hash)) {
            any = true;
        } else {
            fs::remove_file(path)?;
        }
    }
    Ok(any)
}

/// Works through a tree's files, off the threads that serve requests.
pub(super) async fn in_tree<T: Send + 'static>(
    root: &Path,
    work: impl FnOnce(&Path) -> Result<T> + Send + 'static,
) -> Result<T> {
    let root = root.to_owned();
    spawn_blocking(move || work(&root)).await?
}
