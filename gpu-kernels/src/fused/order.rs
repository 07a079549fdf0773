//! The order in which the dense operations take their tiles, and in which their data cross the link.

use super::RankRows;
use crate::gemm::schedule::{Tile, TileSchedule};
use crate::gemm::wgmma::TILE_ROWS;
use crate::sections::in_sections;

/// The rows and columns of bf16 that a gather's warp claims at once. It moves a row of them with one instruction.
pub const PIECE: [u32; 2] = [32, 256];

/// The most slices that a gather cuts its rows into.
pub const MAX_SLICES: u32 = 8;

/// The rows and columns of a scatter's result that share a flag. Every tile is a whole number of these *patches*, so each
/// rank can choose its tiles for itself.
pub const PATCH: [u32; 2] = [32, 128];

/// The order in which a gather pulls rows over the link. They are cut into *row blocks* of 128, and each of those along
/// `k` into *slices*.
///
/// The row blocks of one wave of tiles are pulled together, slice by slice. So each tile's main loop advances along `k`
/// as its slices arrive, and has only one slice left to multiply after the last byte.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PullOrder {
    /// The width of a slice, which is a whole number of pieces. All ranks must have the same.
    pub slice_cols: u32,
    /// The slices in a row block.
    pub slices: u32,
    /// How many row blocks are pulled together. If it does not divide their number, the first section is the short one.
    pub section: u32,
}

/// A slice of a row block of a member's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    /// Whose rows they are.
    pub member: u32,
    /// The row block among that member's.
    pub row_block: u32,
    /// The slice in it.
    pub slice: u32,
}

impl PullOrder {
    /// For rows of `cols` bf16, in at most `most_slices`.
    pub fn new(cols: u32, most_slices: u32, section: u32) -> Self {
        let slice_cols = cols.div_ceil(most_slices).max(1).next_multiple_of(PIECE[1]);
        Self { slice_cols, slices: cols.div_ceil(slice_cols).max(1), section }
    }

    /// A slice's index among its member's flags.
    #[inline(always)]
    pub fn flag(&self, slice: Slice) -> u32 {
        slice.row_block * self.slices + slice.slice
    }

    /// The `nth` slice that member `me` pulls, or `None` past the last. Row blocks go round the ring.
    #[inline(always)]
    pub fn pulled(
        &self,
        nth: u32,
        (me, members): (u32, u32),
        member: impl Fn(u32) -> RankRows,
    ) -> Option<Slice> {
        let row_blocks_of = |distance| member(around(me, distance, members)).rows.div_ceil(TILE_ROWS);
        let (slice, mut row_block) =
            in_sections(nth, self.slices, (1..members).map(row_blocks_of).sum(), self.section);
        for distance in 1..members {
            if row_block < row_blocks_of(distance) {
                return Some(Slice { member: around(me, distance, members), row_block, slice });
            }
            row_block -= row_blocks_of(distance);
        }
        None
    }
}

/// The order in which a scatter sends its tiles over the link.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SendOrder {
    /// See [`TileRing::turns`].
    pub turns: u32,
    /// How many of a block's first tiles are sent in *strips*, each a row of patches for one warp. That takes more fences
    /// than sending a tile whole, but its bytes leave sooner.
    pub tiles_in_strips: u32,
}

/// The rows that a warp has claimed to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClaimedRows {
    /// Which of the block's tiles they are in.
    pub tile: u32,
    /// The rows of that tile before them.
    pub skipped: u32,
    /// How many there are, unless the tile ends first.
    pub rows: u32,
}

impl SendOrder {
    /// A block's `nth` claim.
    #[inline(always)]
    pub fn claimed(&self, nth: u32) -> ClaimedRows {
        const STRIPS: u32 = TILE_ROWS / PATCH[0];
        match nth.checked_sub(STRIPS * self.tiles_in_strips) {
            None => ClaimedRows { tile: nth / STRIPS, skipped: nth % STRIPS * PATCH[0], rows: PATCH[0] },
            Some(whole) => ClaimedRows { tile: self.tiles_in_strips + whole, skipped: 0, rows: TILE_ROWS },
        }
    }
}

/// The index among a member's flags of the patch with this row and column, in a result of `cols` columns.
#[inline(always)]
pub const fn patch_flag(row: u32, col: u32, cols: u32) -> u32 {
    row / PATCH[0] * cols.div_ceil(PATCH[1]) + col / PATCH[1]
}

/// The member that is `distance` places on from `first`, round a ring.
#[inline(always)]
pub const fn around(first: u32, distance: u32, members: u32) -> u32 {
    if first + distance < members { first + distance } else { first + distance - members }
}

/// A schedule that takes the members' rows one member after another, round the ring.
#[derive(Clone, Copy, Debug)]
pub struct TileRing {
    /// The member that it starts with.
    pub first: u32,
    /// Ranks in the group.
    pub members: u32,
    /// Before the ring starts, this many rows of tiles of each member but the last are taken round-robin, one row of
    /// one member at a time. A tile's partial results then all reach its owner at about the same time, and the owner
    /// can add them while the link is still busy.
    pub turns: u32,
}

impl TileRing {
    /// A unit's member, and its index among that member's.
    #[inline(always)]
    fn locate(self, mut unit: u32, columns: u32, units_of: impl Fn(u32) -> u32) -> Option<(u32, u32)> {
        let Self { first, members, turns } = self;
        let others = members - 1;
        let taken = turns * columns;
        if unit < taken * others {
            let row = unit / columns.max(1);
            let turn = row / others.max(1);
            return Some((around(first, row - turn * others, members), unit - (row - turn) * columns));
        }
        unit -= taken * others;
        for distance in 0..members {
            let member = around(first, distance, members);
            unit += if distance < others { taken } else { 0 };
            if unit < units_of(member) {
                return Some((member, unit));
            }
            unit -= units_of(member);
        }
        None
    }

    /// The tile of a work unit, or `None` past the last unit. Tiling restarts at each member's first row, and the
    /// tile's `weight` field holds the member.
    #[inline(always)]
    pub fn tile(self, schedule: &TileSchedule, unit: u32, member: impl Fn(u32) -> RankRows) -> Option<Tile> {
        let down = |weight| member(weight).rows.div_ceil(schedule.tile_rows.max(1));
        let (weight, index) =
            self.locate(unit, schedule.columns, |weight| down(weight) * schedule.columns)?;
        let RankRows { first_row, rows, .. } = member(weight);
        let (row, column) = schedule.position(index, down(weight));
        let rows = (rows - row * schedule.tile_rows).min(schedule.tile_rows);
        let row = first_row + row * schedule.tile_rows;
        Some(Tile { row, out_row: row, rows, column, weight, k_start: 0, k_end: schedule.k, k_split: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group(rows: [u32; 3]) -> impl Fn(u32) -> RankRows + Copy {
        move |member| {
            let member = member as usize;
            RankRows { window: 0, first_row: rows[..member].iter().sum(), rows: rows[member] }
        }
    }

    /// Each tile's member, first row, rows and column.
    fn tiles(rows: [u32; 3], band: u32, turns: u32) -> Vec<[u32; 4]> {
        let schedule = TileSchedule { tile_rows: 256, columns: 2, band, k: 64, ..TileSchedule::default() };
        let ring = TileRing { first: 1, members: 3, turns };
        let tiles = (0..).map_while(|unit| ring.tile(&schedule, unit, group(rows)));
        tiles.map(|tile| [tile.weight, tile.row, tile.rows, tile.column]).collect()
    }

    #[test]
    fn tiles_go_round_the_ring_and_stop_at_each_ranks_last_row() {
        assert_eq!(
            tiles([300, 0, 1], 2, 0),
            [
                [2, 300, 1, 0],
                [2, 300, 1, 1],
                [0, 0, 256, 0],
                [0, 256, 44, 0],
                [0, 0, 256, 1],
                [0, 256, 44, 1]
            ]
        );
    }

    #[test]
    fn turns_change_only_the_order_of_the_other_ranks_tiles() {
        let rows = [300, 1000, 257];
        let mut in_turns = tiles(rows, 1, 2);
        let members = Vec::from_iter(in_turns.iter().step_by(2).map(|tile| tile[0]));
        assert_eq!(members, [1, 2, 1, 2, 1, 1, 0, 0]);
        in_turns.sort_by_key(|tile| (tile[0] + 2) % 3);
        assert_eq!(in_turns, tiles(rows, 1, 0));
    }

    #[test]
    fn whole_tiles_are_claimed_after_those_in_strips() {
        let claims = (0..6).map(|nth| SendOrder { turns: 0, tiles_in_strips: 1 }.claimed(nth));
        assert_eq!(
            Vec::from_iter(claims.map(|ClaimedRows { tile, skipped, rows }| [tile, skipped, rows])),
            [[0, 0, 32], [0, 32, 32], [0, 64, 32], [0, 96, 32], [1, 0, 128], [2, 0, 128]]
        );
    }

    #[test]
    fn a_section_of_row_blocks_crosses_slice_by_slice() {
        let order = PullOrder::new(300, MAX_SLICES, 2);
        let pulled = |rows| {
            let slices = (0..).map_while(|nth| order.pulled(nth, (1, 3), group(rows)));
            Vec::from_iter(slices.map(|Slice { member, row_block, slice }| [member, row_block, slice]))
        };
        assert_eq!(pulled([1, 500, 129]), [[2, 0, 0], [2, 0, 1], [2, 1, 0], [0, 0, 0], [2, 1, 1], [0, 0, 1]]);
        assert!(pulled([0, 500, 0]).is_empty());
    }
}
