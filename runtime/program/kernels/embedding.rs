//! The token embedding and its gradient.

use super::checks::{expect, expect_float, expect_list};
use super::launch::{flat, sweep};
use super::{Cost, Embedding, HostMemory, KernelOp, LaunchList, bytes};
use crate::Result;
use crate::error::require;
use crate::program::{DType, Mat};
use gpu_kernels::embedding::{CHUNK, DEPTH, MergeRuns, SortRuns, Swept, TokenSums};
use gpu_kernels::{operands, table};
use std::collections::BTreeMap;

/// Each token's row in a matrix that starts at `first_token`, if it has one.
fn rows_of(memory: &HostMemory, tokens: &Mat, first_token: u32, mat: &Mat) -> Vec<Option<u64>> {
    let row = |token: u64| token.checked_sub(first_token.into()).filter(|&row| row < mat.rows);
    memory.indices(tokens).into_iter().map(row).collect()
}

impl KernelOp for Embedding {
    fn name(&self) -> &'static str {
        "embedding"
    }

    fn validate(&self) -> Result<()> {
        let Self { weight, tokens, out, .. } = self;
        expect_float("weight", weight)?;
        expect("column of tokens", tokens, DType::U32, tokens.rows, 1)?;
        expect("output", out, weight.dtype, tokens.rows, weight.cols)
    }

    fn cost(&self, one_pass: Cost) -> Cost {
        Cost { bytes: 2.0 * bytes(&self.out), ..one_pass }
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        for (row, source) in (0..).zip(rows_of(memory, &self.tokens, self.first_token, &self.weight)) {
            match source.map(|source| memory.row(&self.weight, source).to_vec()) {
                Some(bytes) => memory.row_mut(&self.out, row).copy_from_slice(&bytes),
                None => memory.row_mut(&self.out, row).fill(0),
            }
        }
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let sweep = sweep(&[self.out, self.weight], DEPTH)?;
        launches.push(table::embedding, sweep.patches.into(), Swept { operands: *self, sweep })
    }
}

operands! {
    /// The gradient of [`Embedding`]'s weight. Equal tokens' rows are added in an order that never varies.
    EmbeddingGradient
    reads {
        /// `[tokens, width]` in f32 or bf16: the gradient of the embedding's output.
        gradient,
        /// `[tokens, 1]` in u32. Those that have no row in `out` are skipped.
        tokens,
    }
    writes {
        /// `[rows, width]` in f32: the gradient of the tokens from `first_token` on.
        out,
        /// A temporary row of [`embedding_workspace`] f32. Its content does not matter, before or after.
        workspace,
    }
    with {
        /// The token of `out`'s first row.
        first_token: u32,
        /// Whether to add to `out`. Otherwise all of it is replaced, with zeros for tokens that do not occur.
        accumulate: bool,
    }
}

/// The length of [`EmbeddingGradient::workspace`]: the chunks' carries, then two lists of tokens and their places.
pub fn embedding_workspace(tokens: u64, width: u64) -> u64 {
    (tokens.div_ceil(CHUNK) * width).next_multiple_of(2) + 4 * tokens
}

impl KernelOp for EmbeddingGradient {
    fn name(&self) -> &'static str {
        "embedding's gradient"
    }

    fn validate(&self) -> Result<()> {
        let Self { gradient, tokens, out, workspace, .. } = self;
        expect_float("gradient", gradient)?;
        expect("column of tokens", tokens, DType::U32, gradient.rows, 1)?;
        require!(tokens.rows <= u32::MAX.into(), "{} tokens are too many", tokens.rows);
        expect("output", out, DType::F32, out.rows, gradient.cols)?;
        require!(workspace.address.is_multiple_of(8), "the workspace must be aligned to 8 bytes");
        expect_list("workspace", workspace, DType::F32, embedding_workspace(gradient.rows, gradient.cols))
    }

    fn cost(&self, one_pass: Cost) -> Cost {
        let touched = Mat { rows: self.out.rows.min(self.tokens.rows), ..self.out };
        let zeroed = if self.accumulate { 0.0 } else { bytes(&self.out) };
        Cost { bytes: bytes(&self.gradient) + 2.0 * bytes(&touched) + zeroed, ..one_pass }
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let Self { gradient, tokens, out, first_token, accumulate, .. } = *self;
        if !accumulate {
            memory.map_elements([], [out], |_, [], [out]| out.fill(0.0));
        }
        let mut places = BTreeMap::<u64, Vec<u64>>::new();
        for (place, row) in (0..).zip(rows_of(memory, &tokens, first_token, &out)) {
            row.into_iter().for_each(|row| places.entry(row).or_default().push(place));
        }
        for (row, places) in places {
            let mut sums = vec![0.0; out.cols as usize];
            for place in places {
                let terms = memory.read(&gradient.slice_rows(place, 1));
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += f64::from(term));
            }
            // `out` was zeroed above unless the kernel accumulates, so adding is right in both cases.
            let add = true;
            memory.store_or_add(&out.slice_rows(row, 1), add, &sums);
        }
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let Self { gradient, tokens, out, workspace, first_token, accumulate } = *self;
        if !accumulate {
            let [out] = flat([out]);
            let sweep = sweep(&[out], DEPTH)?;
            launches.push(table::zero, sweep.patches.into(), Swept { operands: out, sweep })?;
        }
        let carries = Mat::dense(workspace.address, DType::F32, tokens.rows.div_ceil(CHUNK), gradient.cols);
        let runs =
            Mat::dense(carries.address + carries.extent().next_multiple_of(8), DType::U32, tokens.rows, 2);
        let sorted = Mat { address: runs.address + runs.extent(), ..runs };
        launches.push_per_thread(table::sort_token_runs, SortRuns { tokens, runs })?;
        launches.push_per_thread(table::merge_token_runs, MergeRuns { runs, sorted })?;
        let operands = TokenSums { gradient, sorted, carries, out, first_token };
        for (entry, swept) in [(table::embedding_carries, carries), (table::embedding_gradient, gradient)] {
            let sweep = sweep(&[swept, gradient, carries, out], 1)?;
            launches.push(entry, sweep.patches.into(), Swept { operands, sweep })?;
        }
        Ok(())
    }
}
