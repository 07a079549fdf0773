//! All-gather + linear.
//!
//! Tiles start on this rank's own rows, read where the caller has them, and go on round the ring. Meanwhile idle
//! warps claim pieces from two counters: they *publish* this rank's rows in its window, and *pull* the others'
//! rows into A, in the order that tiles will need them. A tile goes as far along `k` as its own 128 rows have arrived.
//! Rows that the others can pull in place are not published.

use super::order::{PIECE, Slice, TileRing};
use super::round::{IDLE_DEPTH, PIECES_PUBLISHED, PIECES_PULLED, copy_vectors};
use super::{FusedArgs, RankRows};
use crate::gemm::schedule::{GroupCursor, Tile};
use crate::gemm::wgmma::{ALL_STEPS, BOX, BlockTile, Link, TILE_ROWS, TensorMap, WgmmaArgs};
use crate::ptx::*;

/// The [`Link`] of an all-gather + linear.
#[derive(Clone, Copy)]
pub struct Gather(pub KernelParam<FusedArgs>);

impl Gather {
    /// The pieces across a slice.
    #[inline(always)]
    unsafe fn pieces_across(self) -> u32 {
        (self.0.read().pull_order.slice_cols / PIECE[1]).max(1)
    }

    /// The pieces in a slice. Past a rank's last row and the last column, they are empty.
    #[inline(always)]
    unsafe fn pieces(self) -> u32 {
        (TILE_ROWS / PIECE[0] * self.pieces_across()).max(1)
    }

    /// The next piece from a counter: the number of its slice, and which piece of that it is.
    #[inline(always)]
    unsafe fn claim(self, counter: u64) -> (u32, u32) {
        let claimed = self.0.claim(counter);
        (claimed / self.pieces(), claimed % self.pieces())
    }

    /// Copies a piece of a member's `rows` rows from `from` into A and, if it is not 0, to `also`. Says whether that
    /// completed its slice.
    #[inline(always)]
    unsafe fn copy_piece(self, slice: Slice, piece: u32, (from, rows): (u64, u32), also: u64) -> bool {
        let args = self.0.read();
        let a = args.core.gemm.a;
        let owner = self.0.member(slice.member);
        let row = slice.row_block * TILE_ROWS + piece / self.pieces_across() * PIECE[0];
        let col =
            slice.slice * args.pull_order.slice_cols + piece % self.pieces_across() * PIECE[1] + 8 * lane();
        let exists = col < a.cols as u32 && args.copies != 0;
        let count = if exists { rows.min(owner.rows).saturating_sub(row).min(PIECE[0]) } else { 0 };
        let row_bytes = 2 * a.cols;
        let offset = u64::from(row) * row_bytes + 2 * u64::from(col);
        let to = a.address + u64::from(owner.first_row) * row_bytes;
        copy_vectors::<IDLE_DEPTH>(
            from + offset,
            [to + offset, if also != 0 { also + offset } else { 0 }],
            row_bytes,
            count,
        );
        warp_is_last(
            args.counters + args.plan.ready(slice.member, args.pull_order.flag(slice)),
            self.pieces(),
        )
    }

    /// The slices in this rank's rows.
    #[inline(always)]
    unsafe fn own_slices(self) -> u32 {
        let args = self.0.read();
        self.0.member(args.me).rows.div_ceil(TILE_ROWS) * args.pull_order.slices
    }

    /// Copies this rank's rows into A, and unless they are pulled in place also into its window.
    #[inline(always)]
    unsafe fn publish(self, round: u32) {
        loop {
            let this = Self(self.0.reload());
            let args = this.0.read();
            let rows = this.0.member(args.me).rows;
            let slot = if this.0.is_in_place() { 0 } else { this.0.window() + args.plan.slot(0) };
            let slices = args.pull_order.slices.max(1);
            let (flag, piece) = this.claim(PIECES_PUBLISHED);
            if flag >= this.own_slices() {
                return;
            }
            let slice = Slice { member: args.me, row_block: flag / slices, slice: flag % slices };
            if this.copy_piece(slice, piece, (args.own, rows), slot)
                && slot != 0
                && let Some(peer) = this.0.peer_of_lane()
            {
                store_release(this.0.member(peer).window + args.plan.ready(args.me, flag), round);
            }
        }
    }

    /// Claims and copies pieces of the other members' rows until none is left. The warp that completes a slice raises
    /// its flag.
    #[inline(always)]
    unsafe fn pull(self, round: u32) {
        loop {
            let args = self.0.reload().read();
            let (nth, piece) = self.claim(PIECES_PULLED);
            let group = (args.me, args.plan.members);
            let Some(slice) = args.pull_order.pulled(nth, group, |member| self.0.member(member)) else {
                return;
            };
            let member = slice.member;
            let flag = args.pull_order.flag(slice);
            if !self.0.wait(member, Some(args.plan.ready(member, flag)), |flag| flag == round) {
                return;
            }
            let RankRows { window, rows, .. } = self.0.member(member);
            let source =
                if self.0.is_in_place() { self.0.locate(member) } else { (window + args.plan.slot(0), rows) };
            if self.copy_piece(slice, piece, source, 0) && lane() == 0 {
                store_release_gpu(self.0.window() + args.plan.arrived(member, flag), round);
            }
        }
    }
}

impl Link for Gather {
    const USES_IDLE_WARPS: bool = true;
    const BRINGS_A: bool = true;

    #[inline(always)]
    unsafe fn core(self) -> KernelParam<WgmmaArgs> {
        self.0.gemm_args()
    }

    #[inline(always)]
    unsafe fn tile(self, unit: u32, _: &mut GroupCursor) -> Option<Tile> {
        let args = self.0.read();
        self.0.tile_in(TileRing { first: args.me, members: args.plan.members, turns: 0 }, unit)
    }

    #[inline(always)]
    unsafe fn operands(self, block_tile: &BlockTile) -> (u64, u32, u32) {
        let me = self.0.read().me;
        if block_tile.group == me {
            (self.0.element::<TensorMap>(0, 0).generic(), block_tile.row - self.0.member(me).first_row, 0)
        } else {
            (self.core().map(0), block_tile.row, 0)
        }
    }

    /// Each lane looks at one slice's flag, so a tile whose rows have all arrived asks only once.
    #[inline(always)]
    unsafe fn wait_for_step(self, block_tile: &BlockTile, step: u32) -> Option<u32> {
        let args = self.0.reload().read();
        let member = block_tile.group;
        if member == args.me || block_tile.info.rows == 0 {
            return Some(ALL_STEPS);
        }
        let order = args.pull_order;
        let row_block = (block_tile.row - self.0.member(member).first_row) / TILE_ROWS;
        let flag = |slice| args.plan.arrived(member, order.flag(Slice { member, row_block, slice }));
        let steps_in_slice = (order.slice_cols / BOX).max(1);
        let needed = step / steps_in_slice;
        let round = self.0.round();
        let is_missing =
            (needed..order.slices).contains(&lane()) && load_acquire(self.0.window() + flag(lane())) != round;
        sync_warp();
        let first_missing = order.slices - warp_max(if is_missing { order.slices - lane() } else { 0 });
        let awaited = (first_missing == needed).then(|| flag(needed));
        let arrived = self.0.wait(member, awaited, |flag| flag == round);
        fence_proxy_async_global();
        arrived.then_some(first_missing.max(needed + 1) * steps_in_slice)
    }

    /// One warp of the three pulls from the start, so that the link is never idle.
    #[inline(always)]
    unsafe fn idle_warp_work(self, idle_warp: u32) {
        let args = self.0.read();
        let round = self.0.round();
        let in_place = self.0.is_in_place();
        if in_place && self.0.is_announcer(idle_warp) {
            self.0.announce(round, args.plan.ready(args.me, 0), self.own_slices());
        }
        if idle_warp < 2 && (!in_place || args.keeps_own_rows != 0) {
            if !in_place && !self.0.wait_for_windows(round) {
                return;
            }
            self.publish(round);
        }
        if self.0.may_pull(idle_warp) {
            self.pull(round);
        }
        if in_place {
            self.0.end_pulls(round);
        }
    }

    #[inline(always)]
    unsafe fn leave(self) {
        self.0.end_round();
    }
}
