//! Choosing a GEMM's tiles and how to split them, by a model of the cycles that each choice takes.
//!
//! The choice is a function of the shape and the number of multiprocessors, so a run repeats its bits.

use crate::Result;
use crate::error::error;
use crate::program::{DType, Layout};
use gpu_kernels::gemm::GemmArgs;
use gpu_kernels::gemm::mma::TILINGS;
use gpu_kernels::gemm::schedule::{Grouping, TileSchedule};
use gpu_kernels::gemm::wgmma::{BOX, CONSUMER_WARPS, K_SPLITS_IN_KERNEL, Multicast, TILE_ROWS, WgmmaArgs};
use gpu_kernels::scratch::Scratch;
use gpu_kernels::table::{Entry, HOPPER_GEMMS, MMA_GEMMS};
use std::cell::RefCell;
use std::collections::HashMap;

const MAX_K_SPLITS: u32 = 64;

/// Overrides of the choice, for tests and benchmarks. One that does not apply to a GEMM is ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tuning {
    /// Run the sm_80 build, and so the `mma.sync` loop, even on Hopper.
    pub force_mma: bool,
    /// The tile's width.
    pub width: Option<u32>,
    /// The height of a `wgmma` tile: 128 or 64.
    pub height: Option<u32>,
    pub multicast: Option<Multicast>,
    /// Split-K: into how many parts the last wave's tiles are cut.
    pub k_splits: Option<u32>,
    pub band: Option<u32>,
    /// See [`WgmmaArgs::piece_interval_mask`].
    pub piece_interval_mask: Option<u32>,
}

impl Tuning {
    /// `WARPWEAVE_GEMM=mma` forces that loop.
    pub(super) fn from_environment() -> Result<Self> {
        match std::env::var_os("WARPWEAVE_GEMM") {
            Some(value) if value == "mma" => Ok(Self { force_mma: true, ..Self::default() }),
            Some(value) if value != "auto" => {
                Err(error!(Input, "WARPWEAVE_GEMM is {value:?}, not `auto` or `mma`"))
            }
            _ => Ok(Self::default()),
        }
    }
}

/// The bytes of B that stay in L2. A rank with a part of the multiprocessors counts on the same part of the cache.
pub(super) fn l2_room(multiprocessors: u32) -> u64 {
    (12 << 20) * u64::from(multiprocessors.min(128)) / 128
}

/// The rows of a square that so many multiprocessors cover with tiles of 128 x 256.
pub(super) fn square_wave(multiprocessors: u32) -> u32 {
    256 * (multiprocessors / 2).isqrt().max(1)
}

/// What the choice depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub layout: Layout,
    pub dtype: DType,
    /// The schedule's counts, grouping, groups, `m` and `k`. In FP8, `k` counts pairs of elements.
    pub base: TileSchedule,
    /// Each part's columns.
    pub widths: Vec<u32>,
    /// Whether the second of two parts reads what the first stores.
    pub swiglu_pair: bool,
    /// The multiprocessors that it may take.
    pub budget: u32,
    pub tuning: Tuning,
}

/// A schedule, its number of units, and its modelled cycles.
#[derive(Clone, Copy)]
pub(super) struct TilePlan {
    pub schedule: TileSchedule,
    /// For grouped rows, an upper bound.
    pub units: u64,
    /// The rows and columns of one block's tile.
    pub block_tile: [u32; 2],
    pub cycles: f64,
}

type HopperChoice = ((Entry<WgmmaArgs>, Multicast), TilePlan);

/// One way to tile a problem. Costs are cycles of one worker.
struct Candidate {
    tile: [u32; 2],
    columns: u32,
    step: u32,
    workers: u32,
    step_cycles: f64,
    /// What a unit costs beside its steps.
    unit_cycles: f64,
    /// What the launch costs beside its units.
    fixed_cycles: f64,
    /// Scratch counters that a split tile takes, and copies of itself for each K-split.
    counters: u32,
    partial_copies: u32,
    /// A half-height tile takes the room of a whole one.
    scratch_factor: u32,
    /// Multiprocessors in a worker.
    blocks: u32,
    block_tile: [u32; 2],
    /// The most K-splits that the GEMM adds up itself. For more, a kernel of its own follows.
    k_splits_in_kernel: u32,
    most_k_splits: u32,
}

impl Problem {
    /// The best way to split a candidate's last wave.
    fn plan(&self, c: &Candidate) -> TilePlan {
        let TileSchedule { m, k, groups, grouping, .. } = self.base;
        let down = u64::from(m.div_ceil(c.tile[0]));
        let (most, likely, k) = match grouping {
            Grouping::None => (down, down, k),
            Grouping::Rows => (
                down + u64::from(groups),
                down + u64::from(groups) * u64::from(c.tile[0] - 64) / u64::from(2 * c.tile[0]),
                k,
            ),
            Grouping::Depth => (down * u64::from(groups), down * u64::from(groups), k / groups),
        };
        let tiles = likely * u64::from(c.columns);
        let workers = u64::from(c.workers);
        let steps = k.div_ceil(c.step);
        let unit = |steps: u32| f64::from(steps) * c.step_cycles + c.unit_cycles;

        // If all of B stays in L2, going row by row reads A once. Otherwise a wave should be about square.
        let b_bytes = u64::from(c.columns * c.tile[1]) * u64::from(k) * self.dtype.bytes().max(2);
        let square = if b_bytes <= l2_room(self.budget) { 1 } else { square_wave(self.budget) / c.tile[0] };
        let band = self.tuning.band.unwrap_or(square);
        let schedule = TileSchedule {
            tile_rows: c.tile[0],
            columns: c.columns,
            step: c.step,
            band,
            split_tiles: 0,
            k_splits: 1,
            ..self.base
        };
        // Multiprocessors that idle leave their power and bandwidth to the others.
        let waves = |units: u64| 0.85 * units.div_ceil(workers) as f64 + 0.15 * units as f64 / workers as f64;
        let cycles = c.fixed_cycles + waves(tiles) * unit(steps);
        let whole =
            TilePlan { schedule, units: most * u64::from(c.columns), block_tile: c.block_tile, cycles };

        let last_wave = tiles % workers;
        let tile_bytes = u64::from(c.tile[0] * c.tile[1] * 4 * c.partial_copies);
        let split = |k_splits: u32| {
            let units = last_wave * u64::from(k_splits);
            let fits = units * tile_bytes * u64::from(c.scratch_factor)
                <= Scratch::partial_bytes(self.budget)
                && last_wave * u64::from(c.counters) <= Scratch::COUNTERS.into();
            // A multiprocessor moves about 32 bytes of partial sums a cycle, and a hand-over has a latency too.
            let transfer = tile_bytes as f64 * (f64::from(m) / f64::from(c.tile[0] / c.blocks)).min(1.0)
                / f64::from(32 * c.blocks);
            let last_waves = waves(units) * (unit(steps.div_ceil(k_splits)) + transfer + 1500.0);
            let sums = if k_splits <= c.k_splits_in_kernel {
                f64::from(k_splits) * (transfer + 300.0)
            } else {
                4000.0 + (units * tile_bytes) as f64 / f64::from(16 * self.budget)
            };
            let cycles = c.fixed_cycles + (tiles / workers) as f64 * unit(steps) + last_waves + sums;
            let schedule = TileSchedule { split_tiles: last_wave as u32, k_splits, ..schedule };
            fits.then_some(TilePlan { schedule, units: tiles - last_wave + units, cycles, ..whole })
        };
        let most_k_splits = self.tuning.k_splits.unwrap_or(steps).min(steps).min(c.most_k_splits);
        let allowed = if grouping == Grouping::None && last_wave > 0 { most_k_splits } else { 1 };
        // Once the partial sums do not fit, no more of them will.
        let plans = std::iter::once(whole).chain((2..=allowed).map_while(split));
        let distance = |plan: &TilePlan| {
            self.tuning
                .k_splits
                .map_or(plan.cycles, |k_splits| k_splits.abs_diff(plan.schedule.k_splits).into())
        };
        plans.min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(whole)
    }

    /// The cheapest of the options, each with its tile's width, unless the tuning names a width among them.
    fn best<T>(&self, options: impl Iterator<Item = (u32, T, TilePlan)>) -> Result<(T, TilePlan)> {
        let key =
            |(width, _, plan): &(u32, T, TilePlan)| (self.tuning.width != Some(*width), plan.cycles as u64);
        let best = options.filter(|(.., plan)| plan.units <= i32::MAX as u64).min_by_key(key);
        best.map(|(_, option, plan)| (option, plan))
            .ok_or_else(|| error!(Input, "the GEMM has too many tiles"))
    }

    /// A `wgmma` kernel and its cluster. The FP8 kernel takes the place of the bf16 one of its width.
    ///
    /// The search costs up to ten launches' time, and a library's calls bring the same shapes again and again. So each thread
    /// remembers its answers.
    pub fn for_hopper(&self) -> Result<HopperChoice> {
        const MOST_REMEMBERED: usize = 4096;
        thread_local!(static CHOICES: RefCell<HashMap<Problem, HopperChoice>> = RefCell::default());
        // The counts' address changes from call to call, and the choice does not depend on it.
        let problem = Self { base: TileSchedule { counts: 0, ..self.base }, ..self.clone() };
        let (kernel, mut plan) = CHOICES.with_borrow_mut(|choices| match choices.get(&problem) {
            Some(&choice) => Ok(choice),
            None => problem.search_for_hopper().inspect(|&choice| {
                if choices.len() == MOST_REMEMBERED {
                    choices.clear();
                }
                choices.insert(problem, choice);
            }),
        })?;
        plan.schedule.counts = self.base.counts;
        Ok((kernel, plan))
    }

    fn search_for_hopper(&self) -> Result<HopperChoice> {
        let slabs: u32 = self.widths.iter().map(|width| width.div_ceil(BOX)).sum();
        let option = |[height, width]: [u32; 2], entry: Entry<WgmmaArgs>, multicast: Multicast| {
            // A step takes as long as its `wgmma`, or as its operands take to reach shared memory. With few rows all
            // are bound by reading B. Loading an operand twice costs a little power, and a cluster a little time to start.
            let few_rows = self.base.m <= TILE_ROWS;
            let step_cycles = if few_rows {
                6.4 * f64::from(width) + f64::from(TILE_ROWS - height)
            } else {
                (f64::from(height * width) / 32.0).max(f64::from(height + width) * 2.1)
            };
            let (tile, loaded) = match multicast {
                Multicast::None => ([height, width], height + width),
                Multicast::B => ([2 * height, width], height + width / 2),
                Multicast::A => ([height, 2 * width], height / 2 + width),
            };
            let traffic_cycles = if few_rows { 0.0 } else { 0.12 * f64::from(loaded) };
            // The tensor cores idle while a finished tile leaves the registers. The widest has no fifth stage, so its
            // loads fall behind too.
            let unit_cycles = if width == 256 { 1700.0 } else { 900.0 };
            let candidate = Candidate {
                tile,
                columns: slabs.div_ceil(tile[1] / BOX),
                step: BOX,
                workers: self.budget / multicast.blocks(),
                step_cycles: step_cycles + traffic_cycles,
                unit_cycles,
                fixed_cycles: f64::from(12 * width + 300 * multicast.blocks()),
                counters: CONSUMER_WARPS * multicast.blocks(),
                partial_copies: 1,
                scratch_factor: TILE_ROWS / height,
                blocks: multicast.blocks(),
                block_tile: [height, width],
                k_splits_in_kernel: K_SPLITS_IN_KERNEL,
                // The kernel that adds many K-splits takes each part alone, so SwiGLU would not find its gate.
                most_k_splits: if self.swiglu_pair { K_SPLITS_IN_KERNEL } else { MAX_K_SPLITS },
            };
            (width, (entry, multicast), self.plan(&candidate))
        };
        let multicasts = [Multicast::B, Multicast::A, Multicast::None].into_iter().filter(|&multicast| {
            if self.budget < 2 {
                multicast == Multicast::None
            } else {
                self.tuning.multicast.is_none_or(|only| only == multicast)
            }
        });
        // A gate and its other half must be in one tile.
        let kernels = HOPPER_GEMMS.into_iter().filter(|&(layout, width, _)| {
            let exists = self.dtype != DType::Fp8 || matches!(width, 128 | 256);
            exists && layout == self.layout && (width.is_multiple_of(2 * BOX) || !self.swiglu_pair)
        });
        self.best(kernels.flat_map(|(_, width, entry)| {
            let heights = [TILE_ROWS, BOX]
                .into_iter()
                .filter(|&height| self.tuning.height.is_none_or(|only| only == height));
            let multicasts = multicasts.clone();
            heights.flat_map(move |height| {
                multicasts.clone().map(move |multicast| option([height, width], entry, multicast))
            })
        }))
    }

    /// An `mma.sync` kernel.
    pub fn for_mma(&self) -> Result<(Entry<GemmArgs>, TilePlan)> {
        let parts = self.widths.len() as u32;
        let kernels = MMA_GEMMS
            .into_iter()
            .filter(|&(layout, index, _)| layout == self.layout && TILINGS[index].dtype == self.dtype);
        self.best(kernels.map(|(_, index, entry)| {
            let tiling = TILINGS[index];
            // A small tile cannot keep a multiprocessor busy, so two share one at little cost to either.
            let (sharing, products_a_cycle) = match (self.dtype, tiling.rows() * tiling.cols()) {
                (DType::Bf16, 32768..) => (1, 950.0),
                (DType::Bf16, _) => (1, 900.0),
                (_, 8192..) => (1, 160.0),
                (_, 4096..) => (2, 70.0),
                _ => (2, 65.0),
            };
            let candidate = Candidate {
                tile: [tiling.rows(), tiling.cols()],
                columns: self.widths.iter().map(|width| width.div_ceil(tiling.cols())).max().unwrap_or(0),
                step: tiling.step(),
                workers: sharing * self.budget,
                step_cycles: f64::from(parts * tiling.rows() * tiling.cols() * tiling.step())
                    / products_a_cycle,
                unit_cycles: f64::from(parts * (1000 + tiling.rows() * tiling.cols() / 4)),
                fixed_cycles: 0.0,
                counters: parts * tiling.passes(),
                partial_copies: parts,
                scratch_factor: 1,
                blocks: 1,
                block_tile: [tiling.rows(), tiling.cols()],
                k_splits_in_kernel: MAX_K_SPLITS,
                most_k_splits: MAX_K_SPLITS,
            };
            (tiling.cols(), entry, self.plan(&candidate))
        }))
    }
}
