//! What a step decides once all ranks' totals are in: whether to update, at what learning rate, and whether the run
//! goes on.

use crate::math::{sin_turns, sqrt};
use crate::operands;
use crate::operands::{ElementAccess, PerThread};

/// The columns of the row of totals, which is summed over all ranks.
pub mod total {
    /// The model's loss, without the load-balancing losses.
    pub const LOSS: u64 = 0;
    /// The load-balancing losses.
    pub const BALANCE: u64 = 1;
    /// The sum of the gradients' squares. If any gradient is not finite, neither is this sum.
    pub const SQUARES: u64 = 2;
    /// How many ranks ask to stop.
    pub const STOPS: u64 = 3;
    /// How many places there are.
    pub const COUNT: u64 = 4;
}

/// The columns of a step's metrics. Every rank reports the same values.
pub mod metric {
    /// The model's loss over the whole batch, without the load-balancing losses.
    pub const LOSS: usize = 0;
    /// The layers' load-balancing losses, added up.
    pub const BALANCE: usize = 1;
    /// The norm of all gradients, before clipping.
    pub const NORM: usize = 2;
    /// The learning rate.
    pub const LEARNING_RATE: usize = 3;
    /// A [`super::StepState`].
    pub const STATE: usize = 4;
    /// How many there are.
    pub const COUNT: usize = 5;
}

/// The columns of the row of update parameters, which the optimisers read.
pub mod update_param {
    /// 1 to update, and 0 to leave the weights and the optimiser's state unchanged.
    pub const UPDATE: u64 = 0;
    /// SGD's learning rate, with the clipping in it. It is 0 where there is no update.
    pub const SGD_LEARNING_RATE: u64 = 1;
    /// The learning rate.
    pub const LEARNING_RATE: u64 = 2;
    /// The factor that clips the gradients.
    pub const CLIP: u64 = 3;
    /// `1 / (1 - beta1^t)`.
    pub const FIRST_CORRECTION: u64 = 4;
    /// `1 / sqrt(1 - beta2^t)`.
    pub const SECOND_CORRECTION: u64 = 5;
    /// How many places there are.
    pub const COUNT: u64 = 6;
}

/// The outcome of a step. After any state but `Running`, later steps change nothing but the step number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepState {
    /// The update was made.
    Running,
    /// The update was made, and some rank had asked to stop.
    Stopped,
    /// The loss or a gradient was not finite, and no update is made.
    NonFinite,
    /// An earlier step ended the run.
    Halted,
}

impl StepState {
    /// Reads the state from a step's metrics.
    pub fn of(metrics: &[f32]) -> Self {
        [Self::Running, Self::Stopped, Self::NonFinite, Self::Halted]
            [(metrics[metric::STATE] as usize).min(3)]
    }
}

operands! {
    /// The argument of `decide`, which is one thread.
    StepControl
    reads {
        /// See [`total`].
        totals,
        /// The number of steps done: two words, the low one first.
        step,
    }
    writes {
        /// See [`metric`]. It also reads the state that the step before left there.
        metrics,
        /// See [`update_param`].
        update_params,
    }
    with {
        /// Steps over which the learning rate rises to its peak.
        warmup: u64,
        /// Steps for which it then stays there.
        constant_steps: u64,
        /// Steps over which it then falls along half a cosine, or 0 if it stays.
        decay_steps: u64,
        /// The peak learning rate.
        learning_rate: f32,
        /// The learning rate that it falls to.
        min_learning_rate: f32,
        /// The largest norm that passes unclipped, which may be infinite.
        clip: f32,
        /// AdamW's betas, for the bias corrections.
        betas: [f32; 2],
    }
}

impl StepControl {
    #[inline(always)]
    fn learning_rate_at(&self, step: u64) -> f32 {
        if step < self.warmup {
            return self.learning_rate * ((step + 1) as f32 / self.warmup as f32);
        }
        match (step - self.warmup).checked_sub(self.constant_steps) {
            None => self.learning_rate,
            Some(_) if self.decay_steps == 0 => self.learning_rate,
            Some(past) if past >= self.decay_steps => self.min_learning_rate,
            Some(past) => {
                let left = (self.decay_steps - past) as f64 / self.decay_steps as f64;
                let sine = sin_turns((left * f64::from(1u32 << 30)) as u32);
                self.min_learning_rate + (self.learning_rate - self.min_learning_rate) * sine * sine
            }
        }
    }
}

/// `1 - base^exponent`. It is computed in f64, because f32 loses too many digits for a base near 1.
#[inline(always)]
fn one_less_power(base: f32, mut exponent: u64) -> f32 {
    let mut base = f64::from(base);
    let mut power = 1.0;
    while exponent > 0 {
        power *= if exponent % 2 == 1 { base } else { 1.0 };
        base *= base;
        exponent /= 2;
    }
    (1.0 - power) as f32
}

impl PerThread for StepControl {
    #[inline(always)]
    fn threads(&self) -> u64 {
        1
    }

    #[inline(always)]
    fn work<C: ElementAccess>(&self, memory: &mut C, _: u64) {
        let step = u64::from(memory.word(&self.step, 0, 1)) << 32 | u64::from(memory.word(&self.step, 0, 0));
        let total = |place| memory.number(&self.totals, 0, place);
        let loss = total(total::LOSS);
        let balance = total(total::BALANCE);
        let norm = sqrt(total(total::SQUARES));
        let state = if memory.number(&self.metrics, 0, metric::STATE as u64) != 0.0 {
            StepState::Halted
        } else if !(loss + balance + norm).is_finite() {
            StepState::NonFinite
        } else if total(total::STOPS) > 0.0 {
            StepState::Stopped
        } else {
            StepState::Running
        };
        let learning_rate = self.learning_rate_at(step);
        let update = matches!(state, StepState::Running | StepState::Stopped);
        let clip = if norm + 1e-6 > self.clip { self.clip / (norm + 1e-6) } else { 1.0 };

        let mut report = |place: usize, value| memory.set_number(&self.metrics, 0, place as u64, value);
        report(metric::LOSS, loss);
        report(metric::BALANCE, balance);
        report(metric::NORM, norm);
        report(metric::LEARNING_RATE, learning_rate);
        report(metric::STATE, f32::from(state as u8));
        let mut set_param = |place, value| memory.set_number(&self.update_params, 0, place, value);
        set_param(update_param::UPDATE, update.into());
        set_param(update_param::SGD_LEARNING_RATE, if update { learning_rate * clip } else { 0.0 });
        set_param(update_param::LEARNING_RATE, learning_rate);
        set_param(update_param::CLIP, clip);
        set_param(update_param::FIRST_CORRECTION, 1.0 / one_less_power(self.betas[0], step + 1));
        set_param(update_param::SECOND_CORRECTION, 1.0 / sqrt(one_less_power(self.betas[1], step + 1)));
    }
}

operands! {
    /// The argument of `update_shares`. A thread takes a layer.
    UpdateExpertLoad
    reads {
        /// `[layers, experts]`, in f32: how often each expert was chosen in this step.
        counts,
        /// See [`update_param`].
        update_params,
    }
    writes {
        /// Each count over its row's sum, if the step makes an update.
        expert_load,
    }
}

impl PerThread for UpdateExpertLoad {
    #[inline(always)]
    fn threads(&self) -> u64 {
        self.expert_load.rows
    }

    #[inline(always)]
    fn work<C: ElementAccess>(&self, memory: &mut C, layer: u64) {
        if memory.number(&self.update_params, 0, update_param::UPDATE) != 0.0 {
            let experts = 0..self.expert_load.cols;
            let sum =
                experts.clone().fold(0.0, |sum, expert| sum + memory.number(&self.counts, layer, expert));
            for expert in experts {
                memory.set_number(
                    &self.expert_load,
                    layer,
                    expert,
                    memory.number(&self.counts, layer, expert) / sum,
                );
            }
        }
    }
}
