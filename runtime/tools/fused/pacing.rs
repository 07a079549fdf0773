//! The schedule of the pacer, the kernel that simulates the peers. For each item that crosses the link in a round, it
//! waits for one flag, lets the item's transfer time pass, and raises another flag.

use super::load::ExpertLoad;
use super::{FusedCase, FusedStep, SetUp};
use crate::cuda::fused::FusedWindows;
use crate::cuda::launcher::Launch;
use gpu_kernels::fused::order::{PATCH, TileRing, patch_flag};
use gpu_kernels::fused::{FusedArgs, RankRows};
use gpu_kernels::gemm::wgmma::{Multicast, TILE_ROWS};

/// The bus bandwidth that NCCL's maintainers report for a ring of eight H100s.
pub const MODELLED_BYTES_PER_SECOND: f64 = 370e9;
/// The link's latency, which is added to each item's transfer time.
pub const MODELLED_LATENCY_NANOSECONDS: u32 = 2000;

/// The most items in a round.
pub const MAX_ITEMS: u64 = 1 << 18;
/// The size of the items that experts' rows cross in, where that makes neither too few nor too many.
const EXPERT_ITEM_BYTES: u64 = 64 << 10;

/// Items of one size, in the order that they cross.
pub struct PacedItems {
    /// For each item, the addresses of the flag that it waits for and of the flag that it raises.
    pub flags: Vec<[u64; 2]>,
    pub bytes_each: f64,
}

pub struct Pacing<'a> {
    pub case: FusedCase,
    pub windows: &'a FusedWindows,
    /// The address of `world + 1` flags: one for each member, and a dummy that nobody reads. Over PCIe a stream raises
    /// them: rank 0's as a gather starts, and a peer's when its results have arrived.
    pub stream_flags: u64,
}

impl Pacing<'_> {
    pub fn stream_flag(&self, member: usize) -> u64 {
        self.stream_flags + 4 * member as u64
    }

    /// The items for a launch of the case's fused kernel.
    pub fn items(&self, launch: &Launch) -> PacedItems {
        let flags = match (ExpertLoad::of(&self.case), launch.argument()) {
            (Some(load), _) => return self.of_experts(&load),
            (None, Some(args)) if self.case.step == FusedStep::Ag => self.of_gather(args),
            (None, args) => args.map_or(Vec::new(), |args| self.of_scatter(args, launch.clusters())),
        };
        PacedItems { bytes_each: self.case.bytes() as f64 / flags.len().max(1) as f64, flags }
    }

    /// Any rank's rows. All ranks have equally many, and here they are counted from that rank's first.
    fn rows(&self) -> RankRows {
        RankRows { window: 0, first_row: 0, rows: self.case.rows as u32 }
    }

    /// A flag that a member raises in another's window.
    fn ready(&self, from: usize, to: usize, index: u32) -> u64 {
        self.windows.addresses[to] + self.windows.plan.ready(from as u32, index)
    }

    /// The flag that shows that rank 0's kernel has started, which is when the peers start too. It is normally the
    /// first flag that the kernel raises. Over PCIe that one is in host memory, where polling would use up link
    /// bandwidth, so a stream raises a flag in device memory instead.
    fn started(&self) -> u64 {
        match self.case.step {
            _ if self.case.set_up == SetUp::Pcie => self.stream_flag(0),
            FusedStep::Combine => self.windows.addresses[1] + self.windows.plan.writable(0),
            _ => self.ready(0, 1, 0),
        }
    }

    /// The flags to wait for and to raise, for a result that a peer sends to rank 0. The ring is symmetric: while rank
    /// 0 computes for the rank `ahead` places after it, the rank as many places before it computes for rank 0. So that
    /// peer's result waits for the flag `left`, which says that rank 0 has sent its own.
    fn peer_result_flags(&self, ahead: usize, left: u64, index: u32) -> [u64; 2] {
        let behind = self.case.world - ahead;
        [
            if self.case.set_up == SetUp::Pcie { self.stream_flag(behind) } else { left },
            self.ready(behind, 0, index),
        ]
    }

    fn of_gather(&self, args: &FusedArgs) -> Vec<[u64; 2]> {
        let order = args.pull_order;
        let slices = (0..).map_while(|nth| order.pulled(nth, (0, args.plan.members), |_| self.rows()));
        slices
            .map(|slice| [self.started(), self.ready(slice.member as usize, 0, order.flag(slice))])
            .collect()
    }

    /// Patches cross in the order that they are sent: wave by wave, and strip by strip in a wave that has strips.
    fn of_scatter(&self, args: &FusedArgs, clusters: u32) -> Vec<[u64; 2]> {
        let ring = TileRing { first: 1, members: args.plan.members, turns: args.send_order.turns };
        let tiles = (0..).map_while(|unit| ring.tile(&args.core.gemm.schedule, unit, |_| self.rows()));
        let cols = self.case.cols() as u32;
        let width = args.core.tile_columns * if args.core.multicast == Multicast::A { 2 } else { 1 };
        let mut items = Vec::new();
        for (unit, tile) in (0..).zip(tiles.take_while(|tile| tile.weight != 0)) {
            let wave = unit / clusters;
            let ahead = tile.weight as usize;
            let first_col = tile.column * width;
            for row in (tile.row..tile.row + tile.rows).step_by(PATCH[0] as usize) {
                let strip = if wave < args.send_order.tiles_in_strips { row % TILE_ROWS } else { 0 };
                for col in (first_col..cols.min(first_col + width)).step_by(PATCH[1] as usize) {
                    let flag = patch_flag(row, col, cols);
                    items.push((
                        (wave, strip),
                        self.peer_result_flags(ahead, self.ready(0, ahead, flag), flag),
                    ));
                }
            }
        }
        items.sort_by_key(|&(order, _)| order);
        items.into_iter().map(|(_, flags)| flags).collect()
    }

    /// A peer's rows of one expert have one flag. They are cut into items, of which the last raises it.
    fn of_experts(&self, load: &ExpertLoad) -> PacedItems {
        let world = self.case.world;
        let runs = (load.experts_per_rank() * (world - 1)) as u64;
        let bytes = self.case.bytes();
        let wanted = (bytes / EXPERT_ITEM_BYTES).clamp(8 * runs, MAX_ITEMS - runs);
        let unread = self.stream_flag(world);
        let mut flags = Vec::new();
        let mut crossed = 0;
        for (expert, peer) in
            (0..load.experts_per_rank()).flat_map(|expert| (1..world).map(move |peer| (expert, peer)))
        {
            let rows = load.rows(peer, 0, expert);
            let index = expert as u32;
            let [after, raise] = match self.case.step {
                FusedStep::Dispatch => [self.started(), self.ready(peer, 0, index)],
                _ => self.peer_result_flags(
                    peer,
                    if rows > 0 { self.ready(0, peer, index) } else { self.started() },
                    index,
                ),
            };
            crossed += 2 * rows * self.case.cols();
            let end = (u128::from(crossed) * u128::from(wanted) / u128::from(bytes.max(1))) as usize;
            flags.resize(flags.len().max(end.saturating_sub(1)), [after, unread]);
            flags.push([after, raise]);
        }
        PacedItems { flags, bytes_each: bytes as f64 / wanted as f64 }
    }
}
