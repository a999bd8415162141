//! Carries one request's input, events and cancellation between a client and the service.
//!
//! The work and the socket are driven by the connection's own task: nothing changes threads.

use std::pin::{Pin, pin};
use std::sync::Arc;

use emberd_proto::Event;
use emberd_proto::socket::{ClientFrame, ServerFrame};
use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::backlog::Backlog;
use super::wire::{Hangup, Wire};
use crate::service::Exchange;

/// Events that may wait for a slow client, before the program has to.
const PENDING_EVENTS: usize = 8;

/// Does `work` for the client, and returns its result once all of its events are queued.
pub(super) async fn relay<F: Future>(
    wire: &mut Wire,
    work: impl FnOnce(Exchange) -> F,
) -> Result<F::Output, Hangup> {
    let (sender, events) = mpsc::channel(PENDING_EVENTS);
    let (backlog, cancel) = (Arc::<Backlog>::default(), CancellationToken::new());
    let exchange =
        Exchange { input: backlog.clone().stream(), events: sender, cancel: cancel.clone() };
    let mut relay = Relay { wire, backlog, events, cancel };
    relay.accept_early_input()?;

    let mut work = pin!(work(exchange));
    match relay.drive(work.as_mut()).await {
        Ok(result) => relay.queue_remaining_events().map(|()| result),
        Err(hangup) => {
            relay.abandon();
            // Work that is dropped costs a container; work that is cancelled gives it back.
            work.await;
            Err(hangup)
        }
    }
}

struct Relay<'a> {
    wire: &'a mut Wire,
    backlog: Arc<Backlog>,
    events: mpsc::Receiver<Event>,
    cancel: CancellationToken,
}

impl Relay<'_> {
    /// Takes a short input and its end, where they came with the request, so that the service can
    /// pass on all three together.
    fn accept_early_input(&mut self) -> Result<(), Hangup> {
        for _ in 0..2 {
            if self.wire.inbound.has_more()
                && let Some(frame) = self.wire.inbound.next().now_or_never()
            {
                self.accept(frame?)?;
            }
        }
        Ok(())
    }

    /// The client is always read, since credit bounds what it sends: so a cancel is never stuck
    /// behind input. Writing comes after all that can add to it.
    async fn drive<F: Future>(&mut self, mut work: Pin<&mut F>) -> Result<F::Output, Hangup> {
        loop {
            let Wire { inbound, outbound } = &mut *self.wire;
            tokio::select! {
                biased;
                result = &mut work => return Ok(result),
                frame = inbound.next() => self.accept(frame?)?,
                bytes = self.backlog.credit(), if outbound.has_room() => {
                    outbound.push(&ServerFrame::Credit(bytes))?;
                }
                Some(event) = self.events.recv(), if outbound.has_room() => {
                    outbound.push(&ServerFrame::Event(event))?;
                }
                written = outbound.write(), if !outbound.is_empty() => written?,
            }
        }
    }

    fn accept(&self, frame: ClientFrame) -> Result<(), Hangup> {
        match frame {
            ClientFrame::Input(bytes) => self.backlog.push(bytes)?,
            ClientFrame::InputEnd => self.backlog.end(),
            ClientFrame::Cancel => self.cancel.cancel(),
            _ => return Err(Hangup::overlapping_request()),
        }
        Ok(())
    }

    fn queue_remaining_events(&mut self) -> Result<(), Hangup> {
        while let Ok(event) = self.events.try_recv() {
            self.wire.outbound.push(&ServerFrame::Event(event))?;
        }
        Ok(())
    }

    /// Cancels the work, and leaves it nothing to wait for.
    fn abandon(self) {
        self.cancel.cancel();
        self.backlog.end();
    }
}
