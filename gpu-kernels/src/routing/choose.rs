//! Each token's top `k` experts and their weights, and the backward of that. A thread takes a token.
//!
//! The weights are the softmax of the scores over the chosen experts. With `k` = 1 that would be constant, so the
//! weight is then the expert's probability among all.

use crate::math::{exp2, fma};
use crate::matrix::Mat;
use crate::operands;
use crate::operands::{ElementAccess, PerThread};

operands! {
    /// The argument of `route`.
    Route
    reads {
        /// `[tokens, experts]`, in f32.
        scores,
        /// A row of f32: each expert's load, which is its fraction of all choices in the step before.
        expert_load,
    }
    writes {
        /// `[tokens, k]`: distinct experts, the best first. Ties go to the lower index, and NaN counts as -inf.
        choices,
        /// `[tokens, k]`, in f32.
        weights,
        /// An f32 for each token: `coefficient * sum(load * probability)`.
        balance,
    }
    with {
        /// The load-balancing loss's factor.
        coefficient: f32,
    }
}

operands! {
    /// The argument of `route_backward`.
    RouteBackward
    reads {
        /// `[tokens, experts]` in f32: the router's scores, kept from the forward pass.
        scores,
        /// `[1, experts]` in f32: the load that the forward pass read.
        expert_load,
        /// `[tokens, k]`: the experts that the forward pass chose.
        choices,
        /// `[tokens, k]` in f32: the weights that the forward pass gave them.
        weights,
        /// `[tokens, k]` in f32: the weights' gradient.
        gradient,
    }
    writes {
        /// The scores' gradient, that of the load-balancing loss included.
        out,
    }
    with {
        /// The load-balancing loss's factor, as in [`Route`].
        coefficient: f32,
    }
}

/// One token's softmax over all the experts.
struct Softmax {
    highest: f32,
    total: f32,
    /// The mean of the experts' load under it.
    mean_load: f32,
}

impl Softmax {
    #[inline(always)]
    fn new(memory: &impl ElementAccess, scores: &Mat, expert_load: &Mat, token: u64) -> Self {
        let mut this = Self { highest: f32::NEG_INFINITY, total: 0.0, mean_load: 0.0 };
        for expert in 0..scores.cols {
            let score = memory.number(scores, token, expert);
            this.highest = if score > this.highest { score } else { this.highest };
        }
        for expert in 0..scores.cols {
            let odds = this.odds(memory.number(scores, token, expert));
            this.total += odds;
            this.mean_load = fma(odds, memory.number(expert_load, 0, expert), this.mean_load);
        }
        Self { mean_load: this.mean_load / this.total, ..this }
    }

    #[inline(always)]
    fn odds(&self, score: f32) -> f32 {
        exp2((score - self.highest) * core::f32::consts::LOG2_E)
    }
}

impl PerThread for Route {
    #[inline(always)]
    fn threads(&self) -> u64 {
        self.scores.rows
    }

    #[inline(always)]
    fn work<C: ElementAccess>(&self, memory: &mut C, token: u64) {
        let softmax = Softmax::new(memory, &self.scores, &self.expert_load, token);
        let k = self.choices.cols;
        memory.set_number(&self.balance, token, 0, self.coefficient * softmax.mean_load);
        let ahead = |(a, first): (f32, u64), (b, second): (f32, u64)| a > b || (a == b && first < second);
        let mut previous = (0.0, 0);
        let mut chosen_total = 0.0;
        for place in 0..k {
            let mut best = (f32::NEG_INFINITY, u64::MAX);
            for expert in 0..self.scores.cols {
                let score = memory.number(&self.scores, token, expert);
                let this = (if score.is_nan() { f32::NEG_INFINITY } else { score }, expert);
                if (place == 0 || ahead(previous, this)) && ahead(this, best) {
                    best = this;
                }
            }
            memory.set_word(&self.choices, token, place, best.1 as u32);
            chosen_total += softmax.odds(memory.number(&self.scores, token, best.1));
            previous = best;
        }
        for place in 0..k {
            let score = memory.number(&self.scores, token, memory.word(&self.choices, token, place).into());
            let weight = softmax.odds(score) / if k == 1 { softmax.total } else { chosen_total };
            memory.set_number(&self.weights, token, place, weight);
        }
    }
}

impl PerThread for RouteBackward {
    #[inline(always)]
    fn threads(&self) -> u64 {
        self.scores.rows
    }

    #[inline(always)]
    fn work<C: ElementAccess>(&self, memory: &mut C, token: u64) {
        let softmax = Softmax::new(memory, &self.scores, &self.expert_load, token);
        let k = self.choices.cols;
        let chosen = |memory: &C, place| u64::from(memory.word(&self.choices, token, place));
        let odds = |memory: &C, expert| softmax.odds(memory.number(&self.scores, token, expert));
        // Where one probability is nearly 1, `1 - p` and the like would cancel. So all is taken relative to the best.
        let best = chosen(memory, 0);
        let mut others = 0.0;
        let mut mean_above = 0.0;
        let above = |memory: &C, expert| {
            memory.number(&self.expert_load, 0, expert) - memory.number(&self.expert_load, 0, best)
        };
        for expert in 0..self.scores.cols {
            let probability = if expert == best { 0.0 } else { odds(memory, expert) / softmax.total };
            others += probability;
            mean_above = fma(probability, above(memory, expert), mean_above);
        }
        let weight = |memory: &C, place| memory.number(&self.weights, token, place);
        let slope = |memory: &C, place| memory.number(&self.gradient, token, place);
        for expert in 0..self.scores.cols {
            let probability = odds(memory, expert) / softmax.total;
            let mut sum = probability * self.coefficient * (above(memory, expert) - mean_above);
            if k == 1 {
                sum = fma(
                    weight(memory, 0) * slope(memory, 0),
                    if expert == best { others } else { -probability },
                    sum,
                );
            }
            for place in (0..k).filter(|&place| chosen(memory, place) == expert) {
                for other in 0..k {
                    sum = fma(
                        weight(memory, place) * weight(memory, other),
                        slope(memory, place) - slope(memory, other),
                        sum,
                    );
                }
            }
            memory.set_number(&self.out, token, expert, sum);
        }
    }
}
