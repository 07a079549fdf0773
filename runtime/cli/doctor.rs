//! `runtime doctor`.

use super::unused::note_unused;
use super::{PlacementFlags, say};
use crate::Result;
use crate::cuda::driver::{Properties, gpu_count};
use crate::cuda::nccl;
use crate::error::error;
use crate::launch::{Backend, RankEnv, Transport};
use crate::tools::doctor::{self, Finding, State, machine};
use clap::Args;

/// Check the driver, GPUs, NCCL and nsys, and run a kernel and a collective over each transport
///
/// Under a launcher it checks that launcher's ranks. It exits with 1 if something that is installed does not work, and
/// with 2 if what --device, --transport or a launcher asks for is missing.
#[derive(Args)]
pub struct DoctorFlags {
    #[command(flatten)]
    placement: PlacementFlags,
}

impl DoctorFlags {
    pub fn run(self) -> Result<()> {
        let over_nccl = |world| {
            let (_, job) = PlacementFlags { transport: Transport::Nccl, ..self.placement }.choose(world)?;
            doctor::over_nccl(&job, &say)
        };
        let mut failed = false;
        let mut report = |finding: Finding| {
            failed |= finding.state == State::Failed;
            say(finding);
        };
        let rank_env = RankEnv::find()?;
        if rank_env.as_ref().is_none_or(|rank_env| rank_env.is_launched() && rank_env.rank == 0) {
            say(format_args!("Warpweave {}\n", env!("CARGO_PKG_VERSION")));
            rank_env.iter().for_each(|rank_env| say(format_args!("{rank_env}\n")));
            machine::survey().into_iter().for_each(&mut report);
        }
        let PlacementFlags { transport, timeout, no_peer_memory, .. } = self.placement;
        if let Some(rank_env) = rank_env {
            if transport == Transport::Peer {
                note_unused(&["transport"], "a launcher's ranks check both NCCL and peer memory");
            }
            over_nccl(rank_env.world)?;
        } else {
            report(doctor::on_threads(Backend::Cpu, timeout));
            if self.placement.choose(1)?.0.backend != Backend::Cpu {
                if transport != Transport::Nccl && !no_peer_memory {
                    report(doctor::on_threads(Backend::SharedGpu, timeout));
                }
                let gpus_are_supported = (0..gpu_count()?).all(|gpu| Properties::of(gpu).is_ok());
                if transport != Transport::Peer && nccl::version().is_ok() && gpus_are_supported {
                    over_nccl(gpu_count()?.max(2))?;
                }
            }
        }
        if failed { Err(error!(Failed, "a check failed")) } else { Ok(()) }
    }
}
