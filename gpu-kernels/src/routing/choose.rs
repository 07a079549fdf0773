//! Each token's top `k` experts and their weights, and the backward of that. A thread takes a token.
//!
//! The weights are the softmax of the scores over the chosen experts. With `k` = 1 that would be constant, so the
//! weight is then the expert's probability among all.

use crate::math::{exp2, fma};
use crate::matrix::Mat;
use crate::operands::{Cells, Independent, operands};

operands! {
    /// The argument of `route`.
    Route
    reads {
        /// `[tokens, experts]`, in f32.
        scores,
        /// A row of f32: each expert's share of the choices in the step before.
        shares,
    }
    writes {
        /// `[tokens, k]`: distinct experts, the best first. Ties go to the lower index, and NaN counts as -inf.
        choices,
        /// `[tokens, k]`, in f32.
        weights,
        /// An f32 for each token: `coefficient * sum(share * probability)`.
        balance,
    }
    with {
        /// Of the load-balancing loss.
        coefficient: f32,
    }
}

operands! {
    /// The argument of `route_backward`.
    RouteBackward
    reads {
        /// As in the forward pass.
        scores,
        /// Likewise.
        shares,
        /// Likewise.
        choices,
        /// Likewise.
        weights,
        /// That of the weights, in f32.
        gradient,
    }
    writes {
        /// The scores' gradient, that of the load-balancing loss included.
        out,
    }
    with {
        /// As in the forward pass.
        coefficient: f32,
    }
}

/// One token's softmax over all the experts.
struct Softmax {
    highest: f32,
    total: f32,
    /// The mean of the experts' shares under it.
    mean_share: f32,
}

impl Softmax {
    #[inline(always)]
    fn new(cells: &impl Cells, scores: &Mat, shares: &Mat, token: u64) -> Self {
        let mut this = Self { highest: f32::NEG_INFINITY, total: 0.0, mean_share: 0.0 };
        for expert in 0..scores.cols {
            let score = cells.number(scores, token, expert);
            this.highest = if score > this.highest { score } else { this.highest };
        }
        for expert in 0..scores.cols {
            let odds = this.odds(cells.number(scores, token, expert));
            this.total += odds;
            this.mean_share = fma(odds, cells.number(shares, 0, expert), this.mean_share);
        }
        Self { mean_share: this.mean_share / this.total, ..this }
    }

    #[inline(always)]
    fn odds(&self, score: f32) -> f32 {
        exp2((score - self.highest) * core::f32::consts::LOG2_E)
    }
}

impl Independent for Route {
    #[inline(always)]
    fn threads(&self) -> u64 {
        self.scores.rows
    }

    #[inline(always)]
    fn work<C: Cells>(&self, cells: &mut C, token: u64) {
        let (softmax, k) = (Softmax::new(cells, &self.scores, &self.shares, token), self.choices.cols);
        cells.set_number(&self.balance, token, 0, self.coefficient * softmax.mean_share);
        let ahead = |(a, first): (f32, u64), (b, second): (f32, u64)| a > b || (a == b && first < second);
        let (mut previous, mut chosen_total) = ((0.0, 0), 0.0);
        for place in 0..k {
            let mut best = (f32::NEG_INFINITY, u64::MAX);
            for expert in 0..self.scores.cols {
                let score = cells.number(&self.scores, token, expert);
                let this = (if score.is_nan() { f32::NEG_INFINITY } else { score }, expert);
                if (place == 0 || ahead(previous, this)) && ahead(this, best) {
                    best = this;
                }
            }
            cells.set_word(&self.choices, token, place, best.1 as u32);
            chosen_total += softmax.odds(cells.number(&self.scores, token, best.1));
            previous = best;
        }
        for place in 0..k {
            let score = cells.number(&self.scores, token, cells.word(&self.choices, token, place).into());
            let weight = softmax.odds(score) / if k == 1 { softmax.total } else { chosen_total };
            cells.set_number(&self.weights, token, place, weight);
        }
    }
}

impl Independent for RouteBackward {
    #[inline(always)]
    fn threads(&self) -> u64 {
        self.scores.rows
    }

    #[inline(always)]
    fn work<C: Cells>(&self, cells: &mut C, token: u64) {
        let (softmax, k) = (Softmax::new(cells, &self.scores, &self.shares, token), self.choices.cols);
        let chosen = |cells: &C, place| u64::from(cells.word(&self.choices, token, place));
        let odds = |cells: &C, expert| softmax.odds(cells.number(&self.scores, token, expert));
        // Where one probability is nearly 1, `1 - p` and the like would cancel. So all is taken relative to the best.
        let (best, mut others, mut mean_above) = (chosen(cells, 0), 0.0, 0.0);
        let above =
            |cells: &C, expert| cells.number(&self.shares, 0, expert) - cells.number(&self.shares, 0, best);
        for expert in 0..self.scores.cols {
            let probability = if expert == best { 0.0 } else { odds(cells, expert) / softmax.total };
            (others, mean_above) = (others + probability, fma(probability, above(cells, expert), mean_above));
        }
        let weight = |cells: &C, place| cells.number(&self.weights, token, place);
        let slope = |cells: &C, place| cells.number(&self.gradient, token, place);
        for expert in 0..self.scores.cols {
            let probability = odds(cells, expert) / softmax.total;
            let mut sum = probability * self.coefficient * (above(cells, expert) - mean_above);
            if k == 1 {
                sum = fma(
                    weight(cells, 0) * slope(cells, 0),
                    if expert == best { others } else { -probability },
                    sum,
                );
            }
            for place in (0..k).filter(|&place| chosen(cells, place) == expert) {
                for other in 0..k {
                    sum = fma(
                        weight(cells, place) * weight(cells, other),
                        slope(cells, place) - slope(cells, other),
                        sum,
                    );
                }
            }
            cells.set_number(&self.out, token, expert, sum);
        }
    }
}
