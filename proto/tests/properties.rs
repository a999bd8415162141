//! Seeded properties of the codec and of `check_path`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};
use std::time::Duration;

use emberd_proto::codec::{self, FrameError, FrameReader, MAX_FRAME};
use emberd_proto::socket::{ClientFrame, ServerFrame};
use emberd_proto::{InputFile, PathError, RunRequest, check_path};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncWriteExt, duplex};

thread_local! {
    static LARGEST_ALLOCATION: Cell<usize> = const { Cell::new(0) };
}

struct Watched;

#[expect(unsafe_code, reason = "only an allocator sees what is allocated")]
// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST_ALLOCATION.set(LARGEST_ALLOCATION.get().max(layout.size()));
        // SAFETY: the caller's promises hold for this call too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System.alloc`, above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watched = Watched;

fn largest_allocation_in(action: impl FnOnce()) -> usize {
    LARGEST_ALLOCATION.set(0);
    action();
    LARGEST_ALLOCATION.get()
}

/// Reads `bytes` as they arrive `step` at a time: the frames, and the error that ended them.
fn read_all(bytes: &[u8], step: usize) -> (Vec<ClientFrame>, Option<FrameError>) {
    let (mut writer, reader) = duplex(step);
    let write = async move { writer.write_all(bytes).await };
    let read = async move {
        let (mut reader, mut frames) = (FrameReader::new(reader), Vec::new());
        loop {
            match reader.next().await {
                Ok(Some(frame)) => frames.push(frame),
                end => return (frames, end.err()),
            }
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime");
    runtime.block_on(async { tokio::join!(write, read).1 })
}

fn encode_all(frames: &[ClientFrame]) -> Vec<u8> {
    frames.iter().flat_map(|frame| codec::encode(frame).expect("a short frame")).collect()
}

prop_compose! {
    fn run_request()(
        code in vec(any::<u8>(), 0..200),
        args in vec(any::<String>(), 0..3),
        env in vec(any::<(String, String)>(), 0..3),
        files in vec(any::<(String, u64)>(), 0..3),
        profile: Option<String>,
        timeout: Option<Duration>,
        memory_bytes: Option<u64>,
        uncapped_output: bool,
    ) -> RunRequest {
        let files = files.into_iter().map(|(path, size)| InputFile { path, size }).collect();
        let rest = RunRequest::default();
        RunRequest { code, args, env, files, profile, timeout, memory_bytes, uncapped_output, ..rest }
    }
}

fn frame() -> impl Strategy<Value = ClientFrame> {
    prop_oneof![
        run_request().prop_map(ClientFrame::Run),
        (any::<u8>(), 0..6000_usize).prop_map(|(byte, size)| ClientFrame::Input(vec![byte; size])),
        select(vec![ClientFrame::InputEnd, ClientFrame::Cancel, ClientFrame::Status]),
    ]
}

fn path() -> impl Strategy<Value = Vec<u8>> {
    let pieces: Vec<&[u8]> = vec![b"/", b"/", b".", b"..", b"a", b"b c", b"\xff", b"\\", b"\0"];
    vec(select(pieces), 0..7).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn frames_survive_any_splitting(frames in vec(frame(), 0..5), step in 1..3000_usize) {
        let (read, error) = read_all(&encode_all(&frames), step);
        prop_assert!(error.is_none(), "{error:?}");
        prop_assert_eq!(read, frames);
    }

    #[test]
    fn a_cut_loses_only_the_frame_it_is_in(whole in vec(frame(), 0..3), last in frame(), at: Index) {
        let (mut bytes, last) = (encode_all(&whole), encode_all(&[last]));
        bytes.extend(&last[..=at.index(last.len() - 1)]);
        let (read, error) = read_all(&bytes, 512);
        prop_assert!(matches!(error, Some(FrameError::CutShort)), "{error:?}");
        prop_assert_eq!(read, whole);
    }

    #[test]
    fn a_header_alone_allocates_nothing(claim in prop_oneof![1..1_u32 << 25, 1..=u32::MAX]) {
        let mut error = None;
        let largest = largest_allocation_in(|| error = read_all(&claim.to_le_bytes(), 4).1);
        prop_assert!(largest <= 64 << 10, "{largest} bytes");
        match error {
            Some(FrameError::TooLarge(size)) => prop_assert!(size > MAX_FRAME),
            Some(FrameError::CutShort) => prop_assert!(claim as usize <= MAX_FRAME),
            other => prop_assert!(false, "{other:?}"),
        }
    }

    /// A random number in a random place is often a length, a tag or a count of nanoseconds.
    #[test]
    fn a_damaged_frame_is_refused_or_read_exactly(
        request in run_request(),
        at: Index,
        (number, shift) in (any::<u64>(), 0..64_u32),
    ) {
        let mut body = encode_all(&[ClientFrame::Run(request)]).split_off(4);
        let at = at.index(body.len() - 7);
        body[at..at + 8].copy_from_slice(&u64::to_le_bytes(number >> shift));
        let mut decoded = None;
        let largest = largest_allocation_in(|| decoded = codec::decode::<ClientFrame>(&body).ok());
        prop_assert!(largest <= 2 * MAX_FRAME, "{largest} bytes");
        if let Some(frame) = decoded {
            prop_assert_eq!(encode_all(&[frame]).len(), body.len() + 4);
        }
    }

    #[test]
    fn garbage_after_any_tag_allocates_within_the_limit(
        tag in 0..8_u32,
        garbage in vec(prop_oneof![3 => Just(0), 1 => 0..4_u8, 1 => any::<u8>()], 0..80),
    ) {
        let body = [&tag.to_le_bytes()[..], &garbage].concat();
        let largest = largest_allocation_in(|| {
            let _ = (codec::decode::<ClientFrame>(&body), codec::decode::<ServerFrame>(&body));
        });
        prop_assert!(largest <= 2 * MAX_FRAME, "{largest} bytes");
    }

    #[test]
    fn check_path_agrees_with_the_standard_library(bytes in path()) {
        let parts = Path::new(OsStr::from_bytes(&bytes)).components();
        let names: Option<Vec<&[u8]>> = parts
            .filter(|part| *part != Component::CurDir)
            .map(|part| matches!(part, Component::Normal(_)).then(|| part.as_os_str().as_bytes()))
            .collect();
        let is_file = !bytes.contains(&0) && !bytes.ends_with(b"/");
        prop_assert_eq!(check_path(&bytes).ok(), names.filter(|names| is_file && !names.is_empty()));
    }
}

#[test]
fn the_largest_frame_passes_and_one_more_byte_does_not() {
    let input = |size| ClientFrame::Input(vec![0; size]);
    let largest = [input(MAX_FRAME - 12)];
    assert!(read_all(&encode_all(&largest), 1 << 20).0 == largest);
    assert!(matches!(codec::encode(&input(MAX_FRAME - 11)), Err(FrameError::TooLarge(_))));
}

#[test]
fn long_names_and_paths_are_refused() {
    assert!(check_path(&[b'a'; 255]).is_ok());
    assert_eq!(check_path(&[b'a'; 256]), Err(PathError::TooLong));
    assert!(check_path(format!("{}ab", "a/".repeat(511)).as_bytes()).is_ok());
    assert_eq!(check_path(format!("{}a", "a/".repeat(512)).as_bytes()), Err(PathError::TooLong));
}
