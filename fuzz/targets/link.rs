//! Whatever a container sends, the daemon's end of the link comes to an end, and so does each channel.

#![no_main]

use std::io::Cursor;

use emberd_proto::link::{FromAgent, Link, Side, ToAgent};

async fn listen(stream: Vec<u8>) {
    let (link, mut incoming) =
        Link::<ToAgent, FromAgent>::spawn(Side::Daemon, Cursor::new(stream), tokio::io::sink());
    let (_sender, mut ours) = link.open();
    while ours.recv().await.is_ok() {}
    while let Some((_sender, mut theirs)) = incoming.recv().await {
        while theirs.recv().await.is_ok() {}
    }
    link.ended().await;
}

// Frames with true lengths get further than the raw bytes that follow them.
libfuzzer_sys::fuzz_target!(|input: (Vec<&[u8]>, &[u8])| {
    let mut stream = Vec::new();
    for body in input.0 {
        stream.extend(u32::try_from(body.len()).unwrap().to_le_bytes());
        stream.extend(body);
    }
    stream.extend(input.1);
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(listen(stream));
});
