//! Starting ranks.

use super::Communicator;
use crate::Result;
use crate::backend::DEFAULT_TIMEOUT;
use crate::error::require;
use crate::launch::{Device, Job, Placement, Transport};
use std::time::Duration;

const MAX_WORLD: usize = 1 << 16;

/// A set of ranks on GPUs, about to start.
///
/// With a GPU for each, or with [`Transport::Nccl`], they are processes: this executable is started again for each
/// rank with the same arguments, and must come to the same call of [`run`](Self::run). So such a program calls it
/// once. Otherwise they are threads, each on a partition of the first GPU's SMs. More than two of those need
/// `CUDA_DEVICE_MAX_CONNECTIONS=32` in the environment before the driver starts. A stream that you make there
/// must run its first kernel while no rank waits for another, since the driver may hold it behind other ranks' kernels.
///
/// Under torchrun, mpirun or srun the launcher's processes are the ranks, on any number of hosts, and `world` must be
/// their number. If some of them share a GPU, NCCL needs a different `NCCL_HOSTID` in each. Unless you have set that,
/// each process of that host starts this executable again with the variable, and its child is the rank. The library
/// never changes the environment of the process that calls it.
#[derive(Clone, Debug)]
pub struct Ranks {
    world: usize,
    transport: Transport,
    timeout: Duration,
}

impl Ranks {
    /// `world` ranks, over [`Transport::Auto`] and with a timeout of three minutes.
    pub fn new(world: usize) -> Self {
        Self { world, transport: Transport::Auto, timeout: DEFAULT_TIMEOUT }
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
    ///
    /// # Errors
    ///
    /// An error of `body` is returned with its kind, and with the rank before its message. Where ranks are processes,
    /// it is returned in that rank's process and in the process that started it, and the rank's GPU memory stays
    /// allocated until its process ends.
    ///
    /// There is one exception. NCCL's calls and kernels cannot be interrupted, so a rank's process that is stuck in
    /// one prints its error and exits. That happens when it has waited there for the timeout, and when it fails while
    /// one of its NCCL collectives still waits for another rank.
    pub fn run<T: Send>(&self, body: impl Fn(&Communicator) -> Result<T> + Sync) -> Result<Option<T>> {
        let Self { world, transport, timeout } = *self;
        require!((1..=MAX_WORLD).contains(&world), "{world} ranks are not between 1 and {MAX_WORLD}");
        let job = Job {
            peer_memory: transport != Transport::Nccl,
            forwards_errors: true,
            ..Placement::choose(Device::Cuda, transport, world)?.job(timeout)
        };
        job.run_on_gpus(|rank| Communicator::run_on(rank, &body))
    }
}
