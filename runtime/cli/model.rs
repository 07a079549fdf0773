//! The flags that describe a run, which `train`, `verify` and `plan` share.

use super::language::LanguageFlags;
use super::layout::{LayoutFlags, MemoryFlags};
use super::optimizer::OptimizerFlags;
use super::stack::StackFlags;
use crate::Result;
use crate::error::error;
use crate::launch::Backend;
use crate::model::{
    Block, DataSource, Decoder, Model, Optimizer, OptimizerKind, Parallelism, Purpose, Recipe, Recompute,
    Stack,
};
use crate::program::DType;
use crate::tools::plan::OpenChoices;
use crate::tools::spelled;
use crate::train::hub::NeededFiles;
use crate::train::{DataFiles, RunFiles};
use clap::{ArgGroup, Args, ValueEnum};
use std::path::{Path, PathBuf};

/// The first heading of the help. Its flags are declared in several structs, and `display_order` sorts them.
pub(super) const MAIN_FLAGS: &str = "What most runs need";

/// The flags and flag groups that conflict with a preset's flags, because a preset would ignore them. Any other flag
/// that it would ignore requires `--model` or `--resume` (the group `source`).
pub(super) const ONLY_FOR_MODELS: [&str; 17] = [
    "source",
    "StackFlags",
    "LayoutFlags",
    "MemoryFlags",
    "OptimizerFlags",
    "balance",
    "seed",
    "steps",
    "data",
    "init",
    "save_every",
    "keep",
    "seq_len",
    "epochs",
    "no_shuffle",
    "eval_data",
    "TokenizerFlags",
];

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum DTypeFlag {
    F32,
    /// With f32 master weights and gradients
    Bf16,
    /// As bf16, with the blocks' dense GEMMs in FP8. On a GPU it needs Hopper
    Fp8,
}

impl From<DTypeFlag> for DType {
    fn from(flag: DTypeFlag) -> Self {
        match flag {
            DTypeFlag::F32 => Self::F32,
            DTypeFlag::Bf16 | DTypeFlag::Fp8 => Self::Bf16,
        }
    }
}

/// A model, its layout, its optimiser and its files. One command line serves all three commands.
#[derive(Args)]
#[command(next_help_heading = MAIN_FLAGS, group(ArgGroup::new("source").args(["model", "resume"]).multiple(true)))]
pub struct ModelFlags {
    /// A TOML file whose keys are the flags' names, such as a run's own run.toml. Flags win over it
    #[arg(value_name = "RUN.TOML", help_heading = None)]
    pub(super) file: Option<PathBuf>,
    /// A language model: a Hugging Face folder or hub name, a run's folder, or a config.json alone for random weights. Or a stack of blocks: mlp, swiglu or moe
    #[arg(id = "model", long = "model", value_name = "SOURCE", display_order = 0)]
    pub(super) source: Option<PathBuf>,
    #[command(flatten)]
    pub(super) run: RunFlags,
    #[command(flatten)]
    pub(super) language: LanguageFlags,
    #[command(flatten)]
    pub(super) sizes: SizeFlags,
    #[command(flatten)]
    layout: LayoutFlags,
    #[command(flatten)]
    memory: MemoryFlags,
    #[command(flatten)]
    pub(super) optimizer: OptimizerFlags,
    /// The weight of the experts' load-balancing loss [default: 0.01 for `moe`, and a language model's config]
    #[arg(long, requires = "source", allow_negative_numbers = true)]
    pub(super) balance: Option<f32>,
    /// Decides random initial weights, the shuffle, and the tokens and teacher of a stack with no data
    #[arg(long, default_value_t = 0, requires = "source", help_heading = "Steps and files")]
    pub(super) seed: u64,
    #[command(flatten)]
    pub(super) stack: StackFlags,
}

/// The flags that the presets take too.
#[derive(Args)]
#[command(next_help_heading = "Sizes")]
pub(super) struct SizeFlags {
    /// A step's sequences for a language model, or its tokens for a stack, over all replicas; each replica's tokens for a preset [default: 64; for a language model, by the data and the device]
    #[arg(long, help_heading = MAIN_FLAGS, display_order = 40)]
    pub batch: Option<u64>,
    /// The width of a stack's or a preset's input and output [default: 512]
    #[arg(long)]
    pub d_model: Option<u64>,
    /// The width between their layers, or an expert's [default: 1024]
    #[arg(long)]
    pub hidden: Option<u64>,
    /// Pieces that a replica's tokens are cut into; of the presets, only `pp` has them [default: 1, and 4 for `pp`; for a language model, the fewest that fit]
    #[arg(long)]
    pub microbatches: Option<u64>,
    /// The same as --microbatches, and implies `--mode pp` where no mode or model is given
    #[arg(long, value_name = "MICROBATCHES", conflicts_with = "microbatches")]
    pub pp_microbatches: Option<u64>,
    /// The type of weights and activations [default: f32; for a language model on a GPU, bf16]
    #[arg(long, value_enum)]
    pub dtype: Option<DTypeFlag>,
}

/// The sizes of a stack or a preset.
pub(super) struct StackSizes {
    pub batch: u64,
    pub d_model: u64,
    pub hidden: u64,
    pub dtype: DType,
}

impl StackSizes {
    pub const DEFAULT: Self = Self { batch: 64, d_model: 512, hidden: 1024, dtype: DType::F32 };
}

impl SizeFlags {
    pub fn of_stack(&self) -> StackSizes {
        StackSizes {
            batch: self.batch.unwrap_or(StackSizes::DEFAULT.batch),
            d_model: self.d_model.unwrap_or(StackSizes::DEFAULT.d_model),
            hidden: self.hidden.unwrap_or(StackSizes::DEFAULT.hidden),
            dtype: self.dtype.map_or(StackSizes::DEFAULT.dtype, Into::into),
        }
    }
}

/// The flags that do not change a step's program, apart from whether there is data.
#[derive(Args)]
#[command(next_help_heading = "Steps and files")]
pub(super) struct RunFlags {
    /// A language model's files or folders of text (.txt, .jsonl, .parquet) or tokens (.npy, .bin). A stack's inputs, a row for each token: a .npy or .safetensors file, or FILE:TENSOR [default for a stack: random tokens and a fixed random teacher]
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "source", help_heading = MAIN_FLAGS, display_order = 10)]
    pub data: Vec<PathBuf>,
    /// The step to stop at, also after --resume [default: 100; for a language model, one epoch]
    #[arg(long, requires = "source", help_heading = MAIN_FLAGS, display_order = 30)]
    pub steps: Option<u64>,
    /// The run's folder: its weights (a Hugging Face folder for a language model), checkpoint, settings, metrics and report.html
    #[arg(long, value_name = "DIR", help_heading = MAIN_FLAGS, display_order = 20)]
    pub save: Option<PathBuf>,
    /// Also write the checkpoint at every multiple of this many steps
    #[arg(long, value_name = "STEPS", requires = "source", help_heading = MAIN_FLAGS, display_order = 21)]
    pub save_every: Option<u64>,
    /// Keep this many checkpoints in all, the earlier ones as DIR/checkpoint-STEP.safetensors [default: only the newest]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..), requires = "source")]
    pub keep: Option<u64>,
    /// Go on from DIR/checkpoint.safetensors, under any layout. Unless --model names a stack, the flags that are not given come from there, and the run saves there
    #[arg(long, value_name = "DIR", help_heading = MAIN_FLAGS, display_order = 22)]
    pub resume: Option<PathBuf>,
    /// Where a model's settings, metrics and report go [default: --save], or a preset's CSV and JSON files in place of its table
    #[arg(long, value_name = "DIR")]
    pub output_dir: Option<PathBuf>,
}

/// The kind of stack that a value of `--model` names, if it names one.
pub(super) fn block_named(source: &Path) -> Option<Block> {
    Block::from_str(source.to_str()?, false).ok()
}

/// Fails if any of these flags was given. The message is the first such flag, followed by `reason`.
pub(super) fn refuse_flags(flags: &[(&str, bool)], reason: &str) -> Result<()> {
    match flags.iter().find(|(_, is_given)| *is_given) {
        Some((flag, _)) => Err(error!(Input, "{flag} {reason}")),
        None => Ok(()),
    }
}

impl ModelFlags {
    /// Whether `--model` was given, or a checkpoint to take it from.
    pub fn has_model(&self) -> bool {
        self.source.is_some() || self.run.resume.is_some()
    }

    pub(super) fn block(&self) -> Option<Block> {
        block_named(self.source.as_deref()?)
    }

    /// Whether any of `--tp`, `--pp`, `--dp` and `--ep` was given.
    pub fn has_layout(&self) -> bool {
        self.layout.is_given()
    }

    /// The microbatches, if they were given.
    pub fn microbatches(&self) -> Option<u64> {
        self.sizes.pp_microbatches.or(self.sizes.microbatches)
    }

    /// The settings of the layout that were not given.
    pub(super) fn open_choices(&self) -> OpenChoices {
        OpenChoices {
            microbatches: self.microbatches().is_none(),
            recompute: self.memory.recompute.is_none(),
            schedule: !self.layout.has_schedule(),
        }
    }

    pub(super) fn parallelism(&self) -> Parallelism {
        Parallelism {
            shard_optimizer: self.memory.shard_optimizer.unwrap_or(self.has_language_model()),
            recompute: self.memory.recompute.unwrap_or(Recompute::None),
            ..self.layout.parallelism(self.microbatches())
        }
    }

    /// The step to stop at, where no number of epochs decides it.
    pub(super) fn steps(&self) -> u64 {
        self.run.steps.unwrap_or(100)
    }

    /// A language model's epochs, unless `--steps` ends its run.
    pub(super) fn epochs(&self) -> Option<u64> {
        self.run.steps.is_none().then_some(self.language.epochs.unwrap_or(1))
    }

    /// The recipe, validated. No file is opened but a language model's config.
    pub fn recipe(&self) -> Result<Recipe> {
        let recipe = self.unchecked_recipe()?;
        recipe.validate().map(|()| recipe)
    }

    /// The recipe before [`Recipe::validate`], for a caller that has yet to choose its layout. A language model gets
    /// the defaults for a GPU and plenty of data.
    pub fn unchecked_recipe(&self) -> Result<Recipe> {
        if self.has_language_model() {
            return self.language_recipe(&self.model_files(NeededFiles::Config)?, Backend::SharedGpu, None);
        }
        self.check_save_flags()?;
        let StackSizes { batch, dtype, .. } = self.sizes.of_stack();
        Ok(Recipe {
            model: Model::Stack(self.stack()?),
            purpose: Purpose::Train,
            parallelism: self.parallelism(),
            optimizer: self
                .optimizer
                .with_defaults(Optimizer::new(OptimizerKind::Adamw, 1e-3), self.steps())?,
            batch,
            seq_len: 1,
            dtype,
            fp8: self.sizes.dtype == Some(DTypeFlag::Fp8),
            seed: self.seed,
            source: if self.run.data.is_empty() { DataSource::Teacher } else { DataSource::Host },
            inspect: false,
        })
    }

    /// What a model's run reads and writes, apart from a language model's own files and data.
    pub fn files(&self) -> RunFiles {
        let RunFlags { data, save, save_every, resume, output_dir, .. } = &self.run;
        RunFiles {
            model: None,
            data: (data.first().cloned().zip(self.stack.targets.clone()))
                .map(|(inputs, targets)| DataFiles { inputs, targets }),
            init: self.stack.pretrained(),
            resume: resume.clone(),
            save_every: *save_every,
            keep: self.run.keep,
            metrics: output_dir.clone().or(save.clone()),
            save: save.clone(),
            trace: None,
        }
    }

    pub(super) fn check_save_flags(&self) -> Result<()> {
        let RunFlags { save, save_every, keep, .. } = &self.run;
        let flags = [("--save-every", save_every.is_some()), ("--keep", keep.is_some())];
        if save.is_some() { Ok(()) } else { refuse_flags(&flags, "needs --save") }
    }
}

/// Two lines: the model and its layout.
pub(super) fn describe(recipe: &Recipe) -> String {
    let Parallelism { tp, pp, dp, ep, sp, schedule, chunks, microbatches, shard_optimizer, recompute } =
        recipe.parallelism;
    let when = |holds: bool, text: String| if holds { text } else { String::new() };
    let routing = |top_k: usize, experts: usize| format!(", top {top_k} of {experts} experts");
    let model = match recipe.model {
        Model::Stack(Stack { block, layers, d_model, hidden, experts, top_k, bare, .. }) => format!(
            "{layers} x {}{} of {d_model} x {hidden}{}",
            when(bare, "bare ".into()),
            block.name(),
            when(block == Block::Moe, routing(top_k, experts)),
        ),
        Model::Decoder(Decoder { family, layers, d_model, experts, .. }) => format!(
            "{} of {layers} layers of width {d_model}{}, {} weights",
            family.name(),
            experts.map(|experts| routing(experts.top_k, experts.count)).unwrap_or_default(),
            super::progress::grouped(recipe.architecture().elements()),
        ),
    };
    format!(
        "model        {model}, {}{}\nlayout       tp {tp}{} x pp {pp}{} x dp {dp}{}, batch {}{}{}{}{}\n",
        recipe.precision().name(),
        when(
            recipe.fp8 && recipe.architecture().sizes().experts > 1,
            " (the experts' GEMMs stay in bf16)".into()
        ),
        when(sp, " (sp)".into()),
        when(
            pp * chunks > 1,
            format!(" ({}{})", spelled(schedule), when(chunks > 1, format!(", {chunks} chunks")))
        ),
        when(ep > 1, format!(" (ep {ep})")),
        recipe.sequences(),
        when(matches!(recipe.model, Model::Decoder(_)), format!(" x {} tokens", recipe.seq_len)),
        when(microbatches > 1, format!(" in {microbatches} microbatches")),
        when(shard_optimizer && dp > 1, ", sharded optimiser".into()),
        when(recompute != Recompute::None, format!(", {} recomputation", spelled(recompute))),
    )
}
