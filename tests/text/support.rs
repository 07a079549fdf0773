//! A tiny model whose tokens are characters, and readers for what the data becomes.

use crate::fixtures::WorkDir;
use serde_json::{Value, json};
use warpweave::Result;
use warpweave::model::IGNORED_LABEL;
use warpweave::train::ModelFiles;
use warpweave::train::text::{FileListing, Sequences, TextModel, TokenBatch};

/// Ids below 128 are ASCII. The special tokens follow, and then the merged ones.
pub const BOS: u32 = 128;
pub const EOS: u32 = 129;
pub const END_OF_TURN: u32 = 130;
const SPECIAL: [&str; 3] = ["<s>", "</s>", "<end>"];
const MERGES: [[&str; 2]; 4] = [["t", "h"], ["th", "e"], [" ", "the"], [" ", "w"]];

/// A chat template that writes its own beginning-of-text token, and does not mark the assistant's text.
pub const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>\n{% endfor %}\
                            {% if add_generation_prompt %}a:{% endif %}";

/// A BPE tokenizer that puts `<s>` before a text. Its padding and truncation must have no effect.
pub fn tokenizer() -> Value {
    let singles = (0..128u8).map(|byte| char::from(byte).to_string());
    let tokens = singles.chain(SPECIAL.map(String::from)).chain(MERGES.map(|pair| pair.concat()));
    let added = |(id, content): (u32, &str)| {
        json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false,
               "normalized": false})
    };
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    json!({
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "\0"},
        "added_tokens": Vec::from_iter((BOS..).zip(SPECIAL).map(added)),
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "unk_token": "?", "vocab": Value::from_iter(tokens.zip(0..)), "merges": MERGES},
    })
}

pub fn config() -> Value {
    json!({
        "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24,
        "num_attention_heads": 2, "vocab_size": 135, "max_position_embeddings": 256,
        "bos_token_id": BOS, "eos_token_id": EOS,
    })
}

/// A folder in which `tiny/` has a config and a tokenizer, but no weights.
pub fn work_dir() -> WorkDir {
    let dir = WorkDir::new();
    dir.put("tiny/config.json", config().to_string());
    dir.put("tiny/tokenizer.json", tokenizer().to_string());
    let settings = json!({"bos_token": "<s>", "eos_token": {"content": "</s>"}, "pad_token": "<end>", "chat_template": TEMPLATE});
    dir.put("tiny/tokenizer_config.json", settings.to_string());
    dir
}

/// The flags for `tiny/` with random weights.
pub const RANDOM: &str = "--model tiny/config.json --tokenizer tiny";

pub fn open_model(dir: &WorkDir) -> TextModel {
    TextModel::open(ModelFiles::open(&dir.path("tiny")).unwrap(), None, None).unwrap()
}

pub fn sequences(dir: &WorkDir, files: &[&str], length: u64) -> Result<Sequences> {
    let listing = FileListing::new(&Vec::from_iter(files.iter().map(|file| dir.path(file))))?;
    Sequences::new(open_model(dir).read_corpus(&listing, &|_| {})?, length)
}

/// All of the files' sequences, in order.
pub fn packed(dir: &WorkDir, files: &[&str], length: u64) -> TokenBatch {
    let sequences = sequences(dir, files, length).unwrap();
    sequences.batch((0..sequences.count()).map(Some)).unwrap()
}

/// The ids of each document in the files.
pub fn documents(dir: &WorkDir, files: &[&str]) -> Vec<Vec<u32>> {
    let tokens = sequences(dir, files, 1).unwrap().corpus.tokens();
    let batch = packed(dir, files, tokens);
    let tokens = Vec::from_iter(batch.tokens.into_iter().zip(batch.positions));
    let documents = tokens.chunk_by(|_, &(_, position)| position > 0);
    documents.map(|document| document.iter().map(|&(id, _)| id).collect()).collect()
}

/// The ids of a text that has no merged token, with the special tokens round it.
pub fn ids(text: &str) -> Vec<u32> {
    [BOS].into_iter().chain(text.chars().map(u32::from)).chain([EOS]).collect()
}

/// The text of the labels that count.
pub fn targets(dir: &WorkDir, batch: &TokenBatch) -> String {
    let labels = Vec::from_iter(batch.labels.iter().copied().filter(|&label| label != IGNORED_LABEL));
    open_model(dir).tokenizer().unwrap().decode(&labels).unwrap()
}

/// Panics unless reading a file is an input error that has all of these words.
#[track_caller]
pub fn is_bad_data(dir: &WorkDir, file: &str, words: &[&str]) {
    let error = sequences(dir, &[file], 8).err().unwrap_or_else(|| panic!("{file} was accepted"));
    assert_eq!(error.kind(), warpweave::ErrorKind::Input, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{file}: {error}");
}

/// A line of JSONL whose messages alternate between the user and the assistant.
pub fn conversation(contents: &[&str]) -> String {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages = roles.zip(contents).map(|(role, content)| json!({"role": role, "content": content}));
    format!("{}\n", json!({"messages": Vec::from_iter(messages)}))
}

/// Lines of JSONL of unequal lengths, with a pattern that a tiny model can learn.
pub fn sentences(range: std::ops::Range<usize>) -> String {
    let words = ["the weft", "the warp", "a loom", "a shuttle", "the thread"];
    let line = |index: usize| {
        let text = Vec::from_iter((0..2 + index % 4).map(|word| words[(index + word * word) % words.len()]))
            .join(" and ");
        format!("{}\n", json!({ "text": text }))
    };
    range.map(line).collect()
}
