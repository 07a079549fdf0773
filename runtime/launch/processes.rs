//! Ranks as processes: the parent starts this executable once for each, and they meet through NCCL.

use super::{Job, Watchdog, signals};
use crate::cuda::nccl::Communicator;
use crate::cuda::{CudaRank, Gpu, Peers, Share};
use crate::error::error;
use crate::{Error, ErrorKind, Result};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub(super) const RANK: &str = "WARPWEAVE_RANK";

pub(super) fn run<T>(
    job: &Job,
    gpus: usize,
    over_nccl: bool,
    body: impl Fn(&CudaRank) -> Result<T>,
) -> Result<Option<T>> {
    let Some(rank) = std::env::var_os(RANK) else { return supervise(start(job, gpus)?).map(|()| None) };
    let parsed = rank.to_str().and_then(|rank| rank.parse().ok()).filter(|&rank| rank < job.world);
    let rank: usize =
        parsed.ok_or_else(|| error!(Input, "{RANK} is {rank:?}, which is no rank of {}", job.world))?;

    let share = Share::whole(&Gpu::open(rank % gpus)?)?;
    let watchdog = Watchdog::start(rank, job.timeout);
    let world = watchdog.guard("meeting the other ranks at start", || Communicator::join(rank, job.world))?;
    let peers = Peers::Processes { rank, size: job.world, world, watchdog, over_nccl };
    let this = CudaRank::new(share, peers, job.timeout, job.first_count)?;
    let result = body(&this).map_err(|error| this.abandon(error))?;
    this.finish()?;
    Ok((rank == 0).then_some(result))
}

/// The rank processes. Dropping it leaves none running.
struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| drop(child.kill()));
        self.0.iter_mut().for_each(|child| drop(child.wait()));
    }
}

fn start(job: &Job, gpus: usize) -> Result<Children> {
    let failed = |cause| error!(Failed, "the rank processes cannot be started: {cause}");
    let address =
        TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr()).map_err(failed)?;
    let mut children = Children(Vec::new());
    for rank in 0..job.world {
        let mut command = Command::new(std::env::current_exe().map_err(failed)?);
        command.args(&job.arguments).stdin(Stdio::null());
        command.env(RANK, rank.to_string()).env("NCCL_COMM_ID", address.to_string());
        if gpus < job.world {
            // NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            command.env("NCCL_HOSTID", format!("warpweave-rank-{rank}"));
            command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1");
        }
        // SAFETY: `prctl` is safe between fork and exec. It ends the rank if the parent is killed.
        unsafe {
            command.pre_exec(|| match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            });
        }
        children.0.push(command.spawn().map_err(failed)?);
    }
    Ok(children)
}

/// Waits until all have ended well, or one has not.
fn supervise(mut children: Children) -> Result<()> {
    let mut passed_on = false;
    loop {
        let (mut running, pass_on) = (false, !passed_on && signals::stop_requested());
        passed_on |= pass_on;
        for (rank, child) in children.0.iter_mut().enumerate() {
            match child
                .try_wait()
                .map_err(|cause| error!(Failed, "rank {rank} cannot be waited for: {cause}"))?
            {
                None => {
                    running = true;
                    if pass_on {
                        // SAFETY: the child has not been waited for, so its id is still its own.
                        unsafe { libc::kill(child.id() as libc::pid_t, signals::PASSED_ON) };
                    }
                }
                Some(status) if status.success() => {}
                Some(status) => {
                    let kind = if status.code() == Some(2) { ErrorKind::Input } else { ErrorKind::Failed };
                    return Err(Error::new(kind, format!("rank {rank} ended with {status}")));
                }
            }
        }
        if !running {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}
