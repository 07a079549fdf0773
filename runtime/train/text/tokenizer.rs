//! A Hugging Face tokenizer, and the special tokens that its other files name.

use crate::error::{error, require};
use crate::files::read_text;
use crate::{Error, Result};
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::path::Path;
use tokenizers::{AddedToken, Encoding, PostProcessorWrapper};

pub struct Tokenizer {
    /// It adds no special token, and neither pads nor truncates.
    inner: tokenizers::Tokenizer,
    /// The special tokens that the tokenizer puts before a text, such as a beginning-of-text token.
    pub(super) prefix: Vec<u32>,
    /// The special tokens that it puts after a text.
    pub(super) suffix: Vec<u32>,
    /// The texts of `bos_token`, `eos_token` and the like, which chat templates use.
    pub(super) named_tokens: BTreeMap<String, String>,
}

impl Tokenizer {
    /// The file that a folder needs in order to have a tokenizer.
    pub const FILE: &str = "tokenizer.json";

    /// Reads a folder's `tokenizer.json`, and its `tokenizer_config.json` and `special_tokens_map.json` if it has them.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(Self::FILE);
        let invalid =
            |cause: tokenizers::Error| error!(Input, "{} is not a tokenizer: {cause}", path.display());
        let mut inner = tokenizers::Tokenizer::from_bytes(read_text(&path)?).map_err(invalid)?;
        inner.with_padding(None).with_truncation(None).map_err(invalid)?;
        let mut settings = read_json_object(&folder.join("special_tokens_map.json"))?;
        settings.extend(read_json_object(&folder.join("tokenizer_config.json"))?);
        add_listed_tokens(&mut inner, &settings).map_err(|error| error.within(folder.display()))?;

        // Long texts are tokenised in pieces, so the special tokens round a text are found once, and added by hand.
        let probe = Encoding::from_tokens(vec![tokenizers::Token::new(u32::MAX, String::new(), (0, 0))], 0);
        let probe = inner.post_process(probe, None, true).map_err(invalid)?;
        let mut sides = probe.get_ids().split(|&id| id == u32::MAX).map(<[u32]>::to_vec);
        let prefix = sides.next().unwrap_or_default();
        let suffix = sides.next().unwrap_or_default();
        inner.with_post_processor(None::<PostProcessorWrapper>);

        let named = |(key, value): (&String, &Value)| {
            let text = value.as_str().or(value["content"].as_str())?;
            key.ends_with("_token").then(|| (key.clone(), text.to_string()))
        };
        Ok(Self { inner, prefix, suffix, named_tokens: settings.iter().filter_map(named).collect() })
    }

    /// The id of its `eos_token`.
    pub fn end_of_text(&self) -> Option<u32> {
        self.inner.token_to_id(self.named_tokens.get("eos_token")?)
    }

    /// A text's ids with the tokenizer's own special tokens, as `tokenizer(text)` gives them in transformers.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok([&self.prefix[..], &self.encode_bare(text)?, &self.suffix].concat())
    }

    /// A text's ids, with no special token added.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(untokenised)?.get_ids().to_vec())
    }

    /// [`Self::encode_bare`], with the bytes of the text that each token stands for.
    pub(super) fn encode_with_offsets(&self, text: &str) -> Result<Encoding> {
        self.inner.encode(text, false).map_err(untokenised)
    }

    /// The text of some ids, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(|cause| error!(Failed, "the tokens cannot be decoded: {cause}"))
    }

    /// The longest of its added tokens, such as an end-of-turn token, that `text` ends with.
    pub(super) fn added_token_ending(&self, text: &str) -> Option<(&str, u32)> {
        let added = self.inner.get_added_vocabulary().get_vocab().iter();
        let endings = added.filter(|(token, _)| text.ends_with(token.as_str()));
        endings.max_by_key(|(token, _)| token.len()).map(|(token, &id)| (token.as_str(), id))
    }
}

fn untokenised(cause: tokenizers::Error) -> Error {
    error!(Input, "the text cannot be tokenised: {cause}")
}

/// Adds the tokens that only `tokenizer_config.json` lists, as transformers does.
fn add_listed_tokens(tokenizer: &mut tokenizers::Tokenizer, settings: &Map<String, Value>) -> Result<()> {
    let Some(listed) = settings.get("added_tokens_decoder") else { return Ok(()) };
    let invalid = |cause: &dyn std::fmt::Display| error!(Input, "added_tokens_decoder is wrong: {cause}");
    let listed: BTreeMap<u32, AddedToken> =
        serde_json::from_value(listed.clone()).map_err(|cause| invalid(&cause))?;
    let known = tokenizer.get_added_tokens_decoder();
    let missing = listed.iter().filter(|(id, _)| !known.contains_key(id));
    tokenizer.add_tokens(missing.clone().map(|(_, token)| token.clone())).map_err(|cause| invalid(&cause))?;
    for (&id, AddedToken { content, .. }) in missing {
        require!(
            tokenizer.token_to_id(content) == Some(id),
            "tokenizer_config.json gives {content} the id {id}, which does not follow from tokenizer.json"
        );
    }
    Ok(())
}

/// The keys of a JSON file, and none if there is no such file.
pub(super) fn read_json_object(path: &Path) -> Result<Map<String, Value>> {
    if !path.exists() {
        return Ok(Map::new());
    }
    serde_json::from_str(&read_text(path)?)
        .map_err(|cause| error!(Input, "{} is not a JSON object: {cause}", path.display()))
}
