//! Tokenises documents on all cores, a few megabytes at a time, into temporary files.

use super::documents::{Content, Document, Place};
use super::token::Token;
use super::{ChatTemplate, Conversation, Tokenizer};
use crate::Result;
use crate::error::{error, require};
use crate::files::SpoolWriter;
use rayon::prelude::*;
use std::ops::Range;

/// A longer text is tokenised in pieces of about this size. The tokenizer needs a hundred times a piece's memory.
const PIECE_BYTES: usize = 32 << 10;
/// Each piece is tokenised with this much of the text on either side, and keeps the tokens that start inside it.
/// So its tokens are those of the whole text, even where a tokenizer treats the start of its input specially.
const CONTEXT_BYTES: usize = 512;
/// The text that is gathered for each core before they all tokenise.
const BYTES_PER_CORE: usize = 512 << 10;

/// What turns text into tokens.
#[derive(Clone, Copy)]
pub struct TextEncoder<'a> {
    pub tokenizer: &'a Tokenizer,
    /// The chat template, or the error to report if the data has a conversation.
    pub template: &'a Result<ChatTemplate>,
}

/// How far a long job on files has come.
#[derive(Clone, Copy, Debug)]
pub struct ByteProgress {
    pub done: u64,
    pub total: u64,
}

/// A piece of a text, with the context round it.
struct TextPiece {
    window: String,
    /// The piece's own bytes in the window.
    own: Range<usize>,
    is_first: bool,
    is_last: bool,
}

enum EncodeTask {
    Text(TextPiece),
    Conversation(Conversation),
}

/// Takes documents in order, and writes their tokens in the same order.
pub(super) struct EncodeQueue<'a> {
    encoder: TextEncoder<'a>,
    vocabulary: u32,
    end_of_text: Option<u32>,
    tasks: Vec<(Place<'a>, EncodeTask)>,
    queued_bytes: usize,
    /// The bytes of the files that have been queued or tokenised.
    file_bytes: f64,
    on_progress: &'a dyn Fn(u64),
    pub text: SpoolWriter<Token>,
    pub conversations: SpoolWriter<Token>,
}

impl<'a> EncodeQueue<'a> {
    /// `end_of_text` ends each text. `on_progress` is told how many bytes of the files are done.
    pub fn new(
        encoder: TextEncoder<'a>,
        vocabulary: u32,
        end_of_text: Option<u32>,
        on_progress: &'a dyn Fn(u64),
    ) -> Self {
        Self {
            encoder,
            vocabulary,
            end_of_text,
            tasks: Vec::new(),
            queued_bytes: 0,
            file_bytes: 0.0,
            on_progress,
            text: SpoolWriter::default(),
            conversations: SpoolWriter::default(),
        }
    }

    /// Queues a document. A text that is only white space is left out.
    pub fn push(&mut self, Document { place, content, file_bytes }: Document<'a, '_>) -> Result<()> {
        let text = match content {
            Content::Text(text) if text.trim_start().is_empty() => return Ok(()),
            Content::Text(text) => text,
            Content::Conversation(conversation) => {
                self.file_bytes += file_bytes;
                return self.push_task(place, EncodeTask::Conversation(conversation), file_bytes as usize);
            }
        };
        let mut start = 0;
        while start < text.len() {
            let end = piece_end(text, start);
            let before = &text[text.floor_char_boundary(start.saturating_sub(CONTEXT_BYTES))..start];
            let after = &text[end..text.floor_char_boundary(end + CONTEXT_BYTES)];
            // Line ends belong to a text file. Inside a JSON or Parquet string they are data, and stay.
            let [before, own, after] = [before, &text[start..end], after].map(|part| match place {
                Place::File(_) => part.replace("\r\n", "\n").replace('\r', "\n"),
                Place::Line(..) | Place::Row(..) => part.into(),
            });
            let piece = TextPiece {
                own: before.len()..before.len() + own.len(),
                window: before + &own + &after,
                is_first: start == 0,
                is_last: end == text.len(),
            };
            self.file_bytes += file_bytes * (end - start) as f64 / text.len() as f64;
            self.push_task(place, EncodeTask::Text(piece), end - start)?;
            start = end;
        }
        Ok(())
    }

    fn push_task(&mut self, place: Place<'a>, task: EncodeTask, bytes: usize) -> Result<()> {
        self.tasks.push((place, task));
        self.queued_bytes += bytes + size_of::<(Place, EncodeTask)>();
        if self.queued_bytes >= BYTES_PER_CORE * rayon::current_num_threads() { self.flush() } else { Ok(()) }
    }

    /// Tokenises and writes all that is queued. Of several bad documents, it reports the first.
    pub fn flush(&mut self) -> Result<()> {
        let tasks = std::mem::take(&mut self.tasks);
        let Self { encoder, vocabulary, end_of_text, .. } = *self;
        let results: Vec<_> =
            tasks.par_iter().map(|(_, task)| encoder.encode(task, vocabulary, end_of_text)).collect();
        for ((place, task), tokens) in tasks.iter().zip(results) {
            let tokens = tokens.map_err(|error| error.within(place))?;
            match task {
                EncodeTask::Text(_) => self.text.extend(&tokens)?,
                EncodeTask::Conversation(_) => self.conversations.extend(&tokens)?,
            }
        }
        self.queued_bytes = 0;
        (self.on_progress)(self.file_bytes as u64);
        Ok(())
    }
}

/// Where the piece that begins at `start` ends: after a word if one ends nearby, and never inside a CRLF.
fn piece_end(text: &str, start: usize) -> usize {
    let end = text.floor_char_boundary(start + PIECE_BYTES);
    if end == text.len() {
        return end;
    }
    let ahead = &text.as_bytes()[end..text.len().min(end + PIECE_BYTES)];
    let ends_word = |pair: &[u8]| !pair[0].is_ascii_whitespace() && pair[1].is_ascii_whitespace();
    match ahead.windows(2).position(ends_word) {
        Some(offset) => end + offset + 1,
        None => end + usize::from(ahead[0] == b'\n'),
    }
}

impl TextEncoder<'_> {
    fn encode(&self, task: &EncodeTask, vocabulary: u32, end_of_text: Option<u32>) -> Result<Vec<Token>> {
        let (mut tokens, starts_document) = match task {
            EncodeTask::Text(piece) => {
                (self.encode_piece(piece, end_of_text)?.into_iter().map(Token::new).collect(), piece.is_first)
            }
            EncodeTask::Conversation(conversation) => {
                (self.template.as_ref().map_err(Clone::clone)?.encode(self.tokenizer, conversation)?, true)
            }
        };
        for id in tokens.iter().map(|token| token.id()) {
            require!(
                id < vocabulary,
                "the token {id}, {:?}, is outside the model's vocabulary of {vocabulary}",
                self.tokenizer.decode(&[id])?
            );
        }
        if starts_document && let Some(first) = tokens.first_mut() {
            first.mark_first();
        }
        Ok(tokens)
    }

    fn encode_piece(&self, piece: &TextPiece, end_of_text: Option<u32>) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer;
        let mut ids = if piece.is_first { tokenizer.prefix.clone() } else { Vec::new() };
        if piece.is_first && piece.is_last {
            ids.extend(tokenizer.encode_bare(&piece.window)?);
        } else {
            let encoding = tokenizer.encode_with_offsets(&piece.window)?;
            let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
            ids.extend(tokens.filter(|(_, (start, _))| piece.own.contains(start)).map(|(&id, _)| id));
        }
        if piece.is_last {
            let end_of_text = end_of_text.ok_or_else(|| {
                error!(Input, "text needs an end-of-text token: the tokenizer has no eos_token, and config.json no eos_token_id")
            })?;
            ids.extend(&tokenizer.suffix);
            ids.extend((tokenizer.suffix.last() != Some(&end_of_text)).then_some(end_of_text));
        }
        Ok(ids)
    }
}
