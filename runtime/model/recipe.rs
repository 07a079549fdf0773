//! What a user asks to train: a model, a layout and an optimiser.

use super::arch::{Architecture, ModelSizes};
use super::{Model, Optimizer, ScheduleKind, Weight};
use crate::Result;
use crate::error::require;
use crate::program::kernels::FP8_ALIGNMENT;
use crate::program::{DType, Mesh, Recompute};
use serde::{Deserialize, Serialize};

pub(super) const MAX_LAYERS: u64 = 4096;
pub(super) const MAX_WIDTH: u64 = 1 << 20;
pub(super) const MAX_TOP_K: u64 = 16;
const MAX_WORLD: usize = 1 << 20;
const MAX_TP: usize = 256;
const MAX_STAGES: usize = 256;
const MAX_BATCH: u64 = 1 << 32;
/// The most rows of a microbatch, counting a token once for each expert that it may be sent to.
const MAX_ROWS: u64 = 1 << 30;
/// This limit and the next three bound the size of the programs, and so the host's time and memory before a run starts.
const MAX_STAGE_PASSES: usize = 1 << 14;
const MAX_STAGE_EXPERTS: usize = 1 << 16;
const MAX_PASSES: usize = 1 << 17;
const MAX_ROUTES: usize = 1 << 17;

/// How the work and the memory are divided among ranks. No result depends on it, beyond rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parallelism {
    pub tp: usize,
    pub pp: usize,
    pub dp: usize,
    pub ep: usize,
    /// Sequence parallelism: whether the `tp` ranks split the tokens among them between blocks.
    pub sp: bool,
    pub schedule: ScheduleKind,
    /// The chunks of layers on each stage. It is 1 unless the schedule is interleaved.
    pub chunks: usize,
    pub microbatches: usize,
    /// Whether each replica keeps and updates only its part of the master weights and the moments.
    pub shard_optimizer: bool,
    pub recompute: Recompute,
}

impl Parallelism {
    pub const MAX_MICROBATCHES: usize = 4096;

    /// One rank and one microbatch.
    pub const ALONE: Self = Self {
        tp: 1,
        pp: 1,
        dp: 1,
        ep: 1,
        sp: false,
        schedule: ScheduleKind::OneForwardOneBackward,
        chunks: 1,
        microbatches: 1,
        shard_optimizer: false,
        recompute: Recompute::None,
    };
}

/// Where the inputs and their targets come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataSource {
    /// Normal random tokens, and a fixed random function of them. Both are made on the device from the seed.
    Teacher,
    /// The host fills in [`super::LoweredModel::feeds`] before each step.
    Host,
}

/// What a recipe's program can do. A stack can only train.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The main routine is a training step.
    Train,
    /// The main routine is a training step, and there is also [`super::LoweredModel::evaluation`].
    TrainAndEvaluate,
    /// The main routine is [`super::LoweredModel::evaluation`]. There are no master weights, gradients or moments.
    Evaluate,
    /// The main routine takes one sequence on one rank, and gives [`super::LoweredModel::logits`]. There are no master
    /// weights, gradients or moments.
    Generate,
}

impl Purpose {
    pub fn trains(self) -> bool {
        matches!(self, Self::Train | Self::TrainAndEvaluate)
    }
}

/// Everything that decides a training step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recipe {
    pub model: Model,
    pub purpose: Purpose,
    pub parallelism: Parallelism,
    pub optimizer: Optimizer,
    /// The tokens of a step, over all replicas. It is a multiple of `seq_len`.
    pub batch: u64,
    /// The tokens of a sequence. Replicas and microbatches get whole sequences. A stack's tokens do not depend on each
    /// other, so there it is 1.
    pub seq_len: u64,
    /// The type of weights and activations.
    pub dtype: DType,
    /// Whether the blocks' dense GEMMs round their operands, which are then bf16, to FP8.
    pub fp8: bool,
    pub seed: u64,
    pub source: DataSource,
    /// Whether a step keeps its outputs, its routing and its gradients for the host to read.
    pub inspect: bool,
}

impl Recipe {
    pub fn mesh(&self) -> Mesh {
        let Parallelism { tp, pp, dp, ep, .. } = self.parallelism;
        Mesh { tp, pp, dp, ep }
    }

    pub fn architecture(&self) -> &dyn Architecture {
        match &self.model {
            Model::Stack(stack) => stack,
            Model::Decoder(decoder) => decoder,
        }
    }

    /// The type that `--dtype` names.
    pub fn precision(&self) -> DType {
        if self.fp8 { DType::Fp8 } else { self.dtype }
    }

    /// See [`Architecture::flops_per_token`].
    pub fn flops_per_token(&self) -> f64 {
        self.architecture().flops_per_token(self.seq_len)
    }

    /// The sequences of a step, over all replicas.
    pub fn sequences(&self) -> u64 {
        self.batch / self.seq_len
    }

    /// The whole model's weights, in the order of a checkpoint.
    pub fn weights(&self) -> Vec<Weight> {
        self.architecture().weights(self.seed)
    }

    /// Refuses what cannot run, and names the flag. Nothing else may be called on a recipe that it refuses.
    pub fn validate(&self) -> Result<()> {
        self.optimizer.validate()?;
        let Parallelism { tp, pp, dp, ep, sp, schedule, chunks, microbatches, .. } = self.parallelism;
        let batch = self.batch;
        require_within("--tp", tp as u64, MAX_TP as u64)?;
        require_within("--pp", pp as u64, MAX_STAGES as u64)?;
        for (flag, size) in [("--dp", dp), ("--ep", ep), ("--chunks", chunks)] {
            require_within(flag, size as u64, MAX_WORLD as u64)?;
        }
        require_within("--tp x --pp x --dp", (tp * pp * dp) as u64, MAX_WORLD as u64)?;
        require_within("--microbatches", microbatches as u64, Parallelism::MAX_MICROBATCHES as u64)?;
        require_within("--seq-len", self.seq_len, MAX_ROWS)?;
        require_within("--batch", batch, MAX_BATCH)?;
        let interleaved = schedule == ScheduleKind::Interleaved;
        require!(interleaved || chunks == 1, "--chunks is only for --schedule interleaved");
        self.architecture().validate(self)?;

        let ModelSizes { layers, experts, top_k, .. } = self.architecture().sizes();
        let ways = (dp * microbatches * if sp { tp } else { 1 }) as u64;
        require!(
            batch >= ways,
            "--batch {batch} is too few tokens to split {ways} ways (--dp x --microbatches, x --tp with --sp)"
        );
        let rows = self.sequences().div_ceil((dp * microbatches) as u64) * self.seq_len * (top_k * ep) as u64;
        require!(
            rows <= MAX_ROWS,
            "a microbatch may bring a rank {rows} rows, and the limit is {MAX_ROWS}: raise --microbatches"
        );
        let stage_layers = layers.div_ceil(pp);
        let totals = [
            ("--layers x --microbatches =", layers * microbatches, MAX_PASSES),
            ("a stage's layers x --microbatches =", stage_layers * microbatches, MAX_STAGE_PASSES),
            ("a stage's layers x --experts / --ep =", stage_layers * experts / ep, MAX_STAGE_EXPERTS),
            ("a stage's layers x --microbatches x --ep =", stage_layers * microbatches * ep, MAX_ROUTES),
        ];
        totals.into_iter().try_for_each(|(name, size, limit)| require_within(name, size as u64, limit as u64))
    }
}

pub(super) fn require_within(flag: &str, size: u64, limit: u64) -> Result<()> {
    require!(size > 0, "{flag} is 0, and must be at least 1");
    require!(size <= limit, "{flag} {size} is too large: the limit is {limit}");
    Ok(())
}

/// Refuses widths that FP8 GEMMs cannot have. Each comes with its name, and the ranks that divide it.
pub(super) fn require_fp8_widths(widths: impl IntoIterator<Item = (&'static str, u64, usize)>) -> Result<()> {
    for (name, width, ranks) in widths {
        require!(
            width.is_multiple_of(FP8_ALIGNMENT),
            "--dtype fp8 needs widths that are multiples of {FP8_ALIGNMENT}, and {name} is {width}: use bf16"
        );
        require!(
            width / FP8_ALIGNMENT >= ranks as u64,
            "--dtype fp8 needs {FP8_ALIGNMENT} columns on each of the {ranks} ranks of --tp, and {name} is {width}"
        );
    }
    Ok(())
}

pub(super) fn require_not_negative(flag: &str, value: f32) -> Result<()> {
    require!(value >= 0.0 && value.is_finite(), "{flag} is {value}, and must be a number from 0 up");
    Ok(())
}
