//! Renders a conversation with a model's Jinja template, as transformers does, and finds the assistant's part of it.

use super::Tokenizer;
use super::token::Token;
use super::tokenizer::read_json_object;
use crate::Result;
use crate::error::{error, require};
use crate::files::read_text;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, ErrorKind, Value};
use regex::Regex;
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

/// These mark a `{% generation %}` block in the rendered text. Unicode keeps them for such use inside a program.
const BEGIN_MARK: char = '\u{fdd0}';
const END_MARK: char = '\u{fdd1}';
const NAME: &str = "chat_template";

/// The messages of a line of JSONL, each with a `role` and a `content`, and the tools that they may call.
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Option<Value>,
}

impl Conversation {
    /// Messages from pairs of a role and a content.
    pub fn new(turns: &[(&str, &str)]) -> Self {
        let message =
            |&(role, content): &(&str, &str)| Value::from_pairs([("role", role), ("content", content)]);
        Self { messages: turns.iter().map(message).collect(), tools: None }
    }

    /// Refuses messages that a template would render as something else than their text, and returns the indices of
    /// the assistant's.
    fn assistant_turns(&self) -> Result<Vec<usize>> {
        let mut turns = Vec::new();
        for (index, message) in self.messages.iter().enumerate() {
            let field = |name| message.get_attr(name).unwrap_or_default();
            let number = index + 1;
            require!(field("role").as_str().is_some(), "message {number} has no \"role\" that is a string");
            require!(
                field("content").as_str().is_some() || field("tool_calls").is_true(),
                "message {number} has no \"content\" that is a string"
            );
            turns.extend((field("role").as_str() == Some("assistant")).then_some(index));
        }
        let json = serde_json::to_string(&(&self.messages, &self.tools)).unwrap_or_default();
        if let Some(mark) = [BEGIN_MARK, END_MARK].into_iter().find(|&mark| json.contains(mark)) {
            return Err(error!(Input, "the conversation has the noncharacter {}", mark.escape_unicode()));
        }
        require!(!turns.is_empty(), "no message has the role \"assistant\", so there is nothing to learn");
        Ok(turns)
    }
}

/// What a rendered conversation ends with.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LastText {
    Message,
    /// The start of the assistant's next turn: transformers' `add_generation_prompt`.
    GenerationPrompt,
}

pub struct ChatTemplate {
    /// The template as it was given.
    pub source: String,
    environment: Environment<'static>,
}

impl ChatTemplate {
    /// The name of a template's own file in a model's folder.
    pub const FILE: &str = "chat_template.jinja";

    /// The template in a file, or the one in a model's folder if it has any.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let own_file = if path.is_dir() { path.join(Self::FILE) } else { path.into() };
        let source = if own_file.exists() || !path.is_dir() {
            Some(read_text(&own_file)?)
        } else {
            let settings = read_json_object(&path.join("tokenizer_config.json"))?;
            settings.get(NAME).and_then(default_template).map(String::from)
        };
        source.map(Self::new).transpose().map_err(|error| error.within(path.display()))
    }

    pub fn new(source: String) -> Result<Self> {
        require!(source.contains("messages"), "it is not a chat template: it never reads `messages`");
        let invalid =
            |cause: minijinja::Error| error!(Input, "the chat template is not valid Jinja: {cause}");
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(invalid)?,
        );
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| -> Result<Value, minijinja::Error> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_filter("tojson", to_json);
        // transformers adds the tag `generation` to Jinja. A filter block treats white space in the same way.
        environment.add_filter("generation", |text: String| format!("{BEGIN_MARK}{text}{END_MARK}"));
        let tag = |name: &str| {
            Regex::new(&format!(r"(\{{%[-+]?\s*){name}(\s*[-+]?%\}})")).expect("the pattern is valid")
        };
        let standard = tag("generation").replace_all(&source, "${1}filter generation${2}");
        let standard = tag("endgeneration").replace_all(&standard, "${1}endfilter${2}").into_owned();
        environment.add_template_owned(NAME, standard).map_err(invalid)?;
        Ok(Self { source, environment })
    }

    /// The ids after which the model writes its answer to a conversation.
    pub fn encode_prompt(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Vec<u32>> {
        let count = conversation.messages.len();
        let text = self.render(tokenizer, conversation, count, LastText::GenerationPrompt)?;
        tokenizer.encode_bare(&text.replace([BEGIN_MARK, END_MARK], ""))
    }

    /// The added token with which the template ends an answer, if it has one.
    pub fn end_of_turn(&self, tokenizer: &Tokenizer) -> Option<u32> {
        let exchange = Conversation::new(&[("user", "a"), ("assistant", "b")]);
        let text = self.render(tokenizer, &exchange, 2, LastText::Message).ok()?.replace(END_MARK, "");
        tokenizer.added_token_ending(text.trim_end()).map(|(_, id)| id)
    }

    /// A conversation's tokens, of which only the assistant's are targets. The template writes every special token,
    /// so the tokenizer adds none.
    pub(super) fn encode(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Vec<Token>> {
        let turns = conversation.assistant_turns()?;
        let marked = self.render(tokenizer, conversation, conversation.messages.len(), LastText::Message)?;
        let (text, mut answers) = take_marks(&marked)?;
        if answers.is_empty() {
            let find = |&turn: &usize| self.find_answer(tokenizer, conversation, turn, &text);
            answers = turns.iter().map(find).collect::<Result<_>>()?;
        }
        let encoding = tokenizer.encode_with_offsets(&text)?;
        let token = |(&id, &(start, end)): (&u32, &(usize, usize))| {
            let mut token = Token::new(id);
            if !answers.iter().any(|answer| start < answer.end && answer.start < end) {
                token.mark_context();
            }
            token
        };
        Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(token).collect())
    }

    /// Where one of the assistant's messages lies in the whole `text`, for a template that does not mark it. It is
    /// what the model would have to write after the generation prompt, up to and with its end-of-turn token.
    fn find_answer(
        &self,
        tokenizer: &Tokenizer,
        conversation: &Conversation,
        turn: usize,
        text: &str,
    ) -> Result<Range<usize>> {
        let prompt = self.render(tokenizer, conversation, turn, LastText::GenerationPrompt)?;
        let answered = self.render(tokenizer, conversation, turn + 1, LastText::Message)?;
        let end_of_turn = tokenizer.added_token_ending(answered.trim_end());
        let answer = text.strip_prefix(&prompt).and_then(|rest| match end_of_turn {
            Some(_) if text.starts_with(&answered) => answered.trim_end().get(prompt.len()..),
            None if text.starts_with(&answered) => answered.get(prompt.len()..),
            // Some templates, such as Qwen3's, write the last answer with a preamble that earlier ones lack.
            Some((token, _)) => Some(&rest[..rest.find(token)? + token.len()])
                .filter(|&answer| answered.trim_end().ends_with(answer)),
            None => None,
        });
        let answer = answer.filter(|answer| !answer.is_empty()).ok_or_else(|| {
            error!(
                Input,
                "the chat template does not show where message {} lies. Give a --chat-template that has {{% generation %}} and {{% endgeneration %}} round the assistant's text",
                turn + 1
            )
        })?;
        Ok(prompt.len()..prompt.len() + answer.len())
    }

    /// Renders a conversation's first `count` messages.
    fn render(
        &self,
        tokenizer: &Tokenizer,
        conversation: &Conversation,
        count: usize,
        last: LastText,
    ) -> Result<String> {
        let tokens =
            tokenizer.named_tokens.iter().map(|(name, text)| (name.as_str(), Value::from(text.as_str())));
        let variables = Value::from_pairs(tokens.chain([
            ("messages", Value::from(conversation.messages[..count].to_vec())),
            ("tools", conversation.tools.clone().unwrap_or(Value::from(()))),
            ("add_generation_prompt", Value::from(last == LastText::GenerationPrompt)),
        ]));
        let rendered = self.environment.get_template(NAME).and_then(|template| template.render(variables));
        rendered.map_err(|cause| error!(Input, "the chat template failed: {cause}"))
    }
}

/// `tokenizer_config.json` has one template, or a list of named ones.
fn default_template(entry: &serde_json::Value) -> Option<&str> {
    let named =
        || entry.as_array()?.iter().find(|template| template["name"] == "default")?["template"].as_str();
    entry.as_str().or_else(named)
}

/// The text without its marks, and the ranges that they enclosed.
fn take_marks(marked: &str) -> Result<(String, Vec<Range<usize>>)> {
    let mut pieces = marked.split(BEGIN_MARK);
    let mut text = String::from(pieces.next().unwrap_or_default());
    let mut ranges = Vec::new();
    for piece in pieces {
        let (inside, after) = piece.split_once(END_MARK).ok_or_else(|| {
            error!(Input, "the chat template has the noncharacter {}", BEGIN_MARK.escape_unicode())
        })?;
        ranges.push(text.len()..text.len() + inside.len());
        text.extend([inside, after]);
    }
    Ok((text, ranges))
}

/// transformers' `tojson`, which is Python's `json.dumps` with no escapes for HTML or for characters beyond ASCII.
fn to_json(value: Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let unsupported = |cause: String| minijinja::Error::new(ErrorKind::InvalidOperation, cause);
    let indent = options.get::<Option<usize>>("indent")?.map(|width| " ".repeat(width.min(64)));
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(unsupported("tojson does not support ensure_ascii".into()));
    }
    options.assert_all_used()?;
    let mut json = Vec::new();
    let written = match indent {
        Some(indent) => value.serialize(&mut Serializer::with_formatter(
            &mut json,
            PrettyFormatter::with_indent(indent.as_bytes()),
        )),
        None => value.serialize(&mut Serializer::with_formatter(&mut json, PythonSpacing)),
    };
    written.map_err(|cause| unsupported(cause.to_string()))?;
    Ok(String::from_utf8_lossy(&json).into_owned())
}

/// JSON on one line, with a space after each comma and colon.
struct PythonSpacing;

impl Formatter for PythonSpacing {
    fn begin_array_value<W: ?Sized + Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
