//! `runtime tokenize`.

use super::progress::{counted, grouped};
use super::say;
use super::source::{DATA_HELP, MODEL_HELP, TokenizerFlags, open_model, read_corpus};
use crate::Result;
use crate::error::require;
use crate::files::{Folder, MegatronWriter};
use crate::train::hub::NeededFiles;
use clap::Args;
use std::path::PathBuf;

/// Tokenise text once, into Megatron's token files, which later runs map
#[derive(Args)]
pub struct TokenizeFlags {
    #[arg(long, value_name = "SOURCE", help = MODEL_HELP)]
    model: PathBuf,
    #[arg(long, value_name = "FILE", num_args = 1.., required = true, help = DATA_HELP)]
    data: Vec<PathBuf>,
    /// Write PREFIX.bin and PREFIX.idx
    #[arg(long, value_name = "PREFIX")]
    out: PathBuf,
    /// A folder or hub name whose tokenizer to use [default: the model's]
    #[arg(long, value_name = "SOURCE")]
    tokenizer: Option<PathBuf>,
}

impl TokenizeFlags {
    pub fn run(self) -> Result<()> {
        let flags = TokenizerFlags { tokenizer: self.tokenizer, chat_template: None };
        let mut model = flags.attach(open_model(&self.model, NeededFiles::Tokenizer)?, None)?;
        model.refuse_conversations(
            "a token file cannot say which tokens of a conversation are the assistant's: train on the JSONL itself",
        );
        let (folder, prefix) = Folder::open_for(&self.out)?;
        let [ids, index] = ["bin", "idx"].map(|extension| self.out.with_added_extension(extension));
        for path in [&ids, &index] {
            require!(!path.exists(), "{} exists: choose another --out, or delete it", path.display());
        }
        let corpus = read_corpus(&model, "--data", &self.data)?;
        let documents =
            corpus.write_megatron(MegatronWriter::create(&folder, prefix, model.vocabulary.size)?)?;
        say(format_args!(
            "wrote        {} tokens in {} to {} and {}\n",
            grouped(corpus.tokens()),
            counted(documents, "document"),
            ids.display(),
            index.display()
        ));
        Ok(())
    }
}
