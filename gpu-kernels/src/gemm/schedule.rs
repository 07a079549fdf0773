//! The order of tiles.
//!
//! Work is a list of units, which workers take in order. The first units are whole
//! tiles. The tiles that would leave the last wave part empty are each cut into equal parts along `k` (split-K).

/// Each group's rows start at a multiple of this, and the rows between groups are zeros.
pub const GROUP_ALIGNMENT: u32 = 64;

/// What the counts on the device divide.
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Grouping {
    /// There are no counts.
    #[default]
    None,
    /// The rows of A and C. Each group has its own B.
    Rows,
    /// The `k` dimension. Each group has its own `m` rows of C.
    Depth,
}

/// The units of one launch.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TileSchedule {
    /// The address of a `u32` for each group.
    pub counts: u64,
    /// What they divide.
    pub grouping: Grouping,
    /// The number of groups, 1 where there are no counts.
    pub groups: u32,
    /// Rows of the GEMM. No group reaches past them, whatever the counts say.
    pub m: u32,
    /// The length of the sums. No group reaches past it either.
    pub k: u32,
    /// Rows in a tile.
    pub tile_rows: u32,
    /// Tiles across.
    pub columns: u32,
    /// How far one step of the main loop moves along `k`.
    pub step: u32,
    /// The tile order's swizzle: tiles go down bands this many tiles high, so that those that run together share operands in L2.
    pub band: u32,
    /// How many of the last tiles are split. Grouped GEMMs split none.
    pub split_tiles: u32,
    /// The number of parts that each of those is split into, at most one for each step.
    pub k_splits: u32,
}

/// One unit of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    /// Its first row of A.
    pub row: u32,
    /// Its first row of C.
    pub out_row: u32,
    /// How many of its rows exist.
    pub rows: u32,
    /// Its place across, in tiles.
    pub column: u32,
    /// Which B it takes.
    pub weight: u32,
    /// Where its sums start.
    pub k_start: u32,
    /// Where they end.
    pub k_end: u32,
    /// For a split tile: which of the split tiles it is, and which part along `k`.
    pub k_split: Option<(u32, u32)>,
}

/// A worker's place among the groups. Its units must only increase.
#[derive(Clone, Copy, Debug, Default)]
pub struct GroupCursor {
    group: u32,
    first_unit: u32,
    start: u32,
}

impl GroupCursor {
    /// The units of the groups that it has left behind. Past the last unit, that is all of them.
    #[inline(always)]
    pub fn units_passed(&self) -> u32 {
        self.first_unit
    }
}

impl TileSchedule {
    /// The tile row and column of the `index`th of `rows` x `columns` tiles. Every other band takes its columns in reverse.
    #[inline(always)]
    pub fn position(&self, index: u32, rows: u32) -> (u32, u32) {
        let per_band = (self.band * self.columns).max(1);
        let band = index / per_band;
        let within = index % per_band;
        let height = (rows - band * self.band).min(self.band).max(1);
        let across = within / height;
        (
            band * self.band + within % height,
            if band.is_multiple_of(2) { across } else { self.columns - 1 - across },
        )
    }

    /// Where there are no counts, the number of units before the first split one.
    #[inline(always)]
    pub fn whole_tiles(&self) -> u32 {
        self.m.div_ceil(self.tile_rows.max(1)) * self.columns - self.split_tiles
    }

    /// A unit, or `None` past the last. `count` reads a group's count.
    #[inline(always)]
    pub fn tile(&self, unit: u32, cursor: &mut GroupCursor, count: impl Fn(u32) -> u32) -> Option<Tile> {
        while cursor.group < self.groups {
            let total = if self.grouping == Grouping::Depth { self.k } else { self.m };
            let length = match self.grouping {
                Grouping::None => total,
                _ => {
                    count(cursor.group).min(total).next_multiple_of(GROUP_ALIGNMENT).min(total - cursor.start)
                }
            };
            let rows = if self.grouping == Grouping::Depth { self.m } else { length };
            let tile_rows = rows.div_ceil(self.tile_rows.max(1));
            let whole = tile_rows * self.columns - self.split_tiles;
            let index = unit - cursor.first_unit;
            let units = whole + self.split_tiles * self.k_splits;
            if index < units {
                // Units that run together take the same part of `k`, so they read the same operands.
                let split = self.split_tiles.max(1);
                let k_split = index.checked_sub(whole).map(|past| (past % split, past / split));
                let (down, column) =
                    self.position(k_split.map_or(index, |(tile, _)| whole + tile), tile_rows);
                let row = down * self.tile_rows;
                let rows = (rows - row).min(self.tile_rows);
                let (k_start, k_end) =
                    k_split.map_or((0, self.k), |(_, k_split)| self.k_range_of_split(k_split));
                let tile = Tile { row, out_row: row, rows, column, weight: 0, k_start, k_end, k_split };
                return Some(match self.grouping {
                    Grouping::Depth => Tile {
                        out_row: cursor.group * self.m + row,
                        k_start: cursor.start,
                        k_end: cursor.start + length,
                        ..tile
                    },
                    _ => Tile {
                        row: cursor.start + row,
                        out_row: cursor.start + row,
                        weight: cursor.group,
                        ..tile
                    },
                });
            }
            *cursor = GroupCursor {
                group: cursor.group + 1,
                first_unit: cursor.first_unit + units,
                start: cursor.start + length,
            };
        }
        None
    }

    /// Where the sums of one part of a split tile start and end.
    #[inline(always)]
    pub fn k_range_of_split(&self, k_split: u32) -> (u32, u32) {
        let steps = self.k.div_ceil(self.step.max(1));
        let k_splits = self.k_splits.max(1);
        let start = |k_split: u32| (steps / k_splits * k_split + k_split.min(steps % k_splits)) * self.step;
        (start(k_split), start(k_split + 1).min(self.k))
    }

    /// [`Self::tile`], with the counts read from the device.
    #[cfg(target_arch = "nvptx64")]
    #[inline(always)]
    pub(crate) unsafe fn next(&self, unit: u32, cursor: &mut GroupCursor) -> Option<Tile> {
        self.tile(unit, cursor, |group| crate::ptx::load_u32(self.counts + 4 * u64::from(group)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE: TileSchedule = TileSchedule {
        counts: 0,
        grouping: Grouping::None,
        groups: 1,
        m: 1300,
        k: 450,
        tile_rows: 128,
        columns: 3,
        step: 64,
        band: 4,
        split_tiles: 0,
        k_splits: 1,
    };

    /// The units of five workers.
    fn units(schedule: TileSchedule, counts: &[u32]) -> Vec<Tile> {
        let worker = |first: u32| {
            let mut cursor = GroupCursor::default();
            (first..)
                .step_by(5)
                .map_while(move |unit| schedule.tile(unit, &mut cursor, |group| counts[group as usize]))
        };
        (0..5).flat_map(worker).collect()
    }

    /// How many terms are added into each row of each tile column.
    fn terms(tiles: &[Tile], rows: usize) -> Vec<[u32; 3]> {
        let mut terms = vec![[0; 3]; rows];
        for tile in tiles {
            for row in tile.out_row..tile.out_row + tile.rows {
                terms[row as usize][tile.column as usize] += tile.k_end - tile.k_start;
            }
        }
        terms
    }

    #[test]
    fn every_element_gets_every_term_once_however_tiles_are_split() {
        for (split_tiles, k_splits) in [(0, 1), (3, 2), (7, 3), (33, 8)] {
            let tiles = units(TileSchedule { split_tiles, k_splits, ..BASE }, &[]);
            assert_eq!(terms(&tiles, 1300), vec![[450; 3]; 1300]);
            assert!(tiles.iter().all(|tile| tile.k_start < tile.k_end && tile.k_start.is_multiple_of(64)));
        }
    }

    #[test]
    fn groups_of_rows_are_padded_and_stay_inside_the_matrix() {
        let tiles =
            units(TileSchedule { grouping: Grouping::Rows, groups: 5, ..BASE }, &[4, 0, 200, u32::MAX, 9]);
        assert_eq!(terms(&tiles, 1300), vec![[450; 3]; 1300]);
        let weight = |row| [0, 2, 3][usize::from(row >= 64) + usize::from(row >= 320)];
        assert!(
            tiles.iter().all(|tile| [tile.row, tile.row + tile.rows - 1].map(weight) == [tile.weight; 2])
        );
    }

    #[test]
    fn an_empty_group_still_has_its_weight_gradient_written() {
        let tiles = units(TileSchedule { grouping: Grouping::Depth, groups: 3, m: 100, ..BASE }, &[70, 0, 8]);
        assert_eq!(tiles.len(), 9);
        assert_eq!(terms(&tiles, 300), [[[128; 3]; 100], [[0; 3]; 100], [[64; 3]; 100]].concat());
    }
}
