//! The Hopper main loop, for aligned bf16 and FP8: TMA fills a ring of stages and `wgmma` empties it.
//!
//! A block has three warpgroups. One warp of the first is the *producer*: it loads operands, in boxes of 64 x 64,
//! while a second finds the next tile. The other two warpgroups are *consumers*, each with 64 of the tile's 128 rows. A finished
//! tile goes to the warp's `EpilogueStage`, and its epilogue runs piece by piece while the tensor cores work on the next.
//! It runs at once only for a block's last tile, for a wide FP8 tile, and for the first tile of a link that sends its results.
//!
//! Only the consumers' `Product` knows of FP8. To TMA and to the schedule, two FP8 elements are one of bf16.

#[cfg(target_arch = "nvptx64")]
mod consumer;
#[cfg(target_arch = "nvptx64")]
mod epilogue;
#[cfg(target_arch = "nvptx64")]
mod fp8_product;
#[cfg(target_arch = "nvptx64")]
mod fp8_scales;
#[cfg(target_arch = "nvptx64")]
mod link;
#[cfg(target_arch = "nvptx64")]
mod ping_pong;
#[cfg(target_arch = "nvptx64")]
mod producer;
#[cfg(target_arch = "nvptx64")]
mod product;
#[cfg(target_arch = "nvptx64")]
mod ring;
#[cfg(target_arch = "nvptx64")]
pub(crate) mod split_k;
#[cfg(target_arch = "nvptx64")]
mod tiles;

use super::{GemmArgs, MAX_PARTS};
use crate::fp8::{Fp8Copies, Quantized};
#[cfg(target_arch = "nvptx64")]
pub(crate) use {link::ALL_STEPS, link::Link, tiles::BlockTile};

/// Threads in a block.
pub const THREADS: u32 = 384;
/// The most rows in a block's tile.
pub const TILE_ROWS: u32 = 128;
/// The side of a box in elements: one step along `k`, and the width of a slab of columns.
pub const BOX: u32 = 64;
/// The size of a box.
pub const BOX_BYTES: u32 = BOX * BOX * 2;
/// The columns of a fused FP8 kernel's tile. FP8 has two sets of accumulators, and beside a link's warps a wider tile would
/// not fit in the registers.
pub const FUSED_FP8_COLUMNS: u32 = 128;
/// Warps that hold accumulators.
pub const CONSUMER_WARPS: u32 = 8;

/// Each consumer warp's epilogue has two areas of this size.
const AREA_BYTES: u32 = 16 * BOX * 2;
/// The boxes that the ring and those areas have between them.
const BOXES: u32 = 28;
const CONTROL_OFFSET: u32 = BOXES * BOX_BYTES;
/// Where a link has 32 words, which start as 0.
pub const LINK_OFFSET: u32 = CONTROL_OFFSET + 512;
/// Where the producer finds its next tile.
pub const MAILBOX_OFFSET: u32 = LINK_OFFSET + 128;
/// Shared memory: the ring, the epilogue's areas, each stage's barriers and tile info, the link's words and the mailbox.
pub const SHARED_BYTES: u32 = CONTROL_OFFSET + 1024;
const _: () = assert!(SHARED_BYTES <= 227 << 10);

/// Stages in the ring, for tiles `width` columns wide. An epilogue with no `inputs` leaves its second areas unused, which
/// at 192 columns makes room for a fifth stage.
pub const fn stages(width: u32, inputs: EpilogueInputs) -> u32 {
    let areas = if width == 192 && matches!(inputs, EpilogueInputs::None) { 1 } else { 2 };
    (BOXES - areas * CONSUMER_WARPS * AREA_BYTES / BOX_BYTES) / ((TILE_ROWS + width) / BOX)
}

/// The same in FP8, where a narrow tile's scales take the room of one stage.
pub const fn fp8_stages(width: u32) -> u32 {
    stages(width, EpilogueInputs::Loaded) - if width == 256 { 0 } else { 1 }
}

/// A tile that is split along `k` into at most this many parts is finished by the GEMM itself. With more parts, one warp
/// would take too long to add them, so `wgmma_sum_k_splits` follows the GEMM and adds them on all multiprocessors.
pub const K_SPLITS_IN_KERNEL: u32 = 2;

/// The columns of 16 rows that one warp of `wgmma_sum_k_splits` finishes.
pub const SUM_COLUMNS: u32 = 32;

/// A TMA descriptor, which the driver encodes.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, Default)]
pub struct TensorMap(pub [u64; 16]);

/// Which operand, if any, a cluster of two blocks loads once for both (TMA multicast).
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

/// Where the epilogues of a launch find the operands of their functions.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EpilogueInputs {
    /// No function has any, or the sums are added to f32 without being read.
    None,
    /// They are loaded from global memory.
    Loaded,
    /// The first part stores a gate, and the second is its SwiGLU. Their slabs are interleaved, so the gate never leaves
    /// the registers.
    Gate,
}

/// The most that any epilogue of a launch does.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EpilogueWork {
    /// It stores the sums.
    Stores,
    /// It adds a bias or another matrix first.
    Adds,
    /// It has an activation function, or a second result.
    Other,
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
    /// The address of the counter from which clusters claim the units after the first wave, or 0 if there are none. It is
    /// 0 between kernels.
    pub claims: u64,
    /// The columns.
    pub slabs: Slabs,
    /// The cluster.
    pub multicast: Multicast,
    /// The size of a box of A, which is short where A has few rows.
    pub a_box_bytes: u32,
    /// Stages in the ring: see [`stages`].
    pub stages: u32,
    /// The epilogue stores a piece every 1, 2 or 4 steps of the next tile's main loop, and this is that number less 1.
    /// The two warpgroups take different steps, so that one keeps the tensor cores busy while the other stores.
    pub piece_interval_mask: u32,
    /// Rows in a block's tile: [`TILE_ROWS`], or half as many to spread a small GEMM over more multiprocessors.
    pub tile_rows: u32,
    /// Columns in a block's tile.
    pub tile_columns: u32,
    /// Where the epilogues' functions find their other operands.
    pub inputs: EpilogueInputs,
    /// The most that they do.
    pub work: EpilogueWork,
}

/// The operands of an FP8 GEMM, for their scales.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct GemmScales {
    /// A.
    pub a: Quantized,
    /// Each part's B. Its rows share their scales in blocks, or all together.
    pub parts: [Quantized; MAX_PARTS],
    /// In an all-gather, where this rank's rows start and end. They are multiplied before they are copied into A.
    pub own_rows: [u32; 2],
    /// What is added to the addresses of those rows' scales, wrapping round.
    pub own_offset: u64,
}

/// The argument of an FP8 kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct WithScales<A> {
    /// The argument of the same kernel in bf16.
    pub args: A,
    /// The scales.
    pub scales: GemmScales,
}

/// The argument of an FP8 kernel that rounds SwiGLU's results, or its gradients, to FP8.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct QuantizingArgs {
    /// The GEMM, in whole tiles of 128 x 256. It does not write the bf16 matrix that is rounded.
    pub gemm: WithScales<WgmmaArgs>,
    /// What is made of that matrix. Its `out` has scales for each row.
    pub copies: Fp8Copies,
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::epilogue::{Bf16Stage, F32Stage, Fp8Stage};
    use super::fp8_product::Fp8Product;
    use super::link::Quantizing;
    use super::product::{Bf16Product, Product};
    use super::tiles::{Claimed, Dealt, Mailbox};
    use super::*;
    use crate::gemm::K_MAJOR;
    use crate::matrix::DType;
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

    /// The bf16 kernel, for tiles `N` columns wide.
    #[inline(always)]
    pub unsafe fn gemm<const N: u32, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool, L: Link>(link: L) {
        run::<N, A_TRANSPOSED, B_TRANSPOSED, L>(link, Bf16Product::<A_TRANSPOSED, B_TRANSPOSED>);
    }

    /// The FP8 kernel. `link` makes the link of its argument.
    #[inline(always)]
    pub unsafe fn fp8_gemm<const N: u32, A, L: Link>(
        parameter: KernelParam<WithScales<A>>,
        link: impl Fn(KernelParam<A>) -> L,
    ) {
        let product =
            Fp8Product::<N>::new(parameter.element(core::mem::offset_of!(WithScales<A>, scales), 0));
        run::<N, K_MAJOR, K_MAJOR, L>(link(parameter.element(0, 0)), product);
    }

    /// The FP8 kernel whose results are FP8 too.
    #[inline(always)]
    pub unsafe fn quantizing_gemm<const BACKWARD: bool>(parameter: KernelParam<QuantizingArgs>) {
        fp8_gemm::<256, WgmmaArgs, _>(parameter.element(0, 0), Quantizing::<BACKWARD>);
    }

    #[inline(always)]
    unsafe fn run<const N: u32, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool, L: Link>(
        link: L,
        product: impl Product<N>,
    ) {
        let args = link.core().read();
        // The first warp is spared the set-up, so that it can work out its first tile meanwhile.
        if thread().wrapping_sub(32) < args.stages {
            ring::Ring::<N>::init(thread() - 32, args.multicast.blocks());
        }
        if thread().wrapping_sub(64) <= args.gemm.part_count {
            prefetch_tensor_map(link.core().map(thread() - 64));
        }
        if !L::USES_IDLE_WARPS && thread() == 96 {
            Mailbox::init(args.multicast.blocks());
        }
        if L::USES_IDLE_WARPS {
            if thread() < 32 {
                store_shared(shared() + LINK_OFFSET + 4 * thread(), 4, [0; 4]);
            }
            sync_block();
        }
        cluster_arrive();

        let warp = warp();
        if warp < 4 {
            if L::USES_IDLE_WARPS {
                setmaxnreg_dec::<72>()
            } else {
                setmaxnreg_dec::<40>()
            }
            if warp == 0 && L::USES_IDLE_WARPS {
                producer::produce::<N, A_TRANSPOSED, B_TRANSPOSED, L>(link, Dealt::default());
            } else if warp == 0 {
                producer::produce::<N, A_TRANSPOSED, B_TRANSPOSED, L>(link, Claimed::default());
            } else {
                cluster_wait();
                if L::USES_IDLE_WARPS {
                    griddep_wait();
                    link.idle_warp_work(warp - 1);
                } else if warp == 1 {
                    Mailbox::fill(link);
                }
            }
        } else {
            if L::USES_IDLE_WARPS {
                setmaxnreg_inc::<216>()
            } else {
                setmaxnreg_inc::<232>()
            }
            cluster_wait();
            griddep_wait();
            let warp = warp - 4;
            // A link's results are never in f32, which spares its kernel that loop.
            if L::QUANTIZES.is_some() {
                consumer::consume(link, warp, product, Fp8Stage::new(link, warp));
            } else if !L::USES_IDLE_WARPS && args.gemm.parts[0].output.out.dtype == DType::F32 {
                let stage = F32Stage::<N>::new(link.core(), warp);
                consumer::consume(link, warp, product, stage);
            } else {
                consumer::consume(link, warp, product, Bf16Stage::<N, L>::new(link, warp));
            }
            link.after_tiles();
        }
        // A block must outlive its partner's arrivals at its barriers, and a link leaves only once all warps are done.
        if L::USES_IDLE_WARPS || args.multicast != Multicast::None {
            cluster_arrive();
            cluster_wait();
        }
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
