//! Ends a rank's process when a call that cannot be interrupted takes too long.

use crate::error::error;
use crate::{Error, Result};
use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// What the rank is doing, and since when.
type Call = Mutex<Option<(String, Instant)>>;

pub struct Watchdog {
    rank: usize,
    call: Arc<Call>,
}

impl Watchdog {
    /// Its thread ends soon after it is dropped.
    pub fn start(rank: usize, timeout: Duration) -> Self {
        let call = Arc::<Call>::default();
        let watched = Arc::downgrade(&call);
        std::thread::spawn(move || {
            while let Some(call) = watched.upgrade() {
                if let Some((what, since)) = &*call.lock().unwrap_or_else(PoisonError::into_inner)
                    && since.elapsed() > timeout
                {
                    exit(rank, &error!(Timeout, "{what} did not end within {timeout:?}"));
                }
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        Self { rank, call }
    }

    /// Runs `call`, or ends the process with a message about `what`.
    pub fn guard<T>(&self, what: &str, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let swap =
            |new| std::mem::replace(&mut *self.call.lock().unwrap_or_else(PoisonError::into_inner), new);
        let outer = swap(Some((what.into(), Instant::now())));
        let result = call();
        swap(outer);
        result
    }

    /// Reports an error and ends the process.
    pub fn exit(&self, error: &Error) -> ! {
        exit(self.rank, error)
    }
}

fn exit(rank: usize, error: &Error) -> ! {
    let _ = std::io::stderr().write_all(format!("error: rank {rank}: {error}\n").as_bytes());
    // SAFETY: it skips the exit handlers, in which CUDA and NCCL would wait for kernels that never end.
    unsafe { libc::_exit(error.exit_code().into()) }
}
