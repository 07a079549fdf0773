//! The flags of a model's optimiser.

use super::model::MAIN_FLAGS;
use crate::Result;
use crate::error::require;
use crate::model::{Optimizer, OptimizerKind};
use clap::{Args, ValueEnum};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum LrSchedule {
    /// It falls at once, over --lr-decay-steps
    Cosine,
    /// Warm-up, stable, decay: it stays at --lr, and falls over the run's last --lr-decay-steps
    Wsd,
}

#[derive(Args)]
#[command(next_help_heading = "Optimiser of a model", allow_negative_numbers = true)]
pub(super) struct OptimizerFlags {
    /// The update, as PyTorch's optimiser of that name makes it
    #[arg(long, value_enum, default_value = "adamw", requires = "source")]
    optimizer: OptimizerKind,
    /// The peak learning rate [default: 1e-3; for a language model, by its width]
    #[arg(long, requires = "source", help_heading = MAIN_FLAGS, display_order = 50)]
    lr: Option<f32>,
    /// What the learning rate does after the warm-up
    #[arg(long, value_enum, default_value = "cosine", requires = "source")]
    pub lr_schedule: LrSchedule,
    /// Steps over which the learning rate rises to --lr [default: 0; for a language model, 5% of the steps]
    #[arg(long, value_name = "STEPS", requires = "source")]
    pub lr_warmup: Option<u64>,
    /// Steps over which it falls to --min-lr along a cosine; with 0 it stays [default: 0; for a language model, all after the warm-up; under `wsd`, a fifth of the steps]
    #[arg(long, value_name = "STEPS", requires = "source")]
    pub lr_decay_steps: Option<u64>,
    /// The learning rate that it falls to [default: 0]
    #[arg(long, value_name = "LR", requires = "source")]
    min_lr: Option<f32>,
    /// Scale the gradients down where the norm of them all is above this [default: none; for a language model, 1]
    #[arg(long, value_name = "NORM", value_parser = clipping, requires = "source")]
    clip: Option<Clipping>,
    /// AdamW's decay rates [default: 0.9,0.999; for a language model, 0.9,0.95]
    #[arg(long, value_name = "B1,B2", value_parser = pair, requires = "source")]
    betas: Option<[f32; 2]>,
    /// AdamW's epsilon [default: 1e-8]
    #[arg(long, requires = "source")]
    adam_eps: Option<f32>,
    /// AdamW's decay of every weight but a language model's gains and biases [default: 0.01; for a language model, 0.1]
    #[arg(long, requires = "source")]
    weight_decay: Option<f32>,
}

/// The value of `--clip`: a norm, or `none`.
#[derive(Clone, Copy)]
struct Clipping(Option<f32>);

fn clipping(text: &str) -> Result<Clipping, &'static str> {
    (text != "none")
        .then(|| text.parse())
        .transpose()
        .map(Clipping)
        .map_err(|_| "it must be a number, or none")
}

fn pair(text: &str) -> Result<[f32; 2], &'static str> {
    let number = |text: &str| text.trim().parse().ok();
    let pair = text.split_once(',').and_then(|(first, second)| Some([number(first)?, number(second)?]));
    pair.ok_or("it must be two numbers with a comma between them")
}

impl OptimizerFlags {
    /// The optimiser of a run that stops at the step `steps`. Settings that no flag gives come from `defaults`.
    pub fn with_defaults(&self, defaults: Optimizer, steps: u64) -> Result<Optimizer> {
        let Self {
            optimizer,
            lr,
            lr_warmup,
            lr_decay_steps,
            min_lr,
            clip,
            betas,
            adam_eps,
            weight_decay,
            ..
        } = *self;
        require!(
            optimizer == OptimizerKind::Adamw
                || (betas.is_none() && adam_eps.is_none() && weight_decay.is_none()),
            "--betas, --adam-eps and --weight-decay are only for --optimizer adamw"
        );
        let warmup = lr_warmup.unwrap_or(defaults.warmup);
        let after_warmup = steps.saturating_sub(warmup);
        let (constant_steps, decay_steps) = match self.lr_schedule {
            LrSchedule::Cosine => (0, lr_decay_steps.unwrap_or(defaults.decay_steps)),
            LrSchedule::Wsd => {
                let decay_steps = lr_decay_steps.unwrap_or(steps.div_ceil(5).min(after_warmup));
                (after_warmup.saturating_sub(decay_steps), decay_steps)
            }
        };
        Ok(Optimizer {
            kind: optimizer,
            learning_rate: lr.unwrap_or(defaults.learning_rate),
            warmup,
            constant_steps,
            decay_steps,
            min_learning_rate: min_lr.unwrap_or(defaults.min_learning_rate),
            clip: clip.map_or(defaults.clip, |Clipping(norm)| norm),
            betas: betas.unwrap_or(defaults.betas),
            epsilon: adam_eps.unwrap_or(defaults.epsilon),
            weight_decay: weight_decay.unwrap_or(defaults.weight_decay),
        })
    }
}
