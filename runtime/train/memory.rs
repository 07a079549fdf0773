//! What a rank holds on its GPU. All of it is allocated before the first step, so that is also its peak.

use crate::Result;
use crate::cuda::fused::FusedWindows;
use crate::error::require;
use crate::program::kernels::{AdamW, Sgd};
use crate::program::{Arena, Fused, Group, Kernel, Program, StreamOrder, Work, WorkspaceSize};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// The bytes allowed for a process's CUDA context, its kernels and graph, and their scratch memory.
pub const CUDA_ALLOWANCE: u64 = 768 << 20;
/// The bytes allowed for each NCCL communicator. There is one for each group that the rank communicates in, and one
/// more for the host's use.
pub const NCCL_ALLOWANCE: u64 = 512 << 20;
/// Sums of sizes up to this cannot overflow.
const MAX_BYTES: u64 = 1 << 60;

/// Whether a program's buffers are so large that the arena's offsets could overflow.
pub(super) fn is_beyond_any_device(program: &Program) -> bool {
    program.buffers.iter().fold(0, |sum: u64, buffer| sum.saturating_add(buffer.bytes)) > MAX_BYTES
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct RankMemory {
    /// Weights, gradients, the optimiser's state, and data on its way in.
    pub state_bytes: u64,
    /// The temporary buffers other than gradients, as the arena packs them.
    pub activation_bytes: u64,
    /// The windows of fused operations.
    pub workspace_bytes: u64,
    pub allowance_bytes: u64,
    pub peak_bytes: u64,
}

/// The persistent buffers, and the gradients. A step has all of them at once when its backward pass ends.
fn state_buffers(program: &Program) -> BTreeSet<usize> {
    let gradients = program.all_ops().filter_map(|op| match &op.work {
        Work::Kernel(Kernel::AdamW(AdamW { gradient, .. }) | Kernel::Sgd(Sgd { gradient, .. })) => {
            Some(gradient.buffer)
        }
        _ => None,
    });
    (0..program.buffers.len()).filter(|&buffer| program.buffers[buffer].persistent).chain(gradients).collect()
}

impl RankMemory {
    pub fn of(program: &Program, orders: &[StreamOrder]) -> Result<Self> {
        require!(
            !is_beyond_any_device(program),
            "these sizes are too large: a rank's buffers add up to more than 2^60 bytes"
        );
        let kept: u64 = state_buffers(program).into_iter().map(|buffer| program.buffers[buffer].bytes).sum();
        let feeds = program.routines.iter().filter_map(|routine| routine.feed);
        let state_bytes = kept + feeds.map(|staged| staged.mat.extent()).sum::<u64>();
        let activation_bytes = Arena::new(program, orders).bytes - kept;

        let mut groups = BTreeMap::<Group, WorkspaceSize>::new();
        for op in program.all_ops() {
            let group = match &op.work {
                Work::Kernel(_) => continue,
                Work::Collective(collective) | Work::Fused(Fused { collective, .. }) => collective.group,
            };
            let size = groups.entry(group).or_default();
            *size = size.covering(op.workspace_size());
        }
        let mut workspace_bytes = 0;
        for (group, &size) in groups.iter().filter(|(_, size)| **size != WorkspaceSize::default()) {
            let window = FusedWindows::plan(group.size, size)?;
            workspace_bytes += window.slot(window.members);
        }
        let communicators = groups.len() as u64 + u64::from(!groups.is_empty());
        let allowance_bytes = CUDA_ALLOWANCE + communicators * NCCL_ALLOWANCE;
        let peak_bytes = state_bytes + activation_bytes + workspace_bytes + allowance_bytes;
        Ok(Self { state_bytes, activation_bytes, workspace_bytes, allowance_bytes, peak_bytes })
    }
}
