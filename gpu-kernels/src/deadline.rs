//! Deadlines. A wait that times out records why and gives up, and every later wait of the rank gives up too.

/// Stands in for a peer when a block's own pipeline stalls.
pub const NO_PEER: u32 = 0x7fff_ffff;

/// The unit of timeouts, about a millisecond.
pub const TICK_NANOSECONDS: u64 = 1 << 20;

/// The first wait that timed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOut {
    /// The launch's [`Deadline::op`].
    pub op: u32,
    /// The member of the group that was waited for, or [`NO_PEER`].
    pub peer: u32,
}

impl TimedOut {
    /// Reads a status word. It is 0 while all is well, and its low half is never 0 otherwise.
    pub const fn decode(status: u64) -> Option<Self> {
        if status == 0 { None } else { Some(Self { op: (status >> 32) as u32, peer: status as u32 - 1 }) }
    }

    /// The inverse of [`Self::decode`].
    pub const fn encode(self) -> u64 {
        (self.op as u64) << 32 | (self.peer + 1) as u64
    }
}

/// The deadline of each wait in one launch.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Deadline {
    /// The address of the rank's status word.
    pub status: u64,
    /// How long one wait may take, in units of [`TICK_NANOSECONDS`], below 2^31.
    pub timeout_ticks: u32,
    /// Names the launch in the error.
    pub op: u32,
}

#[cfg(target_arch = "nvptx64")]
impl Deadline {
    /// Whether any wait of this rank has timed out.
    #[inline(always)]
    pub(crate) unsafe fn has_expired(&self) -> bool {
        crate::ptx::load_relaxed(self.status) != 0
    }

    /// [`Self::wait_until`] with pauses, for the many warps that share issue slots with a GEMM.
    #[inline(always)]
    pub(crate) unsafe fn wait_with_backoff(&self, peer: u32, ready: impl Fn() -> bool) -> bool {
        self.wait_until(peer, || {
            let is_ready = ready();
            if !is_ready {
                crate::ptx::nanosleep();
            }
            is_ready
        })
    }

    /// Polls until `ready` and returns `true`. If this wait or another of the rank times out first, it returns `false`.
    #[inline(always)]
    pub(crate) unsafe fn wait_until(&self, peer: u32, mut ready: impl FnMut() -> bool) -> bool {
        use crate::ptx::{atomic_set_if_zero, global_timer};
        const POLLS_PER_CHECK: u32 = 64;
        if ready() {
            return true;
        }
        // A pipeline may be stalled only because it waits for a peer. Its own timeout is doubled, so that the wait for
        // the peer times out first and the error names the peer.
        let timeout = if peer == NO_PEER { 2 * self.timeout_ticks } else { self.timeout_ticks };
        let mut polls = 0u32;
        let mut start = 0;
        while !ready() {
            polls += 1;
            if polls.is_multiple_of(POLLS_PER_CHECK) {
                let time = (global_timer() / TICK_NANOSECONDS) as u32;
                if polls == POLLS_PER_CHECK {
                    start = time;
                }
                polls = POLLS_PER_CHECK;
                if time.wrapping_sub(start) > timeout || self.has_expired() {
                    atomic_set_if_zero(self.status, TimedOut { op: self.op, peer }.encode());
                    return false;
                }
            }
        }
        true
    }
}

/// Whether a counter that wraps round has got as far as `target`.
#[inline(always)]
pub const fn reached(counter: u32, target: u32) -> bool {
    counter.wrapping_sub(target) as i32 >= 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_compare_across_both_wraps() {
        for start in [0, (1 << 31) - 2, u32::MAX - 1] {
            assert!(reached(start, start) && reached(start.wrapping_add(3), start));
            assert!(!reached(start, start.wrapping_add(3)));
        }
    }

    #[test]
    fn the_first_op_waiting_for_the_first_peer_is_an_error() {
        let expired = TimedOut { op: 0, peer: 0 };
        assert_eq!(TimedOut::decode(expired.encode()), Some(expired));
        assert_eq!(TimedOut::decode(0), None);
    }
}
