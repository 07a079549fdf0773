//! Recomputation: a block's backward pass makes some of its activations again, so that its forward pass need not keep
//! them (Chen et al., "Training Deep Nets with Sublinear Memory Cost"; Korthikanti et al., "Reducing Activation
//! Recomputation in Large Transformer Models").
//!
//! It is the last rewrite that adds or moves ops. It copies ops as the other rewrites left them, so the recomputed
//! activations are bitwise equal to the originals.

use super::kernels::Pointwise;
use super::{
    Access, Axis, Collective, DType, Epilogue, Function, Gemm, Kernel, Op, Operation, Phase, Program, Role,
    StreamOrder, Tag, View, Work,
};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// Which activations the backward pass makes again. Under sequence parallelism, a block's gathered input always is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "tools", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Recompute {
    /// Keep the activations
    None,
    /// Keep the outputs of GEMMs and of attention, and make the rest again
    Selective,
    /// Keep only each block's input
    Full,
}

impl Recompute {
    /// From the fastest to the one that keeps least.
    pub const ALL: [Self; 3] = [Self::None, Self::Selective, Self::Full];

    /// The work that recomputes the results of a forward op that this level does not keep.
    fn replays(self, work: &Work<View>) -> Vec<Work<View>> {
        match work {
            // The routing is always kept. It is small, and a second sort would count the step's choices twice.
            Work::Kernel(Kernel::Route(_) | Kernel::Sort(_) | Kernel::Regroup(_)) => Vec::new(),
            Work::Collective(Collective { operation: Operation::AllGather { out, .. }, .. })
                if out.mat.dtype == DType::U32 =>
            {
                Vec::new()
            }
            _ if self == Self::Full => vec![work.clone()],
            Work::Fused(fused) => fused.apart().iter().flat_map(|half| self.replays(half)).collect(),
            Work::Collective(Collective { group, operation: Operation::AllGather { .. } })
                if group.axis == Axis::Tp =>
            {
                vec![work.clone()]
            }
            _ if self == Self::None => Vec::new(),
            Work::Kernel(Kernel::Gemm(gemm)) => activation_functions(gemm).collect(),
            Work::Kernel(
                Kernel::Norm(_)
                | Kernel::NormRope(_)
                | Kernel::Pointwise(_)
                | Kernel::PackChoices(_)
                | Kernel::Quantize(_),
            ) => vec![work.clone()],
            Work::Kernel(_) | Work::Collective(_) => Vec::new(),
        }
    }
}

/// A GEMM's activation functions as kernels of their own, where its epilogue also stores their arguments.
fn activation_functions(gemm: &Gemm<View>) -> impl Iterator<Item = Work<View>> {
    gemm.parts.iter().filter_map(|(_, epilogue)| {
        let input =
            epilogue.second.filter(|_| matches!(epilogue.function, Function::Gelu | Function::SwiGlu))?;
        let epilogue = Epilogue { second: None, bias: None, ..epilogue.clone() };
        Some(Work::Kernel(Pointwise { input, epilogue }.into()))
    })
}

/// Who uses a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Users {
    Nobody,
    /// Only this [`Role::pass`].
    OnePass(usize),
    Others,
}

/// An op that the backward pass may run, with the buffers that it touches.
struct Replay {
    op: Op,
    reads: Vec<usize>,
    writes: Vec<usize>,
}

/// One microbatch's pass through one block.
#[derive(Default)]
struct BlockPass {
    /// In the forward pass's order.
    replays: Vec<Replay>,
    /// The buffers that are kept from the forward pass, because no replay writes all of them.
    kept: BTreeSet<usize>,
    /// For each buffer that has been recomputed, the new buffer that holds the result.
    recomputed: BTreeMap<usize, usize>,
}

impl BlockPass {
    fn add_forward(&mut self, op: &Op, level: Recompute, is_private: impl Fn(usize) -> bool) {
        let mut not_replayed = buffers(&op.work, Access::Write);
        for work in level.replays(&op.work) {
            let writes = buffers(&work, Access::Write);
            if !writes.iter().all(|&buffer| is_private(buffer)) {
                continue;
            }
            // A norm's input gradient needs only its scales, which are one number a token.
            if let Work::Kernel(Kernel::Norm(norm)) = &work {
                self.kept.insert(norm.scales.buffer);
            }
            not_replayed.retain(|buffer| !writes.contains(buffer));
            let phase = if op.tag.phase == Phase::Forward { Phase::Recompute } else { op.tag.phase };
            let reads = buffers(&work, Access::Read);
            let op = Op {
                on_compute_stream: op.on_compute_stream,
                overlapped: op.overlapped,
                ..Op::new(work, Tag { phase, ..op.tag })
            };
            self.replays.push(Replay { op, reads, writes });
        }
        self.kept.extend(not_replayed);
    }

    /// Takes the replays that these backward ops need, in order.
    fn take_replays_for(&mut self, ops: &[Op]) -> Vec<Replay> {
        let is_dropped = |buffer: &usize| !self.kept.contains(buffer);
        let used = ops.iter().flat_map(Op::accesses).map(|(view, _)| view.buffer);
        let mut wanted: BTreeSet<usize> = used.filter(is_dropped).collect();
        let is_needed =
            |replay: &Replay, wanted: &BTreeSet<usize>| replay.writes.iter().any(|out| wanted.contains(out));
        // A buffer may have several writers, as where RoPE turns a GEMM's output in place. All of them must run.
        let mut known = 0;
        while std::mem::replace(&mut known, wanted.len()) < wanted.len() {
            for replay in self.replays.iter().rev() {
                if is_needed(replay, &wanted) {
                    wanted.extend(replay.reads.iter().chain(&replay.writes).copied().filter(is_dropped));
                }
            }
        }
        self.replays.extract_if(.., |replay| is_needed(replay, &wanted)).collect()
    }
}

fn buffers(work: &Work<View>, wanted: Access) -> Vec<usize> {
    let mut buffers = Vec::new();
    work.map(|view, access| buffers.extend((access == wanted).then_some(view.buffer)));
    buffers
}

fn rename(op: &mut Op, names: &BTreeMap<usize, usize>) {
    if !names.is_empty() {
        op.work =
            op.work.map(|view, _| View { buffer: *names.get(&view.buffer).unwrap_or(&view.buffer), ..view });
    }
}

impl Program {
    /// Has the main routine's backward passes make their blocks' activations again, each as late as it can.
    pub fn with_recomputation(mut self, level: Recompute) -> Self {
        let is_forward = |op: &&Op| matches!(op.role, Role::Forward(_));
        if self.main().ops.iter().filter(is_forward).all(|op| level.replays(&op.work).is_empty()) {
            return self;
        }
        self.freeze_overlap();
        let users = self.users();
        let mut passes = BTreeMap::<usize, BlockPass>::new();
        let mut written = std::mem::take(&mut self.main_mut().ops).into_iter().peekable();
        let mut ops = Vec::with_capacity(written.len());
        while let Some(role) = written.peek().map(|op| op.role) {
            let mut run = Vec::from_iter(std::iter::from_fn(|| written.next_if(|op| op.role == role)));
            match role {
                Role::Forward(id) => {
                    let pass = passes.entry(id).or_default();
                    let is_private = |buffer: usize| users[buffer] == Users::OnePass(id);
                    run.iter().for_each(|op| pass.add_forward(op, level, is_private));
                }
                Role::InputGradient(id) | Role::WeightGradient(id) => {
                    let pass = passes.entry(id).or_default();
                    // Replays go before the gradient sums that overlap with these ops, so that a repeated all-gather
                    // does not queue behind those sums.
                    let sums = ops.iter().rev().take_while(|op: &&Op| op.role == Role::Background).count();
                    let place = ops.len() - sums;
                    ops.splice(place..place, self.replay_for(pass, &run));
                    run.iter_mut().for_each(|op| rename(op, &pass.recomputed));
                    if role == Role::WeightGradient(id) {
                        passes.remove(&id);
                    }
                }
                Role::Background | Role::Other => {}
            }
            ops.extend(run);
        }
        self.main_mut().ops = ops;
        self
    }

    /// The ops that recompute, into new buffers, the activations that some backward ops need.
    fn replay_for(&mut self, pass: &mut BlockPass, backward: &[Op]) -> Vec<Op> {
        let mut ops = Vec::new();
        for Replay { mut op, writes, .. } in pass.take_replays_for(backward) {
            for buffer in writes {
                pass.recomputed.entry(buffer).or_insert_with(|| {
                    self.buffers.push(self.buffers[buffer].clone());
                    self.buffers.len() - 1
                });
            }
            rename(&mut op, &pass.recomputed);
            pass.recomputed.retain(|buffer, _| !pass.kept.contains(buffer));
            ops.push(op);
        }
        ops
    }

    /// Records in each op whether it overlaps with a collective. Such a kernel gets fewer SMs, which can change the
    /// order of its sums. So this is decided before any op is added, and a replay inherits the answer of its original.
    fn freeze_overlap(&mut self) {
        if self.mesh.world() > 1 {
            let order = StreamOrder::new(self, self.main());
            for (op, overlapped) in self.main_mut().ops.iter_mut().zip(order.overlapped) {
                op.overlapped = Some(overlapped);
            }
        }
    }

    fn users(&self) -> Vec<Users> {
        let at_first = |is_persistent| if is_persistent { Users::Others } else { Users::Nobody };
        let mut users = Vec::from_iter(self.buffers.iter().map(|buffer| at_first(buffer.persistent)));
        for op in &self.main().ops {
            let user = op.role.pass().map_or(Users::Others, Users::OnePass);
            for (View { buffer, .. }, _) in op.accesses() {
                let is_alone = users[buffer] == Users::Nobody || users[buffer] == user;
                users[buffer] = if is_alone { user } else { Users::Others };
            }
        }
        users
    }
}
