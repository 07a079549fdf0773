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

/// A warp claims a piece of `PIECE_ROWS` rows by `PIECE_ROW_BYTES` bytes at a time, and keeps one load in flight for
/// each of its rows.
const PIECE_ROWS: u32 = IDLE_DEPTH as u32;
const PIECE_ROW_BYTES: u32 = 4 << 10;
/// What a warp moves with one instruction.
const WARP_BYTES: u32 = 32 * 16;

/// The [`Link`] of a dispatch + grouped GEMM.
#[derive(Clone, Copy)]
pub struct Dispatch(pub KernelParam<ExpertArgs>);

impl Dispatch {
    #[inline(always)]
    unsafe fn row_bytes(self) -> u32 {
        2 * self.core().read().gemm.a.cols as u32
    }

    /// Fills a piece of A, from this byte of each row on. Each of the first lanes has the address that one of the rows
    /// comes from, or 0 for zeros.
    #[inline(always)]
    unsafe fn copy_piece(self, first_row: u32, first_byte: u32, source: u64) {
        let row_bytes = self.row_bytes();
        let to = self.core().read().gemm.a.address + u64::from(first_row) * u64::from(row_bytes);
        // ptxas waits for each load that has a condition before it starts the next. So every lane loads something, and
        // only the stores have conditions.
        let safe_source = if source == 0 { to } else { source };
        let mut start = first_byte;
        while start < row_bytes.min(first_byte + PIECE_ROW_BYTES) {
            let offset = start + 16 * lane();
            let safe_offset = u64::from(offset.min(row_bytes - 16));
            let fetched: [Raw; IDLE_DEPTH] = core::array::from_fn(|row| {
                load_streaming(shuffle_u64(row as u32, safe_source) + safe_offset)
            });
            for row in 0..PIECE_ROWS {
                let kept = shuffle(row, if source == 0 { 0 } else { u32::MAX });
                let vector = fetched[row as usize].map(|word| word & kept);
                store_if(offset < row_bytes, to + u64::from(row * row_bytes + offset), vector);
            }
            start += WARP_BYTES;
        }
    }

    /// Claims and copies pieces of A until none is left. The warp that completes 64 rows raises their flag.
    #[inline(always)]
    unsafe fn pull(self, round: u32) {
        let fused = self.0.fused();
        let args = fused.read();
        let across = self.row_bytes().div_ceil(PIECE_ROW_BYTES).max(1);
        let end = load_u32(self.0.read().padded_rows).min(args.core.gemm.schedule.m);
        loop {
            let piece = fused.claim(PIECES_PULLED);
            let first_row = piece / across * PIECE_ROWS;
            if first_row >= end {
                return;
            }
            let origin = self.0.origin_of_lane(first_row, PIECE_ROWS);
            let remote = origin.filter(|origin| origin.member != args.me);
            let flag = remote.map(|origin| args.plan.ready(origin.member, origin.expert));
            if !fused.wait(remote.map_or(NO_PEER, |origin| origin.member), flag, |flag| flag == round) {
                return;
            }
            let source = self.0.address_of(origin, self.row_bytes());
            self.copy_piece(first_row, piece % across * PIECE_ROW_BYTES, source);
            let index = first_row / GROUP_ALIGNMENT;
            let pieces = GROUP_ALIGNMENT / PIECE_ROWS * across;
            if warp_is_last(args.counters + args.plan.ready(0, index), pieces) && lane() == 0 {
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
