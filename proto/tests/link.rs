//! Flow control on the link, with an honest peer and with one that breaks the rules.

use std::time::Duration;

use emberd_proto::codec;
use emberd_proto::link::{Incoming, Link, LinkError, Side};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncWriteExt, DuplexStream, duplex, split};
use tokio::task::JoinSet;
use tokio::time::timeout;

type Bytes = Vec<u8>;
type End = (Link<Bytes, Bytes>, Incoming<Bytes, Bytes>);

/// The clock is paused, so this passes only once nothing else can happen.
const FOR_EVER: Duration = Duration::from_hours(1);
const OPEN: u32 = 0;
const MESSAGE: u32 = 1;

fn end(side: Side, stream: DuplexStream) -> End {
    let (reader, writer) = split(stream);
    Link::spawn(side, reader, writer)
}

fn pair(pipe_size: usize) -> (End, End) {
    let (daemon, agent) = duplex(pipe_size);
    (end(Side::Daemon, daemon), end(Side::Agent, agent))
}

/// What becomes of the daemon's end when its peer sends `frames`, and nobody reads its channels.
async fn fate_after(frames: impl IntoIterator<Item = Bytes>) -> Option<String> {
    let (ours, mut peer) = duplex(1 << 22);
    let (link, _incoming) = end(Side::Daemon, ours);
    let bytes: Bytes = frames.into_iter().flatten().collect();
    peer.write_all(&bytes).await.expect("room in the pipe");
    timeout(FOR_EVER, link.ended()).await.ok().map(|error| error.to_string())
}

fn open(id: u64) -> Bytes {
    codec::encode(&(OPEN, id)).expect("a short frame")
}

fn message(id: u64, size: usize) -> Bytes {
    codec::encode(&(MESSAGE, id, vec![0_u8; size])).expect("a short frame")
}

#[tokio::test(start_paused = true)]
async fn a_stalled_channel_blocks_its_sender_and_no_other_channel() {
    let ((daemon, _), (_agent, mut incoming)) = pair(4096);
    let ((stalled, _), (lively, _)) = (daemon.open(), daemon.open());
    let (_, mut unread) = incoming.recv().await.unwrap();
    let (_, mut read) = incoming.recv().await.unwrap();

    let mut accepted = 0;
    while timeout(FOR_EVER, stalled.send(vec![0; 1 << 16])).await.is_ok() {
        accepted += 1;
        assert!(accepted <= 4, "the window is 256 KiB");
    }
    for byte in 0..32 {
        lively.send(vec![byte; 1 << 16]).await.unwrap();
        assert_eq!(timeout(FOR_EVER, read.recv()).await.unwrap().unwrap()[0], byte);
    }
    for _ in 0..accepted {
        unread.recv().await.unwrap();
    }
    assert_eq!(timeout(FOR_EVER, stalled.send(vec![])).await, Ok(Ok(())));
}

#[tokio::test(start_paused = true)]
async fn a_sender_learns_that_its_reader_or_the_link_is_gone() {
    let ((daemon, _), (agent, mut incoming)) = pair(4096);
    let ((first, _), (second, mut answers)) = (daemon.open(), daemon.open());
    drop(incoming.recv().await);
    timeout(FOR_EVER, first.closed()).await.unwrap();
    assert_eq!(first.send(vec![]).await, Err(LinkError::Closed));

    drop(agent);
    assert!(matches!(answers.recv().await, Err(LinkError::Broken(_))));
    assert!(matches!(second.send(vec![]).await, Err(LinkError::Broken(_))));
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_ignores_the_window_loses_the_link() {
    let flood = |count, size| [vec![open(1)], vec![message(1, size); count]].concat();
    let lost = Some("the link is broken: the other end ignored flow control");
    assert_eq!(fate_after(flood(4, 1 << 16)).await, None);
    assert_eq!(fate_after(flood(5, 1 << 16)).await.as_deref(), lost);
    assert_eq!(fate_after(flood(5000, 0)).await.as_deref(), lost);
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_opens_too_many_channels_loses_the_link() {
    let channels = |count| (0..count).map(|index| open(2 * index + 1));
    assert_eq!(fate_after(channels(256)).await, None);
    assert!(fate_after(channels(257)).await.unwrap().ends_with("opened too many channels"));
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_takes_an_id_not_its_own_loses_the_link() {
    for frames in [vec![open(2)], vec![open(1), open(1)]] {
        assert!(fate_after(frames).await.unwrap().ends_with("opened a channel with a wrong id"));
    }
}

/// Sends messages of these sizes, a channel for each list, and returns the sizes that arrive.
async fn carry(channels: Vec<Vec<usize>>, pipe_size: usize) -> Vec<Vec<usize>> {
    let ((daemon, _), (_agent, mut incoming)) = pair(pipe_size);
    let (mut senders, mut arrived) = (JoinSet::new(), vec![Vec::new(); channels.len()]);
    for sizes in channels {
        let (sender, _) = daemon.open();
        senders.spawn(async move {
            for size in sizes {
                sender.send(vec![0; size]).await.expect("an open channel");
            }
        });
    }
    let mut receivers = Vec::new();
    while receivers.len() < arrived.len() {
        receivers.push(incoming.recv().await.expect("a channel").1);
    }
    // Last first, so that each is read while those before it are stalled.
    for (receiver, sizes) in receivers.iter_mut().zip(&mut arrived).rev() {
        while let Ok(message) = timeout(FOR_EVER, receiver.recv()).await.expect("no deadlock") {
            sizes.push(message.len());
        }
    }
    arrived
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_message_arrives_in_order(
        channels in vec(vec(prop_oneof![0..100_usize, 0..400_000_usize], 0..8), 1..4),
        pipe_size in 1000..100_000_usize,
    ) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        prop_assert_eq!(runtime.block_on(carry(channels.clone(), pipe_size)), channels);
    }
}
