//! Rewrites that make a step shorter and keep its results.

use super::fp8::quantize_in_epilogue;
use super::{Access, Epilogue, Function, Fused, Kernel, Op, Program, Recompute, Role, Routine, Work};
use crate::program::kernels::{Pointwise, Unpack};

/// Up to this size, a collective takes about as long as the two waits between streams that overlapping it would add.
const SMALL_COLLECTIVE_BYTES: u64 = 2 << 20;

/// How a program's collectives run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CollectivePolicy {
    /// Each is an op of its own on the communication stream.
    AsWritten,
    /// Each is an op of its own, and the small ones stay on the compute stream, unless they are in the background.
    Unfused,
    /// As `Unfused`, but a collective next to a GEMM is fused with it. The shapes must allow that on all members of a
    /// group or on none.
    Fused,
}

impl Program {
    /// Applies every rewrite, in the one order that presets and models share.
    pub fn optimized(self, policy: CollectivePolicy, recompute: Recompute) -> Self {
        let program =
            self.without_dead_ops().fuse_epilogues().with_fp8_gemms().with_collective_policy(policy);
        let program = program.spread_prefetches().with_recomputation(recompute);
        program.merge_neighbours(quantize_in_epilogue).skip_unused_own_rows()
    }

    /// Turns a pointwise op that follows a GEMM into its epilogue, and an addition that follows an unpack into its
    /// addend.
    fn fuse_epilogues(self) -> Self {
        self.merge_neighbours(fuse_epilogue).merge_neighbours(add_while_unpacking)
    }

    /// Applies only the rewrites of collectives.
    pub fn with_collective_policy(self, policy: CollectivePolicy) -> Self {
        match policy {
            CollectivePolicy::AsWritten => self,
            CollectivePolicy::Unfused => self.small_collectives_on_compute_stream(),
            CollectivePolicy::Fused => {
                self.merge_neighbours(fuse_collective).fuse_experts().small_collectives_on_compute_stream()
            }
        }
    }

    fn small_collectives_on_compute_stream(mut self) -> Self {
        for op in self.routines.iter_mut().flat_map(|routine| &mut routine.ops) {
            let is_small = op
                .collective()
                .is_some_and(|collective| collective.payload_bytes() <= SMALL_COLLECTIVE_BYTES);
            op.on_compute_stream = is_small && op.role != Role::Background;
        }
        self
    }

    /// Lets a fused all-gather skip the copy of this rank's own rows, where no later op reads the gathered matrix.
    fn skip_unused_own_rows(mut self) -> Self {
        for routine in 0..self.routines.len() {
            let last_uses = self.last_uses(&self.routines[routine]);
            for (index, op) in self.routines[routine].ops.iter_mut().enumerate() {
                if let Work::Fused(fused) = &mut op.work {
                    let gathered = fused.gemm.a.buffer;
                    fused.keeps_own_rows =
                        self.buffers[gathered].persistent || last_uses[gathered] != Some(index);
                }
            }
        }
        self
    }

    /// Drops the ops whose results nothing uses, such as the first layer's input gradient. A collective's members
    /// must all use its result, or none.
    pub fn without_dead_ops(mut self) -> Self {
        for Routine { ops, .. } in &mut self.routines {
            let mut live: Vec<bool> = self.buffers.iter().map(|buffer| buffer.persistent).collect();
            ops.reverse();
            ops.retain(|op| {
                let accesses = op.accesses();
                let written = || accesses.iter().filter(|(_, access)| *access == Access::Write);
                let used = written().next().is_none() || written().any(|(view, _)| live[view.buffer]);
                accesses.iter().for_each(|(view, _)| live[view.buffer] |= used);
                used
            });
            ops.reverse();
        }
        self
    }

    /// Calls `merge(op, next, needed_later)` on each pair of neighbours, and drops `next` if it returns true.
    /// `needed_later` says whether a buffer is used after both.
    fn merge_neighbours(mut self, merge: fn(&mut Op, &Op, &dyn Fn(usize) -> bool) -> bool) -> Self {
        for routine in 0..self.routines.len() {
            let last_uses = self.last_uses(&self.routines[routine]);
            let ops = &mut self.routines[routine].ops;
            for (index, op) in std::mem::take(ops).into_iter().enumerate() {
                let needed_later =
                    |buffer: usize| self.buffers[buffer].persistent || last_uses[buffer] != Some(index);
                if !ops.last_mut().is_some_and(|previous| merge(previous, &op, &needed_later)) {
                    ops.push(op);
                }
            }
        }
        self
    }
}

/// Fuses a collective and a GEMM that are neighbours, in either order, into `first` if it can, and says whether it did.
fn fuse_collective(first: &mut Op, next: &Op, needed_later: &dyn Fn(usize) -> bool) -> bool {
    let (collective, gemm, tag) = match (&first.work, &next.work) {
        (Work::Collective(collective), Work::Kernel(Kernel::Gemm(gemm))) => (collective, gemm, first.tag),
        (Work::Kernel(Kernel::Gemm(gemm)), Work::Collective(collective)) => (collective, gemm, next.tag),
        _ => return false,
    };
    let fused = Fused::new(collective.clone(), gemm.clone());
    let result = gemm.parts[0].1.out;
    let shares_a_matrix = match collective.operation {
        super::Operation::AllGather { out, .. } => out.buffer == gemm.a.buffer,
        super::Operation::ReduceScatter { input, .. } => input == result && !needed_later(result.buffer),
        _ => false,
    };
    let fits =
        shares_a_matrix && fused.apart()[0] == first.work && fused.map(|view, _| view.mat).validate().is_ok();
    if fits {
        first.work = Work::Fused(fused);
        first.tag = tag;
    }
    fits
}

/// Makes `next` part of the GEMM in `op` if it can, and says whether it did.
fn fuse_epilogue(op: &mut Op, next: &Op, needed_later: &dyn Fn(usize) -> bool) -> bool {
    let touched = op.accesses();
    let (Work::Kernel(Kernel::Gemm(gemm)), Work::Kernel(Kernel::Pointwise(Pointwise { input, epilogue }))) =
        (&mut op.work, &next.work)
    else {
        return false;
    };
    let [(_, plain)] = &mut gemm.parts[..] else { return false };
    // These functions can also store their argument, as a second output.
    let can_store_argument =
        matches!(epilogue.function, Function::Gelu | Function::SwiGlu) && epilogue.second.is_none();
    let keep = needed_later(input.buffer);
    let fits = plain.function == Function::Store
        && plain.out == *input
        && plain.second.is_none()
        && (epilogue.bias.is_none() || (plain.bias.is_none() && !keep))
        && epilogue.out.mat.dtype == input.mat.dtype
        && (can_store_argument || !keep)
        && epilogue.inputs.iter().flatten().all(|other| other.buffer != input.buffer)
        && [Some(epilogue.out), epilogue.second]
            .iter()
            .flatten()
            .all(|out| touched.iter().all(|(v, _)| v.buffer != out.buffer));
    if fits {
        let second = if keep { Some(*input) } else { epilogue.second };
        *plain = Epilogue { bias: plain.bias.or(epilogue.bias), second, ..epilogue.clone() };
    }
    fits
}

/// Makes an addition in `next` part of the unpack before it if it can, and says whether it did.
fn add_while_unpacking(unpack: &mut Op, next: &Op, needed_later: &dyn Fn(usize) -> bool) -> bool {
    let (
        Work::Kernel(Kernel::Unpack(Unpack { input: rows, addend: addend @ None, out, .. })),
        Work::Kernel(Kernel::Pointwise(Pointwise { input, epilogue })),
    ) = (&mut unpack.work, &next.work)
    else {
        return false;
    };
    let Some(other) = epilogue.inputs[0].filter(|other| other.buffer != out.buffer) else { return false };
    let fits = *epilogue == Epilogue::new(Function::Add, epilogue.out, &[other])
        && input == out
        && epilogue.out.mat.dtype == out.mat.dtype
        && epilogue.out.buffer != rows.buffer
        && !needed_later(out.buffer);
    if fits {
        *addend = Some(other);
        *out = epilogue.out;
    }
    fits
}
