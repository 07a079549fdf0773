//! The five reference models of Cptz's nccl-learning course, on 2 x 2 ranks, with its seeds and learning rates.

use crate::Result;
use crate::error::require;
use crate::model::params::WeightShape;
use crate::model::{Init, Weight};
use crate::program::{Axis, DType, Mesh};

/// The ranks of every preset.
pub const WORLD: usize = 4;

const MAX_SIZE: u64 = 1 << 30;
const MAX_ELEMENTS: u64 = 1 << 44;
const MAX_MICROBATCHES: u64 = 1024;

/// Which model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Mode {
    /// A tensor-parallel MLP whose output is all-reduced
    TpAr,
    /// The same, with a reduce-scatter and an all-gather
    TpSp,
    /// An MLP in two pipeline stages
    Pp,
    /// Two experts that each get half of the tokens
    EpBalanced,
    /// Two experts that get 7/8 and 1/8 of the tokens
    EpSkewed,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::TpAr => "tp_ar",
            Self::TpSp => "tp_sp",
            Self::Pp => "pp",
            Self::EpBalanced => "ep_balanced",
            Self::EpSkewed => "ep_skewed",
        }
    }

    pub fn has_experts(self) -> bool {
        matches!(self, Self::EpBalanced | Self::EpSkewed)
    }
}

/// A model and its sizes.
#[derive(Clone, Copy, Debug)]
pub struct Preset {
    pub mode: Mode,
    /// The tokens of a step, for each data-parallel replica.
    pub batch: u64,
    pub d_model: u64,
    pub hidden: u64,
    /// Only `pp` has more than one.
    pub microbatches: u64,
    pub dtype: DType,
}

/// The seeds of one rank's random inputs.
#[derive(Clone, Copy)]
pub struct InputSeeds {
    pub training: u64,
    /// For the check of the forward pass before training.
    pub check: u64,
}

impl Preset {
    /// Refuses sizes that cannot run, or at which tokens or hidden units would be dropped.
    pub fn validate(&self) -> Result<()> {
        let Self { mode, batch, d_model, hidden, microbatches, .. } = *self;
        let sizes = [
            ("--batch", batch),
            ("--d-model", d_model),
            ("--hidden", hidden),
            ("--microbatches", microbatches),
        ];
        for (flag, size) in sizes {
            require!(size > 0, "{flag} is 0, and must be at least 1");
            require!(size <= MAX_SIZE, "{flag} {size} is too large: the limit is {MAX_SIZE}");
        }
        let width = if mode.has_experts() { d_model } else { hidden };
        let elements = (batch * d_model).max(batch * width).max(width * d_model);
        require!(
            elements <= MAX_ELEMENTS,
            "these sizes are too large: a matrix of {elements} elements fits in no memory"
        );

        let name = mode.name();
        if mode == Mode::Pp {
            require!(
                microbatches <= batch,
                "{microbatches} microbatches are more than the {batch} tokens of --batch"
            );
            require!(
                microbatches <= MAX_MICROBATCHES,
                "{microbatches} microbatches are too many: the limit is {MAX_MICROBATCHES}"
            );
            let dropped = batch % microbatches;
            require!(
                dropped == 0,
                "--batch {batch} does not divide into {microbatches} microbatches: {dropped} of its tokens would be dropped"
            );
        } else {
            require!(
                mode == Mode::TpAr || batch % 2 == 0,
                "--batch {batch} is odd, and {name} splits it over two ranks: a token would be dropped"
            );
            require!(
                mode.has_experts() || hidden % 2 == 0,
                "--hidden {hidden} is odd, and {name} splits it over two ranks"
            );
        }
        Ok(())
    }

    /// The experts lie along the tensor-parallel axis.
    pub fn mesh(&self) -> Mesh {
        if self.mode == Mode::Pp { Mesh::new(1, 2, 2) } else { Mesh::new(2, 1, 2) }
    }

    /// The whole model: two layers in order, or two experts.
    pub fn weights(&self) -> [Weight; 2] {
        let Self { d_model, hidden, .. } = *self;
        let weight = |name: &str, rows, cols, seed| Weight {
            replicated_over: &[Axis::Dp],
            ..Weight::new(name, WeightShape::Matrix { rows, cols }, Init::Torch(seed))
        };
        if self.mode.has_experts() {
            return [
                weight("experts.0", d_model, d_model, 32200),
                weight("experts.1", d_model, d_model, 32201),
            ];
        }
        let seed = if self.mode == Mode::Pp { 32400 } else { 32001 };
        [weight("w1", hidden, d_model, seed), weight("w2", d_model, hidden, seed + 1)]
    }

    /// The tokens that enter a rank at once.
    pub fn tokens(&self) -> u64 {
        match self.mode {
            Mode::TpAr | Mode::TpSp => self.batch,
            Mode::Pp => self.batch / self.microbatches,
            Mode::EpBalanced | Mode::EpSkewed => self.batch / 2,
        }
    }

    /// How many of a rank's tokens go to each expert.
    pub fn expert_counts(&self) -> [u64; 2] {
        let first = if self.mode == Mode::EpSkewed { self.tokens() * 7 / 8 } else { self.tokens() / 2 };
        [first, self.tokens() - first]
    }

    pub fn input_seeds(&self, rank: usize) -> InputSeeds {
        let replica = rank as u64 / 2;
        let member = rank as u64 % 2;
        match self.mode {
            Mode::TpAr | Mode::TpSp => InputSeeds { training: 32100 + replica, check: 32900 + replica },
            Mode::Pp => InputSeeds { training: 32500 + replica, check: 32920 + replica },
            Mode::EpBalanced | Mode::EpSkewed => {
                let offset = 10 * replica + member;
                InputSeeds { training: 32300 + offset, check: 32910 + offset }
            }
        }
    }
}
