//! Says which op a step over NCCL is stuck in. NCCL's kernels have no deadline and report nothing, so each op that
//! communicates first leaves its number on the device.

use super::action::Action;
use super::driver::cu;
use super::stream::Stream;
use super::{CudaRank, Peers};
use crate::error::error;
use crate::program::Routine;
use crate::{Error, ErrorKind, Result};
use gpu_kernels::deadline::{NO_PEER, TimedOut};
use std::collections::BTreeSet;
use std::time::Duration;

impl CudaRank {
    /// Makes an action that may wait in NCCL first write its op's index to the device. Our own kernels need no such
    /// mark, since they report their timeouts themselves.
    pub(super) fn mark(&self, index: u32, action: Action) -> Action {
        if !self.over_nccl() || action.only_launches() {
            return action;
        }
        let address = self.last_nccl_op.address;
        // SAFETY: the word is the rank's, and an action does not outlive its rank.
        let write = move |stream: &Stream| unsafe { cu!(cuMemsetD32Async(address, index, 1, stream.raw())) };
        Action::from_iter([Action::Custom(Box::new(write)), action])
    }

    /// [`Self::poll`] for a routine whose ops went through [`Self::mark`]. An error names the op that is stuck, and
    /// `when` says which step it is.
    pub(super) fn poll_routine(
        &self,
        routine: &Routine,
        when: std::fmt::Arguments,
        done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        self.try_poll("a step", done).map_err(|error| match &self.peers {
            Peers::Processes { world, over_nccl: true } => {
                let located = world
                    .watchdog
                    .within(Duration::from_secs(1), error.clone(), || self.locate(routine, &error));
                self.abandon(located.unwrap_or(error).within(when))
            }
            _ => self.abandon(error),
        })
    }

    /// Adds to an error the op that the GPU is stuck in and the ranks that it waits for, if they can be found.
    fn locate(&self, routine: &Routine, error: &Error) -> Option<Error> {
        // SAFETY: the null stream always exists. It does not wait for ours, and a copy needs no multiprocessor.
        let null_stream = unsafe { Stream::borrowed(std::ptr::null_mut()) };
        let (index, peer) = match self.launcher.expired(&null_stream).ok()? {
            Some(TimedOut { op, peer }) => (op, Some(peer).filter(|&peer| peer != NO_PEER)),
            None => {
                let word = self.last_nccl_op.read(&null_stream, self.last_nccl_op.address, 4).ok()?;
                (bytemuck::pod_read_unaligned(&word), None)
            }
        };
        let op = routine.ops.get(index as usize)?;
        let collective = op.collective()?;
        let group = collective.group;
        let (sends, receives) = collective.messages();
        let partners =
            || sends.iter().chain(&receives).map(|message| message.member).filter(|&m| m != group.me);
        let members: BTreeSet<usize> =
            peer.map_or_else(|| partners().collect(), |peer| [peer as usize].into());
        let whom = match Vec::from_iter(members.into_iter().map(|member| group.rank(member)))[..] {
            [rank] => format!("rank {rank}"),
            ref ranks if ranks.len() <= 8 => format!("one of ranks {ranks:?}"),
            _ => "another rank".into(),
        };
        Some(match error.kind() {
            ErrorKind::Timeout => error!(Timeout, "{op}: waited {:?} for {whom}", self.launcher.timeout),
            // Any rank's exit breaks NCCL's connections, so its error may be about a third rank.
            _ => error.clone().within(format_args!("{op}: waiting for {whom}")),
        })
    }
}
