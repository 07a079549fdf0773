//! What a rank process does: it finds its host's other ranks, joins NCCL with rank 0's id, compares its settings with
//! all ranks', runs its body and shuts down.

use super::failure::FailureReporter;
use super::rendezvous::{IdServer, fetch_id};
use super::{Job, RankEnv, local_rendezvous, processes};
use crate::Result;
use crate::cuda::nccl::{self, NcclComm, UniqueId};
use crate::cuda::topology::{RankInfo, Topology};
use crate::cuda::{CudaRank, Gpu, NcclWorld, Peers, SmPartition, Watchdog};
use crate::error::{error, note, require};
use crate::program::{Axis, Mesh};
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// Runs `body` as this process's rank, on one of the `gpus` that it sees.
pub(super) fn run<T>(
    job: &Job,
    rank_env: &RankEnv,
    gpus: usize,
    body: impl Fn(&CudaRank) -> Result<T>,
) -> Result<Option<T>> {
    require!(rank_env.world == job.world, "{rank_env}, and this run has {} ranks", job.world);
    let reporter = Arc::new(FailureReporter::new(rank_env.rank));
    let report = |error| reporter.report(&error);
    let start = RankStart::find_neighbours(job, rank_env, rank_env.local_rank % gpus).map_err(report)?;

    // NCCL reads these settings only from the environment, which a running program cannot safely change. All ranks
    // of a host decide alike here.
    let needs_host_ids = start.neighbours.needs_nccl_host_ids();
    if rank_env.is_launched() && (needs_host_ids || job.keeps_nccl_log) {
        drop(start);
        return processes::restart(job, rank_env, needs_host_ids).map(|()| None);
    }

    reporter.watch(&start.neighbours);
    let me = start.me.clone();
    // A rank that fails or panics is never freed, since other ranks' kernels may still write to its memory.
    let rank = ManuallyDrop::new(start.join_nccl(reporter.clone()).map_err(report)?);
    let result = check_world(job, rank_env, &rank, me).and_then(|()| body(&rank));
    let result = result.map_err(|error| report(rank.abandon(error)))?;
    ManuallyDrop::into_inner(rank).finish().map_err(report)?;
    Ok((rank_env.rank == 0).then_some(result))
}

/// A rank that has met its host's other ranks, and has not yet opened its GPU.
struct RankStart<'a> {
    job: &'a Job,
    rank_env: &'a RankEnv,
    /// The ordinal of its GPU.
    ordinal: usize,
    me: RankInfo,
    /// This host's ranks, this one included.
    neighbours: Topology,
    /// Where rank 0 listens, as `host:port`.
    address: String,
    /// Present on rank 0, unless NCCL does its own rendezvous.
    server: Option<IdServer>,
}

impl<'a> RankStart<'a> {
    fn find_neighbours(job: &'a Job, rank_env: &'a RankEnv, ordinal: usize) -> Result<Self> {
        let address = rank_env.address.clone().transpose()?;
        let mut me = RankInfo::of_this_process(rank_env.rank, rank_env.world, ordinal)?;
        me.settings.extend(job.settings.clone());
        me.settings.insert("NCCL's version".into(), nccl::version()?);
        // On one host rank 0 takes a free port, which the others learn here.
        let server = (rank_env.rank == 0 && address.is_none()).then(|| IdServer::bind(None)).transpose()?;
        me.port = server.as_ref().map(|server| server.port);

        let neighbours = local_rendezvous::find_local_ranks(rank_env, &me, job.timeout)?;
        neighbours.check_agreement()?;
        let address = address.or(neighbours.0[0].port.map(|port| format!("127.0.0.1:{port}")));
        let address = address
            .ok_or_else(|| error!(Input, "{} must be set for all ranks or for none", nccl::COMM_ID))?;
        Ok(Self { job, rank_env, ordinal, me, neighbours, address, server })
    }

    fn join_nccl(mut self, reporter: Arc<FailureReporter>) -> Result<CudaRank> {
        let Self { job, rank_env, ordinal, .. } = self;
        self.check_peer_access()?;
        let watchdog = Watchdog::start(job.timeout, move |error| reporter.exit(error))?;
        let partition = watchdog.guard("opening the GPU", || SmPartition::whole(&Gpu::open(ordinal)?))?;

        let id = self.exchange_id(&watchdog)?;
        let what = format!("meeting the other ranks at {}", self.address);
        let sms = partition.sms_for_collectives();
        let comm = watchdog.guard(&what, || NcclComm::join(id, rank_env.rank, rank_env.world, sms));
        let comm = comm.map_err(|error| error.within(what))?;
        let group = Mesh::new(rank_env.world, 1, 1).group(Axis::World, rank_env.rank);
        // SAFETY: the rank owns both the partition and the world.
        let world = unsafe { NcclWorld::new(comm, group, watchdog, &partition) };
        let peers = Peers::Processes { world, over_nccl: job.backend.over_nccl() };
        CudaRank::new(partition, peers, job.initial_counter)
    }

    /// Gives all ranks the same NCCL id.
    fn exchange_id(&mut self, watchdog: &Watchdog) -> Result<UniqueId> {
        let Self { job, rank_env, .. } = *self;
        let new_id = || watchdog.guard("starting NCCL", UniqueId::new);
        if rank_env.has_nccl_comm_id {
            // NCCL then makes the same id from that address on every rank.
            return new_id();
        }
        if rank_env.rank != 0 {
            return fetch_id(rank_env, &self.address, job.timeout);
        }
        let server = self.server.take().map_or_else(|| IdServer::bind(Some(&self.address)), Ok)?;
        let id = new_id()?;
        server.serve(rank_env, &id, job.timeout).map(|()| id)
    }

    /// If this host's ranks cannot all reach each other's memory, says what to do about it. That is an error where
    /// they have no other transport, and otherwise a note.
    fn check_peer_access(&self) -> Result<()> {
        let pair = self.neighbours.first_unreachable_pair().filter(|_| self.job.peer_memory);
        let Some((from, to)) = pair else { return Ok(()) };
        let cause = match from.access_to(to) {
            None => format!(
                "it does not see that GPU. Let every rank see all of its host's GPUs: `{}`",
                self.rank_env.launch_line()
            ),
            Some(_) => {
                "there is no peer access between them (`nvidia-smi topo -p2p w` shows where there is). \
                        This works without it: `runtime … --transport nccl --no-peer-memory`"
                    .into()
            }
        };
        let advice =
            format!("on {}, rank {} cannot reach rank {}'s GPU: {cause}", from.host, from.rank, to.rank);
        require!(self.job.backend.over_nccl(), "{advice}");
        if self.neighbours.0[0].rank == self.rank_env.rank {
            note(advice);
        }
        Ok(())
    }
}

/// Compares the ranks of all hosts, and tells a launcher's user where they are.
fn check_world(job: &Job, rank_env: &RankEnv, rank: &CudaRank, me: RankInfo) -> Result<()> {
    let all = rank.discover_peers(me)?;
    if !job.peer_memory {
        rank.turn_off_peer_memory();
    }
    let _ = job.shares_gpus.set(all.shares_gpus());
    if rank_env.has_outside_launcher() && rank_env.rank == 0 {
        let turns = if all.shares_gpus() { ": they take turns, so the times mean nothing" } else { "" };
        let world = rank_env.world;
        note(format_args!("{world} ranks met, on {} GPU(s) in {} host(s){turns}", all.gpus(), all.hosts()));
    }
    Ok(())
}
