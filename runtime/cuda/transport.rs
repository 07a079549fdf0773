//! How each of a rank's groups communicates: over peer memory or over NCCL.

use super::nccl::NcclComm;
use super::window::PeerGroup;
use super::{CudaRank, Peers};
use crate::Result;
use crate::error::{error, require};
use crate::program::Group;
use gpu_kernels::peer::MAX_MEMBERS;
use std::rc::Rc;

/// One group's transport.
pub enum GroupTransport {
    Peer(PeerGroup),
    Nccl(NcclComm),
}

impl GroupTransport {
    pub(super) fn nccl(&self) -> Option<&NcclComm> {
        match self {
            Self::Peer(_) => None,
            Self::Nccl(comm) => Some(comm),
        }
    }

    pub(super) fn into_nccl(self) -> Option<NcclComm> {
        match self {
            Self::Peer(_) => None,
            Self::Nccl(comm) => Some(comm),
        }
    }
}

impl CudaRank {
    /// A group's transport. The first call forms it, so every rank of the world must make that call, each for its
    /// own group.
    pub fn transport(&self, group: Group) -> Result<Rc<GroupTransport>> {
        if let Some(transport) = self.transports.borrow().get(&group) {
            return Ok(transport.clone());
        }
        let transport = Rc::new(if self.over_nccl() {
            self.new_nccl_transport(group)?
        } else {
            require!(
                self.uses_peer_memory(group)?,
                "peer memory joins up to {MAX_MEMBERS} ranks of one host, and not all of {group}: use --transport nccl"
            );
            GroupTransport::Peer(PeerGroup::open(self, group)?)
        });
        self.transports.borrow_mut().insert(group, transport.clone());
        Ok(transport)
    }

    /// Splits a new NCCL communicator for a group off the world's.
    pub(super) fn new_nccl_transport(&self, group: Group) -> Result<GroupTransport> {
        let Peers::Processes { world, .. } = &self.peers else {
            return Err(error!(Failed, "these ranks have not joined NCCL"));
        };
        self.guarded(&format!("forming {group}"), || world.comm.split(group)).map(GroupTransport::Nccl)
    }
}
