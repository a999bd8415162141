//! Finds the regular files below a folder, without keeping the agent from its other work.

use std::ffi::CStr;
use std::os::fd::BorrowedFd;

use emberd_proto::check_path;
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, Stat};

use super::{DRAFT_PREFIX, FOLDER, is};

/// Deeper folders are not listed.
const MAX_DEPTH: usize = 64;
const ENTRIES_PER_TURN: usize = 256;

pub(super) struct Found<'a> {
    pub(super) folder: BorrowedFd<'a>,
    pub(super) name: &'a CStr,
    pub(super) path: Vec<u8>,
    pub(super) stat: Stat,
}

/// Looks at no more than `entries`, and returns whether that was all of them. What cannot be read, or
/// vanishes meanwhile, is left out.
pub(super) async fn walk(
    root: BorrowedFd<'_>,
    entries: usize,
    mut note: impl FnMut(Found),
) -> bool {
    let mut open: Vec<_> = Dir::read_from(root).into_iter().map(|it| (it, Vec::new())).collect();
    for count in 1..=entries {
        if count % ENTRIES_PER_TURN == 0 {
            tokio::task::yield_now().await;
        }
        let depth = open.len();
        let Some((listing, prefix)) = open.last_mut() else { return true };
        let (Some(Ok(entry)), Ok(folder)) = (listing.next(), listing.fd()) else {
            open.pop();
            continue;
        };
        let name = entry.file_name();
        let path = [prefix, name.to_bytes()].concat();
        if matches!(name.to_bytes(), b"." | b".." | b"__pycache__")
            || name.to_bytes().starts_with(DRAFT_PREFIX.as_bytes())
            || check_path(&path).is_err()
        {
            continue;
        }
        let Ok(stat) = fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
        if is(&stat, FileType::RegularFile) {
            note(Found { folder, name, path, stat });
        } else if depth <= MAX_DEPTH
            && let Ok(below) = fs::openat(folder, name, FOLDER, Mode::empty()).and_then(Dir::new)
        {
            open.push((below, [&path[..], b"/"].concat()));
        }
    }
    false
}
