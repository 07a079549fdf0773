//! What a language model's run chooses where its flags say nothing. The manual lists the rules.

use super::Corpus;
use crate::launch::Backend;
use crate::model::{Decoder, Optimizer, OptimizerKind, Parallelism};
use crate::program::DType;

/// The batch shrinks until an epoch has at least this many steps, or until it has the fewest tokens.
const STEPS_IN_AN_EPOCH: u64 = 64;
const FEWEST_STEP_TOKENS: u64 = 256;
const DEFAULT_LENGTH: u64 = 2048;
const DEFAULT_CPU_LENGTH: u64 = 512;
/// Sequences grow to hold the longest conversation, up to this length.
const LONGEST_CONVERSATION: u64 = 4096;

/// What the choices depend on.
#[derive(Clone, Copy)]
pub struct LanguageDefaults<'a> {
    pub decoder: &'a Decoder,
    pub backend: Backend,
    pub layout: Parallelism,
    /// With no corpus, the defaults assume a large data set.
    pub corpus: Option<&'a Corpus>,
}

impl LanguageDefaults<'_> {
    pub fn dtype(&self) -> DType {
        if self.backend == Backend::Cpu { DType::F32 } else { DType::Bf16 }
    }

    /// The most tokens in a step, over all replicas.
    fn most_step_tokens(&self) -> u64 {
        if self.backend == Backend::Cpu { 2048 } else { (self.layout.dp as u64).saturating_mul(32_768) }
    }

    fn step_tokens(&self) -> u64 {
        let tokens = self.corpus.map_or(u64::MAX, Corpus::tokens) / STEPS_IN_AN_EPOCH;
        (1 << tokens.max(FEWEST_STEP_TOKENS).ilog2()).min(self.most_step_tokens())
    }

    /// The length of a sequence for training.
    pub fn training_length(&self) -> u64 {
        let default = if self.backend == Backend::Cpu { DEFAULT_CPU_LENGTH } else { DEFAULT_LENGTH };
        self.length_from(default.min(self.step_tokens()))
    }

    /// The length of a sequence for `runtime eval`. The loss depends on it, so it is the same on every device.
    pub fn evaluation_length(&self) -> u64 {
        self.length_from(
            DEFAULT_LENGTH.min(self.corpus.map_or(u64::MAX, |corpus| corpus.tokens().next_multiple_of(64))),
        )
    }

    fn length_from(&self, default: u64) -> u64 {
        let limit = longest_sequence(self.decoder);
        let rows = self.corpus.and_then(Corpus::row_length).filter(|&length| length <= limit);
        let conversation = self.corpus.and_then(Corpus::longest_conversation).unwrap_or(0);
        rows.unwrap_or(default.max(conversation.next_multiple_of(64).min(LONGEST_CONVERSATION)).min(limit))
    }

    /// The sequences of a training step.
    pub fn training_batch(&self, seq_len: u64) -> u64 {
        self.divisible(self.step_tokens() / seq_len.max(1))
    }

    /// The sequences of a step of `runtime eval`, which has `count` in all.
    pub fn evaluation_batch(&self, seq_len: u64, count: u64) -> u64 {
        self.divisible(count.min(self.most_step_tokens() / seq_len.max(1)))
    }

    /// Rounds a number of sequences up, so that every microbatch of every replica gets equally many.
    fn divisible(&self, sequences: u64) -> u64 {
        let ways = (self.layout.dp as u64).saturating_mul(self.layout.microbatches as u64).max(1);
        sequences.div_ceil(ways).max(1).saturating_mul(ways)
    }
}

/// The most tokens that a model was made to read at once, and that we can attend over.
pub fn longest_sequence(decoder: &Decoder) -> u64 {
    decoder.max_positions.min(decoder.sliding_window.unwrap_or(u64::MAX))
}

/// Where a run's first weights come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrainingKind {
    FineTuning,
    PreTraining,
}

impl TrainingKind {
    /// The optimiser for a run of so many steps, with the warm-up that was asked for, if any. Published learning rates
    /// fall about as one over the model's width, and are some fifteen times lower for fine-tuning.
    pub fn optimizer(self, decoder: &Decoder, steps: u64, warmup: Option<u64>) -> Optimizer {
        let for_pre_training = (1.0 / decoder.d_model as f32).min(2e-3);
        let learning_rate = match self {
            Self::FineTuning => for_pre_training / 15.0,
            Self::PreTraining => for_pre_training,
        };
        let one_digit = format!("{learning_rate:.0e}").parse().unwrap_or(learning_rate);
        let warmup = warmup.unwrap_or(steps.div_ceil(20).min(2000));
        Optimizer {
            warmup,
            decay_steps: steps.saturating_sub(warmup),
            clip: Some(1.0),
            betas: [0.9, 0.95],
            weight_decay: 0.1,
            ..Optimizer::new(OptimizerKind::Adamw, one_digit)
        }
    }
}

/// The steps between evaluations: a tenth of the run, or more where they would take over about a sixth of its time.
pub fn evaluation_interval(steps: u64, held_out_batches: u64) -> u64 {
    steps.div_ceil(10).max(2 * held_out_batches)
}
