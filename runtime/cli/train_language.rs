//! `runtime train` for a language model: reads its data, and settles what the flags leave open.

use super::progress::{counted, grouped};
use super::resume::{DATA_TOKENS, PATH_FLAGS, recorded_flags};
use super::source::{pack, read_corpus};
use super::train::PreparedRun;
use super::{ModelFlags, PlacementFlags};
use crate::Result;
use crate::error::require;
use crate::launch::Backend;
use crate::model::{Optimizer, OptimizerKind, Recipe};
use crate::tools::spelled;
use crate::train::text::{
    OrderedSequences, SampleOrder, Sequences, TextModel, evaluation_interval, fewest_microbatches,
};
use crate::train::{CheckpointHeader, HeldOut, InitialState, RunFiles, TrainingRun};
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
    let tokens = sequences.corpus.tokens();
    let order =
        SampleOrder { count, seed: (!language.no_shuffle).then_some(recipe.seed), epochs: flags.epochs() };
    let mut summary = describe_data(&sequences, &order);

    let checkpoint = files.resume.as_deref().map(CheckpointHeader::open).transpose()?;
    let mut start = checkpoint.as_ref().map(|checkpoint| checkpoint.progress).unwrap_or_default();
    if checkpoint.is_some_and(|checkpoint| !has_same_sequences(&checkpoint, &sequences)) {
        start.position = 0;
        summary += "note         the data or --seq-len is not the checkpoint's, so the run starts at the data's beginning\n";
    }
    let steps_in_epochs = order.end().saturating_sub(start.position).div_ceil(recipe.sequences());
    let steps = flags.run.steps.unwrap_or(start.step.saturating_add(steps_in_epochs));
    recipe.optimizer = flags.language_optimizer(&model.files, steps)?;
    if flags.microbatches().is_none() {
        recipe.parallelism.microbatches = fewest_microbatches(&recipe, &placement);
    }
    let mut initial = files.initial_state(&recipe, Some(count))?;
    match &mut initial {
        InitialState::Resumed(checkpoint) => checkpoint.progress = start,
        InitialState::Fresh => summary += &format!("weights      random, from seed {}\n", recipe.seed),
        InitialState::Pretrained(_) => summary
            .extend(model.files.folder.iter().map(|folder| format!("weights      {}\n", folder.display()))),
    }
    let held_out = read_held_out(flags, &model, &recipe, steps, &mut summary)?;
    summary += &describe_training(&recipe, steps, &order);
    if files.save.is_none() {
        summary += "note         there is no --save, so the trained weights will not be kept\n";
    }

    let mut settings = recorded_flags(flags, &recipe);
    settings.insert(DATA_TOKENS.into(), tokens.to_string());
    // A resumed run's flags come from its checkpoint, so comparing the command lines is not enough.
    for (name, value) in settings.iter().filter(|(name, _)| !PATH_FLAGS.contains(&name.as_str())) {
        job.agree_on(&format!("the run's {name}"), value);
    }
    job.agree_on("the model", format_args!("{:?}", recipe.model));
    job.agree_on("the held-out sequences", held_out.as_ref().map_or(0, |held_out| held_out.data.samples()));
    let data = Arc::new(OrderedSequences { sequences, order });
    let run =
        TrainingRun { held_out, settings, ..TrainingRun::new(recipe, steps, files, Some(data), initial)? };
    Ok(PreparedRun { run, placement, job, summary, rows: None })
}

/// Whether a checkpoint's position counts these sequences.
fn has_same_sequences(checkpoint: &CheckpointHeader, sequences: &Sequences) -> bool {
    let is = |name: &str, value: String| checkpoint.settings.get(name) == Some(&value);
    is(DATA_TOKENS, sequences.corpus.tokens().to_string())
        && is("seq-len", format!("[\"{}\"]", sequences.length))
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
    let Optimizer { kind, learning_rate, warmup, decay_steps, clip, weight_decay, .. } = recipe.optimizer;
    let epochs = match order.epochs {
        Some(epochs) => counted(epochs, "epoch"),
        None => format!("{:.2} epochs", steps as f64 * recipe.sequences() as f64 / order.count as f64),
    };
    let decay = if decay_steps > 0 { format!("{decay_steps} of cosine decay") } else { "no decay".into() };
    let clip = clip.map_or("no clipping".into(), |norm| format!("clipping at {norm}"));
    let weight_decay =
        if kind == OptimizerKind::Adamw { format!(", weight decay {weight_decay}") } else { String::new() };
    format!(
        "steps        {steps} of {} tokens: {epochs}\noptimiser    {}, learning rate {learning_rate:e} with {} of warm-up and {decay}, {clip}{weight_decay}\n",
        grouped(recipe.batch),
        spelled(kind),
        counted(warmup, "step"),
    )
}
