//! From the flags, and from what the file of `--init` says, to a stack of blocks.

use super::ModelFlags;
use super::model::{StackSizes, refuse_flags};
use super::source::is_origin;
use super::unused::note_unused;
use crate::Result;
use crate::error::{error, note, require};
use crate::model::arch::stack::StackSettings;
use crate::model::{Block, Stack};
use crate::train::{CheckpointHeader, PretrainedFile};
use clap::Args;
use std::fmt::Display;
use std::path::PathBuf;

#[derive(Args)]
#[command(
    next_help_heading = "Stacks: --model mlp, swiglu or moe, the function f in each block x + f(rmsnorm(x))"
)]
pub(super) struct StackFlags {
    /// Blocks in the stack [default: 4]
    #[arg(long, requires = "source")]
    layers: Option<usize>,
    /// Leave out the norm and the residual: a block is f(x)
    #[arg(long, requires = "source")]
    bare: bool,
    /// Experts in each block of `moe` [default: 8]
    #[arg(long, requires = "source")]
    experts: Option<usize>,
    /// Experts that each token goes to [default: 2]
    #[arg(long, requires = "source")]
    top_k: Option<usize>,
    /// Added to the mean square in the norm [default: 1e-5]
    #[arg(long, requires = "source", allow_negative_numbers = true)]
    pub norm_eps: Option<f32>,
    /// What the stack should put out for each row of --data, in the same formats
    #[arg(long, value_name = "FILE", requires = "data")]
    pub targets: Option<PathBuf>,
    /// Initial weights, and the sizes that no flag gives: a run's folder or export, or a Hugging Face Llama-style model's file, index or folder
    #[arg(long, value_name = "FILE", requires = "source")]
    pub init: Option<PathBuf>,
    /// The layer of --init that the first block takes
    #[arg(long, value_name = "LAYER", requires = "init")]
    pub init_layer: Option<usize>,
}

impl StackFlags {
    pub fn pretrained(&self) -> Option<PretrainedFile> {
        self.init.clone().map(|path| PretrainedFile { path, first_layer: self.init_layer.unwrap_or(0) })
    }
}

impl ModelFlags {
    /// Refuses the flags that a language model's config takes the place of.
    pub(super) fn refuse_stack_flags(&self) -> Result<()> {
        let StackFlags { layers, bare, experts, top_k, norm_eps, targets, init, .. } = &self.stack;
        let flags = [
            ("--layers", layers.is_some()),
            ("--d-model", self.sizes.d_model.is_some()),
            ("--hidden", self.sizes.hidden.is_some()),
            ("--bare", *bare),
            ("--experts", experts.is_some()),
            ("--top-k", top_k.is_some()),
            ("--norm-eps", norm_eps.is_some()),
            ("--targets", targets.is_some()),
            ("--init", init.is_some()),
        ];
        refuse_flags(&flags, "is only for --model mlp, swiglu or moe")
    }

    pub(super) fn stack(&self) -> Result<Stack> {
        let StackFlags { layers, bare, experts, top_k, norm_eps, .. } = self.stack;
        let block = self.block().ok_or_else(|| {
            error!(Input, "--model is missing: it is a language model, or one of mlp, swiglu, moe")
        })?;
        self.language.refuse_all()?;
        require!(self.run.data.len() <= 1, "--data is one file for --model {}", block.name());
        require!(
            self.run.data.is_empty() || self.stack.targets.is_some(),
            "--data needs --targets with --model {}",
            block.name()
        );
        let routed = block == Block::Moe;
        require!(
            routed || (top_k.is_none() && self.balance.is_none()),
            "--top-k and --balance are only for --model moe"
        );
        let known = self.pretrained_settings(block)?;
        let bare = bare || known.bare;
        if bare {
            note_unused(&["norm-eps"], "a bare block has no norm");
        }
        let defaults = StackSizes::DEFAULT;
        let experts =
            self.flag_or_init("--experts", experts, known.experts)?.unwrap_or(if routed { 8 } else { 1 });
        let epsilon = self.flag_or_init("--norm-eps", norm_eps, known.epsilon.filter(|_| !bare))?;
        Ok(Stack {
            block,
            layers: layers.or(known.layers).unwrap_or(4),
            d_model: self
                .flag_or_init("--d-model", self.sizes.d_model, known.d_model)?
                .unwrap_or(defaults.d_model),
            hidden: self
                .flag_or_init("--hidden", self.sizes.hidden, known.hidden)?
                .unwrap_or(defaults.hidden),
            experts,
            top_k: self.flag_or_init("--top-k", top_k, known.top_k)?.unwrap_or(experts.clamp(1, 2)),
            bare,
            balance: self.balance.unwrap_or(if routed { 0.01 } else { 0.0 }),
            epsilon: epsilon.unwrap_or(1e-5),
        })
    }

    /// What `--init` decides. A resumed run does not open that file, and finds the same settings in its checkpoint.
    fn pretrained_settings(&self, block: Block) -> Result<StackSettings> {
        let Some(file) = self.stack.pretrained() else { return Ok(StackSettings::default()) };
        if let Some(path) = &self.run.resume {
            note_unused(&["init", "init-layer"], "the weights are the checkpoint's");
            let checkpoint = CheckpointHeader::open(path)?;
            let settings = StackSettings::from_header(block, |key| checkpoint.value(key).ok());
            return settings.map_err(|error| error.within(checkpoint.path.display()));
        }
        let (settings, is_known) = file.settings(block)?;
        if !is_known && is_origin() {
            note(format_args!(
                "{} does not record its model, and has no config.json with a model_type beside it. Nothing checks that \
                 the flags give the same function",
                file.path.display()
            ));
        }
        Ok(settings)
    }

    /// A flag's value, or else that of the `--init` file. It is an error if they differ, except in a resumed run, where
    /// the checkpoint's own check decides.
    fn flag_or_init<T: Display + PartialEq>(
        &self,
        flag: &str,
        given: Option<T>,
        known: Option<T>,
    ) -> Result<Option<T>> {
        if let (Some(given), Some(known), Some(path), None) =
            (&given, &known, &self.stack.init, &self.run.resume)
        {
            require!(
                given == known,
                "{flag} {given} contradicts the model of --init {}, which has {known}: leave the flag out",
                path.display()
            );
        }
        Ok(given.or(known))
    }
}
