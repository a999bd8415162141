//! Adds up a sandbox's use from its `/proc`, where there is no cgroup to ask.

use std::collections::HashMap;
use std::fs::File;
use std::time::Duration;

use emberd_proto::units::KIB;
use rustix::process::Pid;

use super::proc::{Proc, ticks};
use crate::confine::procfs::{field, reread};

pub(super) struct Processes {
    proc: Proc,
    /// Anonymous memory that the runner shared with the template as a spare.
    inherited_bytes: u64,
    pub(super) spare_bytes: u64,
    /// Finer than clock ticks, for the many programs that end within one.
    runner_clock: Option<(File, Duration)>,
    /// Each process's own ticks at the last survey.
    seen: HashMap<u32, u64>,
    /// Ticks that surveys have seen pass, and ticks that the living claim with their children's.
    /// Each misses some kind of process, so the larger counts.
    observed_ticks: u64,
    claimed_ticks: u64,
    earlier_ticks: u64,
}

/// A process's memory, in KiB.
#[derive(Clone, Copy, Default)]
struct Memory {
    anonymous: u64,
    shared: u64,
}

impl Memory {
    /// Its proportional share, or all that it has resident where `rollup` is empty.
    fn parse(status: &str, rollup: &str) -> Self {
        let kib = |proportional, whole| field(rollup, proportional).or(field(status, whole));
        let resident = kib("Pss_Anon:", "RssAnon:").or(field(status, "VmRSS:"));
        let parts = [resident, field(status, "VmPTE:"), field(status, "VmSwap:")];
        Self {
            anonymous: parts.into_iter().flatten().sum(),
            shared: kib("Pss_Shmem:", "RssShmem:").unwrap_or(0),
        }
    }

    /// Adds up each process's share, given what it has resident once all shares have been read.
    /// One that ends meanwhile leaves its pages to those read after it, and lowers the shares of
    /// those read before. So it counts for nothing, and the total is no less than the largest.
    fn total(processes: impl Iterator<Item = (Self, Self)>) -> Self {
        let (mut sum, mut largest) = (Self::default(), Self::default());
        for (share, resident) in processes {
            sum = sum.combine(share.combine(resident, u64::min), u64::saturating_add);
            largest = largest.combine(resident, u64::max);
        }
        sum.combine(largest, u64::max)
    }

    fn combine(self, other: Self, how: fn(u64, u64) -> u64) -> Self {
        Self {
            anonymous: how(self.anonymous, other.anonymous),
            shared: how(self.shared, other.shared),
        }
    }
}

fn run_time(schedstat: &File) -> Option<Duration> {
    reread(schedstat).ok()?.split(' ').next()?.parse().ok().map(Duration::from_nanos)
}

fn clock(runner: Pid) -> Option<(File, Duration)> {
    let schedstat = File::open(format!("/proc/{runner}/schedstat")).ok()?;
    run_time(&schedstat).map(|start| (schedstat, start))
}

/// Whether a process has neither executed a program nor written to memory since it was forked. The
/// child of a `vfork` is such a one, and reports all of its parent's memory as its own.
fn is_fresh_fork(stat: &str) -> bool {
    const FORKED_BUT_NO_EXEC: u64 = 0x40;
    let fields = stat.rsplit_once(") ").into_iter().flat_map(|(_, rest)| rest.split(' '));
    let mut numbers = fields.skip(6).map(|field| field.parse::<u64>().unwrap_or(0));
    let (flags, faults) = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    flags & FORKED_BUT_NO_EXEC != 0 && faults < 64
}

impl Processes {
    pub(super) fn new(proc: Proc, runner: Pid, status: &str) -> Self {
        let rollup = File::open(format!("/proc/{runner}/smaps_rollup")).ok();
        let own = rollup.and_then(|it| field(&reread(&it).ok()?, "Private_Dirty:"));
        let spare_bytes = own.unwrap_or(0) * KIB;
        let anonymous = field(status, "RssAnon:").unwrap_or(0) * KIB;
        Self {
            proc,
            inherited_bytes: anonymous.saturating_sub(spare_bytes),
            spare_bytes,
            runner_clock: clock(runner),
            seen: HashMap::new(),
            observed_ticks: 0,
            claimed_ticks: 0,
            earlier_ticks: 0,
        }
    }

    pub(super) fn follow(&mut self, runner: Pid) {
        self.runner_clock = clock(runner);
    }

    /// The folder and status of a thread of `pid` that still has its memory. The first thread may
    /// have exited while the others go on.
    fn living_thread(&self, pid: u32) -> Option<(String, String)> {
        let with_memory = |folder: String| {
            let status = self.proc.read(&format!("{folder}/status"))?;
            field(&status, "VmRSS:").map(|_| (folder, status))
        };
        with_memory(pid.to_string()).or_else(|| self.proc.threads(pid).find_map(with_memory))
    }

    /// Looks at every process. Returns the memory in use, given the bytes in the scratch folders,
    /// and the number of processes and threads.
    pub(super) fn survey(&mut self, scratch_bytes: u64) -> (u64, u64) {
        let pids = self.proc.processes();
        let (mut tasks, mut claimed) = (0, 0);
        let (mut seen, mut shares) = (HashMap::new(), Vec::new());
        for &pid in &pids {
            let stat = self.proc.read(&format!("{pid}/stat")).unwrap_or_default();
            let Some((own, children)) = ticks(&stat) else { continue };
            self.observed_ticks += own.saturating_sub(self.seen.get(&pid).copied().unwrap_or(0));
            claimed += own + children;
            seen.insert(pid, own);
            let Some((folder, status)) = self.living_thread(pid) else {
                tasks += 1;
                continue;
            };
            tasks += field(&status, "Threads:").unwrap_or(1);
            if is_fresh_fork(&stat) && field(&status, "Threads:") == Some(1) {
                continue;
            }
            // Proportional figures keep pages that forks share from counting twice, but cost more.
            let rollup =
                (pids.len() > 1).then(|| self.proc.read(&format!("{folder}/smaps_rollup")));
            shares.push((pid, Memory::parse(&status, &rollup.flatten().unwrap_or_default())));
        }
        let Memory { anonymous, shared } = Memory::total(shares.into_iter().map(|(pid, share)| {
            let resident = || self.living_thread(pid).map(|(_, it)| Memory::parse(&it, ""));
            (share, if pids.len() == 1 { share } else { resident().unwrap_or_default() })
        }));
        self.seen = seen;
        self.claimed_ticks = self.claimed_ticks.max(claimed);
        let own = (anonymous * KIB).saturating_sub(self.inherited_bytes);
        // Mapped files of the scratch folders are shared memory too.
        (own + scratch_bytes.max(shared * KIB), tasks)
    }

    pub(super) fn start_again(&mut self) {
        self.earlier_ticks = self.observed_ticks.max(self.claimed_ticks);
        if let Some((file, start)) = &mut self.runner_clock {
            *start = run_time(file).unwrap_or(*start);
        }
    }

    pub(super) fn cpu(&self) -> Duration {
        let ticks = self.observed_ticks.max(self.claimed_ticks) - self.earlier_ticks;
        let all = Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
        let runner = self.runner_clock.as_ref();
        all.max(runner.and_then(|(file, start)| run_time(file)?.checked_sub(*start)).unwrap_or(all))
    }
}

#[cfg(test)]
mod tests {
    use super::Memory;

    fn total(processes: &[(u64, u64)]) -> u64 {
        let memory = |anonymous| Memory { anonymous, shared: 0 };
        Memory::total(processes.iter().map(|it| (memory(it.0), memory(it.1)))).anonymous
    }

    #[test]
    fn forks_that_end_during_a_survey_neither_add_memory_nor_hide_it() {
        assert_eq!(total(&[(40, 120), (40, 0), (60, 120)]), 120);
        assert_eq!(total(&[(40, 120), (40, 0), (40, 0)]), 120);
        assert_eq!(total(&[(100, 120), (100, 120)]), 200);
    }
}
