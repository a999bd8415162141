//! Clients that keep a daemon busy, and then check each answer against what really ran.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use emberd_proto::{Client, ClientError, FailureKind, Script, Status};
use emberd_testkit::{Home, PATIENCE, Rig, eventually};

const CLIENTS: usize = 3;

/// Leaves a mark on the host each time that it starts, and another as it ends.
const MARKING: &str = "
import sys, time
with open('/marks/' + sys.argv[1], 'ab', 0) as marks:
    marks.write(b'(')
    time.sleep(0.01)
    print(sys.argv[1])
    marks.write(b')')
";

/// What an answer says about the code.
#[derive(Debug, PartialEq)]
enum Claim {
    Succeeded,
    NeverRan,
    MayHaveRun,
}

#[derive(Default)]
struct Tally {
    sent: AtomicUsize,
    succeeded: AtomicUsize,
    never_ran: AtomicUsize,
    is_over: AtomicBool,
}

pub(super) struct Load {
    tally: Arc<Tally>,
    marks: PathBuf,
    clients: Vec<JoinHandle<Vec<(usize, Claim)>>>,
}

/// A home whose sandboxes can leave marks.
pub(super) fn home(rig: &Rig) -> Home {
    let home = rig.home().config("profiles.default.folders = ['marks:/marks:rw']");
    let marks = home.folder().join("marks");
    fs::create_dir(&marks).unwrap();
    fs::set_permissions(marks, Permissions::from_mode(0o777)).unwrap();
    home.set("EMBERD_MAX_SANDBOXES", "3").set("EMBERD_CORES", "3")
}

impl Load {
    pub(super) fn start(home: &Home) -> Self {
        let tally = Arc::<Tally>::default();
        let client = |_| {
            let (tally, socket) = (tally.clone(), home.socket().to_owned());
            thread::spawn(move || keep_asking(&socket, &tally))
        };
        let clients = (0..CLIENTS).map(client).collect();
        let load = Self { tally, marks: home.folder().join("marks"), clients };
        load.await_successes();
        load
    }

    #[track_caller]
    pub(super) fn await_successes(&self) {
        self.await_more(&self.tally.succeeded, 2 * CLIENTS);
    }

    #[track_caller]
    pub(super) fn await_refusals(&self, count: usize) {
        self.await_more(&self.tally.never_ran, count);
    }

    #[track_caller]
    fn await_more(&self, counter: &AtomicUsize, count: usize) {
        let wanted = counter.load(Relaxed) + count;
        eventually("more requests end that way", || {
            assert!(!self.clients.iter().any(JoinHandle::is_finished), "a client has failed");
            counter.load(Relaxed) >= wanted
        });
    }

    /// Asserts that no answer lied, and that no code ran twice. Returns the number of requests.
    pub(super) fn finish(mut self) -> usize {
        self.tally.is_over.store(true, Relaxed);
        for (number, claim) in self.clients.drain(..).flat_map(|client| client.join().unwrap()) {
            let marks = fs::read_to_string(self.marks.join(number.to_string())).unwrap_or_default();
            let allowed: &[&str] = match claim {
                Claim::Succeeded => &["()"],
                Claim::NeverRan => &[""],
                Claim::MayHaveRun => &["", "(", "()"],
            };
            assert!(allowed.contains(&&*marks), "request {number}: {claim:?}, but {marks:?}");
        }
        self.tally.sent.load(Relaxed)
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.tally.is_over.store(true, Relaxed);
    }
}

fn keep_asking(socket: &Path, tally: &Tally) -> Vec<(usize, Claim)> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut claims = Vec::new();
    while !tally.is_over.load(Relaxed) {
        let number = tally.sent.fetch_add(1, Relaxed);
        let answer = async { tokio::time::timeout(PATIENCE, ask(socket, number)).await };
        let claim = runtime.block_on(answer).expect("no request hangs");
        tally.succeeded.fetch_add((claim == Claim::Succeeded).into(), Relaxed);
        tally.never_ran.fetch_add((claim == Claim::NeverRan).into(), Relaxed);
        claims.push((number, claim));
        thread::sleep(Duration::from_millis(20));
    }
    claims
}

async fn ask(socket: &Path, number: usize) -> Claim {
    let Ok(mut client) = Client::connect(socket).await else { return Claim::NeverRan };
    match client.run(Script::new(MARKING).args([number.to_string()])).await {
        Ok(ran) if ran.outcome.status == Status::Ok => {
            assert_eq!(ran.output.stdout, format!("{number}\n").as_bytes());
            Claim::Succeeded
        }
        // Any other status would blame the code.
        Ok(ran) => {
            assert_eq!(ran.outcome.status, Status::Killed, "{:?}", ran.outcome);
            Claim::MayHaveRun
        }
        Err(ClientError::Failed(failure)) if failure.kind != FailureKind::Internal => {
            assert_eq!(failure.kind, FailureKind::Unavailable, "{failure}");
            Claim::NeverRan
        }
        Err(_) => Claim::MayHaveRun,
    }
}
