//! The extended attributes that a user may set on a file.

use std::io;
use std::path::Path;

use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, getxattr, listxattr, setxattr};

/// For all of a file's names, and for each value. What is longer is left out.
const MAX_BYTES: usize = 16 << 10;
const MAX_ATTRIBUTES: usize = 128;

pub(super) fn of(path: &Path) -> Vec<(String, Vec<u8>)> {
    let mut names = Vec::with_capacity(MAX_BYTES);
    // A file system that has no attributes lists none.
    let _ = listxattr(path, spare_capacity(&mut names));
    let names = names.split(|&byte| byte == 0).filter_map(|name| str::from_utf8(name).ok());
    let with_value = |name: &str| {
        let mut value = Vec::with_capacity(MAX_BYTES);
        getxattr(path, name, spare_capacity(&mut value)).ok()?;
        value.shrink_to_fit();
        Some((name.into(), value))
    };
    names
        .filter(|name| name.starts_with("user."))
        .take(MAX_ATTRIBUTES)
        .filter_map(with_value)
        .collect()
}

pub(super) fn set(path: &Path, attributes: &[(String, Vec<u8>)]) -> io::Result<()> {
    attributes
        .iter()
        .try_for_each(|(name, value)| Ok(setxattr(path, name, value, XattrFlags::empty())?))
}
