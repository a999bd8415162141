//! Keeps text to what a model should have to read.

use emberd_proto::api::{OutputFile, ProfileInfo};
use emberd_proto::units::Size;
use serde_json::{Value, json};

/// The characters of output in one reply.
pub(super) const LIMIT: usize = 20_000;

/// Bounds on the nested progress bars that are followed: their number, and the bytes of one.
const MAX_BARS: usize = 32;
const MAX_BAR: usize = 1024;

pub(super) fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// `text`, or past `limit` characters its head and tail, around a note on `where_the_rest_is`.
pub(super) fn cut(text: &str, limit: usize, where_the_rest_is: &str) -> String {
    let length = text.chars().count();
    if length <= limit {
        return text.to_owned();
    }
    let starts = || text.char_indices().map(|(start, _)| start);
    let head = &text[..starts().nth(limit / 2).unwrap_or(0)];
    let tail = &text[starts().rev().take(limit - limit / 2).last().unwrap_or(text.len())..];
    let missing = length - limit;
    format!("{head}\n[... {missing} characters cut; {where_the_rest_is} ...]\n{tail}")
}

/// `bytes` as a terminal would leave them, where progress bars have redrawn their lines.
pub(super) fn last_frames(bytes: Vec<u8>) -> Vec<u8> {
    const UP: &[u8] = b"\x1b[A";
    let redraws = |pair: &[u8]| pair[0] == b'\r' && pair[1] != b'\n';
    if !bytes.windows(2).any(redraws) {
        return bytes;
    }
    // The lines down to the cursor's, and those below it, the nearest last.
    let (mut shown, mut below) = (Vec::new(), Vec::<Vec<u8>>::new());
    let (mut rest, mut line_start, mut has_returned) = (&bytes[..], 0, false);
    while let Some((&byte, after)) = rest.split_first() {
        if let Some(after) = rest.strip_prefix(UP) {
            if line_start > 0 && below.len() < MAX_BARS && shown.len() - line_start <= MAX_BAR {
                below.push(shown.split_off(line_start));
                shown.pop();
                let lookback = shown.len().saturating_sub(MAX_BAR);
                let start = shown[lookback..].iter().rposition(|&it| it == b'\n');
                line_start = start
                    .map_or(if lookback == 0 { 0 } else { shown.len() }, |it| lookback + it + 1);
            }
            rest = after;
            continue;
        }
        match byte {
            b'\r' => has_returned = true,
            b'\n' => {
                shown.push(byte);
                (line_start, has_returned) = (shown.len(), false);
                shown.extend(below.pop().unwrap_or_default());
            }
            _ => {
                if std::mem::take(&mut has_returned) {
                    shown.truncate(line_start);
                }
                shown.push(byte);
            }
        }
        rest = after;
    }
    for line in below.into_iter().rev().filter(|line| !line.trim_ascii().is_empty()) {
        shown.push(b'\n');
        shown.extend(line);
    }
    shown
}

/// The most that each of several texts may keep of `total`. Short ones leave more to the others.
pub(super) fn fair_share<const N: usize>(mut lengths: [usize; N], mut total: usize) -> usize {
    lengths.sort_unstable();
    for (index, length) in lengths.into_iter().enumerate() {
        let share = total / (N - index);
        if length > share {
            return share;
        }
        total -= length;
    }
    usize::MAX
}

/// What a sandbox of this profile has, and what it may do.
pub(super) fn environment(profile: &ProfileInfo) -> String {
    let ProfileInfo { python_version, packages, network, folders, secrets, .. } = profile;
    let list = |items: &[String], some: &str, none: &str| {
        if items.is_empty() { none.to_owned() } else { format!("{some} {}", items.join(", ")) }
    };
    format!(
        "Python {python_version} with the standard library{}. Limits: {} of memory, {} of files in \
         /sandbox (the working directory), and {} s a call unless `timeout` asks for more (at most \
         {} s). {}{}. {}.",
        list(packages, " and", " only"),
        Size(profile.memory_bytes),
        Size(profile.disk_bytes),
        profile.timeout.as_secs_f64(),
        profile.max_timeout.as_secs_f64(),
        list(network, "Code can reach only these hosts:", "Code has no network access"),
        list(secrets, ". These environment variables work as credentials in HTTPS headers:", ""),
        list(folders, "Of the user's files it sees only", "It sees none of the user's files"),
    )
}

/// As many of `files` as can be listed in `limit` characters.
pub(super) fn list_files(files: &[OutputFile], limit: usize) -> Vec<Value> {
    let mut used = 0;
    let entries = files.iter().map(|file| json!({"path": lossy(&file.path), "size": file.size}));
    let fits = |entry: &Value| {
        used += entry.to_string().len();
        used <= limit
    };
    entries.take_while(fits).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_cut_by_characters_and_only_past_the_limit() {
        assert_eq!(cut("äöüßé", 5, "gone"), "äöüßé");
        assert_eq!(cut("äöüßéñç", 5, "gone"), "äö\n[... 2 characters cut; gone ...]\néñç");
        assert_eq!(cut("ab", 0, "gone"), "\n[... 2 characters cut; gone ...]\n");
    }

    #[test]
    fn a_line_that_is_redrawn_keeps_its_last_frame() {
        for (printed, left) in [
            ("a\r\nb\r\n", "a\r\nb\r\n"),
            ("start\n\r1%\r50%\r100%\ndone", "start\n100%\ndone"),
            ("1\r2\r", "2"),
            ("\rout 0\n\rin 0\x1b[A\n\rin 1\x1b[A\rout 1\n\r    \x1b[A", "out 1"),
        ] {
            assert_eq!(lossy(&last_frames(printed.into())), left);
        }
    }

    #[test]
    fn short_texts_leave_their_share_to_long_ones() {
        assert_eq!(fair_share([30, 0, 70], 100), usize::MAX);
        assert_eq!(fair_share([500, 0, 10], 100), 90);
        assert_eq!(fair_share([500, 60, 10], 100), 45);
    }
}
