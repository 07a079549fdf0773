//! Dispatch + grouped GEMM.
//!
//! Idle warps claim pieces of A in the order that tiles will need them. They pull each row from the rank that routed it,
//! straight to its place among its expert's rows, and write the padding. A tile starts once its own rows have arrived.

use super::ExpertArgs;
use super::round::{IDLE_DEPTH, PIECES_PULLED};
use crate::deadline::NO_PEER;
use crate::gemm::schedule::{GROUP_ALIGNMENT, GroupCursor, Tile};
use crate::gemm::wgmma::{ALL_STEPS, BlockTile, Link, WgmmaArgs};
use crate::ptx::*;

/// About what a warp claims at once.
const PIECE_BYTES: u32 = 32 << 10;
/// What a warp moves with one instruction.
const WARP_BYTES: u32 = 32 * 16;

#[derive(Clone, Copy)]
pub struct Dispatch(pub KernelParam<ExpertArgs>);

/// How far a warp has got in copying some rows.
#[derive(Clone, Copy, Default)]
struct CopyCursor {
    row: u32,
    offset: u32,
}

impl CopyCursor {
    /// Returns this lane's row and offset, and moves on.
    #[inline(always)]
    fn advance(&mut self, row_bytes: u32) -> (u32, u32) {
        let place = (self.row, self.offset + 16 * lane());
        self.offset += WARP_BYTES;
        if self.offset >= row_bytes {
            *self = Self { row: self.row + 1, offset: 0 };
        }
        place
    }
}

impl Dispatch {
    #[inline(always)]
    unsafe fn row_bytes(self) -> u32 {
        2 * self.core().read().gemm.a.cols as u32
    }

    /// The rows in a piece: a power of two, with at most one for each lane.
    #[inline(always)]
    unsafe fn piece_rows(self) -> u32 {
        1 << (PIECE_BYTES / self.row_bytes().max(1)).clamp(1, 32).ilog2()
    }

    /// Fills `rows` rows of A. Each lane has the address that one of them comes from, or 0 for zeros.
    #[inline(always)]
    unsafe fn copy_rows(self, first_row: u32, rows: u32, source: u64) {
        let row_bytes = self.row_bytes();
        let to = self.core().read().gemm.a.address + u64::from(first_row) * u64::from(row_bytes);
        let mut loading = CopyCursor::default();
        while loading.row < rows {
            let mut storing = loading;
            let fetched: [Raw; IDLE_DEPTH] = core::array::from_fn(|_| {
                let (row, offset) = loading.advance(row_bytes);
                let from = shuffle_u64(row, source);
                load_streaming_if(row < rows && offset < row_bytes && from != 0, from + u64::from(offset))
            });
            for vector in fetched {
                let (row, offset) = storing.advance(row_bytes);
                store_if(row < rows && offset < row_bytes, to + u64::from(row * row_bytes + offset), vector);
            }
        }
    }

    #[inline(always)]
    unsafe fn pull(self, round: u32) {
        let fused = self.0.fused();
        let args = fused.read();
        let rows = self.piece_rows();
        let end = load_u32(self.0.read().padded_rows).min(args.core.gemm.schedule.m);
        loop {
            let first_row = fused.claim(PIECES_PULLED) * rows;
            if first_row >= end {
                return;
            }
            let origin = self.0.origin_of_lane(first_row, rows);
            let remote = origin.filter(|origin| origin.member != args.me);
            let flag = remote.map(|origin| args.plan.ready(origin.member, origin.expert));
            if !fused.wait(remote.map_or(NO_PEER, |origin| origin.member), flag, |flag| flag == round) {
                return;
            }
            self.copy_rows(first_row, rows, self.0.address_of(origin, self.row_bytes()));
            let index = first_row / GROUP_ALIGNMENT;
            if warp_is_last(args.counters + args.plan.ready(0, index), GROUP_ALIGNMENT / rows) && lane() == 0
            {
                store_release_gpu(fused.window() + args.plan.arrived(0, index), round);
            }
        }
    }
}

impl Link for Dispatch {
    const USES_IDLE_WARPS: bool = true;
    const BRINGS_A: bool = true;

    #[inline(always)]
    unsafe fn core(self) -> KernelParam<WgmmaArgs> {
        self.0.fused().gemm_args()
    }

    #[inline(always)]
    unsafe fn tile(self, unit: u32, cursor: &mut GroupCursor) -> Option<Tile> {
        self.0.tile(unit, cursor)
    }

    #[inline(always)]
    unsafe fn wait_for_step(self, block_tile: &BlockTile, _step: u32) -> Option<u32> {
        let fused = self.0.fused();
        let index = block_tile.row / GROUP_ALIGNMENT + lane();
        let flag =
            (lane() * GROUP_ALIGNMENT < block_tile.info.rows).then(|| fused.read().plan.arrived(0, index));
        let round = fused.round();
        let arrived = fused.wait(NO_PEER, flag, |flag| flag == round);
        fence_proxy_async_global();
        arrived.then_some(ALL_STEPS)
    }

    #[inline(always)]
    unsafe fn idle_warp_work(self, idle_warp: u32) {
        let fused = self.0.fused();
        let round = fused.round();
        if fused.is_announcer(idle_warp) {
            fused.announce(round, fused.read().plan.ready(fused.read().me, 0), self.0.held());
        }
        if fused.may_pull(idle_warp) {
            self.pull(round);
        }
        fused.end_pulls(round);
    }

    #[inline(always)]
    unsafe fn leave(self) {
        self.0.fused().end_round();
    }
}
