//! Keeps secrets out of a response, by writing `*` over each of their bytes.

use std::sync::Arc;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt, stream};
use hyper::header::{HeaderMap, HeaderValue};

/// Finds each form of each secret, in either letter case.
#[derive(Clone)]
pub(super) struct Mask(Arc<AhoCorasick>);

impl Mask {
    /// No form may be empty, or have a line break.
    pub(super) fn new(forms: &[String]) -> Self {
        let mut builder = AhoCorasick::builder();
        // The other kinds take longer to build than most responses take to search.
        builder.ascii_case_insensitive(true).kind(Some(AhoCorasickKind::NoncontiguousNFA));
        Self(builder.build(forms).expect("their number and lengths are bounded").into())
    }

    pub(super) fn headers(&self, headers: &HeaderMap) -> HeaderMap {
        let masked = |value: &HeaderValue| {
            HeaderValue::from_bytes(&self.over(value.as_bytes())).expect("a value may have `*`")
        };
        let kept = headers.iter().filter(|(name, _)| !self.0.is_match(name.as_str()));
        kept.map(|(name, value)| (name.clone(), masked(value))).collect()
    }

    /// The body keeps its length, and each whole line is passed on at once.
    pub(super) fn body<E>(
        self,
        chunks: impl Stream<Item = Result<Bytes, E>>,
    ) -> impl Stream<Item = Result<Bytes, E>> {
        let mut window = Window { mask: self, bytes: BytesMut::new(), passed: 0 };
        let chunks = chunks.map(Some).chain(stream::iter([None]));
        chunks.scan(false, move |has_failed, chunk| {
            let next = (!*has_failed).then(|| Ok(window.pass(chunk.transpose()?.as_deref())));
            *has_failed = matches!(next, Some(Err(_)));
            std::future::ready(next)
        })
    }

    fn over(&self, bytes: &[u8]) -> Vec<u8> {
        let mut masked = bytes.to_vec();
        self.0.find_overlapping_iter(bytes).for_each(|found| masked[found.range()].fill(b'*'));
        masked
    }
}

/// The part of a body in which a secret could still turn out to lie.
struct Window {
    mask: Mask,
    bytes: BytesMut,
    /// How many of them have been passed on.
    passed: usize,
}

impl Window {
    /// Takes the next chunk, or the body's end, and returns what can be passed on.
    fn pass(&mut self, chunk: Option<&[u8]>) -> Bytes {
        self.bytes.extend_from_slice(chunk.unwrap_or_default());
        let reach = self.mask.0.max_pattern_len().saturating_sub(1);
        // Holding back only what begins a secret would let a sandbox guess it, a byte at a time.
        let last_line = self.bytes.iter().rev().take(reach).take_while(|byte| **byte != b'\n');
        let end = self.bytes.len() - if chunk.is_some() { last_line.count() } else { 0 };
        let ready = Bytes::from(self.mask.over(&self.bytes)).slice(self.passed..end);
        drop(self.bytes.split_to(end.saturating_sub(reach)));
        self.passed = end.min(reach);
        ready
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn window(forms: &[&str]) -> Window {
        let forms: Vec<String> = forms.iter().map(ToString::to_string).collect();
        Window { mask: Mask::new(&forms), bytes: BytesMut::new(), passed: 0 }
    }

    #[test]
    fn how_much_is_held_back_says_nothing_of_the_secret() {
        let passed = |text: &'static str| window(&["secret-value"]).pass(Some(text.as_bytes()));
        assert_eq!(passed("a long line, secre").len(), passed("a long line, other").len());
        assert_eq!(passed("data: SECRET-value\n\n"), "data: ************\n\n");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_body_is_masked_alike_however_it_is_cut(chunks in prop::collection::vec("[ab\n]{0,6}", 0..12)) {
            let mut window = window(&["abab", "bba", "aaaaab"]);
            let whole = window.mask.over(chunks.concat().as_bytes());
            let chunks = chunks.iter().map(|chunk| Some(chunk.as_bytes())).chain([None]);
            let passed: Vec<u8> = chunks.flat_map(|chunk| window.pass(chunk)).collect();
            prop_assert_eq!(passed, whole);
        }
    }
}
