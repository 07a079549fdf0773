//! Where ranks run and how they communicate, from what was asked for and what the machine has.

use crate::Result;
use crate::cuda::driver::{Properties, gpu_count};
use crate::cuda::nccl;
use crate::error::require;

/// What `--device` asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Device {
    /// The GPU if there is one
    #[default]
    Auto,
    Cpu,
    Cuda,
}

/// How ranks communicate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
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
pub enum Venue {
    /// Threads, with no GPU.
    Cpu,
    /// Threads, each on its share of the first GPU, over peer memory.
    SharedGpu,
    /// Processes, dealt round the GPUs.
    Processes { gpus: usize, over_nccl: bool },
}

impl Venue {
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

/// A venue, and the reason for it.
#[derive(Clone, Debug)]
pub struct Placement {
    pub venue: Venue,
    pub world: usize,
    /// `cpu`, or the GPU's name.
    pub device: String,
    /// One line that says what was chosen and why.
    pub description: String,
    gpu_bytes: u64,
}

impl Placement {
    /// Never falls back: what is asked for and absent is an error.
    pub fn choose(device: Device, transport: Transport, world: usize) -> Result<Self> {
        let on_cpu = |reason: &dyn std::fmt::Display| {
            let description = format!("{world} threads on the CPU ({reason})");
            Ok(Self { venue: Venue::Cpu, world, device: "cpu".into(), description, gpu_bytes: 0 })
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
        let (venue, description) = match (transport, gpus >= world && world > 1) {
            (Transport::Peer, true) => (
                Venue::Processes { gpus, over_nccl: false },
                format!("{world} processes, each on its own {name}, over peer memory (as asked)"),
            ),
            (_, true) => {
                let description =
                    format!("{world} processes, each on its own {name}, over NCCL {}", nccl::version()?);
                (Venue::Processes { gpus, over_nccl: true }, description)
            }
            (Transport::Nccl, false) => {
                let how =
                    format!("over NCCL {} (as asked; the times mean nothing)", nccl.unwrap_or_default());
                (
                    Venue::Processes { gpus, over_nccl: true },
                    format!("{world} processes taking turns on {gpus} x {name}, {how}"),
                )
            }
            _ => (
                Venue::SharedGpu,
                format!(
                    "{world} threads sharing one {name}, over peer memory ({gpus} GPU for {world} ranks)"
                ),
            ),
        };
        Ok(Self { venue, world, device: gpu.name, description, gpu_bytes: gpu.memory_bytes })
    }

    /// False where processes take turns on a GPU.
    pub fn times_are_meaningful(&self) -> bool {
        !matches!(self.venue, Venue::Processes { gpus, .. } if gpus < self.world)
    }

    /// Refuses a run whose ranks' arenas, beside `host_bytes` in each process, cannot fit.
    pub fn check_memory(&self, arenas: &[u64], host_bytes: u64) -> Result<()> {
        let gib = |bytes: u64| bytes as f64 / f64::from(1 << 30);
        let on_one =
            |gpus: usize| (0..gpus).map(|gpu| arenas.iter().skip(gpu).step_by(gpus).sum()).max().unwrap_or(0);
        let (on_gpu, on_host): (u64, u64) = match self.venue {
            Venue::Cpu => (0, host_bytes + on_one(1)),
            Venue::SharedGpu => (on_one(1), host_bytes),
            Venue::Processes { gpus, .. } => (on_one(gpus), host_bytes * self.world as u64),
        };
        let (needed, there) = (gib(on_gpu), gib(self.gpu_bytes));
        require!(
            needed <= there,
            "these sizes do not fit in memory: they need {needed:.1} GiB, and the {} has {there:.1}",
            self.device
        );

        let mut system = sysinfo::System::new();
        system.refresh_memory();
        let limit =
            system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
        let (needed, there) = (gib(on_host), gib(system.available_memory().min(limit)));
        require!(
            needed <= there,
            "these sizes do not fit in memory: they need {needed:.1} GiB, and the host has {there:.1} free"
        );
        Ok(())
    }
}
