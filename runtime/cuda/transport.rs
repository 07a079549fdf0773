//! A group's way of communicating, and work that is ready to enqueue.

use super::driver::cu;
use super::launcher::{Launch, Launcher};
use super::nccl::Communicator;
use super::stream::Stream;
use super::window::PeerGroup;
use crate::Result;
use crate::program::{Collective, Mat};
use std::rc::Rc;

/// One group's transport.
pub enum Link {
    Peer(PeerGroup),
    Nccl(Communicator),
}

/// One thing to give a stream.
pub enum Action {
    Launch(Launch),
    Nccl(Rc<Link>, Collective<Mat>),
    /// Anything else.
    Call(Box<Enqueue>),
}

type Enqueue = dyn Fn(&Stream) -> Result<()>;

impl Link {
    /// Checks a collective's operands and prepares it.
    pub fn prepare(
        self: &Rc<Self>,
        launcher: &Launcher,
        collective: &Collective<Mat>,
        op: u32,
    ) -> Result<Vec<Action>> {
        Ok(self.prepare_in_line(launcher, collective, op)?.into_iter().map(Action::without_pdl).collect())
    }

    /// [`Self::prepare`] for the compute stream, where a kernel may start early without taking room from another.
    pub fn prepare_in_line(
        self: &Rc<Self>,
        launcher: &Launcher,
        collective: &Collective<Mat>,
        op: u32,
    ) -> Result<Vec<Action>> {
        collective.validate()?;
        match &**self {
            Self::Peer(group) => {
                Ok(group.windows.prepare(launcher, collective, op)?.into_iter().map(Action::Launch).collect())
            }
            Self::Nccl(_) => Ok(vec![Action::Nccl(self.clone(), collective.clone())]),
        }
    }

    pub fn communicator(&self) -> Option<&Communicator> {
        match self {
            Self::Peer(_) => None,
            Self::Nccl(communicator) => Some(communicator),
        }
    }
}

impl Action {
    /// See [`Launch::without_pdl`].
    pub fn without_pdl(self) -> Self {
        match self {
            Self::Launch(launch) => Self::Launch(launch.without_pdl()),
            other => other,
        }
    }

    /// # Safety
    /// The memory that it was prepared for, and its rank, must stay alive until it has run.
    pub unsafe fn enqueue(&self, stream: &Stream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                Self::Launch(launch) => launch.enqueue(stream),
                Self::Call(enqueue) => enqueue(stream),
                Self::Nccl(link, collective) if collective.is_routed() => {
                    let settled = settle(collective, stream)?;
                    link.communicator().map_or(Ok(()), |nccl| nccl.enqueue(&settled, stream))
                }
                Self::Nccl(link, collective) => {
                    link.communicator().map_or(Ok(()), |nccl| nccl.enqueue(collective, stream))
                }
            }
        }
    }
}

/// Waits for a routed exchange's extents, which NCCL needs on the host. So a graph cannot hold such an exchange.
///
/// # Safety
/// The extents, and whatever lies between them, must be alive on the device.
unsafe fn settle(collective: &Collective<Mat>, stream: &Stream) -> Result<Collective<Mat>> {
    let (sends, receives) = collective.messages();
    let addresses = || sends.iter().chain(&receives).filter_map(|transfer| Some(transfer.extent?.address));
    let first = addresses().min().unwrap_or(0);
    let last = addresses().max().unwrap_or(0);
    let mut words = vec![0u32; (last - first) as usize / 4 + 2];
    // SAFETY: passed on to the caller. The words outlive the wait.
    unsafe { cu!(cuMemcpyDtoHAsync_v2(words.as_mut_ptr().cast(), first, 4 * words.len(), stream.raw()))? };
    stream.synchronize()?;
    Ok(collective
        .settled(|extent| [0, 1].map(|col| words[(extent.address - first) as usize / 4 + col].into())))
}
