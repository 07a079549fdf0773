//! One rank's step: buffers, and the ops that read and write them.

use super::{Access, Collective, Fused, Kernel, Mat, Mesh, StreamKind};
use crate::Result;
use std::fmt;
use std::sync::Arc;

/// Memory of known size and, until an [`super::Arena`] is laid out, no address.
#[derive(Clone)]
pub struct Buffer {
    pub bytes: u64,
    /// Whether it keeps its content between steps, where the host can read and write it.
    pub persistent: bool,
    /// Makes its content before the first step. Lowering does not call it, so it allocates nothing large.
    pub initial: Option<Arc<dyn Fn() -> Vec<u8> + Send + Sync>>,
}

/// A matrix inside a buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct View {
    /// An index into [`Program::buffers`].
    pub buffer: usize,
    /// Its address is the offset in that buffer.
    pub mat: Mat,
}

impl View {
    /// `count` rows from `first` on.
    pub fn rows(self, first: u64, count: u64) -> Self {
        Self { mat: self.mat.slice_rows(first, count), ..self }
    }

    /// `count` columns from `first` on.
    pub fn cols(self, first: u64, count: u64) -> Self {
        Self { mat: self.mat.slice_cols(first, count), ..self }
    }

    /// The same elements, which must have no gaps between them, in another shape.
    pub fn shaped(self, rows: u64, cols: u64) -> Self {
        Self { mat: Mat::dense(self.mat.address, self.mat.dtype, rows, cols), ..self }
    }
}

/// The part of a step that an op belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Forward,
    Backward,
    Dispatch,
    Combine,
    BackwardCombine,
    BackwardDispatch,
    DpGradient,
    Update,
}

impl Phase {
    /// Its name in the operation log.
    pub fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::Dispatch => "dispatch",
            Self::Combine => "combine",
            Self::BackwardCombine => "backward_combine",
            Self::BackwardDispatch => "backward_dispatch",
            Self::DpGradient => "dp_gradient",
            Self::Update => "update",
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
    /// Whether a collective runs on the compute stream.
    pub in_line: bool,
    /// How many of the model's collectives it does at once. They are of one size, and the log has a row for each.
    pub stands_for: usize,
}

impl Op {
    pub fn new(work: Work<View>, tag: Tag) -> Self {
        Self { work, tag, in_line: false, stands_for: 1 }
    }

    /// Every view that it touches.
    pub fn accesses(&self) -> Vec<(View, Access)> {
        let mut accesses = Vec::new();
        self.work.map(|view, access| accesses.push((view, access)));
        accesses
    }

    /// What it exchanges with other ranks, if anything, with offsets for addresses.
    pub fn collective(&self) -> Option<Collective<Mat>> {
        match &self.work {
            Work::Kernel(_) => None,
            Work::Collective(collective) | Work::Fused(Fused { collective, .. }) => {
                Some(collective.map(|view, _| view.mat))
            }
        }
    }

    pub fn stream(&self) -> StreamKind {
        match self.work {
            Work::Collective(_) if !self.in_line => StreamKind::Communication,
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

/// One rank's step. Running its ops in order gives its meaning; an executor may overlap those that are independent.
#[derive(Clone)]
pub struct Program {
    pub mesh: Mesh,
    pub rank: usize,
    pub buffers: Vec<Buffer>,
    pub ops: Vec<Op>,
    /// The number of steps done, as two words. The executor raises it after each step.
    pub step: View,
    /// A row of f32 that the executor reports after each step. It starts as zeros.
    pub metrics: View,
    /// A persistent buffer that the host fills before each step.
    pub feed: Option<View>,
    /// A persistent f32 that starts as 0. The host sets it to 1 between two steps, to ask for the run's end.
    pub stop: Option<View>,
}

impl Program {
    /// For each buffer, the last op that touches it.
    pub fn last_uses(&self) -> Vec<Option<usize>> {
        let mut last = vec![None; self.buffers.len()];
        for (index, op) in self.ops.iter().enumerate() {
            op.accesses().iter().for_each(|(view, _)| last[view.buffer] = Some(index));
        }
        last
    }
}
