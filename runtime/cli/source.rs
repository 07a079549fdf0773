//! Opens the language model, tokenizer and data that flags name, with a progress bar where that takes long.

use super::progress::TransientBar;
use crate::Result;
use crate::error::{note, require};
use crate::launch::RankEnv;
use crate::train::hub::{DownloadProgress, NeededFiles, resolve_source};
use crate::train::text::{Corpus, FileListing, Sequences, TextModel, Tokenizer};
use crate::train::{ModelFiles, describe_weights};
use clap::Args;
use std::path::{Path, PathBuf};

/// The help of `--model` in the commands that take only a language model.
pub(super) const MODEL_HELP: &str =
    "A Hugging Face folder or hub name, a run's folder, or a config.json alone for random weights";
pub(super) const DATA_HELP: &str = "Files or folders of text (.txt, .jsonl, .parquet) or tokens (.npy, .bin)";

/// The flags that replace a language model's own tokenizer or chat template.
#[derive(Args)]
pub(super) struct TokenizerFlags {
    /// A folder or hub name whose tokenizer to use [default: the model's]
    #[arg(long, value_name = "SOURCE", requires = "source")]
    pub tokenizer: Option<PathBuf>,
    /// A Jinja file, or a folder or hub name whose chat template to use [default: the tokenizer's]
    #[arg(long, value_name = "SOURCE", requires = "source")]
    pub chat_template: Option<PathBuf>,
}

impl TokenizerFlags {
    /// Gives a model its tokenizer: that of `--tokenizer`, or else the one in `default_folder`, or else its own.
    pub fn attach(&self, files: ModelFiles, default_folder: Option<&Path>) -> Result<TextModel> {
        let fetch = |flag, source: &Option<PathBuf>| {
            source.as_deref().map(|source| fetch(flag, source, NeededFiles::Tokenizer)).transpose()
        };
        let mut folder = fetch("--tokenizer", &self.tokenizer)?;
        if let Some(file) = folder.as_mut().filter(|path| !path.is_dir()) {
            require!(
                file.ends_with(Tokenizer::FILE),
                "--tokenizer {} is no folder, and no {}",
                file.display(),
                Tokenizer::FILE
            );
            file.set_file_name(".");
        }
        let template = fetch("--chat-template", &self.chat_template)?;
        TextModel::open(files, folder.as_deref().or(default_folder), template.as_deref())
    }
}

/// The file and the step of the weights that `--model` names, if it is a run's folder.
pub(super) fn weights_of_a_run(source: &Path) -> Result<Option<String>> {
    if source.is_dir() { describe_weights(source) } else { Ok(None) }
}

/// Says on standard error which of a run's weights a command uses.
pub(super) fn note_weights(weights: Option<String>) {
    weights
        .filter(|_| is_origin())
        .iter()
        .for_each(|weights| note(format_args!("the weights are {weights}")));
}

/// The config and the other files of `--model`.
pub(super) fn open_model(source: &Path, needed: NeededFiles) -> Result<ModelFiles> {
    ModelFiles::open(&fetch("--model", source, needed)?)
}

fn fetch(flag: &str, source: &Path, needed: NeededFiles) -> Result<PathBuf> {
    let bar = TransientBar::of_bytes();
    let show = |DownloadProgress { file, done, total }: DownloadProgress| {
        bar.show(&format!("downloading {file}"), done, total.unwrap_or(done));
    };
    resolve_source(source, needed, &show).map_err(|error| error.within(flag))
}

/// Whether this process prints the messages that should appear once per run. Every rank process opens the files again,
/// and would repeat them.
pub(super) fn is_origin() -> bool {
    RankEnv::find()
        .is_ok_and(|rank_env| rank_env.is_none_or(|rank_env| rank_env.is_launched() && rank_env.rank == 0))
}

/// The tokens in the files and folders of a flag, of which there must be some.
pub(super) fn read_corpus(model: &TextModel, flag: &str, paths: &[PathBuf]) -> Result<Corpus> {
    require!(!paths.is_empty(), "a language model needs {flag}: files or folders of text or tokens");
    let listing = FileListing::new(paths)?;
    if let Some(first) = listing.skipped.first().filter(|_| is_origin()) {
        let others = listing.skipped.len() - 1;
        let more = if others > 0 { format!(" and {others} more") } else { String::new() };
        note(format_args!("{flag} leaves out what is not named like data: {}{more}", first.display()));
    }
    let bar = TransientBar::of_bytes();
    let corpus =
        model.read_corpus(&listing, &|progress| bar.show("tokenising", progress.done, progress.total))?;
    require!(corpus.tokens() > 0, "{flag} {} is empty", paths[0].display());
    Ok(corpus)
}

/// Cuts a flag's corpus into sequences, some of which must have a target.
pub(super) fn pack(corpus: Corpus, flag: &str, seq_len: u64) -> Result<Sequences> {
    let sequences = Sequences::new(corpus, seq_len)?;
    let cut = sequences.cut_conversations;
    if cut > 0 && is_origin() {
        let conversations = if cut == 1 { "conversation is" } else { "conversations are" };
        note(format_args!(
            "in {flag}, {cut} {conversations} longer than --seq-len {seq_len}, and cut to that length"
        ));
    }
    require!(
        sequences.has_targets()?,
        "{flag} has nothing to predict: no document has two tokens, and no answer starts within --seq-len {seq_len}"
    );
    Ok(sequences)
}
