//! How an interpreter's image is read: by requests for ranges, as `agent/snapshot/image.rs` describes.
//! A loader asks only for the pages that it lacks.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use emberd_proto::codec::CHUNK;
use tokio::sync::mpsc;

use super::blob::Blob;

const MAX_RANGES: usize = 1024;
const PAGE: u64 = 4096;
const TABLES: u64 = 4;

/// A request for all of an image, and then the last one.
pub(super) fn everything() -> Bytes {
    [1, 0, u64::MAX, 0].into_iter().flat_map(u64::to_le_bytes).collect()
}

/// The requests of a loader, which is hostile.
pub(super) struct Requests {
    unread: Vec<u8>,
    /// Where the image lies in its blob.
    image: Range<u64>,
    /// A loader needs no byte twice.
    bytes_left: u64,
    /// Nor more than a range for each page and table.
    ranges_left: u64,
}

impl Requests {
    pub(super) fn new(image: Range<u64>) -> Self {
        let bytes_left = image.end - image.start;
        Self { unread: Vec::new(), bytes_left, ranges_left: bytes_left / PAGE + TABLES, image }
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.unread.extend_from_slice(bytes);
    }

    /// The blob's ranges for the next request, if that is whole. Fails for a malformed one, and for
    /// the empty one that is the last.
    pub(super) fn next(&mut self) -> io::Result<Option<Vec<Range<u64>>>> {
        let malformed = || io::Error::from(io::ErrorKind::InvalidData);
        let Some((count, rest)) = self.unread.as_chunks().0.split_first() else { return Ok(None) };
        let count = usize::try_from(u64::from_le_bytes(*count)).ok();
        let count = count.filter(|count| (1..=MAX_RANGES).contains(count)).ok_or_else(malformed)?;
        let Some(pairs) = rest.as_chunks::<2>().0.get(..count) else { return Ok(None) };
        let mut ranges = Vec::with_capacity(count);
        for [offset, length] in pairs.iter().map(|pair| pair.map(u64::from_le_bytes)) {
            let start = self.image.start.saturating_add(offset).min(self.image.end);
            let end = start.saturating_add(length).min(self.image.end);
            self.bytes_left = self.bytes_left.checked_sub(end - start).ok_or_else(malformed)?;
            self.ranges_left = self.ranges_left.checked_sub(1).ok_or_else(malformed)?;
            ranges.push(start..end);
        }
        self.unread.drain(..8 + 16 * count);
        Ok(Some(ranges))
    }
}

/// Sends these ranges of `blob` in full chunks, for as long as anyone reads.
pub(super) async fn send(
    blob: &Blob,
    ranges: impl IntoIterator<Item = Range<u64>>,
    reader: &mpsc::Sender<Bytes>,
) -> io::Result<()> {
    let (mut chunk, mut filled) = (vec![0; CHUNK], 0);
    for Range { mut start, end } in ranges {
        while start < end {
            let count = usize::try_from(end - start).unwrap_or(CHUNK).min(CHUNK - filled);
            blob.read_exact_at(&mut chunk[filled..][..count], start)?;
            (start, filled) = (start + count as u64, (filled + count) % CHUNK);
            if filled == 0
                && reader.send(std::mem::replace(&mut chunk, vec![0; CHUNK]).into()).await.is_err()
            {
                return Ok(());
            }
        }
    }
    if filled > 0 {
        chunk.truncate(filled);
        let _ = reader.send(chunk.into()).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(words: &[u64]) -> Requests {
        let mut requests = Requests::new(100..200);
        for word in words {
            requests.push(&word.to_le_bytes());
        }
        requests
    }

    #[test]
    fn a_range_stays_within_the_image() {
        let mut requests = ask(&[3, 0, 10, 90, u64::MAX, u64::MAX, 5, 1, 20]);
        assert_eq!(requests.next().unwrap().unwrap(), [100..110, 190..200, 200..200]);
        assert_eq!(requests.next().unwrap(), None);
    }

    #[test]
    fn a_loader_gets_no_more_than_the_image_holds() {
        assert!(ask(&[2, 0, 60, 0, 60]).next().is_err());
        assert!(ask(&[u64::MAX]).next().is_err());
        assert!(ask(&[0]).next().is_err());
        assert!(ask(&[5, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]).next().is_err());
    }
}
