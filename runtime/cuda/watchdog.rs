//! A thread that notices when a call that cannot be interrupted, such as one of NCCL's, takes too long.

use crate::error::error;
use crate::{Error, Result};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// The deadline of the call in progress, and the error to report if it passes.
type Alarm = Option<(Instant, Error)>;

/// Watches one rank's calls. Its thread ends soon after it is dropped.
pub struct Watchdog {
    pub timeout: Duration,
    alarm: Arc<Mutex<Alarm>>,
}

impl Watchdog {
    /// `on_stuck` runs on the watchdog's thread when a deadline passes. The stuck thread cannot be freed, so whoever
    /// owns the process passes a function that ends it.
    pub fn start(timeout: Duration, on_stuck: impl FnOnce(&Error) + Send + 'static) -> Result<Self> {
        let alarm = Arc::new(Mutex::new(Alarm::None));
        let watched = Arc::downgrade(&alarm);
        let watch = move || {
            while let Some(alarm) = watched.upgrade() {
                if let Some((deadline, error)) = &*alarm.lock().unwrap_or_else(PoisonError::into_inner)
                    && Instant::now() > *deadline
                {
                    return on_stuck(error);
                }
                std::thread::sleep(Duration::from_millis(100));
            }
        };
        let thread = std::thread::Builder::new().spawn(watch);
        thread.map_err(|cause| error!(Failed, "the watchdog's thread cannot be started: {cause}"))?;
        Ok(Self { timeout, alarm })
    }

    /// Runs `call` under the timeout. `what` names it in the message if it is stuck.
    pub fn guard<T>(&self, what: &str, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let timeout = self.timeout;
        self.within(timeout, error!(Timeout, "{what} did not end within {timeout:?}"), call)
    }

    /// Runs `call`. If that takes longer than `limit`, the watchdog's thread passes `error` to `on_stuck`.
    pub fn within<T>(&self, limit: Duration, error: Error, call: impl FnOnce() -> T) -> T {
        let swap =
            |new| std::mem::replace(&mut *self.alarm.lock().unwrap_or_else(PoisonError::into_inner), new);
        let outer = swap(Instant::now().checked_add(limit).map(|deadline| (deadline, error)));
        let result = call();
        swap(outer);
        result
    }
}
