//! Cross-entropy, on a whole vocabulary or on shards of one. [`gpu_kernels::cross_entropy`] says which ops to emit.

use super::checks::{expect, expect_float};
use super::host_math::{exp2, max_of, sum_of};
use super::{Cost, HostMemory, KernelOp, LaunchList, bytes};
use super::{CrossEntropy, CrossEntropyGradient, CrossEntropyLoss, LogitStatistics};
use crate::Result;
use crate::error::require;
use crate::program::{DType, Mat};
use gpu_kernels::cross_entropy::{CACHE_BYTES, IGNORED, STATISTICS, Statistics, scale_of};
use gpu_kernels::table;
use std::f32::consts::LOG2_E;

fn expect_logits(logits: &Mat, labels: &Mat) -> Result<()> {
    expect_float("matrix of logits", logits)?;
    require!(logits.cols < 1 << 31, "a vocabulary of {} tokens is too large", logits.cols);
    expect("column of labels", labels, DType::U32, logits.rows, 1)
}

fn expect_scale(scale: &Mat, tokens: u64) -> Result<()> {
    expect("gradient's scale", scale, DType::F32, if scale.rows == 1 { 1 } else { tokens }, 1)
}

fn expect_statistics(statistics: &Mat, tokens: u64) -> Result<()> {
    let ranks = statistics.rows.checked_div(tokens).unwrap_or(1).max(1);
    expect("stack of statistics", statistics, DType::F32, ranks * tokens, STATISTICS)
}

/// The label of a token that is not ignored, as the CPU twins use it.
#[derive(Clone, Copy)]
struct Target {
    /// The label's column, if it is in this shard.
    col: Option<usize>,
}

fn targets(memory: &HostMemory, labels: &Mat, first_token: u32, logits: &Mat) -> Vec<Option<Target>> {
    let col = |label: u64| label.checked_sub(first_token.into()).filter(|&col| col < logits.cols);
    let target =
        |label| (label != u64::from(IGNORED)).then(|| Target { col: col(label).map(|col| col as usize) });
    memory.indices(labels).into_iter().map(target).collect()
}

fn scales(memory: &HostMemory, scale: &Mat, tokens: u64) -> Vec<f32> {
    (0..tokens).map(|token| scale_of(memory, scale, token)).collect()
}

/// Stores each `exp(logit - max)` in `out`.
#[inline(always)]
fn exponentials(logits: &[f32], max: f32, out: &mut [f32]) {
    for (out, logit) in out.iter_mut().zip(logits) {
        *out = exp2((logit - max) * LOG2_E);
    }
}

impl Target {
    /// Returns the softmax statistics of one token's logits, and leaves their [`exponentials`] in `out`.
    #[inline(always)]
    fn statistics(self, logits: &[f32], out: &mut [f32]) -> Statistics {
        let max = max_of(Statistics::EMPTY.max, logits);
        exponentials(logits, max, out);
        let sum = sum_of([out], |[term]| term.into()) as f32;
        Statistics {
            max,
            sum,
            label_logit: self.col.map_or(Statistics::EMPTY.label_logit, |col| logits[col]),
        }
    }

    /// Turns the logits' [`exponentials`] into their gradient.
    #[inline(always)]
    fn gradient(self, all: Statistics, scale: f32, values: &mut [f32]) {
        let factor = scale / all.sum;
        for value in &mut *values {
            *value *= factor;
        }
        if let Some(col) = self.col {
            values[col] -= scale;
        }
    }
}

impl KernelOp for CrossEntropy {
    fn name(&self) -> &'static str {
        "cross-entropy"
    }

    fn validate(&self) -> Result<()> {
        expect_logits(&self.logits, &self.labels)?;
        expect_scale(&self.scale, self.logits.rows)?;
        expect("column of losses", &self.losses, DType::F32, self.logits.rows, 1)
    }

    fn cost(&self, one_pass: Cost) -> Cost {
        // It also reads the logits that it writes.
        Cost { bytes: one_pass.bytes + bytes(&self.logits), ..one_pass }
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let targets = targets(memory, &self.labels, 0, &self.logits);
        let scales = scales(memory, &self.scale, self.logits.rows);
        memory.map_rows(
            [self.logits],
            [self.logits, self.losses],
            #[inline(always)]
            |token, [logits], [gradient, loss]| {
                if let Some(target) = targets[token] {
                    let all = target.statistics(logits, gradient);
                    target.gradient(all, scales[token], gradient);
                    loss[0] = all.loss();
                } else {
                    gradient.fill(0.0);
                    loss[0] = 0.0;
                }
            },
        );
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let wide = self.logits.cols * self.logits.dtype.bytes() > 2 * u64::from(CACHE_BYTES);
        let entry = if wide { table::cross_entropy_wide } else { table::cross_entropy };
        launches.push(entry, self.logits.rows, *self)
    }
}

impl KernelOp for LogitStatistics {
    fn name(&self) -> &'static str {
        "logits' statistics"
    }

    fn validate(&self) -> Result<()> {
        expect_logits(&self.logits, &self.labels)?;
        expect("output", &self.out, DType::F32, self.logits.rows, STATISTICS)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let targets = targets(memory, &self.labels, self.first_token, &self.logits);
        memory.map_rows(
            [self.logits],
            [self.out],
            #[inline(always)]
            |token, [logits], [out]| {
                let Statistics { max, sum, label_logit } = match targets[token] {
                    Some(target) => target.statistics(logits, &mut vec![0.0; logits.len()]),
                    None => Statistics::EMPTY,
                };
                out.copy_from_slice(&[max, sum, label_logit]);
            },
        );
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        launches.push(table::logit_statistics, self.logits.rows, *self)
    }
}

impl KernelOp for CrossEntropyLoss {
    fn name(&self) -> &'static str {
        "cross-entropy's loss"
    }

    fn validate(&self) -> Result<()> {
        let tokens = self.labels.rows;
        expect("column of labels", &self.labels, DType::U32, tokens, 1)?;
        expect_statistics(&self.statistics, tokens)?;
        expect("column of losses", &self.losses, DType::F32, tokens, 1)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        memory.run_per_thread(self);
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        launches.push_per_thread(table::cross_entropy_loss, *self)
    }
}

impl KernelOp for CrossEntropyGradient {
    fn name(&self) -> &'static str {
        "cross-entropy's gradient"
    }

    fn validate(&self) -> Result<()> {
        expect_logits(&self.logits, &self.labels)?;
        expect_scale(&self.scale, self.logits.rows)?;
        expect_statistics(&self.statistics, self.logits.rows)
    }

    fn cost(&self, one_pass: Cost) -> Cost {
        // It also reads the logits that it writes.
        Cost { bytes: one_pass.bytes + bytes(&self.logits), ..one_pass }
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let tokens = self.logits.rows;
        let targets = targets(memory, &self.labels, self.first_token, &self.logits);
        let scales = scales(memory, &self.scale, tokens);
        let all: Vec<Statistics> = (0..tokens)
            .map(|token| Statistics::of_all_ranks(memory, &self.statistics, tokens, token))
            .collect();
        memory.map_rows(
            [self.logits],
            [self.logits],
            #[inline(always)]
            |token, [logits], [gradient]| match targets[token] {
                Some(target) => {
                    exponentials(logits, all[token].max, gradient);
                    target.gradient(all[token], scales[token], gradient);
                }
                None => gradient.fill(0.0),
            },
        );
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        launches.push(table::cross_entropy_gradient, self.logits.rows, *self)
    }
}
