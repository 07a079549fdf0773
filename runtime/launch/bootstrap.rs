//! A rank that is a process: it finds its host's other ranks, joins NCCL, and compares itself with all of them.

use super::member::{Member, Roster};
use super::rank_env::ADDRESS;
use super::{Job, RankEnv, Watchdog, local_rendezvous, note};
use crate::Result;
use crate::backend::Rank;
use crate::cuda::driver::{gpu_count, peer_access, uuid};
use crate::cuda::nccl::{self, Communicator};
use crate::cuda::{CudaRank, Gpu, Peers, SmPartition};
use crate::error::{error, require};
use std::net::TcpListener;

/// Runs `body` as this process's rank. An error ends the process.
pub(super) fn run<T>(
    job: &Job,
    rank_env: &RankEnv,
    gpus: usize,
    body: impl Fn(&CudaRank) -> Result<T>,
) -> Result<Option<T>> {
    require!(rank_env.world == job.world, "{rank_env}, and this run has {} ranks", job.world);
    let watchdog = Watchdog::start(rank_env.rank, job.timeout);
    let (me, partition, world) = join(job, rank_env, rank_env.local_rank % gpus, &watchdog)
        .unwrap_or_else(|error| watchdog.exit(&error));
    let peers = Peers::Processes {
        rank: rank_env.rank,
        size: rank_env.world,
        world,
        watchdog: watchdog.clone(),
        over_nccl: job.backend.over_nccl(),
    };
    let this = CudaRank::new(partition, peers, job.timeout, job.first_count)
        .unwrap_or_else(|error| watchdog.exit(&error));
    let result = compare(job, rank_env, &this, me).and_then(|()| body(&this));
    let result = result.unwrap_or_else(|error| watchdog.exit(&error));
    this.finish().unwrap_or_else(|error| watchdog.exit(&error));
    Ok((rank_env.rank == 0).then_some(result))
}

fn join(
    job: &Job,
    rank_env: &RankEnv,
    ordinal: usize,
    watchdog: &Watchdog,
) -> Result<(Member, SmPartition, Communicator)> {
    let address = rank_env.address.clone().transpose()?;
    let me = introduce(job, rank_env, ordinal)?;
    let neighbours = local_rendezvous::call(rank_env, &me, job.timeout)?;
    neighbours.compare()?;
    watchdog.knows(neighbours.0.iter().map(|member| (member.rank, member.process)));
    if let Some(advice) = neighbours.out_of_reach(rank_env).filter(|_| job.peer_memory) {
        require!(job.backend.over_nccl(), "{advice}");
        if neighbours.0[0].rank == rank_env.rank {
            note(advice);
        }
    }

    let address = address.or(neighbours.0[0].port.map(|port| format!("127.0.0.1:{port}")));
    let address = address.ok_or_else(|| error!(Input, "{ADDRESS} must be set for all ranks or for none"))?;
    configure(job, rank_env, &neighbours, &me, &address);
    let partition = watchdog.guard("opening the GPU", || SmPartition::whole(&Gpu::open(ordinal)?))?;
    let what = format!("meeting the other ranks at {address}");
    let world = watchdog.guard(&what, || Communicator::join(rank_env.rank, rank_env.world));
    Ok((me, partition, world.map_err(|error| error.within(what))?))
}

fn introduce(job: &Job, rank_env: &RankEnv, ordinal: usize) -> Result<Member> {
    let mut settings = job.settings.clone();
    settings.insert("Warpweave's version".into(), env!("CARGO_PKG_VERSION").into());
    settings.insert("NCCL's version".into(), nccl::version()?);
    settings.insert("the number of ranks".into(), rank_env.world.to_string());
    let free_port = || {
        let bound = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr());
        bound.map(|address| address.port()).map_err(|cause| error!(Failed, "no port is free: {cause}"))
    };
    let sees = (0..gpu_count()?).map(|other| Ok((uuid(other)?, peer_access(ordinal, other)?)));
    Ok(Member {
        rank: rank_env.rank,
        host: sysinfo::System::host_name().unwrap_or_default(),
        boot: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
        process: std::process::id(),
        gpu: uuid(ordinal)?,
        sees: sees.collect::<Result<_>>()?,
        port: (rank_env.rank == 0 && rank_env.address.is_none()).then(free_port).transpose()?,
        settings,
    })
}

/// Sets what NCCL reads when it starts.
fn configure(job: &Job, rank_env: &RankEnv, neighbours: &Roster, me: &Member, address: &str) {
    let unless_set = |name, value: &str| {
        if std::env::var_os(name).is_none() {
            nccl::configure(name, value);
        }
    };
    nccl::configure(ADDRESS, address);
    // NCCL's nth try at rank 0's address waits n tenths of a second, and by default it gives up after a minute.
    let tries = (20.0 * job.timeout.as_secs_f64()).sqrt() as u64 + 1;
    unless_set("NCCL_SOCKET_RETRY_CNT", &tries.max(34).to_string());
    if neighbours.shares_gpus() {
        // NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        nccl::configure("NCCL_HOSTID", &format!("{}-rank-{}", me.host, me.rank));
        if rank_env.address.is_none() {
            nccl::configure("NCCL_SOCKET_IFNAME", "lo");
            nccl::configure("NCCL_IB_DISABLE", "1");
        }
    }
}

/// Compares all hosts' ranks, and tells this one whose memory it reaches.
fn compare(job: &Job, rank_env: &RankEnv, rank: &CudaRank, mut me: Member) -> Result<()> {
    let main_loop = if rank.launcher.runs_wgmma() { "wgmma" } else { "mma" };
    me.settings.insert("the GEMM (see WARPWEAVE_GEMM)".into(), main_loop.into());
    let read = |json: &Vec<u8>| {
        serde_json::from_slice(json).map_err(|_| error!(Input, "the ranks differ in Warpweave's version"))
    };
    let all = Roster(rank.all_gather_bytes(me.to_json()?)?.iter().map(read).collect::<Result<_>>()?);
    all.compare()?;

    let reached = all.0.iter().map(|other| me.reaches(other)).collect();
    rank.allow_peer_memory(job.peer_memory.then_some(reached), all.gpus() > 1);
    let _ = job.shares_gpus.set(all.shares_gpus());
    if rank_env.is_launched() && rank_env.rank == 0 {
        let turns = if all.shares_gpus() { ": they take turns, so the times mean nothing" } else { "" };
        note(format_args!(
            "{} ranks met, on {} GPU(s) in {} host(s){turns}",
            rank_env.world,
            all.gpus(),
            all.hosts()
        ));
    }
    Ok(())
}
