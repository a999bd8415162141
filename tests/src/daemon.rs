//! A running `emberd serve`.

use std::fs::{self, File};
use std::ops::Deref;

use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::thread;

use emberd_proto::socket::{DaemonStatus, PoolStatus};
use emberd_proto::{Client, ClientError, Failure};
use nix::sys::signal::Signal;

use crate::run::block_on;
use crate::{Exited, Home, IntoScript, Ran, Running, eventually, host};

const LOG: &str = "daemon.log";
const LOG_LINES_SHOWN: usize = 40;

/// A daemon in its [`Home`]. Dropping it stops it, and shows its log if the test is failing.
#[derive(Debug)]
pub struct Daemon {
    child: Child,
    home: Home,
}

impl Daemon {
    pub(crate) fn launch(home: Home, emberd: Command) -> Result<Self, Exited> {
        let mut daemon = Self { child: spawn(&home, emberd), home };
        daemon.wait_until_up().map(|()| daemon)
    }

    /// Runs a script to its end. Panics if emberd itself fails.
    #[track_caller]
    pub fn run(&self, script: impl IntoScript) -> Ran {
        match self.try_run(script) {
            Ok(ran) => ran,
            Err(failure) => panic!("the run failed: {failure:?}"),
        }
    }

    /// Runs a script that the daemon may refuse.
    #[track_caller]
    pub fn try_run(&self, script: impl IntoScript) -> Result<Ran, Failure> {
        let script = script.into_script();
        match block_on(async { Client::connect(self.socket()).await?.run(script).await }) {
            Ok(result) => Ok(Ran::new(result.outcome, result.output)),
            Err(ClientError::Failed(failure)) => Err(failure),
            Err(error) => panic!("the daemon did not answer: {error:?}"),
        }
    }

    /// Starts a script whose stdin stays open.
    pub fn start(&self, script: impl IntoScript) -> Running {
        Running::start(self.socket().to_owned(), script.into_script())
    }

    #[track_caller]
    pub fn status(&self) -> DaemonStatus {
        block_on(async { Client::connect(self.socket()).await?.status().await })
            .expect("the daemon tells its status")
    }

    /// The pool of the `default` profile.
    #[track_caller]
    pub fn pool(&self) -> PoolStatus {
        self.status().pools.into_iter().find(|pool| pool.profile == "default").unwrap_or_default()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The id in the names of its cgroups and the labels of its containers.
    pub fn id(&self) -> String {
        let mut daemons = fs::read_dir(self.state_dir().join("daemons")).expect("a state folder");
        let folder = daemons.next().expect("one daemon").expect("a readable entry").path();
        fs::read_to_string(folder.join("id")).expect("an id").trim().to_owned()
    }

    /// All that it has written to stdout and stderr.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder().join(LOG)).unwrap_or_default()).into_owned()
    }

    /// Sends `signal`, and waits for the daemon to exit.
    pub fn kill(&mut self, signal: Signal) -> ExitStatus {
        if self.exit_status().is_none() {
            host::signal(self.pid(), signal);
        }
        self.wait()
    }

    /// Waits for the daemon to exit.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually("the daemon exits", || self.exit_status().is_some());
        self.exit_status().expect("it has exited")
    }

    /// Starts a daemon in the place of this one, which has exited.
    #[track_caller]
    pub fn restart(&mut self) {
        self.wait();
        self.child = spawn(&self.home, self.command());
        if let Err(exited) = self.wait_until_up() {
            panic!("the daemon did not start again: {exited}");
        }
    }

    #[expect(clippy::print_stderr, reason = "libtest shows it beside the failure")]
    pub(crate) fn show_log(&self) {
        let log = self.log();
        let lines: Vec<&str> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
        eprintln!("--- the log of the daemon in {}\n{tail}", self.folder().display());
    }

    fn exit_status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().expect("a child can be waited for");
        status.inspect(|_| self.home.janitor.watch(None))
    }

    fn wait_until_up(&mut self) -> Result<(), Exited> {
        eventually("the daemon answers or exits", || {
            self.exit_status().is_some() || self.answers()
        });
        match self.exit_status() {
            None => Ok(()),
            Some(status) => {
                Err(Output { status, stdout: vec![], stderr: self.log().into() }.into())
            }
        }
    }

    /// Whether this daemon answers, and not one that it is taking over from.
    fn answers(&self) -> bool {
        let status = async { Client::connect(self.socket()).await?.status().await };
        block_on(status).is_ok_and(|status| !status.auto_started)
    }
}

fn spawn(home: &Home, mut emberd: Command) -> Child {
    let log = File::options().create(true).append(true).open(home.folder().join(LOG));
    let log = log.expect("our own folder");
    emberd.arg("serve").stdin(Stdio::null()).stdout(log.try_clone().expect("a descriptor"));
    let child = emberd.stderr(log).spawn().expect("the binary starts");
    home.janitor.watch(Some(child.id()));
    child
}

impl Deref for Daemon {
    type Target = Home;

    fn deref(&self) -> &Home {
        &self.home
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if thread::panicking() {
            // A second panic would abort every test, so the janitor does the stopping.
            self.show_log();
        } else {
            self.kill(Signal::SIGTERM);
        }
    }
}
