//! A group's windows, and the launches that communicate through them. A window is an allocation of one rank that
//! the group's other ranks can read and write.

use super::CudaRank;
use super::driver::{cu, cu_get};
use super::launcher::{Launch, Launcher};
use super::memory::DeviceMemory;
use crate::Result;
use crate::backend::Rank;
use crate::error::{error, require};
use crate::program::{Collective, Group, Mat, Operation, Transfer};
use cudarc::driver::sys;
use gpu_kernels::peer::{Channels, Exchange, MAX_MEMBERS, MessageSpan, Route, SLOT_BYTES};
use gpu_kernels::table;
use serde::{Deserialize, Serialize};
use std::rc::Rc;

/// The most blocks in a collective's kernel. More would only take SMs from the GEMMs.
const MAX_BLOCKS: u32 = 32;
/// Above this size, an all-reduce among more than two ranks runs as a reduce-scatter and an all-gather, which move less
/// data.
const ONE_PASS_BYTES: u64 = 256 << 10;

/// What a rank tells the others about its window.
#[derive(Serialize, Deserialize)]
struct WindowInfo {
    bytes: u64,
    address: u64,
    /// The CUDA IPC handle, by which other processes map it.
    handle: Vec<u8>,
}

/// Another process's allocation, mapped into this one.
struct Mapping(u64);

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it was opened once, and the rank's kernels have ended.
        let _ = unsafe { sys::cuIpcCloseMemHandle(self.0) };
    }
}

/// One allocation on each member of a group, which all of them can reach. Dropping it unmaps the others' allocations,
/// and leaves this rank's own for the rank to free once all have done so.
pub struct Window {
    /// By member.
    pub addresses: Vec<u64>,
    _mappings: Vec<Mapping>,
    _own: Rc<DeviceMemory>,
}

impl Window {
    /// Every rank of the world calls it, each for its own group. Every word is `fill` before a peer can see it.
    pub fn open(rank: &CudaRank, group: Group, bytes: u64, fill: u32) -> Result<Self> {
        let own = Rc::new(DeviceMemory::filled(&rank.partition.gpu, rank.stream(), bytes, fill)?);
        Self::of(rank, group, own, Some(bytes))
    }

    /// [`Self::open`] for an allocation that exists already, and whose size may differ by rank.
    pub fn share(rank: &CudaRank, group: Group, own: &Rc<DeviceMemory>) -> Result<Self> {
        Self::of(rank, group, own.clone(), None)
    }

    /// Exchanges the allocations' addresses and IPC handles, and maps the other members'. All ranks must pass the same
    /// `bytes`.
    fn of(rank: &CudaRank, group: Group, own: Rc<DeviceMemory>, bytes: Option<u64>) -> Result<Self> {
        require!(
            group.size <= MAX_MEMBERS,
            "peer memory joins up to {MAX_MEMBERS} ranks, and {group} has {}",
            group.size
        );
        rank.keep_while_mapped(&own);
        let bytes = bytes.unwrap_or(0);
        let processes = !rank.shares_context();
        let mut handle = Vec::new();
        if processes {
            // SAFETY: the allocation is a plain one.
            let exported: sys::CUipcMemHandle = unsafe { cu_get!(cuIpcGetMemHandle(own.address)) }?;
            handle.extend(exported.reserved.map(|byte| byte as u8));
        }
        let infos =
            (rank as &dyn Rank).all_gather_value(&WindowInfo { bytes, address: own.address, handle })?;
        if let Some(other) = infos.iter().position(|info| info.bytes != infos[0].bytes) {
            let sizes =
                format!("rank 0 has {} bytes and rank {other} has {}", infos[0].bytes, infos[other].bytes);
            return Err(error!(Input, "the ranks disagree on the size of a window: {sizes}"));
        }

        let mut addresses = Vec::new();
        let mut mappings = Vec::new();
        for member in 0..group.size {
            let info = &infos[group.rank(member)];
            if processes && member != group.me {
                let mapping = Mapping::open(info).map_err(|error| {
                    error.within(format_args!(
                        "rank {}'s memory is out of reach, so use --transport nccl --no-peer-memory",
                        group.rank(member)
                    ))
                })?;
                addresses.push(mapping.0);
                mappings.push(mapping);
            } else {
                addresses.push(info.address);
            }
        }
        Ok(Self { addresses, _mappings: mappings, _own: own })
    }
}

impl Mapping {
    fn open(info: &WindowInfo) -> Result<Self> {
        let reserved = std::array::from_fn(|index| info.handle.get(index).map_or(0, |&byte| byte as _));
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let mut address = 0;
        // SAFETY: the driver checks the handle.
        unsafe { cu!(cuIpcOpenMemHandle_v2(&raw mut address, sys::CUipcMemHandle { reserved }, flags))? };
        Ok(Self(address))
    }
}

/// A group's collectives over peer memory.
pub struct PeerGroup {
    pub windows: PeerWindows,
    _window: Window,
}

impl PeerGroup {
    /// Every rank of the world calls it, each for its own group.
    pub fn open(rank: &CudaRank, group: Group) -> Result<Self> {
        // Blocks wait for their counterparts, so all of them must fit on a rank's SMs at once.
        let channels =
            Channels { members: group.size as u32, blocks: rank.partition.multiprocessors.min(MAX_BLOCKS) };
        let window = Window::open(rank, group, channels.bytes(), rank.initial_counter)?;
        Ok(Self { windows: PeerWindows { channels, addresses: window.addresses.clone() }, _window: window })
    }
}

/// A group's windows, as the collectives' kernels use them.
pub struct PeerWindows {
    pub channels: Channels,
    /// By member.
    pub addresses: Vec<u64>,
}

impl PeerWindows {
    /// A collective's launches, in order.
    pub fn prepare(&self, launcher: &Launcher, collective: &Collective<Mat>, op: u32) -> Result<Vec<Launch>> {
        let group = collective.group;
        match collective.operation {
            Operation::AllReduce { input, out } if group.size > 2 && input.extent() > ONE_PASS_BYTES => {
                let column = |mat: Mat| Mat::dense(mat.address, mat.dtype, mat.rows * mat.cols, 1);
                let input = column(input);
                let out = column(out);
                let each = input.rows.div_ceil(group.size as u64).next_multiple_of(64);
                let start = |member: usize| (each * member as u64).min(input.rows);
                let counts: Vec<u64> =
                    (0..group.size).map(|member| start(member + 1) - start(member)).collect();
                let own = out.slice_rows(start(group.me), counts[group.me]);
                let passes = [
                    Operation::ReduceScatter { input, out: own, counts: counts.clone() },
                    Operation::AllGather { input: own, out, counts },
                ];
                let launches =
                    passes.map(|operation| self.one_pass(launcher, &Collective { group, operation }, op));
                Ok(launches.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
            }
            _ => self.one_pass(launcher, collective, op),
        }
    }

    /// One launch of the low-latency kernel for the small messages, and one of the bulk kernel for the rest. The sender
    /// and the receiver of a message make the same choice.
    fn one_pass(&self, launcher: &Launcher, collective: &Collective<Mat>, op: u32) -> Result<Vec<Launch>> {
        let (sends, receives) = collective.messages();
        let is_small =
            |transfer: &Transfer<Mat>| transfer.extent.is_none() && self.channels.is_quick(transfer.bytes());
        // A sum needs all its terms in one launch. Every rank sends the same sizes, so all see the same here.
        let is_quick = |transfer: &Transfer<Mat>| {
            if collective.sums() { sends.iter().all(is_small) } else { is_small(transfer) }
        };
        let bulk = if collective.sums() { table::peer_sum } else { table::peer_copy };

        let mut launches = Vec::new();
        for (quick, entry) in [(true, table::peer_quick), (false, bulk)] {
            let mut routes = [Route::default(); MAX_MEMBERS];
            routes.iter_mut().zip(&self.addresses).for_each(|(route, &window)| route.window = window);
            let wanted = |transfer: &&Transfer<Mat>| is_quick(transfer) == quick;
            sends.iter().filter(wanted).for_each(|send| routes[send.member].send = self.span(send));
            receives
                .iter()
                .filter(wanted)
                .for_each(|receive| routes[receive.member].receive = self.span(receive));

            let chunks = |span: &MessageSpan| span.bytes.div_ceil(span.chunk_bytes.max(1));
            let most =
                routes.iter().map(|route| chunks(&route.send).max(chunks(&route.receive))).max().unwrap_or(0);
            let blocks = most.min(self.channels.blocks.into());
            if blocks > 0 {
                let args = Exchange {
                    routes,
                    channels: self.channels,
                    me: collective.group.me as u32,
                    rounds: most.div_ceil(blocks) as u32,
                    routed: collective.is_routed().into(),
                    sums: collective.sums().into(),
                    dtype: receives.first().map(|receive| receive.data.dtype).unwrap_or_default(),
                    deadline: launcher.deadline(op),
                };
                launches.push(launcher.launch(entry, blocks as u32, args)?);
            }
        }
        Ok(launches)
    }

    fn span(&self, transfer: &Transfer<Mat>) -> MessageSpan {
        let Transfer { data, rows, extent, .. } = *transfer;
        let row_bytes = rows.or(extent).map_or(0, |_| data.cols * data.dtype.bytes());
        // A routed message's sender and receiver have buffers of different sizes, yet must cut it into the same chunks.
        // So its chunk size is fixed.
        let chunk_bytes = extent.map_or(self.channels.chunk_bytes(transfer.bytes()), |_| SLOT_BYTES);
        let index = rows.unwrap_or_default().address;
        let extent = extent.unwrap_or_default().address;
        MessageSpan { address: data.address, bytes: transfer.bytes(), chunk_bytes, index, row_bytes, extent }
    }
}
