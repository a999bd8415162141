//! The exact bytes of every public frame. Released clients depend on them: add, and never change.

use std::fmt::Debug;
use std::time::{Duration, UNIX_EPOCH};

use emberd_proto::codec::{self, Decode, Encode};
use emberd_proto::session::{
    Cell, CellOutcome, ProfileInfo, SessionInfo, SessionOptions, SessionReply, SessionRequest,
    State,
};
use emberd_proto::socket::{ClientFrame, DaemonStatus, PoolStatus, ServerFrame, StopWhen};
use emberd_proto::{
    Diagnostic, ErrorInfo, Event, Exit, Failure, FailureKind, Image, InputFile, Limit, LimitHit,
    Outcome, RunRequest, Status, Usage, handshake,
};

/// Asserts that `message` and `body`, in hex with a space between fields, stand for each other.
#[track_caller]
fn pin<T: Encode + Decode<()> + PartialEq + Debug>(message: &T, body: &str) {
    let body = hex::decode(body.replace([' ', '\n'], "")).expect("hex");
    let length = u32::try_from(body.len()).expect("a short frame").to_le_bytes();
    let frame = codec::encode(message).expect("a short frame");
    assert_eq!(hex::encode(frame), hex::encode([&length, &body[..]].concat()));
    assert_eq!(&codec::decode::<T>(&body).expect("a valid frame"), message);
}

/// Asserts that each of `variants` is numbered by its place.
#[track_caller]
fn pin_order<T: Encode + Decode<()> + PartialEq + Debug>(variants: &[T]) {
    for (tag, variant) in variants.iter().enumerate() {
        pin(variant, &format!("{tag:02x}000000"));
    }
}

#[test]
fn greeting() {
    assert_eq!(&handshake::SUPPORTED.greeting(), b"EMBR\x01\x00\x01\x00");
}

#[test]
fn the_shortest_run() {
    let request = RunRequest { code: b"1".to_vec(), ..RunRequest::default() };
    pin(
        &ClientFrame::Run(request),
        "00000000 010000000000000031 0000000000000000 0000000000000000 0000000000000000
         00 00 00 00 00 00 00 00 0000000000000000",
    );
}

#[test]
fn a_run_with_every_field() {
    let request = RunRequest {
        code: b"1".to_vec(),
        args: vec!["é".into()],
        env: vec![("K".into(), "v".into())],
        files: vec![InputFile { path: "f".into(), size: 258 }],
        profile: Some("p".into()),
        timeout: Some(Duration::new(2, 5)),
        cpu_timeout: Some(Duration::from_secs(3)),
        memory_bytes: Some(1 << 32),
        uncapped_output: true,
        omit_file_data: false,
        format: false,
        lint: true,
        requirements: vec!["r".into()],
    };
    pin(
        &ClientFrame::Run(request),
        "00000000 010000000000000031
         0100000000000000 0200000000000000c3a9
         0100000000000000 01000000000000004b 010000000000000076
         0100000000000000 010000000000000066 0201000000000000
         01 010000000000000070
         01 0200000000000000 05000000
         01 0300000000000000 00000000
         01 0000000001000000
         01 00 00 01
         0100000000000000 010000000000000072",
    );
}

#[test]
fn the_other_client_frames() {
    pin(&ClientFrame::Input(vec![0, 255]), "01000000 020000000000000000ff");
    pin(&ClientFrame::InputEnd, "02000000");
    pin(&ClientFrame::Cancel, "03000000");
    pin(&ClientFrame::Status, "04000000");
    pin(&ClientFrame::Stop(StopWhen::AutoStarted), "05000000 01000000");
}

#[test]
fn events() {
    let file = Event::File { path: b"f".to_vec(), size: 7, has_data: true };
    let image = Image { format: "png".into(), data: vec![9] };
    for (event, body) in [
        (Event::Stdout(b"o".to_vec()), "00000000 01000000000000006f"),
        (Event::Stderr(b"e".to_vec()), "01000000 010000000000000065"),
        (file, "02000000 010000000000000066 0700000000000000 01"),
        (Event::FileData(vec![8]), "03000000 010000000000000008"),
        (Event::Image(image), "04000000 0300000000000000706e67 010000000000000009"),
        (Event::Progress("p".into()), "05000000 010000000000000070"),
    ] {
        pin(&ServerFrame::Event(event), &format!("00000000 {body}"));
    }
}

#[test]
fn an_outcome() {
    let seconds = Duration::from_secs;
    let outcome = Outcome {
        request_id: "r".into(),
        status: Status::Timeout,
        exit: Some(Exit::Signal(9)),
        error: Some(ErrorInfo { traceback: vec!["t".into()], ..ErrorInfo::new("n", "m") }),
        truncated: true,
        limits_hit: vec![LimitHit { limit: Limit::CpuTime, value: 1000 }],
        usage: Usage { queue: seconds(1), wall: seconds(2), cpu: seconds(3), peak_memory_bytes: 4 },
        formatted: Some("f".into()),
        diagnostics: vec![Diagnostic {
            rule: "S".into(),
            message: "m".into(),
            line: 5,
            column: 6,
            denied: true,
        }],
    };
    pin(
        &ServerFrame::Finished(outcome),
        "02000000 010000000000000072 02000000 01 01000000 09
         01 01000000000000006e 01000000000000006d 0100000000000000 010000000000000074
         01
         0100000000000000 01000000 e803000000000000
         0100000000000000 00000000 0200000000000000 00000000 0300000000000000 00000000
         0400000000000000
         01 010000000000000066
         0100000000000000 010000000000000053 01000000000000006d 05000000 06000000 01",
    );
    pin(&Exit::Code(3), "00000000 03");
}

#[test]
fn a_status() {
    let pool = PoolStatus {
        profile: "d".into(),
        starting: 1,
        ready: 2,
        paused: 3,
        busy: 4,
        recycling: 5,
        queued: 6,
        started_total: 7,
    };
    let status = DaemonStatus {
        version: "1".into(),
        build: "2".into(),
        pid: 3,
        uptime: Duration::from_secs(4),
        auto_started: true,
        runtime: "5".into(),
        reuse: "6".into(),
        limits: "7".into(),
        python_version: "8".into(),
        settings: vec![("k".into(), "v".into())],
        pools: vec![pool],
        http_address: Some("9".into()),
        batch_width: 8,
    };
    pin(
        &ServerFrame::Status(status),
        "04000000 010000000000000031 010000000000000032 03000000 0400000000000000 00000000 01
         010000000000000035 010000000000000036 010000000000000037 010000000000000038
         0100000000000000 01000000000000006b 010000000000000076
         0100000000000000 010000000000000064 01000000 02000000 03000000 04000000 05000000 06000000
         0700000000000000 01 010000000000000039 08000000",
    );
}

#[test]
fn the_other_server_frames() {
    pin(&ServerFrame::Credit(1 << 16), "01000000 00000100");
    pin(
        &ServerFrame::Failed(Failure::invalid("m").with_hint("h")),
        "03000000 01000000 01000000000000006d 01 010000000000000068",
    );
    pin(&ServerFrame::Done, "05000000");
}

#[test]
fn the_numbers_of_plain_variants() {
    use FailureKind::{Busy, Internal, Invalid, NotFound, Protocol, TooLarge, Unavailable};
    use Limit::{Cpu, CpuTime, Disk, Files, ListedFiles, Memory, Output, Processes, Time};
    use Status::{Cancelled, Error, Killed, MemoryLimit, Ok, Rejected, Timeout};

    pin_order(&[StopWhen::Always, StopWhen::AutoStarted, StopWhen::AutoStartedAndIdle]);
    pin_order(&[Ok, Error, Timeout, MemoryLimit, Killed, Cancelled, Rejected]);
    pin_order(&[
        Time,
        CpuTime,
        Memory,
        Processes,
        Disk,
        Output,
        Files,
        ListedFiles,
        Cpu,
        Limit::Images,
    ]);
    pin_order(&[
        Protocol,
        Invalid,
        TooLarge,
        NotFound,
        Busy,
        Unavailable,
        Internal,
        FailureKind::Expired,
        FailureKind::Conflict,
        FailureKind::Forbidden,
        FailureKind::Unprocessable,
    ]);
    pin_order(&[State::Kept, State::RolledBack, State::Lost]);
}

/// The string "s", the path "f", and one second.
const S: &str = "010000000000000073";
const F: &str = "010000000000000066";
const SECOND: &str = "0100000000000000 00000000";

#[test]
fn session_requests() {
    use SessionRequest::*;
    let (id, path, second) = (|| String::from("s"), || b"f".to_vec(), Some(Duration::from_secs(1)));
    let options = SessionOptions {
        profile: Some(id()),
        idle_timeout: second,
        memory_bytes: Some(2),
        tether: Some(3),
        checkpoint: true,
    };
    let create = Some(SessionOptions::default());
    let cell = Cell { session: Some(id()), create, code: "f".into(), timeout: second };
    let requests = [
        (
            Create { id: None, options },
            format!("00 01{S} 01{SECOND} 010200000000000000 010300000000000000 01"),
        ),
        (Execute(cell), format!("01{S} 010000000000 {F} 01{SECOND}")),
        (List { include_ended: true }, "01".into()),
        (Get { id: id() }, S.into()),
        (Remove { id: id(), force: true }, format!("{S} 01")),
        (Interrupt { id: id() }, S.into()),
        (
            Install { id: id(), packages: vec!["f".into()], timeout: None },
            format!("{S} 0100000000000000{F} 00"),
        ),
        (
            WriteFile { id: id(), path: path(), size: Some(2) },
            format!("{S} {F} 010200000000000000"),
        ),
        (ReadFile { id: id(), path: path() }, format!("{S} {F}")),
        (ListFiles { id: id(), folder: Some(path()) }, format!("{S} 01{F}")),
        (DeleteFile { id: id(), path: path() }, format!("{S} {F}")),
        (Describe { profile: None }, "00".into()),
        (Undo { id: id() }, S.into()),
    ];
    for (tag, (request, body)) in requests.into_iter().enumerate() {
        pin(&ClientFrame::Session(request), &format!("06000000 {tag:02x}000000 {body}"));
    }
    pin(&ClientFrame::Tether, "07000000");
    let [single, in_batch] = [ClientFrame::Run, ClientFrame::RunInBatch]
        .map(|frame| emberd_proto::codec::encode(&frame(RunRequest::default())).unwrap());
    assert_eq!((&in_batch[4..8], &in_batch[8..]), (&[8, 0, 0, 0][..], &single[8..]));
}

#[test]
fn session_replies() {
    let (second, zero) = (Duration::from_secs(1), "0000000000000000 00000000");
    let info = SessionInfo {
        id: "s".into(),
        profile: "f".into(),
        created_at: UNIX_EPOCH,
        last_used: UNIX_EPOCH + second,
        is_busy: true,
        is_paused: false,
        execution_count: 2,
        idle_timeout: second,
        memory_bytes: 3,
        cpu: Duration::ZERO,
        ended: None,
    };
    let profile = ProfileInfo {
        name: "s".into(),
        python_version: "f".into(),
        packages: Vec::new(),
        timeout: second,
        max_timeout: Duration::ZERO,
        idle_timeout: second,
        memory_bytes: 2,
        disk_bytes: 3,
        network: vec!["s".into()],
        folders: Vec::new(),
    };
    let outcome = Outcome::new(Status::Ok);
    let pinned_above = hex::encode(&codec::encode(&outcome).unwrap()[4..]);
    let cell =
        CellOutcome { outcome, value: Some("s".into()), state: State::Lost, session_created: true };
    let (none, two, three) = ("0000000000000000", "0200000000000000", "0300000000000000");
    let replies = [
        (SessionReply::Done, String::new()),
        (
            SessionReply::Session(info),
            format!("{S} {F} {zero} {SECOND} 01 00 {two} {SECOND} {three} {zero} 00"),
        ),
        (SessionReply::Sessions(Vec::new()), none.into()),
        (SessionReply::Cell(cell), format!("{pinned_above} 01{S} 02000000 01")),
        (SessionReply::Installed { message: "s".into() }, S.into()),
        (SessionReply::Written { size: 2 }, two.into()),
        (SessionReply::Listed { complete: true }, "01".into()),
        (
            SessionReply::Profile(profile),
            format!(
                "{S} {F} {none} {SECOND} {zero} {SECOND} {two} {three} 0100000000000000{S} {none}"
            ),
        ),
    ];
    for (tag, (reply, body)) in replies.into_iter().enumerate() {
        pin(&ServerFrame::Session(reply), &format!("06000000 {tag:02x}000000 {body}"));
    }
    pin(&ServerFrame::Tether(2), &format!("07000000 {two}"));
}

#[test]
fn the_takeover_of_an_agent() {
    use emberd_proto::link::takeover::{Exported, Hello, Order};
    pin(
        &Hello { link_version: 1, sandboxes: vec![7] },
        "01000000 0100000000000000 0700000000000000",
    );
    pin(&Order::Resume, "00000000");
    pin(&Order::Export(7), "01000000 0700000000000000");
    pin(&Exported::Bytes(b"a".into()), "00000000 0100000000000000 61");
    pin(&Exported::End(Ok(())), "01000000 00000000");
}
