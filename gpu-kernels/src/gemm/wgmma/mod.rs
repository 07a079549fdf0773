//! The Hopper main loop, for aligned bf16: TMA fills a ring of stages and `wgmma` empties it.
//!
//! A block has three warpgroups. One warp of the first is the *producer*: it walks the schedule and loads
//! operands, in boxes of 64 x 64. The other two are *consumers*, each with 64 of the tile's 128 rows. A finished
//! tile goes to the warp's `EpilogueStage`, and its epilogue runs piece by piece while the tensor cores work on the next.

#[cfg(target_arch = "nvptx64")]
mod consumer;
#[cfg(target_arch = "nvptx64")]
mod epilogue;
#[cfg(target_arch = "nvptx64")]
mod link;
#[cfg(target_arch = "nvptx64")]
mod producer;
#[cfg(target_arch = "nvptx64")]
mod ring;

use super::{GemmArgs, MAX_PARTS};
#[cfg(target_arch = "nvptx64")]
pub(crate) use {link::Link, producer::BlockTile};

/// Threads in a block.
pub const THREADS: u32 = 384;
/// Rows in a block's tile.
pub const TILE_ROWS: u32 = 128;
/// The side of a box in elements: one step along `k`, and the width of a slab of columns.
pub const BOX: u32 = 64;
/// The size of a box.
pub const BOX_BYTES: u32 = BOX * BOX * 2;
/// Warps that hold accumulators.
pub const CONSUMER_WARPS: u32 = 8;

const RING_BYTES: u32 = 24 * BOX_BYTES;
#[cfg(target_arch = "nvptx64")]
const EPILOGUE_OFFSET: u32 = RING_BYTES;
const EPILOGUE_BYTES: u32 = 2 * 16 * BOX * 2;
const CONTROL_OFFSET: u32 = RING_BYTES + CONSUMER_WARPS * EPILOGUE_BYTES;
/// Where a link has 32 words, which start as 0.
pub const LINK_OFFSET: u32 = CONTROL_OFFSET + 512;
/// Shared memory: the ring, the epilogue stages, each stage's barriers and tile info, then the link's words.
pub const SHARED_BYTES: u32 = CONTROL_OFFSET + 1024;
const _: () = assert!(SHARED_BYTES <= 227 << 10);

/// Stages in the ring, for tiles `width` columns wide.
pub const fn stages(width: u32) -> u32 {
    RING_BYTES / ((TILE_ROWS + width) / BOX * BOX_BYTES)
}

/// A TMA descriptor, which the driver encodes.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, Default)]
pub struct TensorMap(pub [u64; 16]);

/// Which operand, if any, a cluster of two blocks loads once for both (TMA multicast).
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Multicast {
    /// Each block works alone.
    None,
    /// The blocks' tiles lie one above the other, and B is multicast to both.
    B,
    /// The blocks' tiles lie side by side, and A is multicast to both.
    A,
}

impl Multicast {
    /// Blocks in a cluster.
    pub const fn blocks(self) -> u32 {
        if matches!(self, Self::None) { 1 } else { 2 }
    }
}

/// The parts' columns as one run of *slabs* of 64 columns, so that a tile may span parts and only a part's last slab is ragged.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Slabs {
    /// Where each part after the first starts; `u32::MAX` for those not in use.
    starts: [u32; MAX_PARTS - 1],
    /// 1 if two parts take turns instead, which puts equal columns in one thread.
    alternate: u32,
    /// The number of slabs.
    pub count: u32,
}

impl Slabs {
    /// The slabs of two parts this wide in turn, so that SwiGLU finds a column's gate and up in one thread.
    pub fn interleaved(width: u32) -> Self {
        Self { alternate: 1, ..Self::in_order(&[width; 2]) }
    }

    /// The slabs of parts this wide, one part after another.
    pub fn in_order(widths: &[u32]) -> Self {
        let mut slabs = Self { starts: [u32::MAX; MAX_PARTS - 1], alternate: 0, count: 0 };
        for (part, width) in widths.iter().enumerate() {
            if part > 0 {
                slabs.starts[part - 1] = slabs.count;
            }
            slabs.count += width.div_ceil(BOX);
        }
        slabs
    }

    /// A slab's part and first column. Past the last slab, the column is past its part's width.
    #[inline(always)]
    pub fn locate(&self, slab: u32) -> (u32, u32) {
        if self.alternate != 0 {
            return (slab % 2, slab / 2 * BOX);
        }
        let mut part = 0;
        let mut first = 0;
        for start in self.starts {
            if slab >= start {
                part += 1;
                first = start;
            }
        }
        (part, (slab - first) * BOX)
    }
}

/// The argument of the `wgmma` kernels. Each map is `[group, row, column]`, with boxes of one group.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct WgmmaArgs {
    /// A's map.
    pub a_map: TensorMap,
    /// Each part's map of B.
    pub b_maps: [TensorMap; MAX_PARTS],
    /// Its schedule's tiles are those of a whole cluster.
    pub gemm: GemmArgs,
    /// The columns.
    pub slabs: Slabs,
    /// The cluster.
    pub multicast: Multicast,
    /// Bytes of A in a stage: two boxes, or one short box where A has few rows.
    pub a_bytes: u32,
    /// The epilogue stores a piece every 1, 2 or 4 steps of the next tile's main loop, and this is that number less 1.
    /// The two warpgroups take different steps, so that one keeps the tensor cores busy while the other stores.
    pub piece_interval_mask: u32,
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::ptx::*;

    impl KernelParam<WgmmaArgs> {
        #[inline(always)]
        pub(super) unsafe fn gemm(self) -> KernelParam<GemmArgs> {
            self.element(core::mem::offset_of!(WgmmaArgs, gemm), 0)
        }

        /// Map 0 is A's, and the parts' follow.
        #[inline(always)]
        pub(crate) unsafe fn map(self, index: u32) -> u64 {
            self.element::<TensorMap>(0, index).generic()
        }
    }

    /// The kernel, for tiles `N` columns wide.
    #[inline(always)]
    pub unsafe fn gemm<const N: u32, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool, L: Link>(link: L) {
        let args = link.core().read();
        if thread() < stages(N) {
            ring::Ring::<N>::init(thread(), args.multicast.blocks());
        }
        if thread() <= args.gemm.part_count {
            prefetch_tensor_map(link.core().map(thread()));
        }
        if L::USES_IDLE_WARPS && thread() < 32 {
            store_shared(shared() + LINK_OFFSET + 4 * thread(), 4, [0; 4]);
        }
        sync_block();
        cluster_sync();

        let warp = warp();
        if warp < 4 {
            if L::USES_IDLE_WARPS {
                setmaxnreg_dec::<72>()
            } else {
                setmaxnreg_dec::<40>()
            }
            if warp == 0 {
                producer::produce::<N, A_TRANSPOSED, B_TRANSPOSED>(link);
            } else if L::USES_IDLE_WARPS {
                griddep_wait();
                link.idle_warp_work(warp - 1);
            }
        } else {
            if L::USES_IDLE_WARPS {
                setmaxnreg_inc::<216>()
            } else {
                setmaxnreg_inc::<232>()
            }
            griddep_wait();
            consumer::consume::<N, A_TRANSPOSED, B_TRANSPOSED, L>(link, warp - 4);
            link.after_tiles();
        }
        // A block must outlive its partner's arrivals at its barriers.
        cluster_sync();
        link.leave();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slabs_run_through_the_parts_in_order_or_in_turn() {
        let located = |slabs: Slabs| (0..=slabs.count).map(|slab| slabs.locate(slab)).collect::<Vec<_>>();
        assert_eq!(located(Slabs::in_order(&[72, 8, 64])), [(0, 0), (0, 64), (1, 0), (2, 0), (2, 64)]);
        assert_eq!(located(Slabs::interleaved(72)), [(0, 0), (1, 0), (0, 64), (1, 64), (0, 128)]);
    }
}
