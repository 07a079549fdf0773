//! Stands in for the other ranks in a benchmark on one GPU: it raises their flags at the pace of a link.

use crate::deadline::Deadline;

/// Threads in its one block.
pub const THREADS: u32 = 512;

/// One flag to raise in every round.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PacedFlag {
    /// The address of the flag that must be raised before the item's bytes may start to cross.
    pub after: u64,
    /// The address of the flag to raise when they have.
    pub raise: u64,
}

/// The argument of the `pace_flags` kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Pacer {
    /// The address of the items, in the order that they cross.
    pub items: u64,
    /// How many there are.
    pub count: u32,
    /// How long one takes to cross.
    pub picoseconds: u32,
    /// How long after that it arrives, in nanoseconds. The link is free for the next item meanwhile.
    pub latency: u32,
    /// The number of the first round.
    pub first_round: u32,
    /// How many rounds to serve.
    pub rounds: u32,
    /// Bounds each wait.
    pub deadline: Deadline,
}

/// Warps take 32 items each, in turn. They hand on, in shared memory, whose turn it is and when the link is free.
#[cfg(target_arch = "nvptx64")]
#[inline(always)]
pub(crate) unsafe fn pacer(args: crate::ptx::KernelParam<Pacer>) {
    use crate::ptx::*;
    let args = args.read();
    let peer = crate::deadline::NO_PEER;
    let origin = global_timer();
    let turn = shared();
    let link_free = shared() + 16;
    store_shared(turn, 4, [0; 4]);
    store_shared(link_free, 8, [origin as u32, (origin >> 32) as u32, 0, 0]);
    sync_block();
    let batches = args.count.div_ceil(32).max(1);
    for batch in (thread() / 32..args.rounds * batches).step_by(THREADS as usize / 32) {
        let round = args.first_round.wrapping_add(batch / batches);
        let first = batch % batches * 32;
        let last = (args.count - first).min(32) - 1;
        let item = args.items + 16 * u64::from(first + lane().min(last));
        let after = load_u64(item);
        let raise = load_u64(item + 8);
        if warp_any(!args.deadline.wait_until(peer, || crate::deadline::reached(load_acquire(after), round)))
        {
            return;
        }
        let seen = global_timer();
        if warp_any(!args.deadline.wait_until(peer, || load_acquire_shared(turn) == batch)) {
            return;
        }
        let [low, high, ..] = load_shared(link_free);
        let crossing = u64::from(lane().min(last) + 1) * u64::from(args.picoseconds) / 1000;
        let due = seen.max(u64::from(high) << 32 | u64::from(low)) + crossing;
        sync_warp();
        if lane() == last {
            store_shared(link_free, 8, [due as u32, (due >> 32) as u32, 0, 0]);
            store_release_shared(turn, batch + 1);
        }
        let mut waiting = lane() <= last;
        args.deadline.wait_until(peer, || {
            if waiting && global_timer() >= due + u64::from(args.latency) {
                store_relaxed(raise, round);
                waiting = false;
            }
            !waiting
        });
    }
}
