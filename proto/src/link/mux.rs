//! Many channels on one byte stream, each with flow control of its own.
//!
//! A channel whose reader stalls holds up no other. The peer is not trusted: one that ignores its
//! window, or opens too many channels, loses the link.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, mpsc, watch};

use crate::codec::{self, CHUNK, Decode, Encode, FrameError, FrameReader};

/// A sender waits once this many of its bytes are unread. Its last message may overshoot.
const WINDOW: i64 = 256 << 10;
/// Charged for each message, so that the window bounds their number too.
const MESSAGE_COST: i64 = 64;
/// The most channels that an agent may have open toward the daemon.
const MAX_AGENT_CHANNELS: usize = 256;
/// The most frames that may wait for an agent which does not read, yet opens channels.
const MAX_UNSENT: usize = 1 << 16;

#[derive(Debug, Encode, Decode)]
enum Header {
    Open(u64),
    /// The message follows.
    Message(u64),
    Credit(u64, u32),
    /// The sender will send no more messages.
    End(u64),
    /// The sender will read no more messages.
    Stop(u64),
}

/// Why a message did not get through.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LinkError {
    #[error("the channel is closed")]
    Closed,
    #[error("the link is broken: {0}")]
    Broken(String),
}

impl From<FrameError> for LinkError {
    fn from(error: FrameError) -> Self {
        Self::Broken(error.to_string())
    }
}

/// Which end of the link this is. The daemon's channels have even ids and the agent's odd ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Daemon = 0,
    Agent = 1,
}

/// The two directions of a channel. Dropping either tells the peer.
pub type Channel<Out, In> = (Sender<Out>, Receiver<In>);

/// One end of a link.
#[derive(Debug)]
pub struct Link<Out, In> {
    shared: Arc<Shared>,
    types: PhantomData<fn(Out) -> In>,
}

/// The channels that the peer opens.
pub type Incoming<Out, In> = mpsc::UnboundedReceiver<Channel<Out, In>>;

#[derive(Debug)]
struct Shared {
    side: Side,
    frames: mpsc::UnboundedSender<Vec<u8>>,
    unsent: AtomicUsize,
    table: Mutex<Table>,
    /// Why the link ended, once it has.
    ended: watch::Sender<Option<LinkError>>,
}

#[derive(Debug, Default)]
struct Table {
    opened: u64,
    outboxes: HashMap<u64, Arc<Outbox>>,
    inboxes: HashMap<u64, Inbox>,
}

#[derive(Debug)]
struct Outbox {
    /// [`Outbox::STOPPED`] once nobody reads.
    credit: AtomicI64,
    changed: Notify,
}

#[derive(Debug)]
struct Inbox {
    messages: mpsc::UnboundedSender<Vec<u8>>,
    unacknowledged: i64,
}

impl Outbox {
    const STOPPED: i64 = i64::MIN;

    fn stop(&self) {
        self.credit.store(Self::STOPPED, Relaxed);
        self.changed.notify_waiters();
    }

    /// Adds to the credit, unless nobody reads.
    fn adjust(&self, change: i64) {
        let add = |credit: i64| (credit != Self::STOPPED).then(|| (credit + change).min(WINDOW));
        let _ = self.credit.fetch_update(Relaxed, Relaxed, add);
    }
}

fn cost(message_length: usize) -> i64 {
    i64::try_from(message_length).expect("frames are bounded") + MESSAGE_COST
}

impl<Out: Encode + 'static, In: Decode<()> + 'static> Link<Out, In> {
    /// Spawns the task that moves the link's bytes until either end closes it.
    pub fn spawn(
        side: Side,
        reader: impl AsyncRead + Unpin + Send + 'static,
        writer: impl AsyncWrite + Unpin + Send + 'static,
    ) -> (Self, Incoming<Out, In>) {
        let (frames, unsent) = mpsc::unbounded_channel();
        let (accepted, incoming) = mpsc::unbounded_channel();
        let ended = watch::Sender::new(None);
        let shared =
            Arc::new(Shared { side, frames, unsent: 0.into(), table: Mutex::default(), ended });
        let link = Self { shared: shared.clone(), types: PhantomData };
        tokio::spawn(async move {
            let error = tokio::select! {
                biased;
                Err(error) = write_frames(writer, unsent, &shared.unsent) => error,
                Err(error) = shared.read_frames(reader, &accepted) => error,
                error = shared.ended() => error,
            };
            shared.end(error);
        });
        (link, incoming)
    }

    pub fn open(&self) -> Channel<Out, In> {
        let mut table = self.shared.table();
        table.opened += 1;
        let id = table.opened * 2 + self.shared.side as u64;
        self.shared.send_header(&Header::Open(id));
        self.shared.register(&mut table, id)
    }

    /// Completes when the link has ended, with the reason.
    pub async fn ended(&self) -> LinkError {
        self.shared.ended().await
    }
}

impl<Out, In> Drop for Link<Out, In> {
    fn drop(&mut self) {
        self.shared.end(LinkError::Broken("this end closed it".into()));
    }
}

impl Shared {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn send_header(&self, header: &Header) {
        // A link that has ended tells its users through their channels.
        let _ = self.queue(codec::encode(header).expect("a header is small"));
    }

    fn queue(&self, frame: Vec<u8>) -> Result<(), LinkError> {
        self.unsent.fetch_add(1, Relaxed);
        self.frames.send(frame).map_err(|_| self.error())
    }

    fn error(&self) -> LinkError {
        self.ended.borrow().clone().unwrap_or(LinkError::Closed)
    }

    async fn ended(&self) -> LinkError {
        let _ = self.ended.subscribe().wait_for(Option::is_some).await;
        self.error()
    }

    fn end(&self, error: LinkError) {
        let mut table = self.table();
        self.ended.send_modify(|ended| _ = ended.get_or_insert(error));
        table.inboxes.clear();
        table.outboxes.drain().for_each(|(_, outbox)| outbox.stop());
    }

    fn register<Out, In>(self: &Arc<Self>, table: &mut Table, id: u64) -> Channel<Out, In> {
        let outbox = Arc::new(Outbox { credit: WINDOW.into(), changed: Notify::new() });
        let (inbox, messages) = mpsc::unbounded_channel();
        if self.ended.borrow().is_some() {
            outbox.stop();
        } else {
            table.outboxes.insert(id, outbox.clone());
            table.inboxes.insert(id, Inbox { messages: inbox, unacknowledged: 0 });
        }
        let sender = Sender { id, shared: self.clone(), outbox, message: PhantomData };
        (sender, Receiver { id, shared: self.clone(), messages, read: 0, message: PhantomData })
    }

    async fn read_frames<Out, In>(
        self: &Arc<Self>,
        reader: impl AsyncRead + Unpin,
        accepted: &mpsc::UnboundedSender<Channel<Out, In>>,
    ) -> Result<(), LinkError> {
        let mut reader = FrameReader::new(reader);
        while let Some(body) = reader.next_body().await? {
            let (header, message) = codec::decode_prefix(body)?;
            if let Some(channel) = self.dispatch(&header, message)? {
                // A channel that nobody accepts is dropped, which closes it.
                let _ = accepted.send(channel);
            }
        }
        Err(LinkError::Broken("the other end closed it".into()))
    }

    /// Acts on one frame, and returns the channel that it opens, if it opens one.
    fn dispatch<Out, In>(
        self: &Arc<Self>,
        header: &Header,
        message: &[u8],
    ) -> Result<Option<Channel<Out, In>>, LinkError> {
        let broken = |why: &str| Err(LinkError::Broken(format!("the other end {why}")));
        let mut table = self.table();
        match *header {
            Header::Open(id) => {
                let known = table.outboxes.contains_key(&id) || table.inboxes.contains_key(&id);
                if known || id % 2 == self.side as u64 {
                    return broken("opened a channel with a wrong id");
                }
                // One that it has closed counts no longer, though its task has yet to notice.
                let theirs = table.outboxes.iter().filter(|&(other, outbox)| {
                    other % 2 == id % 2 && outbox.credit.load(Relaxed) != Outbox::STOPPED
                });
                if self.side == Side::Daemon
                    && (theirs.count() >= MAX_AGENT_CHANNELS
                        || self.unsent.load(Relaxed) > MAX_UNSENT)
                {
                    return broken("opened too many channels");
                }
                return Ok(Some(self.register(&mut table, id)));
            }
            Header::Message(id) => {
                if let Some(inbox) = table.inboxes.get_mut(&id) {
                    let is_tunnel = self.side == Side::Daemon && id % 2 == Side::Agent as u64;
                    if inbox.unacknowledged >= WINDOW || (is_tunnel && message.len() > 2 * CHUNK) {
                        return broken("ignored flow control");
                    }
                    inbox.unacknowledged += cost(message.len());
                    let _ = inbox.messages.send(message.to_vec());
                }
            }
            Header::Credit(id, bytes) => {
                if let Some(outbox) = table.outboxes.get(&id) {
                    outbox.adjust(bytes.into());
                    outbox.changed.notify_waiters();
                }
            }
            Header::End(id) => drop(table.inboxes.remove(&id)),
            Header::Stop(id) => {
                table.outboxes.get(&id).into_iter().for_each(|outbox| outbox.stop());
            }
        }
        Ok(None)
    }
}

/// Writes what is queued, many small frames at a time.
async fn write_frames(
    mut writer: impl AsyncWrite + Unpin,
    mut unsent: mpsc::UnboundedReceiver<Vec<u8>>,
    count: &AtomicUsize,
) -> Result<(), LinkError> {
    while let Some(mut batch) = unsent.recv().await {
        count.fetch_sub(1, Relaxed);
        while batch.len() < CHUNK
            && let Ok(frame) = unsent.try_recv()
        {
            count.fetch_sub(1, Relaxed);
            batch.extend(frame);
        }
        writer.write_all(&batch).await.map_err(FrameError::from)?;
    }
    Ok(())
}

/// The sending half of a channel.
#[derive(Debug)]
pub struct Sender<T> {
    id: u64,
    shared: Arc<Shared>,
    outbox: Arc<Outbox>,
    message: PhantomData<fn(T)>,
}

impl<T: Encode> Sender<T> {
    /// Queues `message` once the window has room. If cancelled, it has sent nothing.
    pub async fn send(&self, message: T) -> Result<(), LinkError> {
        let mut length = 0;
        let frame = codec::frame_with(|frame| {
            codec::append(frame, &Header::Message(self.id));
            let start = frame.len();
            codec::append(frame, &message);
            length = frame.len() - start;
        })?;
        drop(message);
        loop {
            let changed = self.outbox.changed.notified();
            match self.outbox.credit.load(Relaxed) {
                Outbox::STOPPED => return Err(self.shared.error()),
                1.. => break,
                _ => changed.await,
            }
        }
        self.outbox.adjust(-cost(length));
        self.shared.queue(frame)
    }

    /// Whether the whole link has ended, and not only this channel.
    pub fn is_broken(&self) -> bool {
        self.shared.ended.borrow().is_some()
    }

    /// Completes when the peer has stopped reading.
    pub async fn closed(&self) {
        loop {
            let changed = self.outbox.changed.notified();
            if self.outbox.credit.load(Relaxed) == Outbox::STOPPED {
                return;
            }
            changed.await;
        }
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.shared.table().outboxes.remove(&self.id);
        self.shared.send_header(&Header::End(self.id));
    }
}

/// The receiving half of a channel.
#[derive(Debug)]
pub struct Receiver<T> {
    id: u64,
    shared: Arc<Shared>,
    messages: mpsc::UnboundedReceiver<Vec<u8>>,
    /// What has been read since credit was last given.
    read: i64,
    message: PhantomData<fn() -> T>,
}

impl<T: Decode<()>> Receiver<T> {
    /// The next message, or [`LinkError::Closed`] after the last. Safe to cancel.
    pub async fn recv(&mut self) -> Result<T, LinkError> {
        let message = self.messages.recv().await.ok_or_else(|| self.shared.error())?;
        self.read += cost(message.len());
        if self.read >= WINDOW / 2 {
            if let Some(inbox) = self.shared.table().inboxes.get_mut(&self.id) {
                inbox.unacknowledged -= self.read;
            }
            let bytes = u32::try_from(std::mem::take(&mut self.read)).expect("frames are bounded");
            self.shared.send_header(&Header::Credit(self.id, bytes));
        }
        Ok(codec::decode(&message)?)
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        if self.shared.table().inboxes.remove(&self.id).is_some() {
            self.shared.send_header(&Header::Stop(self.id));
        }
    }
}
