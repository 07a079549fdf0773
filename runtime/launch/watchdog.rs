//! Ends a rank's process when a call that cannot be interrupted takes too long, and words its last message.

use super::processes::{Fate, fate};
use crate::cuda::nccl;
use crate::error::error;
use crate::{Error, ErrorKind, Result};
use std::io::Write;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

struct Watched {
    rank: usize,
    timeout: Duration,
    /// When to end the process, and with what.
    alarm: Mutex<Option<(Instant, Error)>>,
    /// The ranks on this host, and their processes.
    neighbours: OnceLock<Vec<(usize, u32)>>,
}

#[derive(Clone)]
pub struct Watchdog(Arc<Watched>);

impl Watchdog {
    /// Its thread ends soon after it is dropped.
    pub fn start(rank: usize, timeout: Duration) -> Self {
        let this = Arc::new(Watched { rank, timeout, alarm: Mutex::default(), neighbours: OnceLock::new() });
        let watched = Arc::downgrade(&this);
        std::thread::spawn(move || {
            while let Some(this) = watched.upgrade().map(Self) {
                if let Some((deadline, error)) = &*this.0.alarm.lock().unwrap_or_else(PoisonError::into_inner)
                    && Instant::now() > *deadline
                {
                    this.exit(error);
                }
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        Self(this)
    }

    /// Lets its message say which of these ranks' processes have ended or are stopped.
    pub(super) fn knows(&self, processes: impl Iterator<Item = (usize, u32)>) {
        // A process in another container cannot be seen, and must not pass for ended.
        let _ = self.0.neighbours.set(processes.filter(|&(_, id)| fate(id) != Some(Fate::Ended)).collect());
    }

    /// Runs `call`, or ends the process with a message about `what`.
    pub fn guard<T>(&self, what: &str, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let timeout = self.0.timeout;
        self.within(timeout, error!(Timeout, "{what} did not end within {timeout:?}"), call)
    }

    /// Runs `call`, or ends the process with `error` once it has taken `limit`.
    pub fn within<T>(&self, limit: Duration, error: Error, call: impl FnOnce() -> T) -> T {
        let swap =
            |new| std::mem::replace(&mut *self.0.alarm.lock().unwrap_or_else(PoisonError::into_inner), new);
        let outer = swap(Instant::now().checked_add(limit).map(|deadline| (deadline, error)));
        let result = call();
        swap(outer);
        result
    }

    /// Reports an error and ends the process.
    pub fn exit(&self, error: &Error) -> ! {
        let mut message = format!("error: rank {}: {error}", self.0.rank);
        if error.kind() == ErrorKind::Timeout || error.to_string().contains(nccl::LAST_MESSAGE) {
            for &(rank, process) in self.0.neighbours.get().into_iter().flatten() {
                match fate(process) {
                    Some(Fate::Stopped) => message += &format!("; rank {rank}'s process is stopped"),
                    Some(Fate::Ended) => message += &format!("; rank {rank}'s process has ended"),
                    None => {}
                }
            }
        }
        if error.kind() == ErrorKind::Timeout {
            message += &format!("; {}", nccl::last_message());
        }
        let _ = std::io::stderr().write_all((message + "\n").as_bytes());
        // SAFETY: it skips the exit handlers, in which CUDA and NCCL would wait for kernels that never end.
        unsafe { libc::_exit(error.exit_code().into()) }
    }
}
