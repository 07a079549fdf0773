//! Converts a caller's signed integers, such as PyTorch's labels, into the `u32` that the other kernels use unchecked.
//!
//! Such a column is a matrix of `u32` with one word in each row for i32, and two for i64.

use crate::cross_entropy::IGNORED;
use crate::matrix::Mat;
use crate::operands;
use crate::operands::{ElementAccess, PerThread};
use crate::routing::NONE;

#[inline(always)]
fn signed(memory: &impl ElementAccess, column: &Mat, row: u64) -> i64 {
    let low = memory.word(column, row, 0);
    if column.cols == 1 {
        (low as i32).into()
    } else {
        i64::from(memory.word(column, row, 1)) << 32 | i64::from(low)
    }
}

operands! {
    /// The argument of `targets`, which has one block.
    Targets
    reads {
        /// A signed column.
        labels,
    }
    writes {
        /// A column of labels for the cross-entropy. A label outside the vocabulary, a negative one included, stays
        /// outside it.
        targets,
        /// One f32: the factor of each target's loss.
        scale,
    }
    with {
        /// The label of a token that has no target.
        ignore_index: i64,
        /// Whether the loss is a mean, with a scale of `1 / targets`. Otherwise it is a sum, with a scale of 1.
        mean: bool,
    }
}

impl Targets {
    /// Writes a token's target, and returns whether it has one.
    #[inline(always)]
    pub fn convert(&self, memory: &mut impl ElementAccess, token: u64) -> bool {
        let label = signed(memory, &self.labels, token);
        let counts = label != self.ignore_index;
        let target = if counts { (label as u64).min(u64::from(IGNORED - 1)) as u32 } else { IGNORED };
        memory.set_word(&self.targets, token, 0, target);
        counts
    }

    /// Writes the scale, given the number of targets.
    #[inline(always)]
    pub fn set_scale(&self, memory: &mut impl ElementAccess, count: f32) {
        memory.set_number(&self.scale, 0, 0, if self.mean { 1.0 / count.max(1.0) } else { 1.0 });
    }
}

operands! {
    /// The argument of `scaled_loss`. Each operand is one f32.
    ScaledLoss
    reads {
        /// The sum of the targets' losses.
        sum,
        /// See [`Targets::scale`].
        scale,
    }
    writes {
        /// Their product.
        loss,
    }
}

impl PerThread for ScaledLoss {
    #[inline(always)]
    fn threads(&self) -> u64 {
        1
    }

    #[inline(always)]
    fn work<C: ElementAccess>(&self, memory: &mut C, _: u64) {
        let loss = memory.number(&self.sum, 0, 0) * memory.number(&self.scale, 0, 0);
        memory.set_number(&self.loss, 0, 0, loss);
    }
}

operands! {
    /// The argument of `expert_counts`.
    ExpertCounts
    reads {
        /// A signed column with each expert's number of tokens.
        given,
    }
    writes {
        /// A row of the same counts, clamped so that none is negative and their sum is at most the number of tokens.
        counts,
        /// A column with a row for each token. It is filled with [`NONE`], for tokens that have no padded row yet.
        row_of_token,
    }
}

impl PerThread for ExpertCounts {
    #[inline(always)]
    fn threads(&self) -> u64 {
        self.given.rows.max(self.row_of_token.rows)
    }

    #[inline(always)]
    fn work<C: ElementAccess>(&self, memory: &mut C, thread: u64) {
        let tokens = self.row_of_token.rows;
        if thread < tokens {
            memory.set_word(&self.row_of_token, thread, 0, NONE);
        }
        if thread < self.given.rows {
            let count = |expert| (signed(memory, &self.given, expert).max(0) as u64).min(tokens);
            let before: u64 = (0..thread).map(count).sum();
            let own = count(thread).min(tokens.saturating_sub(before));
            memory.set_word(&self.counts, 0, thread, own as u32);
        }
    }
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::operands::device::Global;
    use crate::ptx::*;
    use crate::sweep::THREADS;

    #[inline(always)]
    pub unsafe fn targets(args: KernelParam<Targets>) {
        let args = args.read();
        let mut count = 0;
        let mut token = u64::from(thread());
        while token < args.labels.rows {
            count += u32::from(args.convert(&mut Global, token));
            token += u64::from(THREADS);
        }
        store_shared(shared() + 4 * thread(), 4, [count; 4]);
        sync_block();
        if thread() < 32 {
            let own: u32 =
                (0..THREADS / 32).map(|warp| load_shared_u32(shared() + 128 * warp + 4 * lane())).sum();
            let count = warp_sum(own as f32);
            if lane() == 0 {
                args.set_scale(&mut Global, count);
            }
        }
    }
}
