//! `runtime train` for a language model: reads its data, and settles what the flags leave open.

use super::invocation::recorded_settings;
use super::progress::{counted, grouped};
use super::source::{pack, read_corpus, weights_of_a_run};
use super::train::PreparedRun;
use super::unused::note_unused;
use super::{ModelFlags, PlacementFlags};
use crate::Result;
use crate::error::require;
use crate::launch::Backend;
use crate::model::{Optimizer, OptimizerKind, Recipe};
use crate::tools::plan::MemoryBudget;
use crate::tools::spelled;
use crate::train::text::{OrderedSequences, SampleOrder, Sequences, TextModel, evaluation_interval};
use crate::train::{CheckpointHeader, DataIdentity, HeldOut, InitialState, Progress, RunFiles, TrainingRun};
use std::path::Path;
use std::sync::Arc;

/// Opens and checks all that a language model's run needs. `files` lacks only the model.
pub(super) fn prepare(
    flags: &ModelFlags,
    placement: &PlacementFlags,
    mut files: RunFiles,
) -> Result<PreparedRun> {
    let model = flags.text_model()?;
    let language = &flags.language;
    require!(
        language.eval_every.is_none() || !language.eval_data.is_empty(),
        "--eval-every needs --eval-data"
    );
    // Tokenising may take minutes, so all that can be refused without the data is refused first.
    let tentative = flags.language_recipe(&model.files, Backend::Cpu, None)?;
    tentative.validate()?;
    let (placement, mut job) = placement.choose(tentative.mesh().world())?;
    files.model = Some(model.files.clone());
    files.check_outputs(&tentative, &files.initial_state(&tentative, None)?)?;

    let corpus = read_corpus(&model, "--data", &flags.run.data)?;
    let mut recipe = flags.language_recipe(&model.files, placement.backend, Some(&corpus))?;
    recipe.validate()?;
    let sequences = pack(corpus, "--data", recipe.seq_len)?;
    let count = sequences.count();
    let order =
        SampleOrder { count, seed: (!language.no_shuffle).then_some(recipe.seed), epochs: flags.epochs() };
    let mut summary = describe_data(&sequences, &order);

    let names = Vec::from_iter(flags.run.data.iter().map(|path| path.display().to_string())).join(" ");
    let identity = DataIdentity { samples: count, parts: vec![(names, sequences.corpus.hash()?)] };
    let mut start = Progress::default();
    if let Some(checkpoint) = files.resume.as_deref().map(CheckpointHeader::open).transpose()? {
        start = checkpoint.progress;
        // The checkpoint's position counts sequences, so it is valid only for the same data and sequence length.
        let length = recorded_settings(&checkpoint)?.get("seq-len").and_then(toml::Value::as_integer);
        if !checkpoint.other_data(&identity).is_empty() || length != Some(recipe.seq_len as i64) {
            start.position = 0;
            summary += "note         the data or --seq-len is not the checkpoint's, so the run starts at the data's beginning\n";
        }
    }
    let steps_in_epochs = order.end().saturating_sub(start.position).div_ceil(recipe.sequences());
    let steps = flags.run.steps.unwrap_or(start.step.saturating_add(steps_in_epochs));
    recipe.optimizer = flags.language_optimizer(&model.files, steps)?;
    recipe.parallelism = MemoryBudget::Placement(&placement).choose(&recipe, flags.open_choices());
    let mut initial = files.initial_state(&recipe, Some(&identity))?;
    match &mut initial {
        InitialState::Resumed(checkpoint) => checkpoint.progress = start,
        InitialState::Fresh => summary += &format!("weights      random, from seed {}\n", recipe.seed),
        InitialState::Pretrained(_) => {
            let folder = model.files.folder.as_deref().unwrap_or(Path::new("."));
            let weights = weights_of_a_run(folder)?.unwrap_or(folder.display().to_string());
            summary += &format!("weights      {weights}\n");
        }
    }
    if language.no_shuffle && !matches!(initial, InitialState::Fresh) {
        note_unused(&["seed"], "no weight is random, and nothing is shuffled");
    }
    let held_out = read_held_out(flags, &model, &recipe, steps, &mut summary)?;
    summary += &describe_training(&recipe, steps, &order);
    if files.save.is_none() {
        summary += "note         there is no --save, so the trained weights will not be kept\n";
    }

    job.agree_on("the model", format_args!("{:?}", recipe.model));
    job.agree_on("the held-out sequences", held_out.as_ref().map_or(0, |held_out| held_out.data.samples()));
    let data = Arc::new(OrderedSequences { sequences, order });
    let run = TrainingRun {
        held_out,
        data_identity: Some(identity),
        ..TrainingRun::new(recipe, steps, files, Some(data), initial)?
    };
    Ok(PreparedRun { run, placement, job, summary, rows: None })
}

fn read_held_out(
    flags: &ModelFlags,
    model: &TextModel,
    recipe: &Recipe,
    steps: u64,
    summary: &mut String,
) -> Result<Option<HeldOut>> {
    if flags.language.eval_data.is_empty() {
        return Ok(None);
    }
    let corpus = read_corpus(model, "--eval-data", &flags.language.eval_data)?;
    let sequences = pack(corpus, "--eval-data", recipe.seq_len)?;
    let batches = sequences.count().div_ceil(recipe.sequences());
    let every = flags.language.eval_every.unwrap_or(evaluation_interval(steps, batches));
    *summary += &format!("eval data    {} tokens, every {every} steps\n", grouped(sequences.corpus.tokens()));
    Ok(Some(HeldOut { data: Arc::new(OrderedSequences::once(sequences)), every }))
}

fn describe_data(sequences: &Sequences, order: &SampleOrder) -> String {
    let tokens = grouped(sequences.corpus.tokens());
    let count = counted(order.count, "sequence");
    let order = order.seed.map_or("in order".into(), |seed| format!("shuffled with seed {seed}"));
    format!("data         {tokens} tokens in {count} of {}, {order}\n", sequences.length)
}

fn describe_training(recipe: &Recipe, steps: u64, order: &SampleOrder) -> String {
    let Optimizer {
        kind,
        learning_rate,
        warmup,
        constant_steps,
        decay_steps,
        min_learning_rate,
        clip,
        weight_decay,
        ..
    } = recipe.optimizer;
    let epochs = match order.epochs {
        Some(epochs) => counted(epochs, "epoch"),
        None => format!("{:.2} epochs", steps as f64 * recipe.sequences() as f64 / order.count as f64),
    };
    let constant =
        if constant_steps > 0 { format!(", {} at the peak", grouped(constant_steps)) } else { String::new() };
    let decay = match decay_steps {
        0 => "no decay".into(),
        _ if min_learning_rate > 0.0 => {
            format!("{} of cosine decay to {min_learning_rate:e}", grouped(decay_steps))
        }
        _ => format!("{} of cosine decay", grouped(decay_steps)),
    };
    let clip = clip.map_or("no clipping".into(), |norm| format!("clipping at {norm}"));
    let weight_decay =
        if kind == OptimizerKind::Adamw { format!(", weight decay {weight_decay}") } else { String::new() };
    format!(
        "steps        {steps} of {} tokens: {epochs}\noptimiser    {}, learning rate {learning_rate:e} with {} of warm-up{constant} and {decay}, {clip}{weight_decay}\n",
        grouped(recipe.batch),
        spelled(kind),
        counted(warmup, "step"),
    )
}
