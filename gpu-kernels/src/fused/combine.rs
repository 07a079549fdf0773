//! Grouped GEMM + combine.
//!
//! The block's idle warps send each row of a finished tile to the rank that routed it, straight to its place among that
//! rank's rows. Consumers that have run out of tiles join in. A member is told when all its rows of one expert have gone.

use super::round::IDLE_DEPTH;
use super::sending::{SENDS_CLAIMED, block_tile, claim_in_block, note_stored};
use super::{EXPERT_TILE_COLS, ExpertArgs};
use crate::deadline::{NO_PEER, reached};
use crate::element::{Bf16, Scalar};
use crate::gemm::schedule::{GroupCursor, Tile};
use crate::gemm::wgmma::{BOX, BlockTile, Link, TILE_ROWS, WgmmaArgs};
use crate::matrix::Mat;
use crate::ptx::*;

/// The rows of a tile that a warp claims at once: one for each lane.
const CLAIMED_ROWS: u32 = 32;
const CLAIMS: u32 = TILE_ROWS / CLAIMED_ROWS;

/// The [`Link`] of a grouped GEMM + combine.
#[derive(Clone, Copy)]
pub struct Combine(pub KernelParam<ExpertArgs>);

impl Combine {
    /// The GEMM's result, which is only scratch.
    #[inline(always)]
    unsafe fn results(self) -> Mat {
        self.core().read().gemm.parts[0].output.out
    }

    /// How many rows the `sender` has for one of the `holder`'s experts.
    #[inline(always)]
    unsafe fn count(self, sender: u32, holder: u32, expert: u32) -> u32 {
        let members = self.0.fused().read().plan.members;
        load_u32(
            self.0.read().all_counts + 4 * u64::from((sender * members + holder) * self.0.held() + expert),
        )
    }

    /// Copies a tile's columns of 32 rows. Each lane has the address that one of them goes to, or 0.
    #[inline(always)]
    unsafe fn copy_rows<const DEPTH: usize>(self, first_row: u32, first_col: u32, destination: u64) {
        let results = self.results();
        let col = first_col + 8 * lane();
        let exists = col < results.cols as u32;
        let safe_col = u64::from(if exists { col } else { first_col });
        for first in (0..opaque(CLAIMED_ROWS)).step_by(DEPTH) {
            let rows: [u32; DEPTH] = core::array::from_fn(|turn| first + turn as u32);
            let fetched =
                rows.map(|row| load_streaming(Bf16::at(&results, (first_row + row).into(), safe_col)));
            for turn in 0..DEPTH {
                let to = shuffle_u64(rows[turn], destination);
                store_if(exists && to != 0, to + 2 * u64::from(col), fetched[turn]);
            }
        }
    }

    /// Counts a tile's rows as sent, and tells a member when the last of its rows of this expert has been. Each lane
    /// passes the member of its row, or [`NO_PEER`].
    #[inline(always)]
    unsafe fn count_sent(self, round: u32, member: u32, expert: u32) {
        let fused = self.0.fused();
        let args = fused.read();
        sync_warp();
        let same = match_any(member);
        if member != NO_PEER && lane() == same.trailing_zeros() {
            let counter = args.counters + args.plan.ready(member, expert);
            let total =
                self.count(member, args.me, expert) * (self.results().cols as u32).div_ceil(EXPERT_TILE_COLS);
            // Consumers that have timed out still store their unfinished tile. No flag may be raised for it, or its
            // owner would take it for a result.
            let failed = args.core.gemm.deadline.has_expired();
            fence_system();
            if !failed && atomic_add(counter, same.count_ones()) + same.count_ones() == total {
                store_u32(counter, 0);
                store_release(fused.member(member).window + args.plan.ready(args.me, expert), round);
            }
        }
        sync_warp();
    }

    /// Claims rows of the block's tiles until there are none, with `DEPTH` loads in flight.
    #[inline(always)]
    unsafe fn send<const DEPTH: usize>(self, round: u32) {
        let fused = self.0.fused();
        let args = fused.read();
        let cols = self.results().cols as u32;
        let mut cursor = GroupCursor::default();
        loop {
            let claim = claim_in_block(SENDS_CLAIMED);
            let Some(BlockTile { info, row, group, .. }) = block_tile(self, claim / CLAIMS, &mut cursor)
            else {
                return;
            };
            let skipped = claim % CLAIMS * CLAIMED_ROWS;
            let first_col = info.first_slab * BOX;
            // Tiles have a multiple of 64 rows, so all of a claim's exist or none.
            if skipped >= info.rows || first_col >= cols {
                continue;
            }
            let origin = self.0.origin_of_lane(row + skipped, CLAIMED_ROWS);
            let peer = origin.map(|origin| origin.member).filter(|&member| member != args.me);
            let flag = peer.map(|peer| args.plan.writable(peer));
            if !fused.wait(peer.unwrap_or(NO_PEER), flag, |flag| reached(flag, round)) {
                return;
            }
            let destination = self.0.address_of(origin, 2 * cols);
            if !fused.wait_until_stored(claim / CLAIMS) || !fused.wait_for_the_link() {
                return;
            }
            self.copy_rows::<DEPTH>(row + skipped, first_col, destination);
            self.count_sent(round, peer.unwrap_or(NO_PEER), group);
            fused.leave_the_link();
        }
    }

    /// Waits until the other members have delivered all of this rank's rows.
    #[inline(always)]
    unsafe fn wait_for_rows(self, round: u32) {
        let fused = self.0.fused();
        let args = fused.read();
        for peer in (0..args.plan.members).filter(|&member| member != args.me) {
            for first in (0..self.0.held()).step_by(32) {
                let expert = first + lane();
                let is_awaited = expert < self.0.held() && self.count(args.me, peer, expert) > 0;
                fused.wait(peer, is_awaited.then(|| args.plan.ready(peer, expert)), |flag| flag == round);
            }
        }
    }
}

impl Link for Combine {
    const USES_IDLE_WARPS: bool = true;
    const SENDS_RESULTS: bool = true;

    #[inline(always)]
    unsafe fn core(self) -> KernelParam<WgmmaArgs> {
        self.0.fused().gemm_args()
    }

    #[inline(always)]
    unsafe fn tile(self, unit: u32, cursor: &mut GroupCursor) -> Option<Tile> {
        self.0.tile(unit, cursor)
    }

    #[inline(always)]
    unsafe fn stored(self, warp: u32, tiles: u32) {
        note_stored(warp, tiles);
    }

    #[inline(always)]
    unsafe fn idle_warp_work(self, idle_warp: u32) {
        let fused = self.0.fused();
        let round = fused.round();
        if fused.is_announcer(idle_warp) {
            fused.announce(round, fused.read().plan.writable(fused.read().me), 1);
        }
        self.send::<IDLE_DEPTH>(round);
        if fused.is_announcer(idle_warp) {
            self.wait_for_rows(round);
        }
    }

    #[inline(always)]
    unsafe fn after_tiles(self) {
        Self(self.0.reload()).send::<16>(self.0.fused().round());
    }

    #[inline(always)]
    unsafe fn leave(self) {
        self.0.fused().end_round();
    }
}
