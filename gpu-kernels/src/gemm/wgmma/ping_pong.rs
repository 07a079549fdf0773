//! The two consumer warpgroups take turns on the tensor cores, as in FlashAttention-3's *ping-pong* schedule.
//!
//! Left alone, they fall into step: their instructions alternate, both finish together, and the tensor cores idle while both
//! promote their sums. Each warpgroup has a named barrier, at which it waits until the other has started its `wgmma`. Those
//! waits need no deadline as long as both take the same steps, which the consumers' loop sees to.

use crate::fp8::device::{TEAM_BARRIER, TEAM_THREADS};
use crate::ptx::*;

/// The first warpgroup's barrier. The second's is the next.
const FIRST_BARRIER: u32 = TEAM_BARRIER + 1;

/// Gives the first turn to the first warpgroup. Every consumer warp calls it once.
#[inline(always)]
pub unsafe fn start_turns(warp: u32) {
    if warp / 4 == 1 {
        end_turn(warp);
    }
}

#[inline(always)]
pub unsafe fn wait_for_turn(warp: u32) {
    sync_named::<TEAM_THREADS>(FIRST_BARRIER + warp / 4);
}

#[inline(always)]
pub unsafe fn end_turn(warp: u32) {
    arrive_named::<TEAM_THREADS>(FIRST_BARRIER + 1 - warp / 4);
}

/// The first warpgroup takes the turn that is left over, so that the kernel ends with no arrival pending.
#[inline(always)]
pub unsafe fn stop_turns(warp: u32) {
    if warp / 4 == 0 {
        wait_for_turn(warp);
    }
}
