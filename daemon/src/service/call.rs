//! A request in a task of its own, for a caller that may stall or vanish at any moment.
//!
//! Work that is dropped costs a container, and work that is not polled misses its deadlines.

use emberd_proto::{Event, Failure, Output};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Exchange;

/// Events that may wait for a slow caller, before the program has to.
const PENDING_EVENTS: usize = 8;

/// Work in progress. Dropping it cancels the work.
pub struct Call<T> {
    events: mpsc::Receiver<Event>,
    task: JoinHandle<Result<T, Failure>>,
    /// The answer, while events that came before it are still to be read.
    answer: Option<Result<T, Failure>>,
    _cancel: DropGuard,
}

/// What a [`Call`] has next.
pub enum Step<T> {
    Event(Event),
    Done(T),
}

impl<T: Send + 'static> Call<T> {
    pub fn start<F>(input: Vec<u8>, work: impl FnOnce(Exchange) -> F) -> Self
    where
        F: Future<Output = Result<T, Failure>> + Send + 'static,
    {
        Self::streaming(stream::iter([input]).boxed(), work)
    }

    pub fn streaming<F>(
        input: BoxStream<'static, Vec<u8>>,
        work: impl FnOnce(Exchange) -> F,
    ) -> Self
    where
        F: Future<Output = Result<T, Failure>> + Send + 'static,
    {
        let (sender, events) = mpsc::channel(PENDING_EVENTS);
        let cancel = CancellationToken::new();
        let task = tokio::spawn(work(Exchange { input, events: sender, cancel: cancel.clone() }));
        Self { events, task, answer: None, _cancel: cancel.drop_guard() }
    }

    /// Must not be called again after [`Step::Done`] or a failure.
    pub async fn next(&mut self) -> Result<Step<T>, Failure> {
        let answer = if let Some(answer) = self.answer.take() {
            answer
        } else {
            tokio::select! {
                biased;
                Some(event) = self.events.recv() => return Ok(Step::Event(event)),
                joined = &mut self.task => joined.map_err(Failure::internal).flatten(),
            }
        };
        let Ok(event) = self.events.try_recv() else { return answer.map(Step::Done) };
        self.answer = Some(answer);
        Ok(Step::Event(event))
    }

    /// The answer, and all that came before it.
    pub async fn collect(mut self) -> Result<(T, Output), Failure> {
        let mut output = Output::default();
        loop {
            match self.next().await? {
                Step::Event(event) => output.push(event),
                Step::Done(answer) => return Ok((answer, output)),
            }
        }
    }
}
