//! Where ranks run and how they communicate, from what was asked for and what the machine has.

use super::{Job, RankEnv};
use crate::Result;
use crate::cuda::driver::{Properties, gpu_count};
use crate::cuda::nccl;
use crate::error::require;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// What `--device` asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "tools", derive(clap::ValueEnum))]
pub enum Device {
    /// The GPU if there is one
    #[default]
    Auto,
    Cpu,
    Cuda,
}

/// How ranks communicate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "tools", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Transport {
    /// NCCL where each rank has a GPU, and peer memory where they share one
    #[default]
    Auto,
    /// NCCL, between processes
    Nccl,
    /// Our own kernels over peer memory
    Peer,
}

/// What the ranks are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// Threads, with no GPU.
    Cpu,
    /// Threads, each on a partition of the first GPU's SMs, over peer memory.
    SharedGpu,
    /// Processes. A host's ranks are assigned round-robin to the `gpus` that they see.
    Processes { gpus: usize, over_nccl: bool },
}

impl Backend {
    /// Whether collectives go through NCCL.
    pub fn over_nccl(self) -> bool {
        matches!(self, Self::Processes { over_nccl: true, .. })
    }

    /// The transport's name in result files.
    pub fn transport(self) -> &'static str {
        match self {
            Self::Cpu => "threads",
            _ if self.over_nccl() => "nccl",
            _ => "peer",
        }
    }
}

/// A backend, and the reason for it.
#[derive(Clone, Debug)]
pub struct Placement {
    pub backend: Backend,
    pub world: usize,
    /// `cpu`, or the GPU's name.
    pub device: String,
    /// One line that says what was chosen and why.
    pub description: String,
    /// A GPU's memory, or 0 on the CPU.
    pub gpu_bytes: u64,
    /// This process's place in the job, if a launcher started it.
    rank_env: Option<RankEnv>,
    shares_gpus: Arc<OnceLock<bool>>,
}

impl Placement {
    /// Never falls back: what is asked for and absent is an error.
    pub fn choose(device: Device, transport: Transport, world: usize) -> Result<Self> {
        if let Some(rank_env) = RankEnv::find()?.filter(RankEnv::has_outside_launcher) {
            return Self::under_launcher(device, transport, world, rank_env);
        }
        let on_cpu = |reason: &dyn std::fmt::Display| {
            // A single rank still computes on all cores, so "1 thread" would mislead.
            let ranks = if world == 1 { String::new() } else { format!("{world} threads on ") };
            let description = format!("{ranks}the CPU ({reason})");
            Ok(Self::new(Backend::Cpu, world, None, description))
        };
        if device == Device::Cpu {
            require!(transport == Transport::Auto, "NCCL and peer memory need a GPU, and --device is cpu");
            return on_cpu(&"as asked");
        }
        let nccl = (transport == Transport::Nccl).then(nccl::version).transpose()?;
        let (gpus, gpu) = match gpu_count().and_then(|gpus| Ok((gpus, Properties::of(0)?))) {
            Ok(found) => found,
            Err(absent) if (device, transport) == (Device::Auto, Transport::Auto) => return on_cpu(&absent),
            Err(absent) => {
                return Err(absent.within("a GPU was asked for; install NVIDIA's driver or use --device cpu"));
            }
        };

        let name = &gpu.name;
        let (backend, description) = match (transport, gpus >= world && world > 1) {
            (Transport::Peer, true) => (
                Backend::Processes { gpus, over_nccl: false },
                format!("{world} processes, each on its own {name}, over peer memory (as asked)"),
            ),
            (_, true) => {
                let description =
                    format!("{world} processes, each on its own {name}, over NCCL {}", nccl::version()?);
                (Backend::Processes { gpus, over_nccl: true }, description)
            }
            (Transport::Nccl, false) => {
                let how =
                    format!("over NCCL {} (as asked; the times mean nothing)", nccl.unwrap_or_default());
                (
                    Backend::Processes { gpus, over_nccl: true },
                    format!("{world} processes taking turns on {gpus} x {name}, {how}"),
                )
            }
            _ if world == 1 => (Backend::SharedGpu, format!("one {name}")),
            _ => (
                Backend::SharedGpu,
                format!(
                    "{world} threads sharing one {name}, over peer memory ({gpus} GPU for {world} ranks)"
                ),
            ),
        };
        Ok(Self::new(backend, world, Some(gpu), description))
    }

    /// The launcher has made the ranks processes. Whether they share GPUs is known only once they have met.
    fn under_launcher(device: Device, transport: Transport, world: usize, rank_env: RankEnv) -> Result<Self> {
        const NEEDS: &str =
            "a launcher's ranks need GPUs and NCCL; without a launcher, ranks can be CPU threads";
        require!(
            rank_env.world == world,
            "{rank_env}, and this run has {world} ranks: the two must be equal"
        );
        require!(device != Device::Cpu, "{rank_env}, and --device is cpu: {NEEDS}");
        let explain = |absent: crate::Error| absent.within(format_args!("{rank_env}, and {NEEDS}"));
        let gpus = gpu_count().map_err(explain)?;
        let gpu = Properties::of(rank_env.local_rank % gpus).map_err(explain)?;
        let nccl = nccl::version().map_err(explain)?;
        let over_nccl = transport != Transport::Peer;
        let over = if over_nccl { format!("NCCL {nccl}") } else { "peer memory (as asked)".into() };
        let description =
            format!("{world} processes that {} started, on {}, over {over}", rank_env.launcher, gpu.name);
        let backend = Backend::Processes { gpus, over_nccl };
        Ok(Self { rank_env: Some(rank_env), ..Self::new(backend, world, Some(gpu), description) })
    }

    fn new(backend: Backend, world: usize, gpu: Option<Properties>, description: String) -> Self {
        let gpu_bytes = gpu.as_ref().map_or(0, |gpu| gpu.memory_bytes);
        let device = gpu.map_or("cpu".into(), |gpu| gpu.name);
        Self { backend, world, device, description, gpu_bytes, rank_env: None, shares_gpus: Arc::default() }
    }

    /// The job that runs here.
    pub fn job(&self, timeout: Duration) -> Job {
        Job { shares_gpus: self.shares_gpus.clone(), ..Job::new(self.backend, self.world, timeout) }
    }

    /// This process's place in the job, if torchrun, mpirun or srun started the ranks.
    pub fn launched(&self) -> Option<&RankEnv> {
        self.rank_env.as_ref()
    }

    /// How many ranks this host has.
    fn local_size(&self) -> usize {
        self.rank_env.as_ref().map_or(self.world, |rank_env| rank_env.local_size)
    }

    /// False where processes take turns on a GPU. Before the ranks' rendezvous, it is a guess from the number of GPUs
    /// that this process sees.
    pub fn times_are_meaningful(&self) -> bool {
        let seems_shared =
            matches!(self.backend, Backend::Processes { gpus, .. } if gpus < self.local_size());
        !self.shares_gpus.get().copied().unwrap_or(seems_shared)
    }

    /// Refuses a run whose ranks' arenas, beside `host_bytes` in each process, cannot fit.
    pub fn check_memory(&self, arenas: &[u64], host_bytes: u64) -> Result<()> {
        // A need is rounded up and a supply down, so that a refusal never prints two equal figures.
        let gib = |bytes: u64, round: fn(f64) -> f64| round(10.0 * bytes as f64 / f64::from(1 << 30)) / 10.0;
        let fullest_gpu =
            |gpus: usize| (0..gpus).map(|gpu| arenas.iter().skip(gpu).step_by(gpus).sum()).max().unwrap_or(0);
        let (on_gpu, on_host): (u64, u64) = match self.backend {
            Backend::Cpu => (0, host_bytes + fullest_gpu(1)),
            Backend::SharedGpu => (fullest_gpu(1), host_bytes),
            Backend::Processes { gpus, .. } => {
                // A launcher's ranks may each have a GPU that this process does not see.
                let gpus = if self.rank_env.is_some() { arenas.len() } else { gpus };
                (fullest_gpu(gpus), host_bytes * self.local_size() as u64)
            }
        };
        let needed = gib(on_gpu, f64::ceil);
        let available = gib(self.gpu_bytes, f64::floor);
        require!(
            on_gpu <= self.gpu_bytes,
            "these sizes do not fit in memory: they need {needed:.1} GiB, and the {} has {available:.1}",
            self.device
        );

        let mut system = sysinfo::System::new();
        system.refresh_memory();
        let limit =
            system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
        let cap = if self.backend == Backend::Cpu { address_space() } else { u64::MAX };
        let free_bytes = system.available_memory().min(limit).min(cap);
        let needed = gib(on_host, f64::ceil);
        let available = gib(free_bytes, f64::floor);
        require!(
            on_host <= free_bytes,
            "these sizes do not fit in memory: they need {needed:.1} GiB, and the host has {available:.1} free"
        );
        Ok(())
    }
}

/// The bytes that `ulimit -v` allows this process.
pub(super) fn address_space() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: u64::MAX, rlim_max: u64::MAX };
    // SAFETY: it only fills in the struct.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &raw mut limit) };
    limit.rlim_cur
}
