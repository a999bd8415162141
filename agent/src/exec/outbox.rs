//! Sends a job's messages to the daemon in the order in which the agent came by them.
//!
//! Text and displays reach the agent by different ways, and `display.py` relies on that order.

use anyhow::Result;
use emberd_proto::link::FromAgent;
use tokio::sync::{mpsc, oneshot};

use super::channel::Replies;

#[derive(Clone)]
pub(crate) struct Outbox(mpsc::UnboundedSender<(FromAgent, Option<oneshot::Sender<()>>)>);

impl Outbox {
    /// Also returns the work of sending, which ends once every clone has been dropped.
    pub(crate) fn new(replies: &Replies) -> (Self, impl Future<Output = Result<()>>) {
        let (sender, mut unsent) = mpsc::unbounded_channel::<(_, Option<oneshot::Sender<()>>)>();
        let send_all = async move {
            while let Some((message, waiter)) = unsent.recv().await {
                // A session outlives its daemon, so its cell has to come to a proper end unheard.
                replies
                    .send(message)
                    .await
                    .or_else(|why| replies.is_broken().then_some(()).ok_or(why))?;
                waiter.map(|waiter| waiter.send(()));
            }
            Ok(())
        };
        (Self(sender), send_all)
    }

    /// Does not wait, so the caller has to bound what it adds.
    pub(crate) fn push(&self, message: FromAgent) -> Result<()> {
        Ok(self.0.send((message, None))?)
    }

    /// Waits until the message has gone.
    pub(crate) async fn send(&self, message: FromAgent) -> Result<()> {
        let (waiter, sent) = oneshot::channel();
        self.0.send((message, Some(waiter)))?;
        Ok(sent.await?)
    }
}
