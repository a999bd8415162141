//! A session's commands and file system, seen through the present protocol without `async`.

use emberd_proto::api::{
    Client, ClientError, Command, CommandInfo, Event, Failure, FollowCommand, Operation, Outcome,
    Output, RunCommand, StartCommand, Status,
};

use crate::Session;
use crate::run::block_on;

/// A command that has ended.
#[derive(Debug, Clone)]
pub struct RanCommand {
    pub outcome: Outcome,
    /// Exact, where `stdout` and `stderr` are lossy.
    pub output: Output,
    pub stdout: String,
    pub stderr: String,
}

impl Session {
    /// Sends the request that `request` makes of this session's id.
    pub fn call<O: Operation>(
        &self,
        request: impl FnOnce(String) -> O,
        input: &[u8],
    ) -> Result<(O::Reply, Output), Failure> {
        let request = request(self.id.clone());
        match block_on(async { Client::connect(&self.socket).await?.collect(request, input).await })
        {
            Err(ClientError::Failed(failure)) => Err(failure),
            answer => Ok(answer.expect("the daemon answers")),
        }
    }

    /// As [`Self::call`], but shows each event to `watch`.
    pub fn watch<O: Operation>(
        &self,
        request: impl FnOnce(String) -> O,
        mut watch: impl FnMut(Event),
    ) -> Result<O::Reply, ClientError> {
        let (request, input) = (request(self.id.clone()), tokio::io::empty());
        let on_event = |event| {
            watch(event);
            Ok(())
        };
        block_on(async {
            let mut client = Client::connect(&self.socket).await?;
            client.call(request, input, on_event, std::future::pending()).await
        })
    }

    pub fn try_exec(&self, command: Command, stdin: &[u8]) -> Result<RanCommand, Failure> {
        self.call(|id| RunCommand { id, command, ..RunCommand::default() }, stdin)
            .map(RanCommand::new)
    }

    /// Runs a command to its end. Panics if emberd itself fails.
    #[track_caller]
    pub fn exec(&self, command: Command) -> RanCommand {
        self.try_exec(command, b"").expect("the command has an outcome")
    }

    /// The stdout of shell text that must succeed.
    #[track_caller]
    pub fn sh(&self, text: &str) -> String {
        self.exec(Command::shell(text)).ok().to_owned()
    }

    #[track_caller]
    pub fn spawn(&self, command: Command) -> CommandInfo {
        self.call(|id| StartCommand { id, command, stdin: None }, b"")
            .expect("the command starts")
            .0
    }

    /// Waits for a background command to end.
    #[track_caller]
    pub fn follow(&self, command: &CommandInfo) -> RanCommand {
        let command_id = command.command_id.clone();
        let followed =
            self.call(|id| FollowCommand { id, command_id, ..FollowCommand::default() }, b"");
        RanCommand::new(followed.expect("the command has an outcome"))
    }
}

impl RanCommand {
    fn new((outcome, output): (Outcome, Output)) -> Self {
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it).into());
        Self { outcome, output, stdout, stderr }
    }

    /// The stdout of a command that must have succeeded.
    #[track_caller]
    pub fn ok(&self) -> &str {
        &self.ended(Status::Ok).stdout
    }

    /// Asserts the status.
    #[track_caller]
    pub fn ended(&self, status: Status) -> &Self {
        let Self { outcome, stdout, stderr, .. } = self;
        assert_eq!(
            outcome.status, status,
            "{outcome:?}\n--- stdout\n{stdout:.4000}\n--- stderr\n{stderr:.4000}"
        );
        self
    }
}
