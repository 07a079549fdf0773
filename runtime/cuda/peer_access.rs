//! Which groups of processes use peer memory, and the check against NCCL that it works for them.

use super::action::{Action, PrepareOptions};
use super::fused::Workspace;
use super::memory::DeviceMemory;
use super::topology::{RankInfo, Topology};
use super::transport::GroupTransport;
use super::window::PeerGroup;
use super::{CudaRank, Peers};
use crate::Result;
use crate::backend::Rank;
use crate::error::{error, note};
use crate::program::{
    Collective, DType, Epilogue, Fused, Gemm, Group, Layout, Mat, Operation, Transfer, Work, WorkspaceSize,
};
use crate::values::encode;
use gpu_kernels::peer::MAX_MEMBERS;
use std::collections::BTreeMap;
use std::rc::Rc;

/// The width of the checked matrices.
const COLS: u64 = 264;
/// The rows of the checked messages. The first take the low-latency protocol. The second take the bulk protocol, and
/// give a fused op three tiles a rank.
const ROWS: [u64; 2] = [3, 300];
/// Enough for the operands of the largest group.
const MEMORY_BYTES: u64 = 4 * COLS * ROWS[1] * (2 * MAX_MEMBERS as u64 + 2);

#[derive(Default)]
pub(super) struct PeerAccess {
    /// By rank, whether this one can write to its memory. `None` where peer memory is turned off.
    ranks: Option<Vec<bool>>,
    /// Whether a group is checked before its first use.
    checks: bool,
    /// For each group that has been asked about, whether it uses peer memory.
    groups: BTreeMap<Group, bool>,
}

impl CudaRank {
    /// Gathers every process's description, checks that their settings agree, and notes whose memory this one can
    /// write to. Every rank of the world calls it once.
    pub fn discover_peers(&self, mut me: RankInfo) -> Result<Topology> {
        let main_loop = if self.launcher.runs_wgmma() { "wgmma" } else { "mma" };
        me.settings.insert("the GEMM (see WARPWEAVE_GEMM)".into(), main_loop.into());
        let sms = self.sms_for_collectives().to_string();
        me.settings.insert("the number of SMs for collectives (see NCCL_MAX_CTAS)".into(), sms);
        let parse = |json: &Vec<u8>| {
            serde_json::from_slice(json).map_err(|_| error!(Input, "the ranks differ in Warpweave's version"))
        };
        let all = Topology(self.all_gather_bytes(me.to_json()?)?.iter().map(parse).collect::<Result<_>>()?);
        all.check_agreement()?;
        self.peer_access.replace(PeerAccess {
            ranks: Some(all.0.iter().map(|other| me.reaches(other)).collect()),
            checks: all.gpus() > 1 && matches!(self.peers, Peers::Processes { .. }),
            groups: BTreeMap::new(),
        });
        Ok(all)
    }

    /// Keeps this process from using any other's memory.
    pub fn turn_off_peer_memory(&self) {
        self.peer_access.borrow_mut().ranks = None;
    }

    /// Makes the check against NCCL run even where all ranks share one GPU.
    pub fn always_check_peer_memory(&self) {
        self.peer_access.borrow_mut().checks = true;
    }

    /// Whether all groups of this one's axis use peer memory. The first time, every rank of the world must call it,
    /// each for its own group. Peer memory that should work and does not is an error.
    pub fn uses_peer_memory(&self, group: Group) -> Result<bool> {
        if self.shares_context() {
            return Ok(true);
        }
        let (mine, checks) = match &*self.peer_access.borrow() {
            PeerAccess { groups, .. } if groups.contains_key(&group) => return Ok(groups[&group]),
            PeerAccess { ranks: None, .. } => return Ok(false),
            PeerAccess { ranks: Some(ranks), checks, .. } => {
                ((0..group.size).all(|member| ranks[group.rank(member)]), *checks)
            }
        };
        let all = (self as &dyn Rank).all_gather_value(&(mine && group.size <= MAX_MEMBERS))?;
        let usable = all.iter().all(|&reaches| reaches);
        self.peer_access.borrow_mut().groups.insert(group, usable);
        if usable && checks && group.size > 1 {
            let place =
                format!("checking {group}'s peer memory against NCCL (--no-peer-memory does without it)");
            self.check_against_nccl(group).map_err(|error| self.abandon_with_nccl(error.within(place)))?;
        } else if !usable && self.over_nccl() && self.rank() == 0 {
            note(format_args!(
                "not all of {group}'s ranks reach each other's memory, so its fused operations use NCCL"
            ));
        }
        Ok(usable)
    }

    fn check_against_nccl(&self, group: Group) -> Result<()> {
        let memory =
            self.keep_alive(DeviceMemory::filled(&self.partition.gpu, self.stream(), MEMORY_BYTES, 0)?);
        let peer = self.keep_alive(GroupTransport::Peer(PeerGroup::open(self, group)?));
        let nccl =
            if self.over_nccl() { self.transport(group)? } else { Rc::new(self.new_nccl_transport(group)?) };
        let check = PeerCheck { rank: self, group, memory: &memory };
        for rows in ROWS {
            check.collectives([&nccl, &peer], rows)?;
        }
        if self.launcher.runs_wgmma() {
            check.fused()?;
        }
        self.barrier()?;
        if let Some(comm) = Rc::into_inner(nccl).and_then(GroupTransport::into_nccl) {
            self.guarded("leaving NCCL", || comm.destroy())?;
        }
        drop((memory, peer));
        self.free_unused()?;
        self.barrier()
    }
}

/// Runs the same work over NCCL and over peer memory, and compares the bits.
struct PeerCheck<'a> {
    rank: &'a CudaRank,
    group: Group,
    memory: &'a Rc<DeviceMemory>,
}

impl PeerCheck<'_> {
    /// Consecutive matrices with the given numbers of rows, filled with small integers that differ by rank. Their sums
    /// are exact in any order.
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

    /// Compares each kind of collective over the two transports. The first gives the expected bits.
    fn collectives(&self, transports: [&Rc<GroupTransport>; 2], rows: u64) -> Result<()> {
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
            let name = collective.name();
            let work = Work::Collective(collective);
            let [expected, actual] = transports.map(|transport| {
                let options = PrepareOptions { transport: Some(transport), ..PrepareOptions::default() };
                self.rank.prepare(&work, options).map(Action::without_pdl)
            });
            self.compare(name, out, &expected?, &actual?)?;
        }
        Ok(())
    }

    /// Compares each fused kernel with the same op run as separate GEMMs and exchanges, which must give the same bits.
    fn fused(&self) -> Result<()> {
        let group = self.group;
        let rows = ROWS[1];
        let total = rows * group.size as u64;
        let counts = vec![rows; group.size];
        let [own, weight, all, out] = self.operands(DType::Bf16, [rows, COLS, total, total])?;
        let both = Mat { rows: 2 * total, ..all };
        let gemm = Gemm::new(Layout::Forward, all, weight, Epilogue::store(out));
        let size = WorkspaceSize::dense([rows, COLS]);
        let pieces = Workspace::open_for_pieces(self.rank, group, size)?;
        let one_kernel = Workspace::open(self.rank, group, size, Some(self.memory))?;
        for (operation, out) in [
            (Operation::AllGather { input: own, out: all, counts: counts.clone() }, both),
            (Operation::ReduceScatter { input: out, out: own, counts }, own),
        ] {
            let fused = Fused::new(Collective { group, operation }, gemm.clone());
            let name = fused.name();
            let work = Work::Fused(fused);
            let [expected, actual] = [&pieces, &one_kernel].map(|workspace| {
                self.rank.prepare(
                    &work,
                    PrepareOptions { workspace: Some(workspace), ..PrepareOptions::default() },
                )
            });
            self.compare(name, out, &expected?, &actual?)?;
        }
        Ok(())
    }

    /// Runs both actions into an output that starts as NaN, and compares the bits.
    fn compare(&self, name: &str, out: Mat, expected: &Action, actual: &Action) -> Result<()> {
        let rank = self.rank;
        let blank = vec![0xff; out.extent() as usize];
        let run = |action: &Action| {
            self.memory.write(rank.stream(), out.address, &blank)?;
            // SAFETY: the rank keeps the memory, and the work has ended before this returns.
            unsafe { rank.enqueue(name, action, rank.stream())? };
            rank.try_poll(name, || rank.stream().is_idle())?;
            rank.check_waits(self.group).map_err(|error| error.within(name))?;
            self.memory.read(rank.stream(), out.address, out.extent())
        };
        let expected = run(expected)?;
        let actual = run(actual)?;
        match expected.iter().zip(&actual).position(|(expected, actual)| expected != actual) {
            Some(byte) => {
                Err(error!(Failed, "{name}: the results differ from byte {byte} of {}", actual.len()))
            }
            None if actual == blank => Err(error!(Failed, "{name}: nothing was written")),
            None => Ok(()),
        }
    }
}
