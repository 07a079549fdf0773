//! A language model with all that turns its text into tokens.

use super::tokenizer::read_json_object;
use super::{ByteProgress, ChatTemplate, Corpus, FileListing, TextEncoder, Tokenizer, Vocabulary};
use crate::Result;
use crate::error::error;
use crate::train::ModelFiles;
use serde_json::Value;
use std::path::Path;

pub struct TextModel {
    pub files: ModelFiles,
    pub vocabulary: Vocabulary,
    tokenizer: Option<Tokenizer>,
    /// An error here matters only once there is a conversation.
    template: Result<ChatTemplate>,
}

impl TextModel {
    /// Takes the tokenizer from `tokenizer_folder` and the chat template from `template`, where they are given, and
    /// otherwise the model's own. An export keeps those that are taken.
    pub fn open(
        mut files: ModelFiles,
        tokenizer_folder: Option<&Path>,
        template: Option<&Path>,
    ) -> Result<Self> {
        let own_folder = files.folder.clone().filter(|folder| folder.join(Tokenizer::FILE).exists());
        let folder = tokenizer_folder.or(own_folder.as_deref());
        let tokenizer = folder.map(Tokenizer::open).transpose()?;
        tokenizer_folder.iter().try_for_each(|folder| files.take_companions_from(folder))?;
        let template = if let Some(path) = template {
            let template = ChatTemplate::open(path)?;
            let template =
                template.ok_or_else(|| error!(Input, "{} has no chat template", path.display()))?;
            files.set_chat_template(&template.source);
            Ok(template)
        } else {
            let own = folder.and_then(|folder| ChatTemplate::open(folder).transpose());
            own.unwrap_or_else(|| {
                Err(error!(
                    Input,
                    "a conversation needs a chat template, and the model has none: give --chat-template"
                ))
            })
        };
        let mut end_of_text = Vec::from_iter(tokenizer.as_ref().and_then(Tokenizer::end_of_text));
        end_of_text.extend(token_ids(files.config.get("eos_token_id")));
        let begin_of_text = token_ids(files.config.get("bos_token_id")).next();
        let vocabulary = Vocabulary { size: files.decoder.vocabulary as u32, end_of_text, begin_of_text };
        Ok(Self { files, vocabulary, tokenizer, template })
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer
            .as_ref()
            .ok_or_else(|| error!(Input, "the model has no {}: give --tokenizer", Tokenizer::FILE))
    }

    pub fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().map_err(Clone::clone)
    }

    /// Makes a conversation in the data an error with this message.
    pub fn refuse_conversations(&mut self, reason: &str) {
        self.template = Err(error!(Input, "{reason}"));
    }

    /// Reads data files as this model's tokens.
    pub fn read_corpus(&self, listing: &FileListing, on_progress: &dyn Fn(ByteProgress)) -> Result<Corpus> {
        let encoder =
            self.tokenizer.as_ref().map(|tokenizer| TextEncoder { tokenizer, template: &self.template });
        Corpus::open(listing, &self.vocabulary, encoder, on_progress)
    }

    /// The ids that end a generated text: those that end any text, and those of `generation_config.json`.
    pub fn stop_tokens(&self) -> Result<Vec<u32>> {
        let mut ids = self.vocabulary.end_of_text.clone();
        if let Some(folder) = &self.files.folder {
            ids.extend(token_ids(
                read_json_object(&folder.join("generation_config.json"))?.get("eos_token_id"),
            ));
        }
        Ok(ids)
    }
}

/// A config's key for a special token has an id, a list of them, or null.
fn token_ids(value: Option<&Value>) -> impl Iterator<Item = u32> {
    let values =
        value.map_or(&[][..], |value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    values.iter().filter_map(|value| value.as_u64()?.try_into().ok())
}
