//! What the reduce-scatter and the combine share: a block's count of stored tiles, and the queue for a slow link.
//!
//! Consumers store every tile locally and never wait for a link. Other warps send it on while it is still in L2.

use super::round::{SENDS_BEGUN, SENDS_ENDED};
use super::{FusedArgs, UNLIMITED};
use crate::deadline::NO_PEER;
use crate::gemm::schedule::GroupCursor;
use crate::gemm::wgmma::{BlockTile, CONSUMER_WARPS, LINK_OFFSET, Link};
use crate::ptx::*;

/// The block's counters of what its warps have claimed to send, and to sum.
pub const SENDS_CLAIMED: u32 = CONSUMER_WARPS;
pub const SUMS_CLAIMED: u32 = CONSUMER_WARPS + 1;

/// In shared memory: how many tiles each consumer warp has stored, and then the counters of claims.
#[inline(always)]
fn word(index: u32) -> u32 {
    shared() + LINK_OFFSET + 4 * index
}

/// The next number from one of the block's counters.
#[inline(always)]
pub unsafe fn claim_in_block(counter: u32) -> u32 {
    broadcast(if lane() == 0 { atomic_add_one_shared(word(counter)) } else { 0 })
}

/// The current value of one of the block's counters. The whole warp calls it.
#[inline(always)]
pub unsafe fn claimed_so_far(counter: u32) -> u32 {
    broadcast(load_acquire_shared(word(counter)))
}

/// See [`Link::stored`].
#[inline(always)]
pub unsafe fn note_stored(warp: u32, tiles: u32) {
    store_release_shared(word(warp), tiles);
}

/// The block's `nth` tile.
#[inline(always)]
pub unsafe fn block_tile(link: impl Link, nth: u32, cursor: &mut GroupCursor) -> Option<BlockTile> {
    let core = link.core().read();
    let pair_log2 = core.multicast.blocks() - 1;
    let tile = link.tile((block() >> pair_log2) + nth * (blocks() >> pair_log2), cursor)?;
    Some(BlockTile::new(&core, tile, block() & pair_log2))
}

impl KernelParam<FusedArgs> {
    /// Waits until every consumer warp has stored its part of the block's `nth` tile. Returns `false` after a timeout.
    #[inline(always)]
    pub(super) unsafe fn wait_until_stored(self, nth: u32) -> bool {
        let deadline = self.read().core.gemm.deadline;
        let stored =
            deadline.wait_with_backoff(NO_PEER, || load_acquire_shared(word(lane() % CONSUMER_WARPS)) > nth);
        sync_warp();
        !warp_any(!stored)
    }

    /// Waits until this warp is one of the `copy_warps` that may send. It is a ticket semaphore over the whole GPU.
    #[inline(always)]
    pub(super) unsafe fn wait_for_the_link(self) -> bool {
        let args = self.read();
        let mut admitted = true;
        if lane() == 0 && args.copy_warps != UNLIMITED {
            let ticket = atomic_add_one(args.counters + SENDS_BEGUN);
            admitted = args.core.gemm.deadline.wait_with_backoff(NO_PEER, || {
                load_relaxed(args.counters + SENDS_ENDED) + args.copy_warps > ticket
            });
        }
        !warp_any(!admitted)
    }

    /// Releases the semaphore that [`Self::wait_for_the_link`] took.
    #[inline(always)]
    pub(super) unsafe fn leave_the_link(self) {
        let args = self.read();
        if lane() == 0 && args.copy_warps != UNLIMITED {
            atomic_add_one(args.counters + SENDS_ENDED);
        }
    }
}
