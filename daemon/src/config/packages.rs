//! The `[packages]` settings: where packages come from, and where environments are kept.

use std::path::{Path, PathBuf};
use std::time::Duration;

use emberd_proto::api::Failure;
use emberd_proto::units::GIB;
use url::Url;

use super::Scope::Daemon;
use super::files::LIST_SEPARATOR;
use super::kinds::{self, Choice, Input, Kind};
use super::reader::{Reader, row};
use super::{Machine, Secret};
use crate::types::Requirements;

const PUBLIC_INDEX: &str = "https://pypi.org/simple";
/// What uv and pip would use on this host, the strongest first.
const INDEX_VARIABLES: [&str; 3] = ["UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"];

/// What `data` had in the first release.
const FIRST_DATA_PACKAGES: [&str; 9] = [
    "matplotlib",
    "numpy",
    "openpyxl",
    "pandas",
    "pillow",
    "requests",
    "scikit-learn",
    "scipy",
    "sympy",
];
const LATER_DATA_PACKAGES: [&str; 10] = [
    "ipython",
    "jinja2",
    // Only a font, but not published by its makers.
    "noto-cjk-sans-jp-regular==0.0.1 ; python_version >= '3.9' \
     --hash=sha256:7d3db65a6fdc4cc64d7bed5c869a1f70c99da9ef4cbce9c5dd94756207a2ac85",
    "plotly",
    "pyarrow",
    "seaborn",
    "statsmodels",
    "tabulate",
    "tqdm",
    "xlsxwriter",
];
/// Enough to clean a CSV file of 70 MB with pandas, which takes about 650 MB.
pub(super) const DATA_MEMORY: u64 = GIB;
const DATA_PRELOAD: [&str; 4] =
    ["numpy", "pandas", "matplotlib.pyplot", "matplotlib.backends.backend_agg"];

/// With what `pip install -e .` would otherwise fetch first.
const DEV_PACKAGES: [&str; 4] = ["build", "installer", "pytest", "setuptools"];

#[derive(Debug, Clone, PartialEq)]
pub struct Packages {
    pub index: Index,
    /// Trusted in place of the system's certificates.
    pub ca_bundle: Option<PathBuf>,
    pub source_builds: SourceBuilds,
    pub build_timeout: Duration,
    pub store: PathBuf,
    pub store_bytes: u64,
    /// The operator's own programs, in place of the pinned ones.
    pub uv: Option<PathBuf>,
    pub ruff: Option<PathBuf>,
}

impl Packages {
    /// The folder in the store that has every environment.
    pub fn environments(&self) -> PathBuf {
        self.store.join("v1/trees")
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Index {
    /// It may hold a password.
    Url(Secret),
    /// A folder of wheels and source archives.
    Folder(PathBuf),
}

/// What becomes of a package that has no wheel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SourceBuilds {
    Sandboxed,
    Off,
}

impl Choice for SourceBuilds {
    const WORDS: &[(&str, Self)] = &[("sandboxed", Self::Sandboxed), ("off", Self::Off)];
}

const INDEX: Kind<Index> = Kind { parse: index, show: show_index, is_secret: true };

/// Its files are directly in the settings' folder, since a sandbox may be granted any other.
pub(super) const REQUIREMENTS: Kind<Requirements> = kinds::kind(
    |input| {
        let read = Requirements::parse_in(input.base, input.text.split(LIST_SEPARATOR));
        read.map_err(|why| format!("{why:#}"))
    },
    |requirements| {
        let constraints = requirements.constraints().map(|it| it.brief() + " --constraint");
        requirements.brief().into_iter().chain(constraints).collect::<Vec<_>>().join(", ")
    },
);

/// Packages, and modules to preload.
pub(super) type BuiltIn = (Requirements, &'static [&'static str]);

/// What a profile of this name has unless it says otherwise.
pub(super) fn built_in(profile: &str) -> BuiltIn {
    let (packages, modules): (_, &[&str]) = match profile {
        "data" => ([&FIRST_DATA_PACKAGES[..], &LATER_DATA_PACKAGES].concat(), &DATA_PRELOAD),
        "dev" => (DEV_PACKAGES.into(), &[]),
        _ => return Default::default(),
    };
    (Requirements::parse(packages).expect("these are requirements"), modules)
}

/// What will do where `packages` cannot be built: a host without a network may have imported it.
pub fn earlier_packages(packages: &Requirements) -> Option<Requirements> {
    Requirements::parse(FIRST_DATA_PACKAGES).ok().filter(|_| *packages == built_in("data").0)
}

#[rustfmt::skip]
pub(super) fn read(from: &mut Reader, machine: &Machine, state_dir: &Path) -> Result<Packages, Failure> {
    Ok(Packages {
        index: from.get(row("packages.index", Daemon, INDEX), usual_index(machine))?,
        ca_bundle: from.optional(row("packages.ca_bundle", Daemon, kinds::PATH))?,
        source_builds: from.get(row("packages.source_builds", Daemon, kinds::choice()), SourceBuilds::Sandboxed)?,
        build_timeout: from.get(row("packages.build_timeout", Daemon, kinds::SECONDS), Duration::from_mins(15))?,
        store: from.get(row("packages.store", Daemon, kinds::PATH), state_dir.join("packages"))?,
        store_bytes: from.get(row("packages.store_size", Daemon, kinds::DISK), 10 * GIB)?,
        uv: from.optional(row("packages.uv", Daemon, kinds::PATH))?,
        ruff: from.optional(row("packages.ruff", Daemon, kinds::PATH))?,
    })
}

fn usual_index(machine: &Machine) -> Index {
    let set = INDEX_VARIABLES.iter().filter_map(|name| machine.variables.get(*name)?.to_str());
    let mut urls = set.filter(|url| !url.is_empty());
    Index::Url(Secret(urls.next().unwrap_or(PUBLIC_INDEX).trim_end_matches('/').into()))
}

fn index(input: &Input) -> Result<Index, String> {
    if !input.text.contains("://") {
        return (kinds::PATH.parse)(input).map(Index::Folder);
    }
    match Url::parse(input.text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => {
            Ok(Index::Url(Secret(url.as_str().trim_end_matches('/').into())))
        }
        _ => Err("expected the http or https URL of a simple index, or a folder of wheels".into()),
    }
}

fn show_index(index: &Index) -> String {
    match index {
        Index::Folder(folder) => folder.display().to_string(),
        Index::Url(url) => Url::parse(url.expose())
            .map(|url| format!("{}{}", url.origin().ascii_serialization(), url.path()))
            .unwrap_or_default(),
    }
}
