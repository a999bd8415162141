//! Many sessions, under load, through many restarts. It takes minutes, so it runs only when asked:
//! `scripts/test restart_load -- --ignored --nocapture`

#![expect(clippy::print_stdout, reason = "the figures are for whoever runs it")]

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use emberd_proto::api::{Cell, Client, ClientError, FailureKind, Script, State, Status};
use emberd_testkit::host::{self, Signal};
use emberd_testkit::{Rig, Session, eventually, rig};

use super::restart::assert_stops_cleanly;

const SESSIONS: usize = 100;
const RESTARTS: usize = 20;
const CLIENTS: usize = 4;

const SET_UP: &str = "
import ctypes, hashlib, os, time
ctypes.CDLL(None).prctl(15, b'NAME')
data, cells = os.urandom(1 << 20), []
open('data', 'wb').write(data)
hashlib.sha256(data).hexdigest()";

#[test]
#[ignore = "it takes minutes"]
fn docker() {
    run(&rig!(DockerRecycle));
}

#[test]
#[ignore = "it takes minutes"]
fn docker_share() {
    run(&rig!(DockerShare));
}

#[test]
#[ignore = "it takes minutes"]
fn embedded() {
    run(&rig!(EmbeddedRecycle));
}

#[test]
#[ignore = "it takes minutes"]
fn embedded_share() {
    run(&rig!(EmbeddedShare));
}

/// The numbers of one session's cells. Each is sent once.
#[derive(Default, Clone)]
struct Sent {
    /// Answered as `ok`, so they must have run.
    done: Vec<u64>,
    /// Cut off or cancelled, so they may have.
    unsure: Vec<u64>,
}

fn run(rig: &Rig) {
    let mut daemon = rig.home().set("EMBERD_MAX_SANDBOXES", "120").serve();
    let name = host::unique_name();
    let sessions: Vec<_> = (0..SESSIONS).map(|_| daemon.session("default")).collect();
    let hashes: Vec<_> =
        sessions.iter().map(|it| it.eval(&SET_UP.replace("NAME", &name))).collect();
    let (socket, is_over, answered) =
        (daemon.socket().to_owned(), AtomicBool::new(false), AtomicU64::new(0));
    let mut gaps = Vec::new();

    let sent: Vec<Sent> = thread::scope(|scope| {
        let (socket, is_over, answered) = (&socket, &is_over, &answered);
        let client = |share| scope.spawn(move || send_cells(socket, share, is_over, answered));
        let clients: Vec<_> = sessions.chunks(SESSIONS / CLIENTS).map(client).collect();
        let restarts = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for round in 0..RESTARTS {
                let before = answered.load(Relaxed);
                eventually("the load gets through", || answered.load(Relaxed) > before + 20);
                let began = Instant::now();
                if round % 4 == 0 {
                    daemon.cli(["restart"]).ok();
                } else {
                    daemon.kill(if round % 4 == 2 { Signal::SIGUSR1 } else { Signal::SIGKILL });
                    if round % 4 == 3 {
                        kill_while_it_starts(
                            &daemon,
                            Duration::from_millis(80) * u32::try_from(round).unwrap(),
                        );
                    }
                    daemon.restart();
                }
                gaps.push(began.elapsed());
            }
        }));
        is_over.store(true, Relaxed);
        restarts.unwrap();
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });

    for ((session, hash), Sent { done, unsure }) in sessions.iter().zip(&hashes).zip(&sent) {
        assert_eq!(
            &session
                .eval("assert open('data', 'rb').read() == data; hashlib.sha256(data).hexdigest()"),
            hash
        );
        let mut ran: Vec<u64> = serde_json::from_str(&session.eval("cells")).unwrap();
        assert!(
            ran.is_sorted_by(|one, next| one < next),
            "a cell ran twice or out of turn: {ran:?}"
        );
        ran.retain(|number| !unsure.contains(number));
        assert_eq!(&ran, done);
    }
    assert_eq!(host::processes_named(&name).len(), SESSIONS);
    if rig.mode.has_engine() {
        eventually("no container is left over", || {
            daemon.containers().len() <= SESSIONS + 2 * CLIENTS
        });
    }
    assert_stops_cleanly(&mut daemon);
    assert_eq!(host::processes_named(&name), [0; 0]);
    gaps.sort();
    let unsure: usize = sent.iter().map(|it| it.unsure.len()).sum();
    let (median, longest) = (gaps[RESTARTS / 2], gaps[RESTARTS - 1]);
    println!(
        "{:?}: {answered:?} cells answered, {unsure} cut off; a restart took {median:.1?}, at most {longest:.1?}",
        rig.mode
    );
}

fn kill_while_it_starts(home: &emberd_testkit::Home, after: Duration) {
    let mut daemon =
        home.command().arg("serve").stderr(std::process::Stdio::null()).spawn().unwrap();
    thread::sleep(after);
    daemon.kill().unwrap();
    daemon.wait().unwrap();
}

/// Goes round `sessions` until it `is_over`, with a run after each cell.
fn send_cells(
    socket: &Path,
    sessions: &[Session],
    is_over: &AtomicBool,
    answered: &AtomicU64,
) -> Vec<Sent> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut sent = vec![Sent::default(); sessions.len()];
    for (number, place) in (0_u64..).zip((0..sessions.len()).cycle()) {
        if is_over.load(Relaxed) {
            break;
        }
        let Ok(mut client) = runtime.block_on(Client::connect(socket)) else {
            thread::sleep(Duration::from_millis(50));
            continue;
        };
        let code = format!("cells.append({number}); print('x' * 10_000); time.sleep(0.02)");
        let cell = Cell { session: Some(sessions[place].id.clone()), code, ..Cell::default() };
        match runtime.block_on(client.ask(cell)) {
            Ok(cell) if cell.outcome.status == Status::Ok => {
                sent[place].done.push(number);
                answered.fetch_add(1, Relaxed);
                drop(runtime.block_on(client.run(Script::new("print(1)"))));
            }
            Ok(cell) => {
                assert_eq!((cell.outcome.status, cell.state), (Status::Cancelled, State::Kept));
                sent[place].unsure.push(number);
            }
            // It did not run.
            Err(ClientError::Failed(failure)) => {
                assert_eq!(failure.kind, FailureKind::Unavailable, "{failure}");
            }
            Err(_) => sent[place].unsure.push(number),
        }
    }
    sent
}
