//! Which rank this process is, from the variables of the launcher that started it.

use super::slurm;
use crate::Result;
use crate::cuda::nccl;
use crate::error::{error, require};
use std::fmt;
use std::net::IpAddr;

pub(super) const RANK: &str = "WARPWEAVE_RANK";
pub(super) const WORLD_SIZE: &str = "WARPWEAVE_WORLD_SIZE";
pub(super) const PARENT: &str = "WARPWEAVE_PARENT";
/// Marks the child process in which a launcher's rank has restarted itself. It holds that rank's `host_key`.
pub(super) const RESTARTED: &str = "WARPWEAVE_RESTARTED";

/// Derived ports lie below Linux's ephemeral range, and below torchrun's default.
const FIRST_PORT: u64 = 10_000;
const PORTS: u64 = 19_000;

/// The names of the variables for the rank and for the number of ranks.
const TORCHRUN: [&str; 2] = ["RANK", "WORLD_SIZE"];
const OPEN_MPI: [&str; 2] = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"];
const MPICH: [&str; 2] = ["PMI_RANK", "PMI_SIZE"];

/// What started a rank's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LauncherKind {
    /// This executable.
    Runtime,
    Torchrun,
    OpenMpi,
    Mpich,
    Srun,
}

impl fmt::Display for LauncherKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Runtime => "runtime",
            Self::Torchrun => "torchrun",
            Self::OpenMpi | Self::Mpich => "mpirun",
            Self::Srun => "srun",
        })
    }
}

/// A process's place in a job of several.
#[derive(Clone, Debug)]
pub struct RankEnv {
    pub launcher: LauncherKind,
    pub rank: usize,
    pub world: usize,
    /// Its number among its host's ranks.
    pub local_rank: usize,
    /// How many ranks its host has.
    pub local_size: usize,
    /// The same on all ranks of the job. It tells the job apart from others that use the same address.
    pub job_id: String,
    /// The same on the job's ranks of one host, and different for any other job there.
    pub host_key: String,
    /// Whether this is a child in which the launcher's process restarted itself, to set NCCL's variables.
    pub restarted: bool,
    /// Whether the user has set `NCCL_COMM_ID`. It is then the address, and NCCL does the rendezvous itself.
    pub has_nccl_comm_id: bool,
    /// `host:port` on rank 0's host, or why it is not known. `None` where all ranks are on this host, so that
    /// rank 0 can pick a free port.
    pub address: Option<Result<String>>,
}

/// Looks up an environment variable.
struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn text(&self, name: &str) -> Option<String> {
        self.0(name).filter(|text| !text.is_empty())
    }

    fn has(&self, names: [&str; 2]) -> bool {
        names.iter().all(|name| self.text(name).is_some())
    }

    fn number(&self, name: &str) -> Result<Option<usize>> {
        let parse = |text: String| {
            let number = text.trim().parse::<u32>().map(|number| number as usize);
            number.map_err(|_| error!(Input, "{name} is {text:?}, which is not a whole number in range"))
        };
        self.text(name).map(parse).transpose()
    }

    /// A rank of a job on one host, from the names of the variables for its rank and for the world's size.
    fn rank_env(
        &self,
        launcher: LauncherKind,
        [rank_name, world_name]: [&str; 2],
        job_id: String,
    ) -> Result<RankEnv> {
        let rank = self.number(rank_name)?.unwrap_or(0);
        let world = self.number(world_name)?.unwrap_or(0);
        require!(rank < world, "{rank_name} is {rank}, which is no rank of {world_name}={world}");
        Ok(RankEnv {
            launcher,
            rank,
            world,
            local_rank: rank,
            local_size: world,
            host_key: job_id.clone(),
            job_id,
            restarted: false,
            has_nccl_comm_id: false,
            address: None,
        })
    }

    fn master_port(&self) -> Result<Option<u64>> {
        let port = self.number("MASTER_PORT")?.map(|port| port as u64);
        require!(port.is_none_or(|port| (1..65536).contains(&port)), "MASTER_PORT is not from 1 to 65535");
        Ok(port)
    }

    fn torchrun(&self) -> Result<RankEnv> {
        let host = self.text("MASTER_ADDR");
        let master_port = self.master_port()?.unwrap_or(29_500);
        // Hosts may spell MASTER_ADDR differently, so it is no part of the job's id.
        let job_id = format!("{master_port} {}", self.text("TORCHELASTIC_RUN_ID").unwrap_or_default());
        let mut rank_env = self.rank_env(LauncherKind::Torchrun, TORCHRUN, job_id)?;
        rank_env.host_key = format!("{}:{master_port}", host.as_deref().unwrap_or_default());
        if host.as_deref().is_some_and(is_loopback) {
            return Ok(rank_env);
        }
        rank_env.host_key += &format!(" {}", self.text("GROUP_RANK").unwrap_or_default());
        rank_env.local_rank = self.number("LOCAL_RANK")?.unwrap_or(rank_env.rank);
        rank_env.local_size = self.number("LOCAL_WORLD_SIZE")?.unwrap_or(1);
        // torchrun itself listens on MASTER_PORT. The offset is no multiple of the range, so this is another port.
        let port = FIRST_PORT + (master_port + 1000) % PORTS;
        let unknown = || error!(Input, "MASTER_ADDR is not set: it must name rank 0's host");
        Ok(rank_env.with_address(host.map(|host| address(&host, port)).ok_or_else(unknown)))
    }

    fn mpirun(
        &self,
        launcher: LauncherKind,
        names: [&str; 2],
        [local_rank, local_size]: [&str; 2],
    ) -> Result<RankEnv> {
        let id = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"].iter().find_map(|name| self.text(name));
        let mut rank_env = self.rank_env(launcher, names, id.clone().unwrap_or_default())?;
        rank_env.host_key = id.unwrap_or_else(|| self.mpich_proxy().to_string());
        rank_env.local_rank = self.number(local_rank)?.unwrap_or(rank_env.rank);
        rank_env.local_size = self.number(local_size)?.unwrap_or(rank_env.world);
        let port = self.master_port()?.unwrap_or(FIRST_PORT + stable_hash(&rank_env.job_id) % PORTS);
        let flag = if launcher == LauncherKind::Mpich { "-genv MASTER_ADDR " } else { "-x MASTER_ADDR=" };
        let unknown =
            || error!(Input, "mpirun does not say which host rank 0 is on: use `mpirun {flag}THAT_HOST …`");
        Ok(rank_env
            .with_address(self.text("MASTER_ADDR").map(|host| address(&host, port)).ok_or_else(unknown)))
    }

    /// The pid of MPICH's proxy, which starts all of a job's ranks on a host. MPICH sets no job id, so this stands for
    /// one. The proxy made the socket in `PMI_FD`, so it is found even where a script or a profiler is the rank's
    /// parent.
    fn mpich_proxy(&self) -> u32 {
        let maker = |socket: i32| {
            let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
            let mut bytes = size_of_val(&peer) as libc::socklen_t;
            // SAFETY: it only fills in the locals, and fails on anything but a socket.
            unsafe {
                libc::getsockopt(
                    socket,
                    libc::SOL_SOCKET,
                    libc::SO_PEERCRED,
                    (&raw mut peer).cast(),
                    &raw mut bytes,
                )
            };
            (peer.pid > 0).then_some(peer.pid as u32)
        };
        let socket = self.text("PMI_FD").and_then(|text| text.parse().ok());
        socket.and_then(maker).unwrap_or_else(std::os::unix::process::parent_id)
    }

    /// Whether `RANK` and `WORLD_SIZE` only repeat a Slurm step's, as in a Pyxis container of PyTorch or after a wrapper
    /// script. Then only Slurm says how many ranks this host has.
    fn repeats_slurm_step(&self) -> bool {
        let equal = |copy, original| self.text(copy).is_some() && self.text(copy) == self.text(original);
        self.slurm_step().is_some()
            && equal("RANK", "SLURM_PROCID")
            && (equal("WORLD_SIZE", "SLURM_STEP_NUM_TASKS") || equal("WORLD_SIZE", "SLURM_NTASKS"))
            && self.text("LOCAL_WORLD_SIZE").is_none()
            && !self.text("MASTER_ADDR").is_some_and(|host| is_loopback(&host))
    }

    /// Whether this is a command typed into the shell of `srun --pty bash`, which has task 0's variables. The tasks of
    /// an `srun` in that shell inherit `SLURM_PTY_PORT` too, but have no terminal.
    fn is_in_slurm_shell(&self) -> bool {
        self.text("SLURM_PTY_PORT").is_some() && slurm::is_job_of_a_shell()
    }

    fn srun(&self, step: usize) -> Result<RankEnv> {
        let size =
            if self.text("SLURM_STEP_NUM_TASKS").is_some() { "SLURM_STEP_NUM_TASKS" } else { "SLURM_NTASKS" };
        let id = self.number("SLURM_JOB_ID")?.unwrap_or(0);
        let mut rank_env =
            self.rank_env(LauncherKind::Srun, ["SLURM_PROCID", size], format!("{id}.{step}"))?;
        if rank_env.world == 1 {
            return Ok(rank_env);
        }
        let read = |name: &str| self.text(name).ok_or_else(|| error!(Input, "srun has not set {name}"));
        let unreadable = |name: &str| {
            error!(Input, "{name} is {:?}, which cannot be read", self.text(name).unwrap_or_default())
        };

        const TASKS: &str = "SLURM_STEP_TASKS_PER_NODE";
        let node = self.number("SLURM_NODEID")?.unwrap_or(0);
        rank_env.host_key += &format!(" {node}");
        rank_env.local_size = slurm::tasks_on(&read(TASKS)?, node).ok_or_else(|| unreadable(TASKS))?;
        rank_env.local_rank = self.number("SLURM_LOCALID")?.unwrap_or(rank_env.rank);

        if self.repeats_slurm_step()
            && let Some(Ok(address)) = self.torchrun()?.address
        {
            return Ok(rank_env.with_address(Ok(address)));
        }
        const NODES: &str = "SLURM_STEP_NODELIST";
        let host = read(NODES).and_then(|list| slurm::first_host(&list).ok_or_else(|| unreadable(NODES)));
        // Neighbouring jobs, and the steps of one job, get different ports.
        let port = FIRST_PORT + (id as u64 * 101 + step as u64) % PORTS;
        Ok(rank_env.with_address(host.map(|host| address(&host, port))))
    }

    /// The number of the step, if this is one that srun started. A batch script and `salloc`'s shell have none, or
    /// one of Slurm's reserved numbers.
    fn slurm_step(&self) -> Option<usize> {
        let step: u32 = self.text("SLURM_STEP_ID").or_else(|| self.text("SLURM_STEPID"))?.parse().ok()?;
        (step < 0xffff_fff0 && self.text("SLURM_PROCID").is_some()).then_some(step as usize)
    }
}

impl RankEnv {
    /// This process's place in its job, if it is one rank of several.
    pub fn find() -> Result<Option<Self>> {
        Self::from_variables(&|name| std::env::var_os(name).map(|text| text.to_string_lossy().into()))
    }

    /// Takes every value from one launcher, the innermost: ours, torchrun, mpirun, then a Slurm step. If an outside
    /// launcher started only one process, the result is `None`, and that process starts the ranks itself.
    pub fn from_variables(variable: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let variables = Variables(variable);
        let mut rank_env = if variables.text(RANK).is_some() {
            let job_id = variables.text(PARENT).unwrap_or_default();
            return variables.rank_env(LauncherKind::Runtime, [RANK, WORLD_SIZE], job_id).map(Some);
        } else if variables.has(TORCHRUN) && !variables.repeats_slurm_step() {
            variables.torchrun()?
        } else if variables.has(OPEN_MPI) {
            variables.mpirun(
                LauncherKind::OpenMpi,
                OPEN_MPI,
                ["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
            )?
        } else if variables.has(MPICH) && variables.text("MPI_LOCALRANKID").is_some() {
            variables.mpirun(LauncherKind::Mpich, MPICH, ["MPI_LOCALRANKID", "MPI_LOCALNRANKS"])?
        } else if let Some(step) = variables.slurm_step().filter(|_| !variables.is_in_slurm_shell()) {
            variables.srun(step)?
        } else {
            return Ok(None);
        };
        let Self { launcher, world, local_size, .. } = rank_env;
        require!(
            (1..=world).contains(&local_size),
            "{launcher} puts {local_size} of {world} ranks on this host"
        );
        if let Some(address) = variables.text(nccl::COMM_ID) {
            if address.rsplit_once(':').is_some_and(|(host, _)| is_loopback(host)) && local_size < world {
                rank_env.local_rank = rank_env.rank;
                rank_env.local_size = world;
            }
            rank_env.host_key += &address;
            rank_env.address = Some(Ok(address));
            rank_env.has_nccl_comm_id = true;
        }
        if let Some(host_key) = variables.text(RESTARTED) {
            rank_env.host_key = host_key;
            rank_env.restarted = true;
        }
        Ok((world > 1).then_some(rank_env))
    }

    /// Sets the address, but only if some ranks are on other hosts.
    fn with_address(self, address: Result<String>) -> Self {
        Self { address: (self.local_size < self.world).then_some(address), ..self }
    }

    /// Whether the job's launcher is torchrun, mpirun or srun, and not this executable.
    pub fn has_outside_launcher(&self) -> bool {
        self.launcher != LauncherKind::Runtime
    }

    /// Whether torchrun, mpirun or srun started this process directly, so that it is not a restarted child.
    pub fn is_launched(&self) -> bool {
        self.has_outside_launcher() && !self.restarted
    }

    /// A way to start the job in which each of a host's ranks sees all of its GPUs.
    pub fn launch_line(&self) -> String {
        let each = self.local_size;
        let world = self.world;
        match self.launcher {
            LauncherKind::Srun => {
                format!("srun --ntasks-per-node={each} --gpus-per-node={each} --gpu-bind=none runtime …")
            }
            LauncherKind::OpenMpi => {
                format!("env -u CUDA_VISIBLE_DEVICES mpirun -np {world} -N {each} runtime …")
            }
            LauncherKind::Mpich => {
                format!("env -u CUDA_VISIBLE_DEVICES mpirun -np {world} -ppn {each} runtime …")
            }
            _ => {
                format!("env -u CUDA_VISIBLE_DEVICES torchrun --no-python --nproc-per-node {each} runtime …")
            }
        }
    }
}

impl fmt::Display for RankEnv {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} started this process as rank {} of {}", self.launcher, self.rank, self.world)
    }
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn address(host: &str, port: u64) -> String {
    if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

/// Lists ranks for a message, and only counts those after the first few.
pub(super) fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    let mut ranks = ranks.into_iter();
    let named = Vec::from_iter(ranks.by_ref().take(16).map(|rank| format!("rank {rank}"))).join(", ");
    match ranks.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// A hash that every build computes alike, so that ranks of different versions meet and can say so.
pub(super) fn stable_hash(text: &str) -> u64 {
    text.bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
