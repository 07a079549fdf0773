//! The command line, with the flags that a TOML file and a resumed run's checkpoint add to it.
//!
//! Both hold the same form of settings, and both become arguments. So a setting is parsed and checked in one place,
//! wherever it comes from.

use super::Cli;
use super::model::block_named;
use crate::Result;
use crate::error::{error, note, require};
use crate::files::read_text;
use crate::train::CheckpointHeader;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, CommandFactory};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use toml::{Table, Value};

/// The settings that say where a run's first weights and its tokenizer came from. A resumed run has those in its folder.
pub(super) const ORIGIN: [&str; 5] = ["model", "tokenizer", "chat-template", "init", "init-layer"];
const MESH: [&str; 4] = ["tp", "pp", "dp", "ep"];

static CURRENT: OnceLock<Invocation> = OnceLock::new();

pub(super) struct Invocation {
    pub matches: ArgMatches,
    /// The flags that the user gave, on the command line or in a file.
    pub given: BTreeSet<String>,
}

impl Invocation {
    /// This process's invocation, once [`Self::parse`] has read it.
    pub fn current() -> Option<&'static Self> {
        CURRENT.get()
    }

    /// Reads the process's arguments. A usage error, `--help` and `--version` end the process, as clap does it.
    pub fn parse() -> Result<&'static Self> {
        let mut line = CommandLine { arguments: std::env::args_os().collect(), sources: Vec::new() };
        if let Some(path) = line.path("file") {
            let settings =
                parse_settings(&read_text(&path)?).map_err(|error| error.within(path.display()))?;
            line.add(&path, settings, excluding_flags)?;
        }
        let given = line.given();
        line.add_checkpoint()?;
        if Cli::command().try_get_matches_from(&line.arguments).is_err_and(|error| error.use_stderr()) {
            line.sources
                .iter()
                .for_each(|path| note(format_args!("the settings in {} count as flags", path.display())));
        }
        let matches = Cli::command().get_matches_from(&line.arguments);
        Ok(CURRENT.get_or_init(|| Self { matches, given }))
    }
}

struct CommandLine {
    arguments: Vec<OsString>,
    /// The files that have added to them.
    sources: Vec<PathBuf>,
}

impl CommandLine {
    /// The innermost subcommand, and what it has been given so far. That may be incomplete, so nothing is refused yet.
    fn subcommand(&self) -> (clap::Command, ArgMatches) {
        let mut command = Cli::command();
        let mut matches = command.clone().ignore_errors(true).get_matches_from(&self.arguments);
        while let Some((name, inner)) = matches.remove_subcommand()
            && let Some(subcommand) = command.find_subcommand(name)
        {
            (command, matches) = (subcommand.clone(), inner);
        }
        (command, matches)
    }

    fn path(&self, id: &str) -> Option<PathBuf> {
        self.subcommand().1.try_get_one(id).ok().flatten().cloned()
    }

    fn given(&self) -> BTreeSet<String> {
        let (command, matches) = self.subcommand();
        let is_given =
            |flag: &&Arg| matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
        command.get_arguments().filter(is_given).filter_map(Arg::get_long).map(String::from).collect()
    }

    /// Appends settings as arguments. It skips a setting that is given already, or that a given flag overrides.
    /// `overriding_flags` lists those flags for each setting.
    fn add(
        &mut self,
        source: &Path,
        settings: Table,
        overriding_flags: fn(&str) -> Vec<&'static str>,
    ) -> Result<()> {
        let (command, _) = self.subcommand();
        let given = self.given();
        for (name, value) in settings {
            let arguments =
                arguments_for(&command, &name, value).map_err(|error| error.within(source.display()))?;
            if !given.contains(&name) && !overriding_flags(&name).iter().any(|&flag| given.contains(flag)) {
                self.arguments.extend(arguments.into_iter().map(Into::into));
            }
        }
        self.sources.push(source.into());
        Ok(())
    }

    /// A resumed run takes its settings from its checkpoint and saves there, unless `--model` names a kind of stack.
    fn add_checkpoint(&mut self) -> Result<()> {
        let model = self.path("model");
        let Some(path) = self.path("resume").filter(|_| model.as_deref().and_then(block_named).is_none())
        else {
            return Ok(());
        };
        let checkpoint = CheckpointHeader::open(&path)?;
        let is_stack = !checkpoint.is_language_model();
        require!(
            !is_stack || model.is_none(),
            "{} is not a language model's, and this --model is one",
            checkpoint.path.display()
        );
        let mut settings = recorded_settings(&checkpoint)?;
        settings.retain(|name, _| !ORIGIN.contains(&name) || (is_stack && name == "model"));
        let has_save = self.given().contains("save");
        settings.retain(|name, _| has_save || path.is_dir() || !["save-every", "keep"].contains(&name));
        self.add(&checkpoint.path, settings, replacing_flags)?;
        if path.is_dir() && !has_save {
            self.arguments.push([OsString::from("--save="), path.into()].into_iter().collect());
        }
        Ok(())
    }
}

fn parse_settings(text: &str) -> Result<Table> {
    text.parse().map_err(|cause: toml::de::Error| error!(Input, "{}", cause.to_string().trim_end()))
}

/// The settings of the run that wrote a checkpoint. An older checkpoint has no TOML settings, so a stack's model and
/// optimiser are then read from the header's separate keys.
pub(super) fn recorded_settings(checkpoint: &CheckpointHeader) -> Result<Table> {
    if let Some(text) = checkpoint.settings() {
        return parse_settings(text).map_err(|error| error.within(checkpoint.path.display()));
    }
    let mut names = vec!["model", "layers", "d-model", "hidden", "norm-eps", "batch", "dtype", "seed"];
    names.extend(["optimizer", "lr", "lr-warmup", "lr-decay-steps", "clip"]);
    if checkpoint.value("model")? == "moe" {
        names.extend(["experts", "top-k", "balance"]);
    }
    if checkpoint.value("optimizer")? == "adamw" {
        names.extend(["betas", "adam-eps", "weight-decay"]);
    }
    let settings = names.into_iter().map(|name| Ok((name.into(), checkpoint.value(name)?.into())));
    settings.chain([Ok(("bare".into(), (checkpoint.value("bare")? == "true").into()))]).collect()
}

/// The arguments that one setting stands for.
fn arguments_for(command: &clap::Command, name: &str, value: Value) -> Result<Vec<String>> {
    let flags = || command.get_arguments().filter_map(|flag| Some((flag.get_long()?, flag)));
    require!(!value.is_table(), "[{name}] is a table, and each key must be a flag's name, outside any table");
    let Some((_, flag)) = flags().find(|(long, _)| *long == name) else {
        let spelled = name.to_lowercase().replace('_', "-").replace("learning-rate", "lr");
        let likeness = |long: &str| strsim::jaro_winkler(&spelled, long);
        let nearest = flags().map(|(long, _)| long).max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        return Err(error!(
            Input,
            "{name} is not a flag of `runtime {}`. The nearest is {}",
            command.get_name(),
            nearest.unwrap_or_default()
        ));
    };
    if matches!(flag.get_action(), ArgAction::SetTrue) {
        let is_on =
            value.as_bool().ok_or_else(|| error!(Input, "{name} is {value}, and must be true or false"))?;
        return Ok(Vec::from_iter(is_on.then(|| format!("--{name}"))));
    }
    let text = |value: Value| match value {
        Value::String(text) => Ok(text),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(number.to_string()),
        Value::Boolean(is_on) if flag.is_require_equals_set() => Ok(is_on.to_string()),
        other => Err(error!(Input, "{name} has {other}, and takes a number or a string")),
    };
    let mut texts: Vec<String> = match value {
        Value::Array(values) => values.into_iter().map(text).collect::<Result<_>>()?,
        single => vec![text(single)?],
    };
    if name == "betas" {
        texts = vec![texts.join(",")];
    }
    let takes_list = matches!(flag.get_action(), ArgAction::Append);
    require!(takes_list || texts.len() == 1, "{name} is a list, and takes one value");
    Ok(texts.iter().map(|text| format!("--{name}={text}")).collect())
}

/// The flags that say the same as a setting in another way, so that they take its place.
fn excluding_flags(name: &str) -> Vec<&'static str> {
    match name {
        "steps" => vec!["epochs"],
        "epochs" => vec!["steps"],
        "microbatches" => vec!["pp-microbatches"],
        "pp-microbatches" => vec!["microbatches"],
        _ => Vec::new(),
    }
}

/// The flags that override one of a checkpoint's settings. Any new layout flag discards the whole old layout.
fn replacing_flags(name: &str) -> Vec<&'static str> {
    match name {
        "output-dir" => vec!["save"],
        "tp" | "pp" | "dp" | "ep" | "sp" | "schedule" => MESH.into(),
        "chunks" => [&MESH[..], &["schedule"]].concat(),
        "microbatches" => [&MESH[..], &["pp-microbatches", "batch", "seq-len", "dtype"]].concat(),
        "recompute" => [&replacing_flags("microbatches")[..], &["microbatches"]].concat(),
        _ => excluding_flags(name),
    }
}
