//! Packs a corpus into sequences of one length, and sequences into a step's tokens, labels and positions.

use super::Corpus;
use super::token::Token;
use crate::Result;
use crate::files::{Spool, SpoolWriter};
use crate::model::IGNORED_LABEL;

/// Three columns with an entry for each token of some sequences.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TokenBatch {
    pub tokens: Vec<u32>,
    /// The document's next token, or [`IGNORED_LABEL`].
    pub labels: Vec<u32>,
    /// They start at 0 in each sequence and in each document. A token attends back to the last 0.
    pub positions: Vec<u32>,
}

impl TokenBatch {
    /// The number of labels that count in the loss.
    pub fn targets(&self) -> u64 {
        self.labels.iter().filter(|&&label| label != IGNORED_LABEL).count() as u64
    }

    /// Appends one sequence: the first `length` of `tokens`, then padding. A token beyond those is only a label.
    fn push(&mut self, tokens: &[Token], length: usize) {
        let mut position = 0;
        for (index, token) in tokens.iter().enumerate().take(length) {
            if token.starts_document() {
                position = 0;
            }
            self.tokens.push(token.id());
            self.labels.push(
                tokens.get(index + 1).filter(|next| next.is_target()).map_or(IGNORED_LABEL, |next| next.id()),
            );
            self.positions.push(position);
            position += 1;
        }
        self.pad(length.saturating_sub(tokens.len()));
    }

    /// Appends padding, which is a document of its own with no targets.
    pub fn pad(&mut self, count: usize) {
        self.tokens.resize(self.tokens.len() + count, 0);
        self.labels.resize(self.labels.len() + count, IGNORED_LABEL);
        self.positions.extend(0..count as u32);
    }
}

/// A corpus as numbered sequences. Those cut from the stream of documents come first, then those of conversations.
pub struct Sequences {
    pub corpus: Corpus,
    /// The tokens of each sequence.
    pub length: u64,
    /// How many conversations are longer than a sequence, and lose their ends.
    pub cut_conversations: u64,
    /// For each sequence of conversations, its first token among them and the one after its last.
    packs: Spool<[u64; 2]>,
}

impl Sequences {
    /// Conversations go whole into a sequence, in order, until the next does not fit.
    pub fn new(corpus: Corpus, length: u64) -> Result<Self> {
        let mut packs = SpoolWriter::default();
        let mut cut_conversations = 0;
        let mut start = 0;
        let mut end = 0;
        for conversation in corpus.each_conversation() {
            let tokens = conversation.len() as u64;
            if end > start && end - start + tokens > length {
                packs.extend(&[[start, end]])?;
                start = end;
            }
            end += tokens;
            cut_conversations += u64::from(tokens > length);
        }
        if end > start {
            packs.extend(&[[start, end]])?;
        }
        Ok(Self { corpus, length, cut_conversations, packs: packs.finish()? })
    }

    /// How many sequences there are.
    pub fn count(&self) -> u64 {
        self.stream_sequences() + self.packs.len() as u64
    }

    /// The stream's last token has no target, so it never gets a sequence to itself.
    fn stream_sequences(&self) -> u64 {
        self.corpus.stream_tokens().saturating_sub(1).div_ceil(self.length)
    }

    /// The sequences with these numbers, one after another. `None` stands for a sequence of padding.
    pub fn batch(&self, numbers: impl IntoIterator<Item = Option<u64>>) -> Result<TokenBatch> {
        let length = self.length as usize;
        let mut batch = TokenBatch::default();
        let mut tokens = Vec::new();
        for number in numbers {
            match number {
                None => batch.pad(length),
                Some(number) if number < self.stream_sequences() => {
                    let start = number * self.length;
                    tokens.clear();
                    self.corpus
                        .read(start..self.corpus.stream_tokens().min(start + self.length + 1), &mut tokens)?;
                    batch.push(&tokens, length);
                }
                Some(number) => {
                    let [start, end] = self.packs[(number - self.stream_sequences()) as usize];
                    batch.push(&self.corpus.conversations[start as usize..end as usize], length);
                }
            }
        }
        Ok(batch)
    }

    /// Whether any token has a target. It reads only as far as the first that has.
    pub fn has_targets(&self) -> Result<bool> {
        for number in 0..self.count() {
            if self.batch([Some(number)])?.targets() > 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
