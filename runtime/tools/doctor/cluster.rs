//! Ranks that are processes: NCCL's network and speed, the limit on locked memory, and peer memory against NCCL.

use super::{Finding, State, smoke_test};
use crate::Result;
use crate::backend::Rank;
use crate::cuda::topology::host_name;
use crate::cuda::{CudaRank, nccl};
use crate::error::error;
use crate::launch::{Job, RankEnv};
use crate::program::{Axis, Builder, DType, Mesh, Operation};
use crate::tools::statistics::quantile;
use gpu_kernels::peer::MAX_MEMBERS;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// What one rank found on its host.
#[derive(Serialize, Deserialize)]
struct HostReport {
    name: String,
    ranks: usize,
    /// As NCCL's log names it.
    network: Option<String>,
    /// `None` if there is no limit.
    locked_bytes: Option<u64>,
}

/// Whether some ranks take turns on a GPU.
#[derive(Clone, Copy, PartialEq, Eq)]
enum GpuUse {
    OneRankEach,
    Shared,
}

/// Runs the checks on every rank of a job over NCCL. The process that holds rank 0 calls `report`.
pub fn over_nccl(job: &Job, report: &(dyn Fn(Finding) + Sync)) -> Result<()> {
    let rank_env = RankEnv::find()?;
    // NCCL says which network it chose only in its log.
    let job = &Job { keeps_nccl_log: true, ..job.clone() };
    let body = |rank: &CudaRank| {
        let say = |finding| {
            if rank.rank() == 0 {
                report(finding)
            }
        };
        smoke_test::run(rank, job.world)?;
        say(State::Ok.of("NCCL", format_args!("{} processes: {}", job.world, smoke_test::PASSED)));

        let log = std::fs::read(std::env::var_os(nccl::LOG_FILE).unwrap_or_default());
        let log = log.map_err(|cause| error!(Failed, "NCCL's log cannot be read: {cause}"))?;
        let hosts = (rank as &dyn Rank).all_gather_value(&HostReport {
            name: host_name(),
            ranks: rank_env.as_ref().map_or(job.world, |rank_env| rank_env.local_size),
            network: network_in(&String::from_utf8_lossy(&log)),
            locked_bytes: locked_bytes(),
        })?;
        let gpus = if job.shares_gpus.get() == Some(&true) { GpuUse::Shared } else { GpuUse::OneRankEach };
        say(network(&hosts, gpus));
        say(memlock(&hosts));
        say(bandwidth(rank, job.world, gpus)?);
        say(peer_memory(rank, job, &hosts)?);
        Ok(())
    };
    job.run_on_gpus(body).map(drop)
}

fn network_in(log: &str) -> Option<String> {
    log.lines().find_map(|line| Some(line.split_once("Using network ")?.1.trim().into()))
}

fn locked_bytes() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: it writes the local.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &raw mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

fn spans_hosts(ranks: &[HostReport]) -> bool {
    ranks[0].ranks < ranks.len()
}

fn network(ranks: &[HostReport], gpus: GpuUse) -> Finding {
    const TOPIC: &str = "network";
    let Some(names) = ranks.iter().map(|host| host.network.as_deref()).collect::<Option<BTreeSet<_>>>()
    else {
        return State::Warning
            .of(TOPIC, "NCCL's log does not name it: run a job with NCCL_DEBUG=INFO to see");
    };
    let names = Vec::from_iter(names).join(" and ");
    match ranks.iter().find(|host| host.network.as_deref() == Some("Socket")) {
        _ if gpus == GpuUse::Shared && !spans_hosts(ranks) => State::Ok.of(TOPIC, format_args!("{names}, since ranks share a GPU")),
        _ if !spans_hosts(ranks) => State::Ok.of(TOPIC, format_args!("{names}, which ranks on one host do not need")),
        None => State::Ok.of(TOPIC, names),
        Some(HostReport { name, .. }) => State::Warning.of(
            TOPIC,
            format_args!(
                "{names}: NCCL uses TCP on {name}. If it has InfiniBand, RoCE or EFA, check `ibv_devinfo`, \
                 NCCL_IB_DISABLE, NCCL_IB_HCA, NCCL's network plugin, and that a container has /dev/infiniband"
            ),
        ),
    }
}

fn memlock(ranks: &[HostReport]) -> Finding {
    const TOPIC: &str = "memlock";
    match ranks.iter().filter_map(|host| Some((host.locked_bytes?, &host.name))).min() {
        None => State::Ok.of(TOPIC, "unlimited on every rank"),
        Some((bytes, host)) => (if spans_hosts(ranks) { State::Warning } else { State::Ok }).of(
            TOPIC,
            format_args!(
                "{} KiB on {host}. InfiniBand between hosts needs `ulimit -l unlimited`, and under Slurm \
                 `srun --propagate=NONE`",
                bytes >> 10
            ),
        ),
    }
}

/// The bus bandwidth of an all-reduce over the world, counted as nccl-tests counts it.
fn bandwidth(rank: &CudaRank, world: usize, gpus: GpuUse) -> Result<Finding> {
    let shared = gpus == GpuUse::Shared;
    let mib: u64 = if shared { 4 } else { 256 };
    let mut builder = Builder::new(Mesh::new(world, 1, 1), rank.rank(), 1);
    let data = builder.initialised(DType::F32, mib, 1 << 18, move || vec![0; (mib << 20) as usize]);
    builder.collective(Axis::World, Operation::AllReduce { input: data, out: data });
    let program = builder.finish();
    let mut times = Vec::new();
    rank.load(&program, &[])?.run(5, &mut |step| times.push(step.device_us))?;
    let us = quantile(&times, 0.5);
    let moved = (mib << 20) as f64 * 2.0 * (world - 1) as f64 / world as f64;
    let caveat = if shared { ". The ranks take turns on a GPU, so this says nothing of a link" } else { "" };
    let text = format!("{:.2} GB/s on the bus, in an all-reduce of {mib} MiB{caveat}", moved / us / 1e3);
    Ok(State::Ok.of("bandwidth", text))
}

/// Checks each host's ranks as one group, or as few groups as peer memory allows.
fn peer_memory(rank: &CudaRank, job: &Job, ranks: &[HostReport]) -> Result<Finding> {
    const TOPIC: &str = "peer memory";
    if !job.peer_memory {
        return Ok(State::Ok.of(TOPIC, "turned off, so fused operations use NCCL"));
    }
    let divides = |size: &usize| {
        job.world.is_multiple_of(*size) && ranks.iter().all(|host| host.ranks.is_multiple_of(*size))
    };
    let Some(tp) = (2..=MAX_MEMBERS).rev().find(divides) else {
        return Ok(
            State::Ok.of(TOPIC, "not checked, since the hosts' ranks form no equal groups of two or more")
        );
    };
    rank.always_check_peer_memory();
    Ok(if rank.uses_peer_memory(Mesh::new(tp, 1, job.world / tp).group(Axis::Tp, rank.rank()))? {
        let what =
            if rank.launcher.runs_wgmma() { "collectives and fused operations" } else { "collectives" };
        State::Ok.of(TOPIC, format_args!("groups of {tp} processes: the {what} give NCCL's results"))
    } else {
        let text =
            format!("not every {tp} consecutive ranks reach each other's GPUs, so they fuse over NCCL");
        State::Warning.of(TOPIC, text)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_hosts(networks: [&str; 2], locked_bytes: Option<u64>) -> Vec<HostReport> {
        let host = |index: usize| HostReport {
            name: format!("gpu{index}"),
            ranks: 1,
            network: network_in(&format!("h:1:1 [0] NCCL INFO Using network {}\n", networks[index])),
            locked_bytes: locked_bytes.filter(|_| index == 1),
        };
        vec![host(0), host(1)]
    }

    #[test]
    fn a_fall_to_tcp_or_a_low_limit_on_one_host_is_named() {
        let good = two_hosts(["IB", "IB"], None);
        let bad = two_hosts(["IB", "Socket"], Some(64 << 10));
        assert_eq!([network(&good, GpuUse::OneRankEach).state, memlock(&good).state], [State::Ok; 2]);
        for (finding, part) in
            [(network(&bad, GpuUse::OneRankEach), "TCP on gpu1"), (memlock(&bad), "64 KiB on gpu1")]
        {
            assert!(finding.state == State::Warning && finding.text.contains(part), "{finding}");
        }
    }
}
