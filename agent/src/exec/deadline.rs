//! When code is out of time. A delay that is not its own fault does not count against it.

use std::time::Duration;

use tokio::time::Instant;

/// The agent wakes up to a tenth of a second late where its container has used up its CPU quota.
const STALL: Duration = Duration::from_millis(200);

pub(crate) struct Deadline {
    at: Instant,
    /// The CPU time that the code would have had by then, alone on the machine. `None` where
    /// the daemon cannot extend it.
    cpu_due: Option<Duration>,
    stalled: Duration,
}

impl Deadline {
    pub(crate) fn new(timeout: Duration, millicpus: u32) -> Self {
        let cpu_due = Some(timeout * millicpus.min(1000) / 1000);
        Self { at: Instant::now() + timeout, cpu_due, stalled: Duration::ZERO }
    }

    /// One that only a stall of the agent extends, as between two daemons.
    pub(crate) fn fixed(timeout: Duration) -> Self {
        Self { cpu_due: None, ..Self::new(timeout, 0) }
    }

    pub(crate) fn postpone(&mut self, by: Duration) {
        self.at += by;
    }

    /// The earlier of `next_sample` and the deadline, if that is still to come.
    pub(crate) fn or_sooner(&self, next_sample: Instant) -> Instant {
        if Instant::now() < self.at { next_sample.min(self.at) } else { next_sample }
    }

    /// Notes that the agent has woken for a sample. While it was stalled it read no output and
    /// could not see the code end.
    pub(crate) fn note_waking(&mut self, planned: Instant) {
        self.stalled += Some(planned.elapsed()).filter(|&late| late > STALL).unwrap_or_default();
    }

    /// `extension` is what the daemon has granted. It is no use to code that has had its CPU time.
    pub(crate) fn has_passed(&self, extension: Duration, cpu: Duration) -> bool {
        let Some(past) = Instant::now().checked_duration_since(self.at) else { return false };
        match self.cpu_due {
            Some(cpu_due) => past >= extension + self.stalled || cpu >= cpu_due,
            None => past >= self.stalled,
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const NONE: Duration = Duration::ZERO;

    #[tokio::test(start_paused = true)]
    async fn an_extension_holds_until_the_code_has_had_its_cpu_time() {
        let deadline = Deadline::new(2 * SECOND, 500);
        assert!(!deadline.has_passed(NONE, 9 * SECOND));
        advance(3 * SECOND).await;
        assert!(deadline.has_passed(SECOND, NONE));
        assert!(!deadline.has_passed(2 * SECOND, SECOND / 2));
        assert!(deadline.has_passed(2 * SECOND, SECOND));
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_long_stall_of_the_agent_is_made_up_for() {
        for (late, is_made_up_for) in [(STALL, false), (5 * SECOND, true)] {
            let (mut deadline, planned) = (Deadline::new(STALL / 2, 1000), Instant::now());
            advance(late).await;
            deadline.note_waking(planned);
            assert_eq!(deadline.has_passed(NONE, NONE), !is_made_up_for);
        }
    }
}
