//! Each token's top `k` experts and their weights, and the backward of that. A warp takes a token, and its lanes take
//! the experts in turn. The CPU runs the same code as a warp of one lane.

use crate::math::{exp2, fma};
use crate::matrix::Mat;
use crate::operands;
use crate::operands::{ElementAccess, Lanes, PerWarp};
use core::array::from_fn;

/// What the weights of a token's chosen experts are.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertWeighting {
    /// Their probabilities among all experts.
    Probabilities,
    /// Their probabilities, scaled to add up to 1 over the chosen experts.
    Renormalized,
}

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
        /// What `weights` gets.
        weighting: ExpertWeighting,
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
        /// As in [`Route`].
        weighting: ExpertWeighting,
    }
}

impl<M: Copy> Route<M> {
    /// The kernel that gives the scores' gradient in `out`, from that of this one's weights.
    pub fn backward(&self, gradient: M, out: M) -> RouteBackward<M> {
        let Self { scores, expert_load, choices, weights, coefficient, weighting, .. } = *self;
        RouteBackward { scores, expert_load, choices, weights, gradient, out, coefficient, weighting }
    }
}

/// A lane's part of one token's softmax. Where it has fewer than `HELD` experts, the rest is zeros.
struct Softmax<const HELD: usize> {
    /// The scores as sort keys: see [`sort_key`]. A key of 0 marks an expert that is absent or already chosen.
    keys: [u32; HELD],
    /// `exp(score - highest score)`.
    exps: [f32; HELD],
    loads: [f32; HELD],
    /// The softmax's denominator: the sum of `exps` over all experts.
    total: f32,
}

/// An integer above 0 that is ordered as the scores are. NaN counts as -inf, and -0 as 0.
#[inline(always)]
fn sort_key(score: f32) -> u32 {
    let bits = if score.is_nan() { f32::NEG_INFINITY } else { score + 0.0 }.to_bits();
    if bits >> 31 == 0 { bits | 1 << 31 } else { !bits }
}

#[inline(always)]
fn score_of(key: u32) -> f32 {
    f32::from_bits(if key >> 31 == 0 { !key } else { key & !(1 << 31) })
}

#[inline(always)]
fn largest<const HELD: usize>(lanes: impl Lanes, values: &[u32; HELD]) -> u32 {
    lanes.max(values.iter().fold(0, |largest, &value| value.max(largest)))
}

#[inline(always)]
fn sum<const HELD: usize>(lanes: impl Lanes, term: impl Fn(usize) -> f32) -> f32 {
    lanes.sum((0..HELD).fold(0.0, |sum, nth| sum + term(nth)))
}

impl<const HELD: usize> Softmax<HELD> {
    #[inline(always)]
    fn new(
        memory: &impl ElementAccess,
        lanes: impl Lanes,
        scores: &Mat,
        expert_load: &Mat,
        token: u64,
    ) -> Self {
        let exists = |nth| u64::from(lanes.item(nth)) < scores.cols;
        let read =
            |mat, row, nth| if exists(nth) { memory.number(mat, row, lanes.item(nth).into()) } else { 0.0 };
        let own_scores: [f32; HELD] = from_fn(|nth| read(scores, token, nth));
        let loads = from_fn(|nth| read(expert_load, 0, nth));
        let keys = from_fn(|nth| if exists(nth) { sort_key(own_scores[nth]) } else { 0 });
        let highest = score_of(largest(lanes, &keys));
        let exps: [f32; HELD] = from_fn(|nth| {
            if exists(nth) { exp2((own_scores[nth] - highest) * core::f32::consts::LOG2_E) } else { 0.0 }
        });
        Self { keys, exps, loads, total: sum::<HELD>(lanes, |nth| exps[nth]) }
    }
}

impl PerWarp for Route {
    #[inline(always)]
    fn warps(&self) -> u64 {
        self.scores.rows
    }

    #[inline(always)]
    fn items(&self) -> u64 {
        self.scores.cols
    }

    #[inline(always)]
    fn work<const HELD: usize>(&self, memory: &mut impl ElementAccess, lanes: impl Lanes, token: u64) {
        let Softmax { mut keys, exps, loads, total } =
            Softmax::<HELD>::new(memory, lanes, &self.scores, &self.expert_load, token);
        let mean_load = sum::<HELD>(lanes, |nth| exps[nth] * loads[nth]) / total;
        if lanes.item(0) == 0 {
            memory.set_number(&self.balance, token, 0, self.coefficient * mean_load);
        }
        // A chosen expert's place among the choices, counted from 1.
        let mut places = [0; HELD];
        for place in 1..=self.choices.cols as u32 {
            let best = largest(lanes, &keys);
            let tied: [u32; HELD] = from_fn(|nth| if keys[nth] == best { !lanes.item(nth) } else { 0 });
            let expert = !largest(lanes, &tied);
            places = from_fn(|nth| if lanes.item(nth) == expert { place } else { places[nth] });
            keys = from_fn(|nth| if lanes.item(nth) == expert { 0 } else { keys[nth] });
        }
        let divisor = match self.weighting {
            ExpertWeighting::Probabilities => total,
            ExpertWeighting::Renormalized => {
                sum::<HELD>(lanes, |nth| if places[nth] > 0 { exps[nth] } else { 0.0 })
            }
        };
        for (nth, place) in places.into_iter().enumerate() {
            if place > 0 {
                memory.set_word(&self.choices, token, (place - 1).into(), lanes.item(nth));
                memory.set_number(&self.weights, token, (place - 1).into(), exps[nth] / divisor);
            }
        }
    }
}

impl PerWarp for RouteBackward {
    #[inline(always)]
    fn warps(&self) -> u64 {
        self.scores.rows
    }

    #[inline(always)]
    fn items(&self) -> u64 {
        self.scores.cols
    }

    /// Where one probability is nearly 1, terms such as `1 - p` would lose their digits to cancellation. So loads and
    /// gradients are taken relative to the best expert's.
    #[inline(always)]
    fn work<const HELD: usize>(&self, memory: &mut impl ElementAccess, lanes: impl Lanes, token: u64) {
        let Softmax { exps, loads, total, .. } =
            Softmax::<HELD>::new(memory, lanes, &self.scores, &self.expert_load, token);
        let best = memory.word(&self.choices, token, 0);
        let best_load = memory.number(&self.expert_load, 0, best.into());
        let best_grad = memory.number(&self.gradient, token, 0);
        let inverse_total = 1.0 / total;
        let probabilities = exps.map(|exp| exp * inverse_total);
        let of_others = |nth: usize| if lanes.item(nth) == best { 0.0 } else { probabilities[nth] };
        let others = sum::<HELD>(lanes, of_others);
        let mean_above = sum::<HELD>(lanes, |nth| of_others(nth) * (loads[nth] - best_load));

        // Each expert's weight and its gradient, which are 0 unless it was chosen, and sums over all choices but the best.
        let mut chosen = [(0.0, 0.0); HELD];
        let mut weighted_grads = 0.0;
        let mut weighted_above = 0.0;
        for place in 0..self.choices.cols {
            let expert = memory.word(&self.choices, token, place);
            let weight = memory.number(&self.weights, token, place);
            let grad = memory.number(&self.gradient, token, place);
            chosen = from_fn(|nth| if lanes.item(nth) == expert { (weight, grad) } else { chosen[nth] });
            if place > 0 {
                weighted_grads = fma(weight, grad, weighted_grads);
                weighted_above = fma(weight, grad - best_grad, weighted_above);
            }
        }
        let best_term = memory.number(&self.weights, token, 0) * best_grad;
        for (nth, (weight, grad)) in chosen.into_iter().enumerate() {
            let expert = lanes.item(nth);
            let probability = probabilities[nth];
            let through_weights = match self.weighting {
                ExpertWeighting::Renormalized => weight * (grad - best_grad - weighted_above),
                ExpertWeighting::Probabilities if expert == best => weight * (grad * others - weighted_grads),
                ExpertWeighting::Probabilities => probability * (grad - best_term - weighted_grads),
            };
            let through_balance = probability * self.coefficient * (loads[nth] - best_load - mean_above);
            if u64::from(expert) < self.scores.cols {
                memory.set_number(&self.out, token, expert.into(), through_weights + through_balance);
            }
        }
    }
}
