//! What a user asks to train: a model, a layout and an optimiser.

use super::{Fill, Weight};
use crate::Result;
use crate::error::require;
use crate::program::{DType, Mesh};
use gpu_kernels::routing::MAX_EXPERTS;
use serde::{Deserialize, Serialize};

const MAX_WORLD: usize = 1 << 20;
const MAX_TP: usize = 256;
const MAX_STAGES: usize = 256;
const MAX_LAYERS: usize = 4096;
const MAX_WIDTH: u64 = 1 << 20;
const MAX_BATCH: u64 = 1 << 32;
const MAX_MICROBATCHES: usize = 4096;
const MAX_TOP_K: usize = 16;
/// Of a microbatch, counting a token once for each expert that it may be sent to.
const MAX_ROWS: u64 = 1 << 30;
/// These four bound the size of the programs, and so the host's time and memory before a run starts.
const MAX_STAGE_PASSES: usize = 1 << 14;
const MAX_STAGE_EXPERTS: usize = 1 << 16;
const MAX_PASSES: usize = 1 << 17;
const MAX_ROUTES: usize = 1 << 17;

/// The function `f` of a block `x + f(rmsnorm(x))`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Block {
    /// down(gelu(up(x))), with biases
    Mlp,
    /// down(silu(gate(x)) * up(x)), as in Llama
    Swiglu,
    /// A weighted sum of the top-k SwiGLU experts that a learned router picks
    Moe,
}

/// A stack of equal blocks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub block: Block,
    pub layers: usize,
    pub d_model: u64,
    /// Of each expert, where there are experts.
    pub hidden: u64,
    /// Both are 1 unless the block is [`Block::Moe`].
    pub experts: usize,
    pub top_k: usize,
    /// Whether a block is `f(x)` alone.
    pub bare: bool,
    /// Each expert layer adds `balance * experts * sum(share * mean probability)` to the loss. An expert's share is
    /// its part of all the choices in the step before, and carries no gradient.
    pub balance: f32,
    /// Added to the mean square in the norm.
    pub epsilon: f32,
}

impl Model {
    /// The weights of one block. Their names start with `layers.N.`.
    pub fn layer_weights(&self, layer: usize, seed: u64) -> Vec<Weight> {
        let Self { d_model, hidden, .. } = *self;
        let mut weights = Vec::new();
        let mut add = |name: &str, rows: Option<u64>, cols, fill: Option<Fill>| {
            let draw = (layer as u64) << 32 | weights.len() as u64;
            weights.push(Weight {
                name: format!("layers.{layer}.{name}"),
                rows: rows.unwrap_or(1),
                cols,
                vector: rows.is_none(),
                fill: fill.unwrap_or(Fill::Normal { seed, draw }),
            });
        };
        let prefixes = match self.block {
            Block::Moe => (0..self.experts).map(|expert| format!("experts.{expert}.")).collect(),
            _ => vec![String::new()],
        };
        for prefix in prefixes {
            if self.block != Block::Mlp {
                add(&format!("{prefix}gate_proj.weight"), Some(hidden), d_model, None);
            }
            add(&format!("{prefix}up_proj.weight"), Some(hidden), d_model, None);
            add(&format!("{prefix}down_proj.weight"), Some(d_model), hidden, None);
        }
        if self.block == Block::Mlp {
            add("up_proj.bias", None, hidden, Some(Fill::Zeros));
            add("down_proj.bias", None, d_model, Some(Fill::Zeros));
        }
        if self.block == Block::Moe {
            add("router.weight", Some(self.experts as u64), d_model, None);
        }
        if !self.bare {
            add("norm.weight", None, d_model, Some(Fill::Ones));
        }
        weights
    }

    /// The elements of one block's weights.
    pub fn layer_elements(&self) -> u64 {
        self.layer_weights(0, 0).iter().map(|weight| weight.rows * weight.cols).sum()
    }

    /// The whole model's weights.
    pub fn weights(&self, seed: u64) -> Vec<Weight> {
        (0..self.layers).flat_map(|layer| self.layer_weights(layer, seed)).collect()
    }

    /// Of one row's GEMMs in a step, counted as usual: three times those of the forward pass.
    pub fn flops_per_row(&self) -> f64 {
        let width = match self.block {
            Block::Mlp => 2 * self.hidden,
            Block::Swiglu => 3 * self.hidden,
            Block::Moe => 3 * self.hidden * self.top_k as u64 + self.experts as u64,
        };
        6.0 * self.layers as f64 * self.d_model as f64 * width as f64
    }

    fn validate(&self) -> Result<()> {
        within("--layers", self.layers as u64, MAX_LAYERS as u64)?;
        within("--d-model", self.d_model, MAX_WIDTH)?;
        within("--hidden", self.hidden, MAX_WIDTH)?;
        within("--experts", self.experts as u64, MAX_EXPERTS.into())?;
        within("--top-k", self.top_k as u64, MAX_TOP_K as u64)?;
        let Self { experts, top_k, .. } = *self;
        require!(top_k <= experts, "--top-k {top_k} is more than the {experts} of --experts");
        require!(self.block == Block::Moe || experts == 1, "--experts is only for --model moe");
        not_negative("--balance", self.balance)?;
        not_negative("--norm-eps", self.epsilon)
    }
}

/// The order of a pipeline's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ScheduleKind {
    /// Every forward pass, then every backward pass
    Gpipe,
    /// One forward pass and one backward pass in turn, which keeps fewer activations
    #[value(name = "1f1b")]
    #[serde(rename = "1f1b")]
    OneForwardOneBackward,
    /// 1f1b with several chunks of layers on each stage, which shortens the bubble
    Interleaved,
}

/// How the work is shared among ranks. No result depends on it, beyond rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parallelism {
    pub tp: usize,
    pub pp: usize,
    pub dp: usize,
    pub ep: usize,
    /// Whether the `tp` ranks share out the rows between blocks.
    pub sp: bool,
    pub schedule: ScheduleKind,
    /// Of layers on each stage. It is 1 unless the schedule is interleaved.
    pub chunks: usize,
    pub microbatches: usize,
}

impl Parallelism {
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
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerKind {
    Sgd,
    Adamw,
}

/// The update, as PyTorch's optimisers of the same names make it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Optimizer {
    pub kind: OptimizerKind,
    /// The rate at its height.
    pub rate: f32,
    /// Step `s`, counted from 0, has `(s + 1) / warmup` of the rate while that is under 1.
    pub warmup: u64,
    /// After the warm-up the rate follows half a cosine, and is 0 this many steps later. With 0 it stays.
    pub decay_steps: u64,
    /// Gradients are scaled by `min(1, clip / (norm + 1e-6))`.
    pub clip: Option<f32>,
    pub betas: [f32; 2],
    pub epsilon: f32,
    /// AdamW's, on every weight.
    pub weight_decay: f32,
}

impl Optimizer {
    /// A constant rate, no clipping, and PyTorch's defaults.
    pub fn new(kind: OptimizerKind, rate: f32) -> Self {
        let betas = [0.9, 0.999];
        let epsilon = 1e-8;
        let weight_decay = 0.01;
        Self { kind, rate, warmup: 0, decay_steps: 0, clip: None, betas, epsilon, weight_decay }
    }

    fn validate(&self) -> Result<()> {
        not_negative("--lr", self.rate)?;
        not_negative("--weight-decay", self.weight_decay)?;
        for (flag, value) in [("--clip", self.clip.unwrap_or(1.0)), ("--adam-eps", self.epsilon)] {
            require!(value > 0.0 && value.is_finite(), "{flag} is {value}, and must be a number above 0");
        }
        for beta in self.betas {
            require!((0.0..1.0).contains(&beta), "--betas has {beta}, and each must be from 0 to under 1");
        }
        Ok(())
    }
}

/// Where rows and their targets come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Normal random rows, and a fixed random function of them. Both are made on the device from the seed.
    Teacher,
    /// [`super::Training::feeds`].
    Host,
}

/// Everything that decides a training step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recipe {
    pub model: Model,
    pub parallelism: Parallelism,
    pub optimizer: Optimizer,
    /// The rows of a step, over all replicas.
    pub batch: u64,
    pub dtype: DType,
    pub seed: u64,
    pub source: Source,
    /// Whether a step keeps its outputs and its routing for the host to read.
    pub inspect: bool,
}

impl Recipe {
    pub fn mesh(&self) -> Mesh {
        let Parallelism { tp, pp, dp, ep, .. } = self.parallelism;
        Mesh { tp, pp, dp, ep }
    }

    /// Refuses what cannot run, and names the flag. Nothing else may be called on a recipe that it refuses.
    pub fn validate(&self) -> Result<()> {
        self.model.validate()?;
        self.optimizer.validate()?;
        let Parallelism { tp, pp, dp, ep, sp, schedule, chunks, microbatches } = self.parallelism;
        let Model { block, layers, hidden, experts, top_k, .. } = self.model;
        let batch = self.batch;
        within("--tp", tp as u64, MAX_TP as u64)?;
        within("--pp", pp as u64, MAX_STAGES as u64)?;
        for (flag, size) in [("--dp", dp), ("--ep", ep), ("--chunks", chunks)] {
            within(flag, size as u64, MAX_WORLD as u64)?;
        }
        within("--tp x --pp x --dp", (tp * pp * dp) as u64, MAX_WORLD as u64)?;
        within("--microbatches", microbatches as u64, MAX_MICROBATCHES as u64)?;
        within("--batch", batch, MAX_BATCH)?;

        require!(tp as u64 <= hidden, "--tp {tp} is more than the {hidden} of --hidden");
        require!(ep == 1 || block == Block::Moe, "--ep is only for --model moe");
        require!(dp % ep == 0, "--ep {ep} does not divide --dp {dp}");
        require!(experts % ep == 0, "--ep {ep} does not divide --experts {experts}");
        let interleaved = schedule == ScheduleKind::Interleaved;
        require!(interleaved || chunks == 1, "--chunks is only for --schedule interleaved");
        let parts = pp * chunks;
        require!(
            layers >= parts,
            "--layers {layers} is too few for {pp} stages (--pp) of {chunks} chunks: each needs a layer"
        );
        let ways = (dp * microbatches * if sp { tp } else { 1 }) as u64;
        require!(
            batch >= ways,
            "--batch {batch} is too few rows to share out {ways} ways (--dp x --microbatches, x --tp with --sp)"
        );
        let rows = batch.div_ceil((dp * microbatches) as u64) * (top_k * ep) as u64;
        require!(
            rows <= MAX_ROWS,
            "a microbatch may bring a rank {rows} rows, and the limit is {MAX_ROWS}: raise --microbatches"
        );
        let held = layers.div_ceil(pp);
        let totals = [
            ("--layers x --microbatches =", layers * microbatches, MAX_PASSES),
            ("a stage's layers x --microbatches =", held * microbatches, MAX_STAGE_PASSES),
            ("a stage's layers x --experts / --ep =", held * experts / ep, MAX_STAGE_EXPERTS),
            ("a stage's layers x --microbatches x --ep =", held * microbatches * ep, MAX_ROUTES),
        ];
        totals.into_iter().try_for_each(|(name, size, limit)| within(name, size as u64, limit as u64))
    }
}

fn within(flag: &str, size: u64, limit: u64) -> Result<()> {
    require!(size > 0, "{flag} is 0, and must be at least 1");
    require!(size <= limit, "{flag} {size} is too large: the limit is {limit}");
    Ok(())
}

fn not_negative(flag: &str, value: f32) -> Result<()> {
    require!(value >= 0.0 && value.is_finite(), "{flag} is {value}, and must be a number from 0 up");
    Ok(())
}
