//! Cells that overlap, stream, or are stopped.

use std::time::Duration;

use emberd_proto::session::{SessionOptions, SessionRequest, State};
use emberd_proto::{FailureKind, Limit, LimitHit, Status};
use emberd_testkit::{Rig, in_every_mode, on_each_runtime};

in_every_mode!(
    a_cancel_interrupts_first_and_kills_only_if_that_fails,
    going_over_the_memory_limit_is_reported_truthfully,
);
on_each_runtime!(output_streams_and_a_later_cell_waits_its_turn, a_busy_session_goes_only_by_force);

const SLEEPS: &str = "import time; print('asleep'); time.sleep(60)";

fn output_streams_and_a_later_cell_waits_its_turn(rig: &Rig) {
    let session = rig.shared().session("default");
    let waits = "import os, time; log = []; print('waiting')\n\
        while not os.path.exists('go'): time.sleep(0.01)\nlog.append('first')";
    let first = session.start(waits).once_it_prints();
    let second = session.start("log + ['second']");
    let withdrawn = session.start("log.append('withdrawn')").cancel();
    assert_eq!((withdrawn.outcome.status, withdrawn.state), (Status::Cancelled, State::Kept));
    assert!(session.info().is_busy);
    session.write("go", "").unwrap();
    assert_eq!(first.finish().ok(), "waiting\n");
    assert_eq!(second.finish().value.unwrap(), "['first', 'second']");
    assert_eq!(session.eval("log"), "['first']");
}

fn a_cancel_interrupts_first_and_kills_only_if_that_fails(rig: &Rig) {
    let session = rig.shared().session("default");
    session.eval("precious = 5");
    let cancelled = session.start(SLEEPS).once_it_prints().cancel();
    assert_eq!(cancelled.ended(Status::Cancelled).stdout, "asleep\n");
    assert_eq!(cancelled.state, State::Kept);

    let running = session.start(SLEEPS).once_it_prints();
    session.ask(|id| SessionRequest::Interrupt { id }, b"").unwrap();
    running.finish().ended(Status::Cancelled);
    assert_eq!(session.eval("precious"), "5");

    let deaf = format!("import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); {SLEEPS}");
    let killed = session.start(&deaf).once_it_prints().cancel();
    assert_eq!((killed.outcome.status, killed.state), (Status::Cancelled, State::Lost));
    assert_eq!(session.eval("'precious' in dir()"), "False");
}

fn going_over_the_memory_limit_is_reported_truthfully(rig: &Rig) {
    let options = SessionOptions {
        profile: Some("default".into()),
        memory_bytes: Some(64 << 20),
        ..SessionOptions::default()
    };
    let session = rig.shared().try_session(options).unwrap();
    let greedy = "import time; hoard = [b'x' * (1 << 20) for _ in range(200)]; time.sleep(60)";
    let cell = session.try_run(greedy, Some(Duration::from_secs(20))).unwrap();
    cell.ended(Status::MemoryLimit);
    assert_eq!(cell.state, State::Lost);
    assert_eq!(session.eval("'time' in dir()"), "False");

    // On a busy machine the second interrupt would come before the memory is full.
    let deaf = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)";
    let when_interrupted = format!("try: {SLEEPS}\nexcept KeyboardInterrupt: {deaf}; {greedy}");
    let cell = session.start(&when_interrupted).once_it_prints().cancel();
    assert_eq!((cell.outcome.status, cell.state), (Status::Cancelled, State::Lost));
    let hit = LimitHit { limit: Limit::Memory, value: 64 << 20 };
    assert!(cell.outcome.limits_hit.contains(&hit), "{:?}", cell.outcome);
}

fn a_busy_session_goes_only_by_force(rig: &Rig) {
    let session = rig.shared().session("default");
    let running = session.start(SLEEPS).once_it_prints();
    let remove = |force| session.ask(|id| SessionRequest::Remove { id, force }, b"");
    assert_eq!(remove(false).unwrap_err().kind, FailureKind::Conflict);
    remove(true).unwrap();
    let cell = running.finish();
    assert_eq!((cell.outcome.status, cell.state), (Status::Cancelled, State::Lost));
    assert_eq!(session.try_run("1", None).unwrap_err().kind, FailureKind::NotFound);
}
