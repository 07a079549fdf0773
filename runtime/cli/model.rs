//! The flags that describe a run, which `train`, `verify` and `plan` share.

use crate::Result;
use crate::error::{error, require};
use crate::model::{
    Block, DataSource, Model, Optimizer, OptimizerKind, Parallelism, Purpose, Recipe, ScheduleKind, Stack,
};
use crate::program::DType;
use crate::tools::spelled;
use crate::train::{DataFiles, PretrainedFile, RunFiles};
use clap::{Args, ValueEnum};
use std::path::PathBuf;

/// The flags, and groups of them, that a preset would ignore.
pub(super) const ONLY_FOR_MODELS: [&str; 8] =
    ["BlockFlags", "LayoutFlags", "OptimizerFlags", "steps", "data", "init", "save_every", "resume"];

#[derive(Clone, Copy, ValueEnum)]
enum DTypeFlag {
    F32,
    /// With f32 master weights and gradients
    Bf16,
}

/// A model, its layout, its optimiser and its files. One command line serves all three commands.
#[derive(Args)]
pub struct ModelFlags {
    #[command(flatten)]
    pub(super) sizes: SizeFlags,
    #[command(flatten)]
    blocks: BlockFlags,
    #[command(flatten)]
    layout: LayoutFlags,
    #[command(flatten)]
    optimizer: OptimizerFlags,
    #[command(flatten)]
    pub(super) run: RunFlags,
}

/// The flags that the presets take too.
#[derive(Args)]
#[command(next_help_heading = "Sizes")]
pub(super) struct SizeFlags {
    /// The tokens of a step: of all replicas with --model, and of each for a preset
    #[arg(long, default_value_t = 64)]
    pub batch: u64,
    /// The width of the input and output
    #[arg(long, default_value_t = 512)]
    pub d_model: u64,
    /// The width between a block's layers, or an expert's
    #[arg(long, default_value_t = 1024)]
    pub hidden: u64,
    /// Pieces that a replica's tokens are cut into; of the presets, only `pp` has them [default: 1, and 4 for `pp`]
    #[arg(long)]
    pub microbatches: Option<u64>,
    /// The same as --microbatches, and implies `--mode pp` where no mode or model is given
    #[arg(long, value_name = "MICROBATCHES", conflicts_with = "microbatches")]
    pub pp_microbatches: Option<u64>,
    /// The type of weights and activations
    #[arg(long, value_enum, default_value = "f32")]
    dtype: DTypeFlag,
}

impl SizeFlags {
    pub fn dtype(&self) -> DType {
        match self.dtype {
            DTypeFlag::F32 => DType::F32,
            DTypeFlag::Bf16 => DType::Bf16,
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
struct BlockFlags {
    /// The function f in each block x + f(rmsnorm(x))
    #[arg(long, value_enum)]
    model: Option<Block>,
    /// Blocks in the stack
    #[arg(long, default_value_t = 4, requires = "model")]
    layers: usize,
    /// Leave out the norm and the residual: a block is f(x)
    #[arg(long, requires = "model")]
    bare: bool,
    /// Experts in each block of `moe` [default: 8]
    #[arg(long, requires = "model")]
    experts: Option<usize>,
    /// Experts that each token goes to [default: 2]
    #[arg(long, requires = "model")]
    top_k: Option<usize>,
    /// The weight of each expert layer's load-balancing loss [default: 0.01]
    #[arg(long, requires = "model", allow_negative_numbers = true)]
    balance: Option<f32>,
    /// Added to the mean square in the norm
    #[arg(long, default_value = "1e-5", requires = "model", allow_negative_numbers = true)]
    norm_eps: f32,
    /// Decides the initial weights, and the tokens and teacher of a run with no data
    #[arg(long, default_value_t = 0, requires = "model")]
    seed: u64,
}

#[derive(Args)]
#[command(next_help_heading = "Layout of a model, on tp x pp x dp ranks")]
struct LayoutFlags {
    /// Tensor parallelism: ranks that split each block's hidden width [default: 1]
    #[arg(long, requires = "model")]
    tp: Option<usize>,
    /// Sequence parallelism: those ranks also split the tokens between blocks
    #[arg(long, requires = "model")]
    sp: bool,
    /// Pipeline stages [default: 1]
    #[arg(long, requires = "model")]
    pp: Option<usize>,
    /// Data parallelism: replicas that split the batch [default: 1]
    #[arg(long, requires = "model")]
    dp: Option<usize>,
    /// Expert parallelism: replicas that split the experts; it divides --dp and --experts [default: 1]
    #[arg(long, requires = "model")]
    ep: Option<usize>,
    /// The order of the pipeline's work
    #[arg(long, value_enum, default_value = "1f1b", requires = "model")]
    schedule: ScheduleKind,
    /// Chunks of layers on each stage of an interleaved pipeline [default: 2]
    #[arg(long, requires = "model")]
    chunks: Option<usize>,
}

#[derive(Args)]
#[command(next_help_heading = "Optimiser of a model", allow_negative_numbers = true)]
struct OptimizerFlags {
    /// The update, as PyTorch's optimiser of that name makes it
    #[arg(long, value_enum, default_value = "adamw", requires = "model")]
    optimizer: OptimizerKind,
    /// The peak learning rate
    #[arg(long, default_value = "1e-3", requires = "model")]
    lr: f32,
    /// Steps over which the learning rate rises to --lr
    #[arg(long, value_name = "STEPS", default_value_t = 0, requires = "model")]
    lr_warmup: u64,
    /// Steps after the warm-up over which it falls to 0 along a cosine; with 0 it stays
    #[arg(long, value_name = "STEPS", default_value_t = 0, requires = "model")]
    lr_decay_steps: u64,
    /// Scale the gradients down where the norm of them all is above this
    #[arg(long, value_name = "NORM", requires = "model")]
    clip: Option<f32>,
    /// AdamW's decay rates [default: 0.9,0.999]
    #[arg(long, value_name = "B1,B2", value_parser = pair, requires = "model")]
    betas: Option<[f32; 2]>,
    /// AdamW's epsilon [default: 1e-8]
    #[arg(long, requires = "model")]
    adam_eps: Option<f32>,
    /// AdamW's decay of every weight [default: 0.01]
    #[arg(long, requires = "model")]
    weight_decay: Option<f32>,
}

fn pair(text: &str) -> Result<[f32; 2], &'static str> {
    let number = |text: &str| text.trim().parse().ok();
    let pair = text.split_once(',').and_then(|(first, second)| Some([number(first)?, number(second)?]));
    pair.ok_or("it must be two numbers with a comma between them")
}

/// The flags that do not change a step's program, apart from whether there is data.
#[derive(Args)]
#[command(next_help_heading = "Steps and files")]
pub(super) struct RunFlags {
    /// The step to stop at, also after --resume
    #[arg(long, default_value_t = 100, requires = "model")]
    pub steps: u64,
    /// Inputs, a row for each token: a .npy or .safetensors file, or FILE:TENSOR [default: random tokens and a fixed random teacher]
    #[arg(long, value_name = "FILE", requires_all = ["model", "targets"])]
    pub data: Option<PathBuf>,
    /// What the model should put out for each row of --data, in the same formats
    #[arg(long, value_name = "FILE", requires = "data")]
    pub targets: Option<PathBuf>,
    /// Initial weights: our export, or a Hugging Face Llama-style checkpoint's file, index or folder
    #[arg(long, value_name = "FILE", requires = "model")]
    pub init: Option<PathBuf>,
    /// The layer of --init that the first block takes
    #[arg(long, value_name = "LAYER", requires = "init")]
    pub init_layer: Option<usize>,
    /// Export the weights to DIR/model.safetensors, and keep a model's state in DIR/checkpoint.safetensors
    #[arg(long, value_name = "DIR")]
    pub save: Option<PathBuf>,
    /// Also write the checkpoint at every multiple of this many steps
    #[arg(long, value_name = "STEPS", requires_all = ["model", "save"])]
    pub save_every: Option<u64>,
    /// Go on from DIR/checkpoint.safetensors, under any layout
    #[arg(long, value_name = "DIR", requires = "model")]
    pub resume: Option<PathBuf>,
    /// Where a model's metrics.csv goes [default: --save], or a preset's CSV and JSON files in place of its table
    #[arg(long, value_name = "DIR")]
    pub output_dir: Option<PathBuf>,
}

impl ModelFlags {
    /// Whether `--model` was given.
    pub fn has_model(&self) -> bool {
        self.blocks.model.is_some()
    }

    /// Whether any of `--tp`, `--pp`, `--dp` and `--ep` was given.
    pub fn has_layout(&self) -> bool {
        let LayoutFlags { tp, pp, dp, ep, .. } = self.layout;
        tp.or(pp).or(dp).or(ep).is_some()
    }

    /// The microbatches, if they were given.
    pub fn microbatches(&self) -> Option<u64> {
        self.sizes.pp_microbatches.or(self.sizes.microbatches)
    }

    /// The recipe, validated. No file is opened.
    pub fn recipe(&self) -> Result<Recipe> {
        let recipe = self.unchecked_recipe()?;
        recipe.validate().map(|()| recipe)
    }

    /// The recipe before [`Recipe::validate`], for a caller that has yet to choose its layout.
    pub fn unchecked_recipe(&self) -> Result<Recipe> {
        Ok(Recipe {
            model: Model::Stack(self.model()?),
            purpose: Purpose::Train,
            parallelism: self.parallelism(),
            optimizer: self.optimizer()?,
            batch: self.sizes.batch,
            seq_len: 1,
            dtype: self.sizes.dtype(),
            seed: self.blocks.seed,
            source: if self.run.data.is_some() { DataSource::Host } else { DataSource::Teacher },
            inspect: false,
        })
    }

    /// What a model's run reads and writes.
    pub fn files(&self) -> RunFiles {
        let RunFlags { data, targets, init, init_layer, save, save_every, resume, output_dir, .. } =
            &self.run;
        RunFiles {
            model: None,
            data: data.clone().zip(targets.clone()).map(|(inputs, targets)| DataFiles { inputs, targets }),
            init: init.clone().map(|path| PretrainedFile { path, first_layer: init_layer.unwrap_or(0) }),
            resume: resume.clone(),
            save: save.clone(),
            save_every: *save_every,
            metrics: output_dir.clone().or(save.clone()),
            trace: None,
        }
    }

    fn model(&self) -> Result<Stack> {
        let BlockFlags { model, layers, bare, experts, top_k, balance, norm_eps, .. } = self.blocks;
        let choices: Vec<String> = Block::value_variants().iter().copied().map(spelled).collect();
        let block =
            model.ok_or_else(|| error!(Input, "--model is missing: it is one of {}", choices.join(", ")))?;
        let routed = block == Block::Moe;
        require!(
            routed || (top_k.is_none() && balance.is_none()),
            "--top-k and --balance are only for --model moe"
        );
        let experts = experts.unwrap_or(if routed { 8 } else { 1 });
        Ok(Stack {
            block,
            layers,
            d_model: self.sizes.d_model,
            hidden: self.sizes.hidden,
            experts,
            top_k: top_k.unwrap_or(experts.clamp(1, 2)),
            bare,
            balance: balance.unwrap_or(if routed { 0.01 } else { 0.0 }),
            epsilon: norm_eps,
        })
    }

    fn parallelism(&self) -> Parallelism {
        let LayoutFlags { tp, sp, pp, dp, ep, schedule, chunks } = self.layout;
        let [tp, pp, dp, ep] = [tp, pp, dp, ep].map(|size| size.unwrap_or(1));
        let chunks = chunks.unwrap_or(if schedule == ScheduleKind::Interleaved { 2 } else { 1 });
        let microbatches = self.microbatches().unwrap_or(1) as usize;
        Parallelism { tp, pp, dp, ep, sp, schedule, chunks, microbatches }
    }

    fn optimizer(&self) -> Result<Optimizer> {
        let OptimizerFlags { optimizer, lr, lr_warmup, lr_decay_steps, clip, betas, adam_eps, weight_decay } =
            self.optimizer;
        require!(
            optimizer == OptimizerKind::Adamw
                || (betas.is_none() && adam_eps.is_none() && weight_decay.is_none()),
            "--betas, --adam-eps and --weight-decay are only for --optimizer adamw"
        );
        let usual = Optimizer::new(optimizer, lr);
        Ok(Optimizer {
            warmup: lr_warmup,
            decay_steps: lr_decay_steps,
            clip,
            betas: betas.unwrap_or(usual.betas),
            epsilon: adam_eps.unwrap_or(usual.epsilon),
            weight_decay: weight_decay.unwrap_or(usual.weight_decay),
            ..usual
        })
    }
}

/// Two lines: the model and its layout.
pub(super) fn describe(recipe: &Recipe) -> String {
    let Model::Stack(Stack { block, layers, d_model, hidden, experts, top_k, bare, .. }) = recipe.model
    else {
        todo!()
    };
    let Parallelism { tp, pp, dp, ep, sp, schedule, chunks, microbatches } = recipe.parallelism;
    let when = |holds: bool, text: String| if holds { text } else { String::new() };
    format!(
        "model        {layers} x {}{} of {d_model} x {hidden}{}, {}\nlayout       tp {tp}{} x pp {pp}{} x dp {dp}{}, batch {}{}\n",
        when(bare, "bare ".into()),
        spelled(block),
        when(block == Block::Moe, format!(", top {top_k} of {experts} experts")),
        recipe.dtype.name(),
        when(sp, " (sp)".into()),
        when(
            pp * chunks > 1,
            format!(" ({}{})", spelled(schedule), when(chunks > 1, format!(", {chunks} chunks")))
        ),
        when(ep > 1, format!(" (ep {ep})")),
        recipe.batch,
        when(microbatches > 1, format!(" in {microbatches} microbatches")),
    )
}
