//! The five reference models of Cptz's nccl-learning course, on 2 x 2 ranks, with its seeds and learning rates.

use crate::Result;
use crate::error::require;
use crate::model::{Fill, Weight};
use crate::program::{DType, Mesh};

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
    /// Rows for each data-parallel replica.
    pub batch: u64,
    pub d_model: u64,
    pub hidden: u64,
    /// Only `pp` has more than one.
    pub microbatches: u64,
    pub dtype: DType,
}

impl Preset {
    /// Refuses sizes that cannot run, or at which rows or columns would be dropped.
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
                "{microbatches} microbatches are more than the {batch} rows of --batch"
            );
            require!(
                microbatches <= MAX_MICROBATCHES,
                "{microbatches} microbatches are too many: the limit is {MAX_MICROBATCHES}"
            );
            let dropped = batch % microbatches;
            require!(
                dropped == 0,
                "--batch {batch} does not divide into {microbatches} microbatches: {dropped} of its rows would be dropped"
            );
        } else {
            require!(
                mode == Mode::TpAr || batch % 2 == 0,
                "--batch {batch} is odd, and {name} splits it over two ranks: a row would be dropped"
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
            name: name.into(),
            rows,
            cols,
            vector: false,
            fill: Fill::Torch(seed),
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

    /// The rows that enter a rank at once.
    pub fn rows(&self) -> u64 {
        match self.mode {
            Mode::TpAr | Mode::TpSp => self.batch,
            Mode::Pp => self.batch / self.microbatches,
            Mode::EpBalanced | Mode::EpSkewed => self.batch / 2,
        }
    }

    /// How many of a rank's tokens go to each expert.
    pub fn expert_counts(&self) -> [u64; 2] {
        let first = if self.mode == Mode::EpSkewed { self.rows() * 7 / 8 } else { self.rows() / 2 };
        [first, self.rows() - first]
    }

    /// The seeds of a rank's inputs: for training, and for the check before it.
    pub fn input_seeds(&self, rank: usize) -> [u64; 2] {
        let replica = rank as u64 / 2;
        let member = rank as u64 % 2;
        match self.mode {
            Mode::TpAr | Mode::TpSp => [32100, 32900].map(|seed| seed + replica),
            Mode::Pp => [32500, 32920].map(|seed| seed + replica),
            Mode::EpBalanced | Mode::EpSkewed => [32300, 32910].map(|seed| seed + 10 * replica + member),
        }
    }
}
