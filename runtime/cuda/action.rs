//! The one place where a rank's work is prepared and enqueued. [`CudaRank::prepare`] checks a kernel, a collective or
//! a fused op and turns it into an [`Action`], which can then be given to a stream any number of times.

use super::CudaRank;
use super::driver::cu;
use super::fused::Workspace;
use super::launcher::{Launch, Tuning};
use super::stream::Stream;
use super::transport::GroupTransport;
use crate::Result;
use crate::error::error;
use crate::program::{Collective, Mat, Work};
use std::rc::Rc;

/// Work that is ready for a stream.
pub enum Action {
    Launch(Launch),
    Nccl(Rc<GroupTransport>, Collective<Mat>),
    /// A function that enqueues anything else, such as copies or work on two streams.
    Custom(Box<Enqueue>),
    /// Several actions in order, none of which is a sequence. Collect an iterator to make one.
    Sequence(Vec<Action>),
}

type Enqueue = dyn Fn(&Stream) -> Result<()>;

/// How [`CudaRank::prepare`] prepares its work.
#[derive(Clone, Copy)]
pub struct PrepareOptions<'a> {
    /// The op index that a kernel reports if one of its waits times out.
    pub op: u32,
    /// The most SMs that a GEMM may take.
    pub max_sms: u32,
    /// Whether a GEMM may use split-K. Without it, a GEMM adds in the same order as the fused kernels, and gives the
    /// same bits.
    pub allow_split_k: bool,
    /// What a fused op communicates through.
    pub workspace: Option<&'a Workspace>,
    /// What a collective uses in place of its group's own transport.
    pub transport: Option<&'a Rc<GroupTransport>>,
}

impl Default for PrepareOptions<'_> {
    fn default() -> Self {
        Self { op: 0, max_sms: u32::MAX, allow_split_k: true, workspace: None, transport: None }
    }
}

impl CudaRank {
    /// Checks the operands, chooses the kernels and loads them. The action's kernels use programmatic dependent
    /// launch, which is for the compute stream alone: see [`Action::without_pdl`].
    pub fn prepare(&self, work: &Work<Mat>, options: PrepareOptions) -> Result<Action> {
        let launcher = &self.launcher;
        let launches = match work {
            Work::Kernel(kernel) => {
                let k_splits = if options.allow_split_k { launcher.tuning.k_splits } else { Some(1) };
                let tuning = Tuning { k_splits, ..launcher.tuning };
                launcher.prepare_with(kernel, options.op, options.max_sms, tuning)?
            }
            Work::Collective(collective) => {
                collective.validate()?;
                let transport =
                    options.transport.cloned().map_or_else(|| self.transport(collective.group), Ok)?;
                match &*transport {
                    GroupTransport::Peer(group) => group.windows.prepare(launcher, collective, options.op)?,
                    GroupTransport::Nccl(_) => return Ok(Action::Nccl(transport, collective.clone())),
                }
            }
            Work::Fused(fused) => {
                let workspace =
                    options.workspace.ok_or_else(|| error!(Failed, "a fused op has no workspace"))?;
                return workspace.prepare(self, fused, options);
            }
        };
        Ok(launches.into_iter().map(Action::Launch).collect())
    }

    /// [`Action::enqueue`] under the watchdog, since NCCL may block. `what` names the work if it does.
    ///
    /// # Safety
    /// The memory that the action was prepared for must stay alive until it has run.
    pub unsafe fn enqueue(&self, what: &str, action: &Action, stream: &Stream) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.guarded(what, || unsafe { action.enqueue(stream) })
    }
}

impl Action {
    /// The same work without programmatic dependent launch (PDL): each kernel starts only once the work before it has
    /// ended. A kernel that starts early would take SMs from another stream's kernels.
    pub fn without_pdl(self) -> Self {
        match self {
            Self::Launch(launch) => Self::Launch(launch.without_pdl()),
            Self::Sequence(parts) => Self::Sequence(parts.into_iter().map(Self::without_pdl).collect()),
            other @ (Self::Nccl(..) | Self::Custom(_)) => other,
        }
    }

    /// The actions of a sequence, or else this one alone.
    pub(super) fn parts(&self) -> &[Self] {
        if let Self::Sequence(parts) = self { parts } else { std::slice::from_ref(self) }
    }

    /// Whether it is nothing but launches of our own kernels.
    pub(super) fn only_launches(&self) -> bool {
        self.parts().iter().all(|part| matches!(part, Self::Launch(_)))
    }

    /// Whether enqueuing it blocks the host until the stream has caught up.
    pub(super) fn blocks_host(&self) -> bool {
        self.parts().iter().any(|part| matches!(part, Self::Nccl(_, exchange) if exchange.is_routed()))
    }

    /// Enqueues it on a stream. The caller must run this under the watchdog, as [`CudaRank::enqueue`] does.
    ///
    /// # Safety
    /// The memory that it was prepared for, and its rank, must stay alive until it has run.
    pub unsafe fn enqueue(&self, stream: &Stream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                Self::Launch(launch) => launch.enqueue(stream),
                Self::Custom(enqueue) => enqueue(stream),
                Self::Sequence(parts) => parts.iter().try_for_each(|part| part.enqueue(stream)),
                Self::Nccl(transport, collective) => {
                    let comm = transport.nccl().ok_or_else(|| error!(Failed, "the group has no NCCL"))?;
                    if collective.is_routed() {
                        comm.enqueue(&with_host_extents(collective, stream)?, stream)
                    } else {
                        comm.enqueue(collective, stream)
                    }
                }
            }
        }
    }
}

impl FromIterator<Action> for Action {
    fn from_iter<I: IntoIterator<Item = Self>>(actions: I) -> Self {
        let mut parts = Vec::new();
        for action in actions {
            match action {
                Self::Sequence(inner) => parts.extend(inner),
                single => parts.push(single),
            }
        }
        Self::Sequence(parts)
    }
}

/// Copies a routed exchange's extents (its row ranges) to the host, where NCCL needs them. That synchronises the
/// stream, so a CUDA graph cannot capture such an exchange.
///
/// # Safety
/// The extents, and whatever lies between them, must be alive on the device.
unsafe fn with_host_extents(collective: &Collective<Mat>, stream: &Stream) -> Result<Collective<Mat>> {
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
