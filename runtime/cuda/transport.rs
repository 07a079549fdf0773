//! A group's way of communicating, and work that is ready to enqueue.

use super::launcher::{Launch, Launcher};
use super::nccl::Communicator;
use super::stream::Stream;
use super::window::PeerGroup;
use crate::Result;
use crate::plan::{Collective, Mat};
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
        Ok(self.prepare_in_line(launcher, collective, op)?.into_iter().map(Action::in_turn).collect())
    }

    /// [`Self::prepare`] for the compute lane, where a kernel may start early without taking room from another.
    pub fn prepare_in_line(
        self: &Rc<Self>,
        launcher: &Launcher,
        collective: &Collective<Mat>,
        op: u32,
    ) -> Result<Vec<Action>> {
        collective.validate()?;
        match &**self {
            Self::Peer(group) => {
                Ok(group.prepare(launcher, collective, op)?.into_iter().map(Action::Launch).collect())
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
    /// See [`Launch::in_turn`].
    pub fn in_turn(self) -> Self {
        match self {
            Self::Launch(launch) => Self::Launch(launch.in_turn()),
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
                Self::Nccl(link, collective) => {
                    link.communicator().map_or(Ok(()), |nccl| nccl.enqueue(collective, stream))
                }
            }
        }
    }
}
