//! An op: a kernel, a collective or both fused, with the tag that says where it stands in the model.

use super::{Access, Collective, Fused, Kernel, Mat, StreamKind, View, WorkspaceSize};
use crate::Result;
use std::fmt;

/// The part of a step that an op belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Forward,
    Backward,
    Recompute,
    Dispatch,
    Combine,
    BackwardCombine,
    BackwardDispatch,
    DpGradient,
    Update,
    WeightGather,
}

impl Phase {
    /// Its name in the operation log.
    pub fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::Recompute => "recompute",
            Self::Dispatch => "dispatch",
            Self::Combine => "combine",
            Self::BackwardCombine => "backward_combine",
            Self::BackwardDispatch => "backward_dispatch",
            Self::DpGradient => "dp_gradient",
            Self::Update => "update",
            Self::WeightGather => "weight_gather",
        }
    }
}

/// Where an op stands in the model. Logs, profiles and timeout messages are made from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    pub phase: Phase,
    pub layer: Option<usize>,
    pub microbatch: Option<usize>,
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.phase.name())?;
        if let Some(layer) = self.layer {
            write!(f, ", layer {layer}")?;
        }
        if let Some(microbatch) = self.microbatch {
            write!(f, ", microbatch {microbatch}")?;
        }
        Ok(())
    }
}

/// What the rewrites need to know of an op's purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Part of one microbatch's forward pass through one block. The number is that of this *pass* in the routine.
    Forward(usize),
    /// Part of the input gradient of the pass that has this number.
    InputGradient(usize),
    /// Part of the weight gradients of the pass that has this number.
    WeightGradient(usize),
    /// A collective whose result is not needed soon, such as a gradient sum. It never runs on the compute stream.
    Background,
    Other,
}

impl Role {
    /// The number of the pass through a block that it belongs to.
    pub fn pass(self) -> Option<usize> {
        match self {
            Self::Forward(pass) | Self::InputGradient(pass) | Self::WeightGradient(pass) => Some(pass),
            Self::Background | Self::Other => None,
        }
    }
}

/// What an op does.
#[derive(Clone, Debug, PartialEq)]
pub enum Work<M> {
    Kernel(Kernel<M>),
    Collective(Collective<M>),
    Fused(Fused<M>),
}

impl<M: Copy> Work<M> {
    /// The same work with every matrix passed through `f`.
    pub fn map<N>(&self, f: impl FnMut(M, Access) -> N) -> Work<N> {
        match self {
            Self::Kernel(kernel) => Work::Kernel(kernel.map(f)),
            Self::Collective(collective) => Work::Collective(collective.map(f)),
            Self::Fused(fused) => Work::Fused(fused.map(f)),
        }
    }
}

impl Work<Mat> {
    /// Checks shapes and types.
    pub fn validate(&self) -> Result<()> {
        match self {
            Self::Kernel(kernel) => kernel.validate(),
            Self::Collective(collective) => collective.validate(),
            Self::Fused(fused) => fused.validate(),
        }
    }
}

/// One item of a step.
#[derive(Clone, Debug, PartialEq)]
pub struct Op {
    pub work: Work<View>,
    pub tag: Tag,
    pub role: Role,
    /// Whether a collective runs on the compute stream.
    pub on_compute_stream: bool,
    /// If present, it overrides this op's entry in [`super::StreamOrder::overlapped`].
    pub overlapped: Option<bool>,
    /// The number of equally large logical collectives that it batches into one message. The operation log has a row
    /// for each.
    pub stands_for: usize,
    /// Whether it is a bf16 GEMM that a rewrite is to turn into an FP8 one.
    pub wants_fp8: bool,
}

impl Op {
    pub fn new(work: Work<View>, tag: Tag) -> Self {
        Self {
            work,
            tag,
            role: Role::Other,
            on_compute_stream: false,
            overlapped: None,
            stands_for: 1,
            wants_fp8: false,
        }
    }

    /// Every view that it touches.
    pub fn accesses(&self) -> Vec<(View, Access)> {
        let mut accesses = Vec::with_capacity(12);
        self.work.map(|view, access| accesses.push((view, access)));
        accesses
    }

    /// Its collective, if it has one. The matrices' addresses are offsets in their buffers.
    pub fn collective(&self) -> Option<Collective<Mat>> {
        match &self.work {
            Work::Kernel(_) => None,
            Work::Collective(collective) | Work::Fused(Fused { collective, .. }) => {
                Some(collective.map(|view, _| view.mat))
            }
        }
    }

    /// What it needs of its group's workspace, which is nothing unless it is fused.
    pub fn workspace_size(&self) -> WorkspaceSize {
        let Work::Fused(fused) = &self.work else { return WorkspaceSize::default() };
        fused.map(|view, _| view.mat).workspace_size()
    }

    pub fn stream(&self) -> StreamKind {
        match self.work {
            Work::Collective(_) if !self.on_compute_stream => StreamKind::Communication,
            _ => StreamKind::Compute,
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.work {
            Work::Fused(fused) => write!(f, "{} in {} ({})", fused.name(), fused.collective.group, self.tag),
            Work::Kernel(kernel) => write!(f, "{} ({})", kernel.name(), self.tag),
            Work::Collective(collective) => {
                write!(f, "{} in {} ({})", collective.name(), collective.group, self.tag)
            }
        }
    }
}
