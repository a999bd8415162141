//! The log: lines on stderr, written by a thread of their own so that no request waits for them.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};
use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, dispatcher};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;

use super::escape;
use crate::config::{LogFormat, Settings};

const QUEUED_LINES: usize = 4096;
/// How long an exit waits for a stalled stderr.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Writes out the queued lines when it is dropped.
#[must_use = "the last lines are lost unless this is dropped at exit"]
#[derive(Debug)]
pub struct Guard(Sender<Message>);

/// Starts the log of this process. Only the first call has an effect.
pub fn init(settings: &Settings) -> Guard {
    let (dispatch, guard) = start(settings.log_level, settings.log_format, io::stderr);
    let _ = dispatcher::set_global_default(dispatch);
    guard
}

enum Message {
    Line(Vec<u8>),
    /// Answered once everything before it is written.
    Flush(Sender<()>),
}

/// The end of the queue that never blocks. The formatter writes each event in one call.
struct Queue {
    sender: Sender<Message>,
    dropped: Arc<AtomicU64>,
}

fn start<S>(level: LevelFilter, format: LogFormat, sink: S) -> (Dispatch, Guard)
where
    S: for<'a> MakeWriter<'a> + Clone + Send + Sync + 'static,
{
    let (sender, receiver) = bounded(QUEUED_LINES);
    let dropped = Arc::new(AtomicU64::new(0));
    let queue = Arc::new(Queue { sender: sender.clone(), dropped: Arc::clone(&dropped) });
    // The notice of dropped lines goes around the queue, which may be full again.
    let notices = formatter(LevelFilter::WARN, format, sink.clone());
    thread::spawn(move || drain(&receiver, &dropped, &notices, &sink));
    (formatter(level, format, queue), Guard(sender))
}

fn formatter<S>(level: LevelFilter, format: LogFormat, sink: S) -> Dispatch
where
    S: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    // Libraries say too much below warnings, and some of it is the bodies of requests.
    let filter =
        Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("emberd", level);
    let registry = tracing_subscriber::registry().with(filter);
    let layer = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .log_internal_errors(false)
        .with_writer(sink);
    match format {
        LogFormat::Text => registry.with(layer.with_target(false)).into(),
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).into(),
    }
}

fn drain(
    messages: &Receiver<Message>,
    dropped: &AtomicU64,
    notices: &Dispatch,
    sink: &impl for<'a> MakeWriter<'a>,
) {
    for message in messages {
        let count = dropped.swap(0, Ordering::Relaxed);
        if count > 0 {
            dispatcher::with_default(notices, || {
                tracing::warn!(count, "dropped log lines because stderr was not being read");
            });
        }
        // There is nowhere to report that stderr is closed, or that nobody waits for the flush.
        match message {
            Message::Line(line) => _ = sink.make_writer().write_all(one_line(&line).as_bytes()),
            Message::Flush(done) => _ = done.send(()),
        }
    }
}

fn one_line(event: &[u8]) -> String {
    escape(&String::from_utf8_lossy(event.strip_suffix(b"\n").unwrap_or(event))) + "\n"
}

impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.sender.try_send(Message::Line(line.into())).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        let (done, flushed) = bounded(1);
        if self.0.send_deadline(Message::Flush(done), deadline).is_ok() {
            let _ = flushed.recv_deadline(deadline);
        }
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;

    /// A stderr that stalls while its lock is held.
    #[derive(Default)]
    struct Screen(Mutex<Vec<u8>>);

    impl Write for &Screen {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.lock().write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    fn logged(format: LogFormat, events: impl FnOnce(&Screen)) -> String {
        let screen = Arc::new(Screen::default());
        let (dispatch, guard) = start(LevelFilter::INFO, format, Arc::clone(&screen));
        dispatcher::with_default(&dispatch, || events(&screen));
        // Without the guard's deadline, which a loaded machine could miss.
        let (done, flushed) = bounded(1);
        guard.0.send(Message::Flush(done)).unwrap();
        flushed.recv().unwrap();
        String::from_utf8(screen.0.lock().clone()).unwrap()
    }

    const HOSTILE: &str = "a\nINFO forged\r\x1b[2J\u{9b}\u{202e}é";

    #[test]
    fn a_value_cannot_forge_a_line_or_drive_the_terminal() {
        let log = logged(LogFormat::Text, |_| tracing::info!(name = %HOSTILE, "saw {HOSTILE}"));
        assert!(log.ends_with("name=a\\nINFO forged\\r\\u001b[2J\\u009b\\u202eé\n"), "{log}");
        assert_eq!(log.matches(char::is_control).collect::<String>(), "\n");
    }

    #[test]
    fn json_keeps_a_value_exactly() {
        let log = logged(LogFormat::Json, |_| tracing::info!(name = HOSTILE, "saw it"));
        let line: serde_json::Value = serde_json::from_str(&log).unwrap();
        assert_eq!([&line["level"], &line["message"], &line["name"]], ["INFO", "saw it", HOSTILE]);
        assert_eq!(log.matches(char::is_control).collect::<String>(), "\n");
    }

    #[test]
    fn the_level_applies_to_emberd_and_libraries_only_warn() {
        let log = logged(LogFormat::Text, |_| {
            tracing::debug!("hidden");
            tracing::info!(target: "hyper", "hidden");
            tracing::info!("shown");
            tracing::warn!(target: "hyper", "shown");
        });
        assert_eq!((log.matches("shown").count(), log.lines().count()), (2, 2), "{log}");
    }

    #[test]
    fn a_stalled_stderr_blocks_nobody_and_every_lost_line_is_counted() {
        let total = QUEUED_LINES + 100;
        let log = logged(LogFormat::Text, |screen| {
            let _stall = screen.0.lock();
            (0..total).for_each(|_| tracing::info!("event"));
        });
        let counts = log.lines().filter_map(|line| line.split_once("count="));
        let dropped: usize = counts.map(|(_, count)| count.parse::<usize>().unwrap()).sum();
        assert!(dropped >= 99, "{dropped}");
        assert_eq!(log.matches("event").count() + dropped, total);
    }

    #[test]
    fn an_exit_waits_for_the_log_but_not_for_ever() {
        let screen = Arc::new(Screen::default());
        let (dispatch, guard) = start(LevelFilter::INFO, LogFormat::Text, Arc::clone(&screen));
        let _stall = screen.0.lock();
        dispatcher::with_default(&dispatch, || tracing::info!("event"));
        let before = Instant::now();
        drop(guard);
        assert!(before.elapsed() >= FLUSH_TIMEOUT / 2);
    }
}
