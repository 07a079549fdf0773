//! Room for partial sums.
//!
//! Blocks that share a sum each store their part and increment a counter. The last to arrive adds all the parts in
//! index order. So no block waits, and the result does not depend on the order in which the blocks ran.

/// Memory that the kernels of one stream reuse.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Scratch {
    /// [`Self::partial_bytes`] of undefined content.
    pub partials: u64,
    /// [`Self::COUNTERS`] words, all 0 between kernels.
    pub counters: u64,
}

impl Scratch {
    /// The number of counters.
    pub const COUNTERS: u32 = 8192;

    /// Three of the largest GEMM tiles for each multiprocessor, and enough for the reductions on a small GPU.
    pub const fn partial_bytes(multiprocessors: u32) -> u64 {
        (if multiprocessors < 16 { 16 } else { multiprocessors as u64 }) * 3 * 128 * 256 * 4
    }

    /// Whether this block is the last of `total` at a counter. If so, it sees the others' stores.
    /// The whole block calls it.
    #[cfg(target_arch = "nvptx64")]
    #[inline(always)]
    pub(crate) unsafe fn block_is_last(&self, counter: u32, total: u32) -> bool {
        use crate::ptx::{atomic_inc, sync_block, sync_block_any, thread};
        sync_block();
        sync_block_any(
            thread() == 0 && atomic_inc(self.counters + 4 * u64::from(counter), total) == total - 1,
        )
    }

    /// [`Self::block_is_last`] for a warp.
    #[cfg(target_arch = "nvptx64")]
    #[inline(always)]
    pub(crate) unsafe fn warp_is_last(&self, counter: u32, total: u32) -> bool {
        crate::ptx::warp_is_last(self.counters + 4 * u64::from(counter), total)
    }
}
