//! The causal mask and the online softmax, on a warp's 16 rows of scores.
//!
//! Both instruction families lay out accumulators alike. A thread holds two rows, `lane / 4` and 8 below it, and of
//! every 8 columns the two from `2 * (lane % 4)` on.

use crate::ptx::*;
use core::array::from_fn;

/// Which of the thread's two rows an accumulator is in.
#[inline(always)]
pub const fn row_of(index: usize) -> usize {
    index / 2 % 2
}

/// An accumulator's column minus its row, without the part that depends on the lane.
#[inline(always)]
const fn diagonal_of(index: usize) -> i32 {
    (index / 4 * 8 + index % 2) as i32 - 8 * row_of(index) as i32
}

/// The value of [`diagonal_of`] for this thread's accumulators whose row and column are the same token.
#[inline(always)]
fn own_diagonal(first_row: u32, first_column: u32) -> i32 {
    (first_row + lane() / 4) as i32 - (first_column + lane() % 4 * 2) as i32
}

/// Sets the scores of keys that come after their query to minus infinity. Rows are queries, and columns are keys.
#[inline(always)]
pub fn mask_scores(scores: &mut Accumulators, columns: u32, first_query: u32, first_key: u32) {
    let diagonal = own_diagonal(first_query, first_key);
    for index in 0..columns as usize / 2 {
        scores[index] = if diagonal_of(index) > diagonal { f32::NEG_INFINITY } else { scores[index] };
    }
}

/// Sets the probabilities of keys that come after their query to 0. Rows are keys, and columns are queries.
#[inline(always)]
pub fn mask_transposed(probabilities: &mut Accumulators, columns: u32, first_key: u32, first_query: u32) {
    let diagonal = own_diagonal(first_key, first_query);
    for index in 0..columns as usize / 2 {
        probabilities[index] = if diagonal_of(index) < diagonal { 0.0 } else { probabilities[index] };
    }
}

/// Loads the per-query values (log-sum-exp or delta) of the thread's two queries among the `nth` 8 columns. `numbers`
/// is the array's address in shared memory.
#[inline(always)]
unsafe fn column_pair(numbers: u32, nth: usize) -> [f32; 2] {
    load_shared_pair(numbers + lane() % 4 * 8 + 32 * nth as u32).map(f32::from_bits)
}

/// Turns transposed scores into `P = exp(S - log_sum)`, given where shared memory has each query's log-sum.
#[inline(always)]
pub unsafe fn transposed_probabilities(
    scores: &mut Accumulators,
    columns: u32,
    scale_log2: f32,
    log_sums: u32,
) {
    for nth in 0..columns as usize / 8 {
        let log_sums = column_pair(log_sums, nth);
        for i in 4 * nth..4 * nth + 4 {
            scores[i] = exp2(fma_minus(scores[i], scale_log2, log_sums[i % 2]));
        }
    }
}

/// Turns a transposed `dP` into `dS = P (dP - delta)`, given where shared memory has each query's delta.
#[inline(always)]
pub unsafe fn transposed_score_gradients(dp: &mut Accumulators, p: &Accumulators, columns: u32, deltas: u32) {
    for nth in 0..columns as usize / 8 {
        let deltas = column_pair(deltas, nth);
        for i in 4 * nth..4 * nth + 4 {
            dp[i] = p[i] * (dp[i] - deltas[i % 2]);
        }
    }
}

/// Multiplies each of the thread's two rows of `N` columns by its factor.
#[inline(always)]
pub fn scale_rows<const N: u32>(values: &mut Accumulators, factors: [f32; 2]) {
    for index in 0..N as usize / 2 {
        values[index] *= factors[row_of(index)];
    }
}

/// The sum over the four lanes that hold a row. The whole warp calls it.
#[inline(always)]
pub unsafe fn row_sum(value: f32) -> f32 {
    let pair = value + shuffle_xor(value, 1);
    pair + shuffle_xor(pair, 2)
}

/// The running maximum and sum of the thread's two rows. Scores are scaled to base 2.
pub struct OnlineSoftmax {
    max: [f32; 2],
    /// The running sum over this thread's columns alone. [`Self::finish`] adds up the four lanes of a row.
    sum: [f32; 2],
}

impl OnlineSoftmax {
    pub const EMPTY: Self = Self { max: [f32::NEG_INFINITY; 2], sum: [0.0; 2] };

    /// Turns scores into unnormalised probabilities, and returns the factors that rescale the output so far. In the
    /// first call each row must have an unmasked key. The whole warp calls it.
    #[inline(always)]
    pub unsafe fn update(&mut self, scores: &mut Accumulators, columns: u32, scale_log2: f32) -> [f32; 2] {
        let mut factors = [0.0; 2];
        for row in 0..2 {
            let at = |nth: usize| nth / 2 * 4 + 2 * row + nth % 2;
            // Two chains of maxima, so that each instruction need not wait for the one before.
            let mut chains = [scores[at(0)], scores[at(1)]];
            for nth in 2..columns as usize / 4 {
                chains[nth % 2] = chains[nth % 2].max(scores[at(nth)]);
            }
            let mut max = chains[0].max(chains[1]);
            max = max.max(shuffle_xor(max, 1));
            max = self.max[row].max(max.max(shuffle_xor(max, 2)) * scale_log2);
            factors[row] = exp2(self.max[row] - max);
            self.max[row] = max;
            self.sum[row] *= factors[row];
            for nth in 0..columns as usize / 4 {
                scores[at(nth)] = exp2(fma_minus(scores[at(nth)], scale_log2, max));
                self.sum[row] += scores[at(nth)];
            }
        }
        factors
    }

    /// Stores the log-sums of the warp's first `rows` rows from `address` on, and returns the factors that normalise
    /// the output. The whole warp calls it.
    #[inline(always)]
    pub unsafe fn finish(self, address: u64, rows: u32) -> [f32; 2] {
        from_fn(|half| {
            let sum = row_sum(self.sum[half]);
            let row = lane() / 4 + 8 * half as u32;
            if row < rows && lane().is_multiple_of(4) {
                store_f32(address + u64::from(4 * row), self.max[half] + log2(sum));
            }
            reciprocal(sum)
        })
    }
}
