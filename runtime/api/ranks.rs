//! Starting ranks, and what each of them is given.

use super::Kernels;
use super::matrix::Call;
use crate::Result;
use crate::backend::Rank;
use crate::cuda::driver::failure;
use crate::cuda::stream::{Event, Stream};
use crate::cuda::{CudaRank, Peers};
use crate::error::require;
use crate::launch::{Device, Placement, Transport};
use crate::program::{Axis, Group, Mesh};
use cudarc::driver::CudaStream;
use std::sync::Arc;
use std::time::Duration;

const MAX_WORLD: usize = 1 << 16;

/// A set of ranks on GPUs, about to start.
///
/// With a GPU for each, or with [`Transport::Nccl`], they are processes: this executable is started again for each
/// rank with the same arguments, and must come to the same call of [`run`](Self::run). So such a program calls it
/// once. Otherwise they are threads, each with a share of the first GPU. More than two of those need
/// `CUDA_DEVICE_MAX_CONNECTIONS=32` in the environment before the driver starts. A stream that you make there
/// must run its first kernel while no rank waits for another, since the driver may hold it behind other ranks' kernels.
///
/// Under torchrun, mpirun or srun the launcher's processes are the ranks, on any number of hosts, and `world` must be
/// their number. A rank's process sets NCCL's variables in its environment when `run` begins, so no other thread may
/// be reading the environment from C then.
#[derive(Clone, Debug)]
pub struct Ranks {
    world: usize,
    transport: Transport,
    timeout: Duration,
}

impl Ranks {
    /// `world` ranks, over [`Transport::Auto`] and with a timeout of three minutes.
    pub fn new(world: usize) -> Self {
        Self { world, transport: Transport::Auto, timeout: Duration::from_secs(180) }
    }

    /// Chooses how they communicate.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// Bounds every wait for another rank.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Runs `body` on every rank, and returns when all have ended. If one fails, all stop.
    ///
    /// The result is rank 0's in the process that holds that rank, and `None` in any other.
    pub fn run<T: Send>(&self, body: impl Fn(&Communicator) -> Result<T> + Sync) -> Result<Option<T>> {
        require!(
            (1..=MAX_WORLD).contains(&self.world),
            "{} ranks are not between 1 and {MAX_WORLD}",
            self.world
        );
        let placement = Placement::choose(Device::Cuda, self.transport, self.world)?;
        placement.job(self.timeout).run_on_gpus(|rank| {
            Communicator::serve(rank, self.world, self.transport != Transport::Nccl, &body)
        })
    }
}

/// One rank: its stream, its kernels, and its way to the others.
///
/// Every rank must make the same calls that involve the others, in the same order. Where ranks are threads, create
/// streams and load other libraries before the first such call or after a [`barrier`](Self::barrier): the driver
/// may wait there for a kernel that is waiting for this rank.
pub struct Communicator<'r> {
    pub(super) rank: &'r CudaRank,
    pub(super) group: Group,
    /// Whether fused operations may use it.
    pub(super) peer_memory: bool,
    kernels: Kernels,
    handover: Event,
}

impl<'r> Communicator<'r> {
    /// Runs `body` on a rank of a job.
    #[doc(hidden)]
    pub fn serve<T>(
        rank: &'r CudaRank,
        world: usize,
        peer_memory: bool,
        body: impl Fn(&Communicator) -> Result<T>,
    ) -> Result<T> {
        let gpu = &rank.partition.gpu;
        let stream = gpu.context().new_stream().map_err(|error| failure("making a stream", error))?;
        if matches!(rank.peers, Peers::Threads(_)) {
            let queues =
                std::env::var(crate::launch::QUEUES).ok().and_then(|value| value.parse().ok()).unwrap_or(8);
            require!(
                3 * world <= queues,
                "{world} ranks on one GPU need CUDA_DEVICE_MAX_CONNECTIONS={} or more, and it goes up to 32",
                3 * world
            );
            rank.launcher.load_all()?;
            // SAFETY: the stream outlives this call.
            rank.launcher.wake(&unsafe { Stream::from_raw(stream.cu_stream(), false) })?;
        }
        let group = Mesh::new(world, 1, 1).group(Axis::World, rank.rank());
        let this =
            Self { rank, group, peer_memory, kernels: Kernels::on(gpu, &stream)?, handover: Event::new()? };
        rank.link(group)?;
        rank.barrier()?;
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

    /// Waits for this rank's work. If a wait for another rank ran out, the error names that rank, and all results
    /// since the last synchronisation are wrong.
    pub fn synchronize(&self) -> Result<()> {
        let idle = || {
            self.rank
                .partition
                .streams
                .iter()
                .chain([&self.kernels.raw])
                .try_fold(true, |all, stream| Ok(all && stream.is_idle()?))
        };
        self.rank.poll("this rank's work", idle)?;
        self.rank.check_waits(self.group)?;
        self.kernels.synchronize()
    }

    /// [`synchronize`](Self::synchronize), and then waits for every other rank to have done so.
    pub fn barrier(&self) -> Result<()> {
        self.synchronize()?;
        self.rank.barrier()
    }

    /// Runs `enqueue` with the rank's compute stream, between what the caller's stream was given before and after.
    pub(super) fn in_order<'a>(
        &'a self,
        enqueue: impl FnOnce(&mut Call<'a>, &dyn Fn() -> Result<&'a Stream>) -> Result<()>,
    ) -> Result<()> {
        self.rank.partition.gpu.bind()?;
        let mut call = Call::new(self.stream());
        let stream = self.rank.stream();
        enqueue(&mut call, &|| stream.follow(&self.kernels.raw, &self.handover).map(|()| stream))?;
        self.kernels.raw.follow(stream, &self.handover)
    }
}

impl std::fmt::Debug for Communicator<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.world_size())
    }
}
