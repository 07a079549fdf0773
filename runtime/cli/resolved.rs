//! A run's resolved settings, as its `run.toml` and its checkpoints record them.

use super::ModelFlags;
use super::invocation::{ORIGIN, recorded_settings};
use super::optimizer::LrSchedule;
use crate::Result;
use crate::launch::Job;
use crate::model::{Block, Model, Optimizer, OptimizerKind, Parallelism, Recipe, Recompute, ScheduleKind};
use crate::tools::spelled;
use crate::train::{CheckpointHeader, RunSettings};
use std::path::{Path, PathBuf};
use toml::Value;

/// The settings beside [`ORIGIN`] whose values are paths, which may differ between hosts.
const PATHS: [&str; 5] = ["data", "targets", "eval-data", "save", "output-dir"];

type Setting = (&'static str, Option<Value>);

/// The settings that make this run again, with every default spelled out that depends on the device or the data.
/// A resumed run's flags come from its checkpoint, so the job's ranks also compare these.
pub(super) fn resolve(flags: &ModelFlags, recipe: &Recipe, job: &mut Job) -> Result<RunSettings> {
    let mut settings =
        [model(flags, recipe), files(flags, recipe), layout(recipe), optimizer(flags, recipe)].concat();
    if let Some(path) = &flags.run.resume {
        let earlier = recorded_settings(&CheckpointHeader::open(path)?)?;
        for (name, value) in settings.iter_mut().filter(|(name, _)| ORIGIN.contains(name)) {
            *value = earlier.get(*name).cloned().or(value.take());
        }
    }
    let mut resolved = RunSettings::default();
    for (name, value) in settings.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        let line = format!("{name} = {value}\n");
        resolved.file += &line;
        // A folder may be moved or copied, so its checkpoint does not say where it is.
        if name != "save" {
            resolved.in_checkpoint += &line;
        }
        if !ORIGIN.contains(&name) && !PATHS.contains(&name) {
            job.agree_on(&format!("the run's {name}"), value);
        }
    }
    Ok(resolved)
}

/// A number as its shortest text reads. TOML has no integer above 2^63, so such a seed is a string.
fn number(value: impl ToString) -> Option<Value> {
    let text = value.to_string();
    let float = text.parse::<f64>().ok().filter(|_| text.contains('.')).map(Value::from);
    text.parse::<i64>().ok().map(Value::from).or(float).or(Some(text.into()))
}

fn switch(is_on: bool) -> Option<Value> {
    is_on.then_some(true.into())
}

fn path(path: &Path) -> Value {
    let absolute = std::path::absolute(path).unwrap_or(path.into());
    absolute.components().as_path().display().to_string().into()
}

fn paths(paths: &[PathBuf]) -> Option<Value> {
    (!paths.is_empty()).then(|| Value::Array(paths.iter().map(|each| path(each)).collect()))
}

/// A path, or a name on the hub.
fn source(source: &Option<PathBuf>) -> Option<Value> {
    source
        .as_ref()
        .map(|source| if source.exists() { path(source) } else { source.display().to_string().into() })
}

fn model(flags: &ModelFlags, recipe: &Recipe) -> Vec<Setting> {
    match recipe.model {
        Model::Decoder(decoder) => vec![
            ("model", source(&flags.source)),
            ("tokenizer", source(&flags.language.tokenizer.tokenizer)),
            ("chat-template", source(&flags.language.tokenizer.chat_template)),
            ("balance", decoder.experts.and_then(|experts| number(experts.balance))),
        ],
        Model::Stack(stack) => {
            let routed = |value: Option<Value>| value.filter(|_| stack.block == Block::Moe);
            vec![
                ("model", Some(stack.block.name().into())),
                ("layers", number(stack.layers)),
                ("d-model", number(stack.d_model)),
                ("hidden", number(stack.hidden)),
                ("bare", switch(stack.bare)),
                ("norm-eps", number(stack.epsilon).filter(|_| !stack.bare || flags.stack.norm_eps.is_some())),
                ("experts", routed(number(stack.experts))),
                ("top-k", routed(number(stack.top_k))),
                ("balance", routed(number(stack.balance))),
                ("init", flags.stack.init.as_deref().map(path)),
                ("init-layer", flags.stack.init_layer.and_then(number)),
            ]
        }
    }
}

fn files(flags: &ModelFlags, recipe: &Recipe) -> Vec<Setting> {
    let is_language = matches!(recipe.model, Model::Decoder(_));
    let save = flags.run.save.as_deref().map(path);
    vec![
        ("data", paths(&flags.run.data)),
        ("targets", flags.stack.targets.as_deref().map(path)),
        ("eval-data", paths(&flags.language.eval_data)),
        ("eval-every", flags.language.eval_every.and_then(number)),
        ("no-shuffle", switch(flags.language.no_shuffle)),
        ("steps", if is_language { flags.run.steps } else { Some(flags.steps()) }.and_then(number)),
        ("epochs", flags.epochs().filter(|_| is_language).and_then(number)),
        ("seq-len", number(recipe.seq_len).filter(|_| is_language)),
        ("batch", number(recipe.sequences())),
        ("dtype", Some(recipe.precision().name().into())),
        ("seed", number(recipe.seed)),
        ("save", save.clone()),
        ("save-every", flags.run.save_every.and_then(number)),
        ("keep", flags.run.keep.and_then(number)),
        (
            "output-dir",
            flags.run.output_dir.as_deref().map(path).filter(|folder| Some(folder) != save.as_ref()),
        ),
    ]
}

fn layout(recipe: &Recipe) -> Vec<Setting> {
    let Parallelism { tp, pp, dp, ep, sp, schedule, chunks, microbatches, shard_optimizer, recompute } =
        recipe.parallelism;
    let is_default = shard_optimizer == matches!(recipe.model, Model::Decoder(_));
    vec![
        ("tp", number(tp)),
        ("sp", switch(sp)),
        ("pp", number(pp)),
        ("dp", number(dp)),
        ("ep", number(ep)),
        ("microbatches", number(microbatches)),
        ("schedule", Some(spelled(schedule).into())),
        ("chunks", number(chunks).filter(|_| schedule == ScheduleKind::Interleaved)),
        ("recompute", Some(spelled(recompute).into()).filter(|_| recompute != Recompute::None)),
        ("shard-optimizer", Some(shard_optimizer.into()).filter(|_| !is_default)),
    ]
}

/// The length of the decay is recorded only if it was given. Otherwise it follows the steps, so a run can be made longer.
fn optimizer(flags: &ModelFlags, recipe: &Recipe) -> Vec<Setting> {
    let Optimizer {
        kind, learning_rate, min_learning_rate, warmup, clip, betas, epsilon, weight_decay, ..
    } = recipe.optimizer;
    let for_adamw = |value: Option<Value>| value.filter(|_| kind == OptimizerKind::Adamw);
    let schedule = flags.optimizer.lr_schedule;
    vec![
        ("optimizer", Some(spelled(kind).into())),
        ("lr", number(learning_rate)),
        ("lr-schedule", Some(spelled(schedule).into()).filter(|_| schedule != LrSchedule::Cosine)),
        ("lr-warmup", number(warmup)),
        ("lr-decay-steps", flags.optimizer.lr_decay_steps.and_then(number)),
        ("min-lr", number(min_learning_rate).filter(|_| min_learning_rate > 0.0)),
        ("clip", clip.map_or(Some("none".into()), number)),
        ("betas", for_adamw(Some(Value::Array(betas.into_iter().filter_map(number).collect())))),
        ("adam-eps", for_adamw(number(epsilon))),
        ("weight-decay", for_adamw(number(weight_decay))),
    ]
}
