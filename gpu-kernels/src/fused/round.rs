//! What the fused kernels share: the group, the round's number, and its beginning and end.

use super::order::TileRing;
use super::{FusedArgs, RankRows, WindowLayout};
use crate::deadline::reached;
use crate::gemm::schedule::Tile;
use crate::gemm::wgmma::WgmmaArgs;
use crate::ptx::*;
use core::mem::offset_of;

/// Byte offsets of the private counters that belong to the whole kernel. The others each belong to one flag.
pub const BLOCKS_DONE: u64 = 0;
pub const PIECES_PUBLISHED: u64 = 128;
pub const PIECES_PULLED: u64 = 256;
pub const SENDS_BEGUN: u64 = 384;
pub const SENDS_ENDED: u64 = 512;
pub const PULLERS_DONE: u64 = 640;

/// Vectors that an idle warp's thread has in flight.
pub const IDLE_DEPTH: usize = 8;

impl KernelParam<FusedArgs> {
    #[inline(always)]
    pub(super) unsafe fn gemm_args(self) -> KernelParam<WgmmaArgs> {
        self.element(offset_of!(FusedArgs, core), 0)
    }

    #[inline(always)]
    pub(super) unsafe fn member(self, index: u32) -> RankRows {
        self.element::<RankRows>(offset_of!(FusedArgs, members), index).read()
    }

    /// This rank's window.
    #[inline(always)]
    pub(super) unsafe fn window(self) -> u64 {
        self.member(self.read().me).window
    }

    #[inline(always)]
    pub(super) unsafe fn tile_in(self, ring: TileRing, unit: u32) -> Option<Tile> {
        ring.tile(&self.reload().read().core.gemm.schedule, unit, |index| self.member(index))
    }

    /// The next number from one of the private counters. The whole warp calls it.
    #[inline(always)]
    pub(super) unsafe fn claim(self, counter: u64) -> u32 {
        broadcast(if lane() == 0 { atomic_add_one(self.read().counters + counter) } else { 0 })
    }

    /// Whether this idle warp is among the `copy_warps` that may pull. They are chosen from idle warp 2 of every block
    /// first, then from warp 1, then from warp 0.
    #[inline(always)]
    pub(super) unsafe fn may_pull(self, idle_warp: u32) -> bool {
        (2 - idle_warp) * blocks() + block() < self.read().copy_warps
    }

    /// This round's number. It stays the same until every block has left.
    #[inline(always)]
    pub(super) unsafe fn round(self) -> u32 {
        load_u32(self.window() + WindowLayout::ROUND).wrapping_add(1)
    }

    /// Each lane that passes a flag's offset waits until `peer` has raised that flag in this rank's window. Returns
    /// `false` after a timeout. The whole warp calls it, and afterwards sees what the flags' writers released.
    #[inline(always)]
    pub(super) unsafe fn wait(self, peer: u32, flag: Option<u64>, is_raised: impl Fn(u32) -> bool) -> bool {
        let args = self.read();
        let passed = flag.filter(|_| args.waits != 0).is_none_or(|flag| {
            args.core.gemm.deadline.wait_with_backoff(peer, || is_raised(load_acquire(self.window() + flag)))
        });
        sync_warp();
        !warp_any(!passed)
    }

    /// The member whose index equals this lane's, if it exists and is another rank.
    #[inline(always)]
    pub(super) unsafe fn peer_of_lane(self) -> Option<u32> {
        Some(lane()).filter(|&member| member < self.read().plan.members && member != self.read().me)
    }

    /// Waits until the windows may be written, which is when every other rank is done with the previous round. A rank
    /// that timed out in an earlier kernel may have unfinished inputs, so it gets `false` and writes to no window
    /// again.
    #[inline(always)]
    pub(super) unsafe fn wait_for_windows(self, round: u32) -> bool {
        let flag = self.peer_of_lane().map(|peer| self.read().plan.consumed(peer));
        let failed = self.read().core.gemm.deadline.has_expired();
        self.wait(lane(), flag, |done| reached(done, round.wrapping_sub(1))) && !warp_any(failed)
    }

    /// The last block to leave ends the round, and tells the other ranks. The whole block calls it.
    ///
    /// Their next writes must come after every warp's reads of a window. The barrier orders those reads before the
    /// block's count, the count orders all blocks before the last, and the last releases the flag.
    #[inline(always)]
    pub(super) unsafe fn end_round(self) {
        let args = self.read();
        sync_block();
        if thread() < 32 && warp_is_last(args.counters + BLOCKS_DONE, blocks()) {
            let round = self.round();
            sync_warp();
            if let Some(peer) = self.peer_of_lane() {
                store_release(self.member(peer).window + args.plan.consumed(args.me), round);
            } else if lane() == args.me {
                store_u32(self.window() + WindowLayout::ROUND, round);
                for counter in [PIECES_PUBLISHED, PIECES_PULLED, SENDS_BEGUN, SENDS_ENDED] {
                    store_u32(args.counters + counter, 0);
                }
            }
        }
    }
}

/// Copies `count` vectors that are `step` bytes apart, to one place or, if the second is not 0, two.
#[inline(always)]
pub unsafe fn copy_vectors<const DEPTH: usize>(
    mut from: u64,
    [mut to, mut also]: [u64; 2],
    step: u64,
    mut count: u32,
) {
    let twice = also != 0;
    while count >= DEPTH as u32 {
        let fetched: [Raw; DEPTH] = core::array::from_fn(|turn| load_streaming(from + turn as u64 * step));
        for turn in 0..DEPTH {
            store(to + turn as u64 * step, 16, fetched[turn]);
            store_if(twice, also + turn as u64 * step, fetched[turn]);
        }
        let jump = DEPTH as u64 * step;
        from += jump;
        to += jump;
        also += jump;
        count -= DEPTH as u32;
    }
    for turn in 0..u64::from(opaque(count)) {
        let vector = load_streaming(from + turn * step);
        store(to + turn * step, 16, vector);
        store_if(twice, also + turn * step, vector);
    }
}
