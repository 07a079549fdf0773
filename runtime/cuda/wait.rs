//! How the host waits for a rank's GPU work, and what the rank does when a wait or anything else fails.

use super::nccl::NcclComm;
use super::stream::Stream;
use super::{CudaRank, Peers};
use crate::error::error;
use crate::program::Group;
use crate::{Error, Result};
use gpu_kernels::deadline::{NO_PEER, TimedOut};
use std::time::{Duration, Instant};

/// Polls until `done`. It gives up when `check_health` fails, and a little after the timeout.
pub(super) fn poll_until(
    what: &str,
    timeout: Duration,
    mut done: impl FnMut() -> Result<bool>,
    check_health: impl Fn() -> Result<()>,
) -> Result<()> {
    const CHECK_EVERY: Duration = Duration::from_millis(20);
    let start = Instant::now();
    // The margin lets a wait in one of our kernels time out first, since that can name the rank that it waited for.
    let limit = timeout.saturating_add(Duration::from_secs(2));
    let mut next_check = CHECK_EVERY;
    while !done()? {
        let waited = start.elapsed();
        if waited > next_check {
            check_health()?;
            next_check = waited + CHECK_EVERY;
        }
        if waited > limit {
            return Err(error!(Timeout, "{what} did not end within {timeout:?}"));
        }
        if waited < Duration::from_millis(50) {
            std::thread::yield_now()
        } else {
            std::thread::sleep(waited / 500)
        }
    }
    Ok(())
}

impl CudaRank {
    /// Polls until `done`. It abandons the run on a fault, on another rank's failure, and at the deadline.
    pub fn poll(&self, what: &str, done: impl FnMut() -> Result<bool>) -> Result<()> {
        self.try_poll(what, done).map_err(|error| self.abandon(error))
    }

    /// [`Self::poll`] that leaves it to the caller to abandon the run.
    pub(super) fn try_poll(&self, what: &str, done: impl FnMut() -> Result<bool>) -> Result<()> {
        poll_until(what, self.launcher.timeout, done, || self.check_health())
    }

    /// Waits for the compute stream, which every step ends on.
    pub fn drain(&self, what: &str) -> Result<()> {
        self.poll(what, || self.stream().is_idle())
    }

    /// Whether both of its streams have ended their work.
    pub fn is_idle(&self) -> Result<bool> {
        self.partition.streams.iter().try_fold(true, |all, stream| Ok(all && stream.is_idle()?))
    }

    fn check_health(&self) -> Result<()> {
        self.stream().is_idle()?;
        match &self.peers {
            Peers::Threads(mailbox) => mailbox.check(),
            Peers::Processes { world, .. } => {
                let transports = self.transports.borrow();
                let groups = transports.values().filter_map(|transport| transport.nccl());
                groups.chain([&world.comm]).try_for_each(NcclComm::check)
            }
            Peers::Attached(_) => Ok(()),
        }
    }

    /// Waits for the compute stream, and fails if a kernel timed out waiting for a member of this group.
    pub fn check_waits(&self, group: Group) -> Result<()> {
        self.check_waits_after(self.stream(), group)
    }

    /// [`Self::check_waits`] that waits for this stream, and not for the compute stream.
    pub fn check_waits_after(&self, stream: &Stream, group: Group) -> Result<()> {
        let timeout = self.launcher.timeout;
        match self.launcher.expired(stream)? {
            None => Ok(()),
            Some(TimedOut { peer: NO_PEER, .. }) => Err(error!(Timeout, "a kernel stalled or was cancelled")),
            Some(TimedOut { peer, .. }) => {
                Err(error!(Timeout, "waited {timeout:?} for rank {}", group.rank(peer as usize)))
            }
        }
    }

    /// Runs a call that may block in NCCL under the watchdog, if this rank has joined NCCL.
    pub fn guarded<T>(&self, what: &str, call: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.peers {
            Peers::Processes { world, .. } => world.watchdog.guard(what, call),
            Peers::Threads(_) | Peers::Attached(_) => call(),
        }
    }

    /// Gets this rank's kernels off the GPU after a failure, and gives the error back. Our own kernels are cancelled.
    /// If one of NCCL's is stuck, this does not return: the watchdog reports the error.
    pub fn abandon(&self, error: Error) -> Error {
        if let Peers::Threads(mailbox) = &self.peers {
            mailbox.cancel();
        }
        if self.over_nccl() {
            return self.abandon_with_nccl(error);
        }
        let _ = self.launcher.cancel();
        error
    }

    /// [`Self::abandon`] where NCCL's kernels may be on the streams.
    pub(super) fn abandon_with_nccl(&self, error: Error) -> Error {
        if let Peers::Processes { world, .. } = &self.peers {
            world.drain_after(&error, &self.partition.streams, || drop(self.launcher.cancel()));
        }
        error
    }
}
