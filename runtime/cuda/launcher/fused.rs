//! Launches of the GEMMs that are fused with a collective.

use super::choice::{Problem, TilePlan, Tuning, l2_room, square_wave};
use super::gemm::{GemmLaunch, as_bf16, tensor_map};
use super::{Launch, Launcher};
use crate::Result;
use crate::error::error;
use crate::program::{Direction, Fused, FusedRoutes, Layout, Mat};
use gpu_kernels::fused::order::{MAX_SLICES, PullOrder, SendOrder};
use gpu_kernels::fused::{EXPERT_TILE_COLS, ExpertArgs, FusedArgs};
use gpu_kernels::gemm::schedule::TileSchedule;
use gpu_kernels::gemm::wgmma::{
    BOX, FUSED_FP8_COLUMNS, Multicast, TILE_ROWS, TensorMap, WgmmaArgs, WithScales,
};
use gpu_kernels::table::{self, Entry};

/// See [`SendOrder::tiles_in_strips`]. After this many waves, enough bytes are waiting to keep a fast link busy.
const TILES_IN_STRIPS: u32 = 8;

/// With a schedule's `k` up to this, tiles are finished faster than even NVLink carries them, so all are sent in strips.
const LINK_BOUND_K: u32 = 1536;

/// A wave finishes all its tiles at once, so with fewer waves than this a reduce-scatter hides little of their sending.
const OVERLAPPING_WAVES: u64 = 3;

/// Whether the link between the ranks can serve all idle warps, as NVLink can and PCIe cannot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkSpeed {
    Fast,
    Slow,
}

/// The parts of [`FusedArgs`] that follow from the choice of tiles.
pub struct FusedGemm {
    pub core: WgmmaArgs,
    pub own_map: TensorMap,
    pub pull_order: PullOrder,
    pub send_order: SendOrder,
}

impl FusedGemm {
    fn new(core: WgmmaArgs) -> Self {
        Self {
            core,
            own_map: TensorMap::default(),
            pull_order: PullOrder::default(),
            send_order: SendOrder::default(),
        }
    }
}

impl Launcher {
    /// A fused kernel's launch, for a validated op. `argument` adds what it knows of the group.
    pub fn prepare_fused(
        &self,
        fused: &Fused<Mat>,
        op: u32,
        budget: u32,
        link: LinkSpeed,
        argument: impl FnOnce(FusedGemm) -> FusedArgs,
    ) -> Result<Launch> {
        let parts = Vec::from_iter(&fused.gemm.parts);
        let tuning = Tuning { height: Some(TILE_ROWS), ..self.tuning };
        let mut gemm = GemmLaunch::new(self, &fused.gemm, &parts, op, budget, tuning);
        let launch = match fused.routes {
            Some(routes) => {
                gemm.problem.tuning.width = Some(EXPERT_TILE_COLS);
                of_experts(&gemm, routes, argument)?
            }
            None => dense(&gemm, fused, link, argument)?,
        };
        Ok(self.within_budget(launch, gemm.problem.budget))
    }
}

/// A dispatch or a combine, which has the tiles of the plain grouped GEMM.
fn of_experts(
    gemm: &GemmLaunch,
    routes: FusedRoutes<Mat>,
    argument: impl FnOnce(FusedGemm) -> FusedArgs,
) -> Result<Launch> {
    let ((_, multicast), plan) = gemm.problem.for_hopper()?;
    let entry = match (routes.direction, gemm.problem.layout) {
        (Direction::ToExperts, Layout::Forward) => table::dispatch_forward,
        (Direction::ToExperts, _) => table::dispatch_dgrad,
        (Direction::ToTokens, Layout::Forward) => table::forward_combine,
        (Direction::ToTokens, _) => table::dgrad_combine,
    };
    let args = ExpertArgs {
        fused: argument(FusedGemm::new(gemm.for_hopper(&plan, multicast)?)),
        all_counts: routes.all_counts.address,
        origins: routes.origins.address,
        padded_rows: routes.lengths.slice_cols(1, 1).address,
    };
    gemm.on_clusters(entry, &plan, multicast, args)
}

/// An all-gather or a reduce-scatter.
fn dense(
    gemm: &GemmLaunch,
    fused: &Fused<Mat>,
    link: LinkSpeed,
    argument: impl FnOnce(FusedGemm) -> FusedArgs,
) -> Result<Launch> {
    let tiling = Tiling::choose(&gemm.problem, fused, link)?;
    let Tiling { entry, multicast, plan, .. } = tiling;
    let mut chosen = FusedGemm::new(gemm.for_hopper(&plan, multicast)?);
    let mut scales = gemm.scales();
    if fused.gathers() {
        let (_, all, counts) = fused.rows();
        let own = fused.own_gemm();
        chosen.own_map = tensor_map(&as_bf16(own.a), [1, own.a.rows], chosen.core.a_box_bytes / (2 * BOX))?;
        // The kernel copies whole rows of this, which in FP8 hold the scales too.
        chosen.core.gemm.a = as_bf16(all);
        chosen.pull_order = tiling.pull_order(fused);
        if let Some(scales) = &mut scales {
            let first = counts[..fused.collective.group.me].iter().sum();
            scales.own_rows = [first, first + own.a.rows].map(|row| row as u32);
            scales.own_offset = own.scales[0].address.wrapping_sub(scales.a.scales.at(first, 0));
        }
    } else {
        chosen.send_order = tiling.send_order(fused, link);
    }
    let args = argument(chosen);
    let Some(scales) = scales else { return gemm.on_clusters(entry, &plan, multicast, args) };
    let entry = if fused.gathers() { table::all_gather_fp8 } else { table::fp8_reduce_scatter };
    gemm.on_clusters(entry, &plan, multicast, WithScales { args, scales })
}

/// A dense operation's tiles. In FP8, the FP8 kernel takes the place of the bf16 one of its width.
#[derive(Clone, Copy)]
struct Tiling {
    entry: Entry<FusedArgs>,
    multicast: Multicast,
    plan: TilePlan,
    /// The clusters that run at once.
    workers: u32,
}

impl Tiling {
    fn choose(problem: &Problem, fused: &Fused<Mat>, link: LinkSpeed) -> Result<Self> {
        // A tile has rows of only one rank, so a cluster is stacked only if a rank has rows for both its blocks.
        let multicasts: &[Multicast] = match (problem.budget, fused.capacity()[0] > TILE_ROWS.into()) {
            (1, _) => &[Multicast::None],
            (_, true) => &[Multicast::B],
            (_, false) => &[Multicast::A, Multicast::None],
        };
        let mut options = Vec::new();
        for (layout, width, entries) in table::FUSED_GEMMS {
            if layout == problem.layout && (width == FUSED_FP8_COLUMNS || !fused.gemm.is_fp8()) {
                for &multicast in multicasts {
                    let plan = plan(problem, fused, link, width, multicast)?;
                    let entry = entries[usize::from(!fused.gathers())];
                    options.push(Self {
                        entry,
                        multicast,
                        plan,
                        workers: problem.budget / multicast.blocks(),
                    });
                }
            }
        }
        let cost = |option: &Self| {
            let is_overridden = problem.tuning.width.is_some_and(|width| width != option.plan.block_tile[1])
                || problem.tuning.multicast.is_some_and(|multicast| multicast != option.multicast);
            // This counts before the modelled cycles, so a reduce-scatter of few tokens takes narrow tiles.
            let waves_short_of_overlap =
                if fused.gathers() { 0 } else { OVERLAPPING_WAVES.saturating_sub(option.waves()) };
            (is_overridden, waves_short_of_overlap, option.plan.cycles as u64)
        };
        options.into_iter().min_by_key(cost).ok_or_else(|| error!(Input, "no fused kernel has this layout"))
    }

    fn waves(&self) -> u64 {
        self.plan.units.div_ceil(self.workers.into())
    }

    fn pull_order(&self, fused: &Fused<Mat>) -> PullOrder {
        let TileSchedule { tile_rows, columns, band, .. } = self.plan.schedule;
        let bands_in_wave = (self.workers / (band * columns).max(1)).max(1);
        // FP8 rows end with their scales, which a tile needs from its first step on.
        let slices = if fused.gemm.is_fp8() { 1 } else { MAX_SLICES };
        PullOrder::new(fused.capacity()[1] as u32, slices, bands_in_wave * band * tile_rows / TILE_ROWS)
    }

    fn send_order(&self, fused: &Fused<Mat>, link: LinkSpeed) -> SendOrder {
        let TileSchedule { tile_rows, band, k, .. } = self.plan.schedule;
        let (_, _, counts) = fused.rows();
        let me = fused.collective.group.me;
        let fewest_rows = counts[..me].iter().chain(&counts[me + 1..]).min().copied().unwrap_or(0);
        // Turns would break up higher bands, and on a slow link they would have all ranks send to one at once.
        let takes_turns = band == 1 && link == LinkSpeed::Fast;
        SendOrder {
            turns: if takes_turns { (fewest_rows as u32).div_ceil(tile_rows) } else { 0 },
            tiles_in_strips: match link {
                LinkSpeed::Slow => 0,
                LinkSpeed::Fast if k <= LINK_BOUND_K => self.waves() as u32,
                LinkSpeed::Fast => TILES_IN_STRIPS,
            },
        }
    }
}

/// The plan for one size of tile, which never splits K.
fn plan(
    problem: &Problem,
    fused: &Fused<Mat>,
    link: LinkSpeed,
    width: u32,
    multicast: Multicast,
) -> Result<TilePlan> {
    // A band of rows is finished only after its last row has arrived, so bands are as low as L2 allows.
    let b_bytes: u64 = fused.gemm.parts.iter().map(|(b, _)| b.extent()).sum();
    let band = problem.tuning.band.unwrap_or(match (fused.gathers(), link) {
        _ if b_bytes <= 2 * l2_room(problem.budget) => 1,
        (true, LinkSpeed::Slow) => 1,
        (true, LinkSpeed::Fast) => 2,
        (false, _) => square_wave(problem.budget) / 256,
    });
    let tuning = Tuning {
        width: Some(width),
        multicast: Some(multicast),
        k_splits: Some(1),
        band: Some(band),
        ..problem.tuning
    };
    // Tiles start anew at each rank's first row, as if its rows were padded to a whole number of them.
    let tile_rows = if multicast == Multicast::B { 2 * TILE_ROWS } else { TILE_ROWS };
    let (_, _, counts) = fused.rows();
    let m = counts.iter().map(|&rows| (rows as u32).next_multiple_of(tile_rows)).sum();
    let padded = Problem { base: TileSchedule { m, ..problem.base }, tuning, ..problem.clone() };
    let (_, mut plan) = padded.for_hopper()?;
    plan.schedule.m = problem.base.m;
    Ok(plan)
}
