//! Requirements files, and what to say about a module that is missing.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use emberd_proto::ErrorInfo;

use crate::environments::{MAX_TEXT, Requirements};

/// Well-known modules whose package has another name.
const PACKAGE_NAMES: [(&str, &str); 8] = [
    ("bs4", "beautifulsoup4"),
    ("cv2", "opencv-python-headless"),
    ("dateutil", "python-dateutil"),
    ("docx", "python-docx"),
    ("dotenv", "python-dotenv"),
    ("PIL", "pillow"),
    ("sklearn", "scikit-learn"),
    ("yaml", "pyyaml"),
];

/// The file's text, checked here so that a mistake is reported with the file's name.
pub(super) fn read_requirements(path: &Path) -> Result<String> {
    let read = || -> Result<String> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_TEXT + 1).read_to_end(&mut bytes)?;
        let text =
            String::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8; save it as that"))?;
        Requirements::parse([&text])?;
        Ok(text)
    };
    read().with_context(|| format!("cannot use the requirements in {}", path.display()))
}

/// How to get the module whose absence ended a script.
pub(super) fn hint(error: &ErrorInfo) -> Option<String> {
    let is_missing = error.name == "ModuleNotFoundError";
    let module = error.message.strip_prefix("No module named '")?.strip_suffix('\'')?;
    // The script chose these words, and a missing part of a package is another matter.
    if !is_missing || !module.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return None;
    }
    let known = PACKAGE_NAMES.iter().find(|(name, _)| *name == module);
    let package = known.map_or(module, |(_, package)| package);
    Some(format!(
        "if {module} is a package, add `--with {package}`; \
         `--profile data` has numpy, pandas, matplotlib, scipy and more"
    ))
}
