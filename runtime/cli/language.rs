//! From the flags that `train`, `verify` and `plan` share to a language model's recipe.

use super::ModelFlags;
use super::model::{DTypeFlag, MAIN_FLAGS, refuse_flags};
use super::source::{TokenizerFlags, open_model};
use crate::Result;
use crate::error::{error, require};
use crate::launch::Backend;
use crate::model::{DataSource, Model, Optimizer, Purpose, Recipe};
use crate::train::hub::NeededFiles;
use crate::train::text::{Corpus, LanguageDefaults, TextModel, Tokenizer, TrainingKind};
use crate::train::{CheckpointHeader, ModelFiles};
use clap::{Args, value_parser};
use std::path::PathBuf;

/// The flags that only a language model takes.
#[derive(Args)]
#[command(next_help_heading = "Language models")]
pub(super) struct LanguageFlags {
    /// The tokens of a sequence [default: by the model, the data and the device]
    #[arg(long, value_name = "TOKENS", requires = "source", help_heading = MAIN_FLAGS, display_order = 41)]
    pub seq_len: Option<u64>,
    /// Passes over the data, in place of --steps; the last batch is padded [default: 1]
    #[arg(long, value_parser = value_parser!(u64).range(1..=1_000_000), requires = "source", conflicts_with = "steps", help_heading = MAIN_FLAGS, display_order = 31)]
    pub epochs: Option<u64>,
    /// Take the sequences in the data's order
    #[arg(long, requires = "source")]
    pub no_shuffle: bool,
    /// Held-out files or folders, whose loss is reported at the start, at intervals and at the end
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "source", help_heading = MAIN_FLAGS, display_order = 11)]
    pub eval_data: Vec<PathBuf>,
    /// The steps between those reports [default: a tenth of the run, or more for much held-out data]
    #[arg(long, value_name = "STEPS", value_parser = value_parser!(u64).range(1..), requires = "source")]
    pub eval_every: Option<u64>,
    #[command(flatten)]
    pub tokenizer: TokenizerFlags,
}

impl LanguageFlags {
    /// Refuses any that was given, for a model of another kind.
    pub fn refuse_all(&self) -> Result<()> {
        let flags = [
            ("--seq-len", self.seq_len.is_some()),
            ("--epochs", self.epochs.is_some()),
            ("--no-shuffle", self.no_shuffle),
            ("--eval-data", !self.eval_data.is_empty()),
            ("--eval-every", self.eval_every.is_some()),
            ("--tokenizer", self.tokenizer.tokenizer.is_some()),
            ("--chat-template", self.tokenizer.chat_template.is_some()),
        ];
        refuse_flags(&flags, "is only for a language model")
    }
}

impl ModelFlags {
    /// Whether the run is a language model's. When a stack is resumed, its checkpoint has already filled in `--model`.
    pub fn has_language_model(&self) -> bool {
        self.has_model() && self.block().is_none()
    }

    /// The language model of `--model`, or else of the checkpoint. Of a model on the hub, only what is `needed` is
    /// downloaded.
    pub fn model_files(&self, needed: NeededFiles) -> Result<ModelFiles> {
        self.refuse_stack_flags()?;
        self.check_save_flags()?;
        match (&self.source, &self.run.resume) {
            (Some(source), _) => open_model(source, needed),
            (None, Some(checkpoint)) => ModelFiles::of_checkpoint(&CheckpointHeader::open(checkpoint)?)?
                .ok_or_else(|| error!(Input, "--model is missing, and the checkpoint has no config")),
            (None, None) => Err(error!(Input, "--model is missing")),
        }
    }

    /// The language model with its tokenizer. A resumed run needs no weights but the checkpoint's, and takes the
    /// tokenizer that was saved beside it.
    pub fn text_model(&self) -> Result<TextModel> {
        let Some(checkpoint) = &self.run.resume else {
            return self.language.tokenizer.attach(self.model_files(NeededFiles::Weights)?, None);
        };
        let beside = CheckpointHeader::open(checkpoint)?.path.with_file_name(".");
        let has_tokenizer = beside.join(Tokenizer::FILE).exists();
        let files = self.model_files(NeededFiles::Tokenizer)?;
        self.language.tokenizer.attach(files, has_tokenizer.then_some(&beside))
    }

    /// A language model's recipe, before [`Recipe::validate`]. With no `corpus`, the defaults assume a large data set.
    /// The learning rate schedule spans `--steps`, and there is one microbatch and no recomputation unless flags say
    /// otherwise.
    pub fn language_recipe(
        &self,
        files: &ModelFiles,
        backend: Backend,
        corpus: Option<&Corpus>,
    ) -> Result<Recipe> {
        let mut decoder = files.decoder;
        if let Some(balance) = self.balance {
            let experts = decoder.experts.as_mut();
            experts.ok_or_else(|| error!(Input, "--balance is only for a model that has experts"))?.balance =
                balance;
        }
        let layout = self.parallelism();
        let defaults = LanguageDefaults { decoder: &decoder, backend, layout, corpus };
        let seq_len = self.language.seq_len.unwrap_or_else(|| defaults.training_length());
        let sequences = self.sizes.batch.unwrap_or_else(|| defaults.training_batch(seq_len));
        Ok(Recipe {
            model: Model::Decoder(decoder),
            purpose: if self.language.eval_data.is_empty() {
                Purpose::Train
            } else {
                Purpose::TrainAndEvaluate
            },
            parallelism: layout,
            optimizer: self.language_optimizer(files, self.steps())?,
            batch: batch_tokens(sequences, seq_len)?,
            seq_len,
            dtype: self.sizes.dtype.map_or(defaults.dtype(), Into::into),
            fp8: self.sizes.dtype == Some(DTypeFlag::Fp8),
            seed: self.seed,
            source: DataSource::Host,
            inspect: false,
        })
    }

    /// The optimiser of a language model's run that stops at this step.
    pub(super) fn language_optimizer(&self, files: &ModelFiles, steps: u64) -> Result<Optimizer> {
        let kind = if files.folder.is_some() { TrainingKind::FineTuning } else { TrainingKind::PreTraining };
        self.optimizer.with_defaults(kind.optimizer(&files.decoder, steps, self.optimizer.lr_warmup), steps)
    }
}

/// The tokens of a step of so many sequences.
pub(super) fn batch_tokens(sequences: u64, seq_len: u64) -> Result<u64> {
    const MAX_TOKENS: u64 = 1 << 32;
    let tokens = sequences.saturating_mul(seq_len);
    require!(
        tokens <= MAX_TOKENS,
        "--batch {sequences} x --seq-len {seq_len} is too large: the limit is {MAX_TOKENS} tokens"
    );
    Ok(tokens)
}
