//! Finds this process's rank, and starts and supervises ranks. No other module exits the process or sets an environment
//! variable.

mod allocator;
mod failure;
mod local_rendezvous;
mod placement;
mod processes;
mod rank_env;
mod rank_process;
mod rendezvous;
pub mod signals;
mod slurm;

pub use allocator::ExitingAllocator;
pub use placement::{Backend, Device, Placement, Transport};
pub use processes::end_with_parent;
pub use rank_env::{LauncherKind, RankEnv};

use crate::backend::{Mailbox, Rank};
use crate::cpu::CpuRank;
use crate::cuda::{CudaRank, Gpu, Peers, SmPartition, nccl};
use crate::error::error;
use crate::{ErrorKind, Result};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::{Arc, OnceLock};
use std::thread::ScopedJoinHandle;
use std::time::Duration;

/// The driver's variable for how many hardware queues a context has. Ranks that are threads deadlock when their streams
/// share one, and the default is 8. A rank with a process of its own needs no more, and starts sooner without them.
pub const HARDWARE_QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

/// Asks the driver for all of its hardware queues, unless this process is one rank of several.
///
/// # Safety
/// It changes the environment, so the process must have no other thread.
pub unsafe fn reserve_hardware_queues() {
    if !RankEnv::find().is_ok_and(|rank_env| rank_env.is_some_and(|rank_env| rank_env.world > 1)) {
        // SAFETY: passed on to the caller.
        unsafe { std::env::set_var(HARDWARE_QUEUES, "32") };
    }
}

/// The NCCL settings that a rank's process needs. NCCL reads them only from the environment.
///
/// NCCL's calls must block. It should also not register the buffers of a CUDA graph, unless the user asks for that:
/// ours lie in one arena, all of which it would pin and map into other processes.
fn nccl_variables() -> impl Iterator<Item = (&'static str, &'static str)> {
    let is_chosen = std::env::var_os(nccl::GRAPH_REGISTER).is_some();
    [(nccl::BLOCKING, "1")].into_iter().chain((!is_chosen).then_some((nccl::GRAPH_REGISTER, "0")))
}

/// Sets NCCL's variables in this process too, since it may itself be a rank that a launcher started.
///
/// # Safety
/// It changes the environment, so the process must have no other thread.
pub unsafe fn set_nccl_variables() {
    // SAFETY: passed on to the caller.
    nccl_variables().for_each(|(name, value)| unsafe { std::env::set_var(name, value) });
}

/// The stack that Rust gives a thread by default.
const THREAD_STACK_BYTES: u64 = 2 << 20;

/// A set of ranks that is about to start.
#[derive(Clone, Debug)]
pub struct Job {
    pub backend: Backend,
    pub world: usize,
    /// Bounds every wait for another rank.
    pub timeout: Duration,
    /// Where ranks are processes, each is this executable again, with these arguments.
    pub arguments: Vec<OsString>,
    /// The value that the counters in peer memory start at. Tests start them just before they wrap.
    pub initial_counter: u32,
    /// What rank processes compare at start, by name.
    pub settings: BTreeMap<String, String>,
    /// Whether processes may use each other's memory.
    pub peer_memory: bool,
    /// Whether each rank process writes the log of NCCL's start to a file, which [`nccl::LOG_FILE`] names there.
    ///
    /// [`nccl::LOG_FILE`]: crate::cuda::nccl::LOG_FILE
    pub keeps_nccl_log: bool,
    /// Whether a process that starts ranks returns the first one's own error, and not only its exit status. The
    /// command leaves it off, since its ranks print their errors.
    pub forwards_errors: bool,
    /// Whether any GPU has several rank processes, once they have met.
    pub shares_gpus: Arc<OnceLock<bool>>,
}

impl Job {
    /// A job whose rank processes, if it has any, repeat this process's command line.
    pub fn new(backend: Backend, world: usize, timeout: Duration) -> Self {
        let arguments = std::env::args_os().skip(1).collect();
        Self {
            backend,
            world,
            timeout,
            arguments,
            initial_counter: 0,
            settings: BTreeMap::new(),
            peer_memory: true,
            keeps_nccl_log: false,
            forwards_errors: false,
            shares_gpus: Arc::default(),
        }
    }

    /// Adds a named setting, such as the size of the data, that must be equal on all ranks.
    pub fn agree_on(&mut self, name: &str, value: impl std::fmt::Display) {
        self.settings.insert(name.into(), value.to_string());
    }

    /// Whether this is the process that prints the job's first lines: the one that the user started, or a launcher's
    /// rank 0.
    pub fn is_origin(&self) -> bool {
        RankEnv::find().is_ok_and(|rank_env| {
            rank_env.is_none_or(|rank_env| rank_env.is_launched() && rank_env.rank == 0)
        })
    }

    /// Runs `body` on every rank. The process that holds rank 0 gets that rank's result, and any other `None`.
    pub fn run<T: Send>(&self, body: impl Fn(&dyn Rank) -> Result<T> + Sync) -> Result<Option<T>> {
        match self.backend {
            Backend::Cpu => self.run_on_cpus(|rank| body(rank)).map(Some),
            _ => self.run_on_gpus(|rank| body(rank)),
        }
    }

    /// [`Self::run`] with no GPU.
    pub fn run_on_cpus<T: Send>(&self, body: impl Fn(&CpuRank) -> Result<T> + Sync) -> Result<T> {
        self.on_threads(vec![(); self.world], |mailbox, ()| body(&CpuRank(mailbox)))
    }

    /// [`Self::run`] for a backend with a GPU.
    pub fn run_on_gpus<T: Send>(&self, body: impl Fn(&CudaRank) -> Result<T> + Sync) -> Result<Option<T>> {
        if let Backend::Processes { gpus, .. } = self.backend {
            return match RankEnv::find()? {
                Some(rank_env) => rank_process::run(self, &rank_env, gpus, body),
                None => processes::run(self, gpus).map(|()| None),
            };
        }
        let partitions = SmPartition::divide(&Gpu::open(0)?, self.world)?;
        let stopped = std::sync::Barrier::new(self.world);
        let on_thread = |mailbox: Mailbox, partition| {
            let rank = CudaRank::new(partition, Peers::Threads(mailbox.clone()), self.initial_counter);
            let result = mailbox.supervise(|| body(rank.as_ref().map_err(Clone::clone)?));
            // Whatever happened, a window outlives every kernel that may write to it.
            stopped.wait();
            result
        };
        self.on_threads(partitions, on_thread).map(Some)
    }

    /// Runs a thread for each rank, with its item. It reports the first failure that is not a cancellation.
    fn on_threads<I: Send, T: Send>(
        &self,
        items: Vec<I>,
        body: impl Fn(Mailbox, I) -> Result<T> + Sync,
    ) -> Result<T> {
        let too_many = |cause: &dyn std::fmt::Display| {
            error!(Unavailable, "this host's limits do not allow {} threads, one a rank: {cause}", self.world)
        };
        // A thread that starts just as the address space runs out aborts the process, so check the limit first.
        if self.world as u64 * THREAD_STACK_BYTES > placement::address_space() {
            return Err(too_many(&"their stacks need more than `ulimit -v` allows"));
        }
        // No rank begins unless all of them can.
        let all_started = OnceLock::new();
        let results = std::thread::scope(|scope| {
            let start = |(mailbox, item): (Mailbox, I)| {
                let body = &body;
                let all_started = &all_started;
                std::thread::Builder::new().spawn_scoped(scope, move || match all_started.wait() {
                    true => mailbox.supervise(|| body(mailbox.clone(), item)),
                    false => Err(error!(Cancelled, "another rank did not start")),
                })
            };
            let threads: std::io::Result<Vec<_>> =
                Mailbox::for_world(self.world, self.timeout).into_iter().zip(items).map(start).collect();
            all_started.get_or_init(|| threads.is_ok());
            let join = |thread: ScopedJoinHandle<_>| {
                thread.join().unwrap_or_else(|_| Err(error!(Failed, "it panicked")))
            };
            threads.map(|threads| Vec::from_iter(threads.into_iter().map(join)))
        });
        let results: Vec<Result<T>> = results.map_err(|cause| too_many(&cause))?;
        let failures =
            results.iter().enumerate().filter_map(|(rank, result)| Some((rank, result.as_ref().err()?)));
        match failures.min_by_key(|(_, error)| error.kind() == ErrorKind::Cancelled) {
            Some((rank, error)) => Err(error.clone().within(format_args!("rank {rank}"))),
            None => results.into_iter().next().unwrap_or_else(|| Err(error!(Input, "there are no ranks"))),
        }
    }
}
