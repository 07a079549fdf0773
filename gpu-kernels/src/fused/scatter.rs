//! Linear + reduce-scatter.
//!
//! The other ranks' tiles come first, and this rank's own last. The block's idle warps *send* each finished tile to its
//! owner. Then they *sum* the block's own tiles with the other ranks'. Consumers that have run out of tiles join in.

use super::FusedArgs;
use super::order::{PATCH, TileRing, around, patch_flag};
use super::round::{IDLE_DEPTH, copy_vectors};
use super::sending::{SENDS_CLAIMED, SUMS_CLAIMED, block_tile, claim_in_block, claimed_so_far, note_stored};
use crate::element::{Bf16, Scalar, add};
use crate::gemm::schedule::{GroupCursor, Tile};
use crate::gemm::wgmma::{BOX, BlockTile, Link, TILE_ROWS, WgmmaArgs};
use crate::peer::MAX_MEMBERS;
use crate::ptx::*;
use core::array::from_fn;

/// The rows that each lane gets when its warp claims some to sum.
const LANE_ROWS: u32 = 8;

/// The [`Link`] of a linear + reduce-scatter, for tiles `N` columns wide.
#[derive(Clone, Copy)]
pub struct Scatter<const N: u32>(pub KernelParam<FusedArgs>);

/// Some rows of one of this block's tiles.
#[derive(Clone, Copy)]
struct Place {
    member: u32,
    /// The first row, counted among that member's rows.
    row: u32,
    rows: u32,
    first_col: u32,
}

impl Place {
    /// At most `rows` of its rows, after the first `skipped`.
    #[inline(always)]
    fn part(self, skipped: u32, rows: u32) -> Self {
        Self { row: self.row + skipped, rows: self.rows.saturating_sub(skipped).min(rows), ..self }
    }
}

impl<const N: u32> Scatter<N> {
    /// Each lane has 8 columns, so a warp covers this many rows at once.
    const WARP_ROWS: u32 = 32 * 8 / N;
    const PATCHES_ACROSS: u32 = N / PATCH[1];
    const SUM_ROWS: u32 = LANE_ROWS * Self::WARP_ROWS;
    const SUMS_IN_TILE: u32 = TILE_ROWS / Self::SUM_ROWS;

    #[inline(always)]
    unsafe fn cols(self) -> u32 {
        self.0.read().core.gemm.parts[0].output.out.cols as u32
    }

    /// The block's `nth` tile.
    #[inline(always)]
    unsafe fn place(self, nth: u32) -> Option<Place> {
        let BlockTile { info, row, group: member, .. } = block_tile(self, nth, &mut GroupCursor::default())?;
        let first_col = info.first_slab * BOX;
        let rows = if first_col < self.cols() { info.rows } else { 0 };
        Some(Place { member, row: row - self.0.member(member).first_row, rows, first_col })
    }

    /// The flag index of the patch `down` rows and `across` columns of patches into `place`, if that patch exists.
    #[inline(always)]
    unsafe fn flag(self, place: Place, down: u32, across: u32) -> Option<u32> {
        let col = place.first_col + across * PATCH[1];
        let exists = down * PATCH[0] < place.rows && across < Self::PATCHES_ACROSS && col < self.cols();
        exists.then(|| patch_flag(place.row + down * PATCH[0], col, self.cols()))
    }

    /// The byte offset at which this lane's part of `place` starts, and its number of rows. The offset is the same in
    /// the partial results, the windows' slots and the output.
    #[inline(always)]
    unsafe fn of_lane(self, place: Place) -> (u64, u32) {
        let down = 8 * lane() / N;
        let col = place.first_col + 8 * lane() % N;
        let rows =
            if col < self.cols() { place.rows.saturating_sub(down).div_ceil(Self::WARP_ROWS) } else { 0 };
        (2 * (u64::from(place.row + down) * u64::from(self.cols()) + u64::from(col)), rows)
    }

    /// The bytes from one of a lane's rows to its next.
    #[inline(always)]
    unsafe fn pitch(self) -> u32 {
        2 * Self::WARP_ROWS * self.cols()
    }

    /// How many of the block's tiles belong to the next `members` ranks round the ring.
    #[inline(always)]
    unsafe fn tiles_of_next(self, members: u32) -> u32 {
        let args = self.0.read();
        let schedule = args.core.gemm.schedule;
        let pair_log2 = args.core.multicast.blocks() - 1;
        let rows_of = |distance| self.0.member(around(args.me, distance, args.plan.members)).rows;
        let down: u32 = (0..members).map(|nth| rows_of(nth + 1).div_ceil(schedule.tile_rows.max(1))).sum();
        (down * schedule.columns)
            .saturating_sub(block() >> pair_log2)
            .div_ceil((blocks() >> pair_log2).max(1))
    }

    /// How many of the block's tiles are other ranks'.
    #[inline(always)]
    unsafe fn remote_tiles(self) -> u32 {
        self.tiles_of_next(self.0.read().plan.members - 1)
    }

    /// Where a member's rows are in this rank's partial result.
    #[inline(always)]
    unsafe fn partials(self, member: u32) -> u64 {
        Bf16::at(&self.0.read().core.gemm.parts[0].output.out, self.0.member(member).first_row.into(), 0)
    }

    /// Claims rows of the block's remote tiles until there are none, with `DEPTH` loads in flight.
    #[inline(always)]
    unsafe fn send<const DEPTH: usize>(self, round: u32) -> bool {
        let args = self.0.read();
        let claim = || args.send_order.claimed(claim_in_block(SENDS_CLAIMED));
        let end = self.remote_tiles();
        let mut claimed = claim();
        if claimed.tile < end && !self.0.wait_for_windows(round) {
            return false;
        }
        while claimed.tile < end {
            let Some(tile) = self.place(claimed.tile) else { break };
            let place = tile.part(claimed.skipped, claimed.rows);
            if !self.0.wait_until_stored(claimed.tile) || !self.0.wait_for_the_link() {
                return false;
            }
            // Consumers that have timed out still store their unfinished tile. No flag may be raised for it, or its
            // owner would take it for a result. The status is read before the copy and used after it, which hides the
            // load's latency.
            let failed = args.core.gemm.deadline.has_expired();
            let window = self.0.member(place.member).window;
            let flag = self.flag(place, lane() / 2, lane() % 2);
            let (offset, rows) = self.of_lane(place);
            copy_vectors::<DEPTH>(
                self.partials(place.member) + offset,
                [window + args.plan.slot(args.me) + offset, 0],
                self.pitch().into(),
                if args.copies != 0 { rows } else { 0 },
            );
            sync_warp();
            if let Some(flag) = flag.filter(|_| !failed) {
                store_release(window + args.plan.ready(args.me, flag), round);
            }
            self.0.leave_the_link();
            claimed = claim();
        }
        true
    }

    /// Claims and sums rows of this rank's own tiles, up to the block's `end`th tile. It loads `BATCH` rows of `BATCH`
    /// members at once.
    #[inline(always)]
    unsafe fn sum<const BATCH: usize>(self, round: u32, end: u32) {
        const { assert!(MAX_MEMBERS as u32 * Self::PATCHES_ACROSS <= 32) };
        let args = self.0.read();
        let first = self.remote_tiles();
        while first + claimed_so_far(SUMS_CLAIMED) / Self::SUMS_IN_TILE < end {
            let claim = claim_in_block(SUMS_CLAIMED);
            let nth = first + claim / Self::SUMS_IN_TILE;
            let Some(tile) = self.place(nth) else { return };
            let place = tile.part(claim % Self::SUMS_IN_TILE * Self::SUM_ROWS, Self::SUM_ROWS);
            let peer = lane() % MAX_MEMBERS as u32;
            let flag = self.flag(place, 0, lane() / MAX_MEMBERS as u32);
            let flag = flag.filter(|_| peer < args.plan.members && peer != args.me);
            let flag = flag.map(|flag| args.plan.ready(peer, flag));
            if !self.0.wait_until_stored(nth) || !self.0.wait(peer, flag, |flag| flag == round) {
                return;
            }
            let (mut offset, mut rows) = self.of_lane(place);
            while rows > 0 {
                self.add_rows::<BATCH>(offset, rows);
                offset += u64::from(BATCH as u32 * self.pitch());
                rows = rows.saturating_sub(BATCH as u32);
            }
            sync_warp();
        }
    }

    /// Adds up the first `BATCH` of this lane's `rows` rows over the members, in rank order and in f32. It loads them from
    /// `BATCH` members at once. In place of a row or a member that does not exist, it loads the last one again.
    #[inline(always)]
    unsafe fn add_rows<const BATCH: usize>(self, offset: u64, rows: u32) {
        let args = self.0.reload().read();
        let members = args.plan.members;
        let down = |row: usize| u64::from((row as u32).min(rows - 1) * self.pitch());
        let mut sums = [[0.0; 8]; BATCH];
        let mut first = 0;
        while first < members {
            let fetched: [[Raw; BATCH]; BATCH] = from_fn(|nth| {
                let member = (first + nth as u32).min(members - 1);
                let inbox = self.0.window() + args.plan.slot(member);
                let from = offset + if member == args.me { self.partials(member) } else { inbox };
                from_fn(|row| load_streaming(from + down(row)))
            });
            for nth in 0..BATCH {
                let kept = if first + (nth as u32) < members { u32::MAX } else { 0 };
                sums = from_fn(|row| add(sums[row], Bf16::widen(fetched[nth][row].map(|word| word & kept))));
            }
            first += BATCH as u32;
        }
        for row in 0..BATCH {
            store_if((row as u32) < rows, args.own + offset + down(row), Bf16::narrow(sums[row]));
        }
    }
}

impl<const N: u32> Link for Scatter<N> {
    const USES_IDLE_WARPS: bool = true;
    const SENDS_RESULTS: bool = true;

    #[inline(always)]
    unsafe fn core(self) -> KernelParam<WgmmaArgs> {
        self.0.gemm_args()
    }

    #[inline(always)]
    unsafe fn tile(self, unit: u32, _: &mut GroupCursor) -> Option<Tile> {
        let args = self.0.read();
        let members = args.plan.members;
        let ring = TileRing { first: around(args.me, 1, members), members, turns: args.send_order.turns };
        self.0.tile_in(ring, unit)
    }

    #[inline(always)]
    unsafe fn operands(self, block_tile: &BlockTile) -> (u64, u32, u32) {
        (self.core().map(0), block_tile.row, 0)
    }

    #[inline(always)]
    unsafe fn stored(self, warp: u32, tiles: u32) {
        note_stored(warp, tiles);
    }

    /// The block's last tile is left to the consumers. They are free by then, and have the registers to sum it faster.
    #[inline(always)]
    unsafe fn idle_warp_work(self, _idle_warp: u32) {
        let round = self.0.round();
        if self.send::<IDLE_DEPTH>(round) {
            self.sum::<2>(round, self.tiles_of_next(self.0.read().plan.members).saturating_sub(1));
        }
    }

    /// Odd-numbered warps only sum, so that the sums do not wait behind sends that a busy link holds up.
    #[inline(always)]
    unsafe fn after_tiles(self) {
        let this = Self(self.0.reload());
        let round = self.0.round();
        if warp() % 2 == 1 || this.send::<16>(round) {
            this.sum::<4>(round, u32::MAX);
        }
    }

    #[inline(always)]
    unsafe fn leave(self) {
        self.0.end_round();
    }
}
