//! The communicator that each rank is given, and how to attach one to processes that already exist.

use super::Kernels;
use super::matrix::BufferUses;
use crate::Result;
use crate::backend::{Bootstrap, Rank};
use crate::cuda::driver::failure;
use crate::cuda::stream::{Event, Stream};
use crate::cuda::topology::RankInfo;
use crate::cuda::{CudaRank, Gpu, Peers, SmPartition};
use crate::error::{error, require};
use crate::launch::HARDWARE_QUEUES;
use crate::program::Group;
use cudarc::driver::CudaStream;
use gpu_kernels::peer::MAX_MEMBERS;
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// One rank: its stream, its kernels, and its connection to the others.
///
/// Every rank must make the same calls that involve the others, in the same order. Where ranks are threads, create
/// streams and load other libraries before the first such call or after a [`barrier`](Self::barrier): the driver
/// may wait there for a kernel that is waiting for this rank.
pub struct Communicator<'r> {
    pub(super) rank: RankRef<'r>,
    pub(super) group: Group,
    kernels: Kernels,
    /// Orders the caller's stream and the rank's compute stream with each other.
    handover: Event,
}

/// The rank behind a [`Communicator`].
pub(super) enum RankRef<'r> {
    /// A job owns it.
    Borrowed(&'r CudaRank),
    /// Only [`Communicator::detach`] frees it, since until then other ranks' kernels may write to its memory.
    Attached(ManuallyDrop<Box<CudaRank>>),
}

impl std::ops::Deref for RankRef<'_> {
    type Target = CudaRank;

    fn deref(&self) -> &CudaRank {
        match self {
            Self::Borrowed(rank) => rank,
            Self::Attached(rank) => rank,
        }
    }
}

/// Makes this process a rank among those that `bootstrap` connects, if all of them reach each other's memory.
pub(super) fn attach_rank(gpu: &Arc<Gpu>, bootstrap: impl Bootstrap + 'static) -> Result<CudaRank> {
    let me = bootstrap.rank();
    let size = bootstrap.size();
    require!(me < size, "the bootstrap's rank is {me}, which is no rank of {size}");
    require!(
        size <= MAX_MEMBERS,
        "peer memory joins up to {MAX_MEMBERS} ranks, and the bootstrap has {size}"
    );
    gpu.bind()?;
    let rank = CudaRank::new(SmPartition::whole(gpu)?, Peers::Attached(Box::new(bootstrap)), 0)?;

    let all = rank.discover_peers(RankInfo::of_this_process(me, size, gpu.context().ordinal())?)?;
    require!(all.processes() == size, "attached ranks must be separate processes, as CUDA IPC needs");
    if let Some((from, to)) = all.first_unreachable_pair() {
        return Err(error!(
            Unavailable,
            "attached ranks need peer memory, and rank {} on {} cannot reach the GPU of rank {} on {}",
            from.rank,
            from.host,
            to.rank,
            to.host
        ));
    }
    Ok(rank)
}

impl Communicator<'static> {
    /// Makes this process one of the ranks that `bootstrap` connects, working on `stream`. Every rank calls it.
    ///
    /// It starts no process, sets no variable, never exits and needs no NCCL. The ranks communicate over peer memory,
    /// so they must be separate processes on one host, with peer access between their GPUs. End it with
    /// [`detach`](Self::detach). If it is only dropped, its GPU memory stays allocated until the process ends.
    #[doc(hidden)]
    pub fn attach(stream: &Arc<CudaStream>, bootstrap: impl Bootstrap + 'static) -> Result<Self> {
        let rank = attach_rank(&Gpu::with_context(stream.context().clone())?, bootstrap)?;
        Self::open(RankRef::Attached(ManuallyDrop::new(Box::new(rank))), stream)
    }

    /// Waits for all ranks' work, and frees what [`attach`](Self::attach) allocated. Every rank calls it.
    #[doc(hidden)]
    pub fn detach(self) -> Result<()> {
        self.synchronize()?;
        match self.rank {
            RankRef::Attached(rank) => ManuallyDrop::into_inner(rank).finish(),
            RankRef::Borrowed(_) => Ok(()),
        }
    }
}

impl<'r> Communicator<'r> {
    /// Connects a rank's caller, on `stream`, with the other ranks. Every rank calls it.
    fn open(rank: RankRef<'r>, stream: &Arc<CudaStream>) -> Result<Self> {
        let group = rank.world();
        if rank.shares_context() {
            let queues =
                std::env::var(HARDWARE_QUEUES).ok().and_then(|value| value.parse().ok()).unwrap_or(8);
            let needed = 3 * group.size;
            require!(
                needed <= queues,
                "{} ranks on one GPU need {HARDWARE_QUEUES}={needed} or more, and it goes up to 32",
                group.size
            );
            rank.launcher.load_all()?;
        }
        // SAFETY: the stream outlives this call.
        rank.wake(&unsafe { Stream::borrowed(stream.cu_stream()) })?;
        let kernels = Kernels::on(&rank.partition.gpu, stream)?;
        let this = Self { rank, group, kernels, handover: Event::new()? };
        this.rank.transport(group)?;
        this.rank.barrier()?;
        Ok(this)
    }

    /// Runs `body` on a rank of a job, with a new stream.
    #[doc(hidden)]
    pub fn run_on<T>(rank: &'r CudaRank, body: impl Fn(&Communicator) -> Result<T>) -> Result<T> {
        let stream = rank.partition.gpu.context().new_stream();
        let stream = stream.map_err(|error| failure("making a stream", error))?;
        let this = Self::open(RankRef::Borrowed(rank), &stream)?;
        let result = body(&this).and_then(|result| this.barrier().map(|()| result));
        result.map_err(|error| rank.abandon(error))
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.group.me
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.group.size
    }

    /// The stream to allocate and copy on. All of this rank's operations are ordered with it.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.kernels.stream
    }

    /// The kernels, on that stream.
    pub fn kernels(&self) -> &Kernels {
        &self.kernels
    }

    /// Waits for this rank's work. If a wait for another rank timed out, the error names that rank, and all results
    /// since the last synchronisation are wrong.
    pub fn synchronize(&self) -> Result<()> {
        self.rank.partition.gpu.bind()?;
        self.rank.poll("this rank's work", || Ok(self.rank.is_idle()? && self.kernels.raw.is_idle()?))?;
        self.rank.check_waits(self.group)?;
        self.kernels.synchronize()
    }

    /// [`synchronize`](Self::synchronize), and then waits for every other rank to have done so.
    pub fn barrier(&self) -> Result<()> {
        self.synchronize()?;
        self.rank.barrier()
    }

    /// Lets `enqueue` launch on the rank's compute stream, ordered after the caller's stream's earlier work and before
    /// its later work. `enqueue` gets the compute stream from its second argument. It must call that only after binding
    /// its buffers, because binding may add waits to the caller's stream.
    pub(super) fn on_compute_stream<'a>(
        &'a self,
        enqueue: impl FnOnce(&mut BufferUses<'a>, &dyn Fn() -> Result<&'a Stream>) -> Result<()>,
    ) -> Result<()> {
        self.rank.partition.gpu.bind()?;
        let mut uses = BufferUses::new(self.stream());
        let stream = self.rank.stream();
        enqueue(&mut uses, &|| stream.follow(&self.kernels.raw, &self.handover).map(|()| stream))?;
        self.kernels.raw.follow(stream, &self.handover)
    }
}

impl std::fmt::Debug for Communicator<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.world_size())
    }
}
