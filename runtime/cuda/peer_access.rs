//! Which groups of processes use peer memory, and the proof against NCCL that it works for them.

use super::fused::Workspace;
use super::memory::DeviceMemory;
use super::transport::{Action, Link};
use super::window::PeerGroup;
use super::{CudaRank, Peers};
use crate::Result;
use crate::backend::Rank;
use crate::error::error;
use crate::launch::note;
use crate::program::{Collective, DType, Epilogue, Fused, Gemm, Group, Layout, Mat, Operation, Transfer};
use crate::values::encode;
use gpu_kernels::peer::MAX_MEMBERS;
use std::collections::BTreeMap;
use std::rc::Rc;

/// Of the checked matrices. A message of the more rows takes the bulk protocol, and a fused op three tiles a rank.
const COLS: u64 = 264;
const ROWS: [u64; 2] = [3, 300];
/// Enough for the operands of the largest group.
const ROOM: u64 = 4 * COLS * ROWS[1] * (2 * MAX_MEMBERS as u64 + 2);

#[derive(Default)]
pub(super) struct PeerAccess {
    /// By rank, whether this one can write to its memory. `None` where peer memory is turned off.
    ranks: Option<Vec<bool>>,
    /// Whether a group is checked before its first use.
    checks: bool,
    groups: BTreeMap<Group, bool>,
}

impl CudaRank {
    /// Tells a process, by rank, whose memory it can write to, and whether each group must first prove it.
    pub fn allow_peer_memory(&self, ranks: Option<Vec<bool>>, checks: bool) {
        self.reach.replace(PeerAccess { ranks, checks, groups: BTreeMap::new() });
    }

    /// Has groups checked even where all ranks share one GPU.
    pub fn always_check_peer_memory(&self) {
        self.reach.borrow_mut().checks = true;
    }

    /// Whether all groups of this one's axis use peer memory. The first time, every rank of the world must call it,
    /// each for its own group. Peer memory that should work and does not is an error.
    pub fn uses_peer_memory(&self, group: Group) -> Result<bool> {
        if matches!(self.peers, Peers::Threads(_)) {
            return Ok(true);
        }
        let (mine, checks) = match &*self.reach.borrow() {
            PeerAccess { groups, .. } if groups.contains_key(&group) => return Ok(groups[&group]),
            PeerAccess { ranks: None, .. } => return Ok(false),
            PeerAccess { ranks: Some(ranks), checks, .. } => {
                ((0..group.size).all(|member| ranks[group.rank(member)]), *checks)
            }
        };
        let all = (self as &dyn Rank).all_gather_value(&(mine && group.size <= MAX_MEMBERS))?;
        let usable = all.iter().all(|&reaches| reaches);
        self.reach.borrow_mut().groups.insert(group, usable);
        if usable && checks && group.size > 1 {
            let place =
                format!("checking {group}'s peer memory against NCCL (--no-peer-memory does without it)");
            self.check_against_nccl(group).map_err(|error| self.abandon(error.within(place)))?;
        } else if !usable && self.over_nccl() && self.rank() == 0 {
            note(format_args!(
                "not all of {group}'s ranks reach each other's memory, so its fused operations use NCCL"
            ));
        }
        Ok(usable)
    }

    fn check_against_nccl(&self, group: Group) -> Result<()> {
        let memory = self.free_late(DeviceMemory::filled(&self.partition.gpu, self.stream(), ROOM, 0)?);
        let peer = self.free_late(Link::Peer(PeerGroup::open(self, group)?));
        let nccl = if self.over_nccl() { self.link(group)? } else { Rc::new(self.nccl_link(group)?) };
        let trial = Trial { rank: self, group, memory: &memory };
        for rows in ROWS {
            trial.collectives([&nccl, &peer], rows)?;
        }
        if self.launcher.runs_wgmma() {
            trial.fused()?;
        }
        self.barrier()?;
        if let Some(Link::Nccl(communicator)) = Rc::into_inner(nccl) {
            self.guarded("leaving NCCL", || communicator.destroy())?;
        }
        drop((memory, peer));
        self.free_retired();
        self.barrier()
    }
}

struct Trial<'a> {
    rank: &'a CudaRank,
    group: Group,
    memory: &'a DeviceMemory,
}

impl Trial<'_> {
    /// Matrices of these many rows, one after another, full of small integers that differ by rank. Their sums are
    /// exact in any order.
    fn operands<const N: usize>(&self, dtype: DType, rows: [u64; N]) -> Result<[Mat; N]> {
        let number = |index: u64| ((index * 31 + index / 97 + 5 * self.rank.rank() as u64) % 7) as f32 - 3.0;
        let values: Vec<f32> = (0..rows.iter().sum::<u64>() * COLS).map(number).collect();
        self.memory.write(self.rank.stream(), self.memory.address, &encode(dtype, &values))?;
        let mut next = self.memory.address;
        Ok(rows.map(|rows| {
            let mat = Mat::dense(next, dtype, rows, COLS);
            next += mat.extent();
            mat
        }))
    }

    fn collectives(&self, links: [&Rc<Link>; 2], rows: u64) -> Result<()> {
        let Group { size, me, .. } = self.group;
        let [input, all] = self.operands(DType::F32, [rows * size as u64; 2])?;
        let own = input.slice_rows(0, rows);
        let one = all.slice_rows(0, rows);
        let counts = vec![rows; size];
        let sends = vec![Transfer::whole((me + 1) % size, own)];
        let receives = vec![Transfer::whole((me + size - 1) % size, one)];
        for (operation, out) in [
            (Operation::AllReduce { input, out: all }, all),
            (Operation::AllGather { input: own, out: all, counts: counts.clone() }, all),
            (Operation::ReduceScatter { input, out: one, counts }, one),
            (Operation::Exchange { sends, receives }, one),
        ] {
            let collective = Collective { group: self.group, operation };
            let [theirs, ours] = links.map(|link| link.prepare(&self.rank.launcher, &collective, 0));
            self.compare(collective.name(), out, [&theirs?, &ours?])?;
        }
        Ok(())
    }

    /// One kernel against pieces, which have the same bits.
    fn fused(&self) -> Result<()> {
        let group = self.group;
        let rows = ROWS[1];
        let total = rows * group.size as u64;
        let counts = vec![rows; group.size];
        let [own, weight, all, out] = self.operands(DType::Bf16, [rows, COLS, total, total])?;
        let both = Mat { rows: 2 * total, ..all };
        let gemm = Gemm::new(Layout::Forward, all, weight, Epilogue::store(out));
        let open = |pieces| Workspace::open(self.rank, group, [rows, COLS], pieces);
        let workspaces = [open(true)?, open(false)?];
        for (operation, out) in [
            (Operation::AllGather { input: own, out: all, counts: counts.clone() }, both),
            (Operation::ReduceScatter { input: out, out: own, counts }, own),
        ] {
            let fused = Fused { collective: Collective { group, operation }, gemm: gemm.clone() };
            let [theirs, ours] = workspaces.each_ref().map(|way| way.prepare(self.rank, &fused, 0, u32::MAX));
            self.compare(fused.name(), out, [&[theirs?], &[ours?]])?;
        }
        Ok(())
    }

    /// Runs both ways into an output that starts as NaN, and compares the bits.
    fn compare(&self, name: &str, out: Mat, [theirs, ours]: [&[Action]; 2]) -> Result<()> {
        let rank = self.rank;
        let blank = vec![0xff; out.extent() as usize];
        let run = |actions: &[Action]| {
            self.memory.write(rank.stream(), out.address, &blank)?;
            // SAFETY: the rank keeps the memory, and the work has ended before this returns.
            let enqueue = || actions.iter().try_for_each(|action| unsafe { action.enqueue(rank.stream()) });
            rank.guarded(name, enqueue)?;
            rank.wait(name, || rank.stream().is_idle())?;
            rank.check_waits(self.group).map_err(|error| error.within(name))?;
            self.memory.read(rank.stream(), out.address, out.extent())
        };
        let theirs = run(theirs)?;
        let ours = run(ours)?;
        match theirs.iter().zip(&ours).position(|(theirs, ours)| theirs != ours) {
            Some(byte) => {
                Err(error!(Failed, "{name}: the results differ from byte {byte} of {}", ours.len()))
            }
            None if ours == blank => Err(error!(Failed, "{name}: nothing was written")),
            None => Ok(()),
        }
    }
}
