//! The minimal host-side communication that ranks need in order to find each other.

use crate::Result;
use std::time::Duration;

/// How long a rank waits for another, unless it is told otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(180);

/// A rank's number, the number of ranks, and an all-gather of host bytes between them.
///
/// The runtime sets up everything else through it, such as the exchange of CUDA IPC handles. No tensor data goes
/// through it, so it may be slow. All ranks make the same calls in the same order.
pub trait Bootstrap {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Gives every rank all ranks' bytes, in rank order. Their lengths may differ. It returns only once every rank
    /// has called it, and must fail rather than wait for ever.
    fn all_gather_bytes(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>>;

    /// Returns once every rank has called it.
    fn barrier(&self) -> Result<()> {
        self.all_gather_bytes(Vec::new()).map(drop)
    }

    /// How long a rank, or one of its kernels, waits for another rank.
    fn timeout(&self) -> Duration {
        DEFAULT_TIMEOUT
    }
}
