//! Models that take turns with their baselines. In a turn, one side loads the model, trains it and frees its memory.

use crate::baseline::{Baseline, CHECKED_STEPS, assert_agreement, describe_check, numbers};
use crate::support::harness::{Harness, ResultRow};
use crate::support::torch::Torch;
use serde_json::Value;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};
use tempfile::NamedTempFile;
use warpweave::Result;
use warpweave::backend::{Driver, Step};
use warpweave::launch::{Backend, Job};
use warpweave::model::{Feed, Recipe, metric};
use warpweave::program::RoutineId;
use warpweave::train::text::TokenBatch;
use warpweave::train::{InitialState, device_bytes};

/// What `WARPWEAVE_BASELINES` may ask of PyTorch. The first two are only for language models.
const OPTIONS: [&str; 3] = ["max-autotune", "chunked-loss", "stock-optimizer"];

/// How long a case is timed.
#[derive(Clone, Copy)]
pub struct Turns {
    /// The turns of each side.
    pub count: usize,
    /// The steps at the start of a turn that warm the GPU up.
    pub untimed: u64,
    pub timed: u64,
}

pub struct Case {
    pub name: String,
    pub recipe: Recipe,
    pub turns: Turns,
    /// The PyTorch baseline's name, and what its script needs to know beside the recipe.
    pub baseline: Option<(&'static str, Value)>,
    /// A language model's batches, which its steps take in turn, and the file from which PyTorch reads the same ones.
    pub batches: Option<(Vec<TokenBatch>, NamedTempFile)>,
}

/// What one side measured in one turn.
struct Turn {
    step_us: f64,
    /// The peak memory of its tensors, without the CUDA context or what an allocator keeps in reserve.
    peak_bytes: f64,
    /// The loss and the gradients' norm of each of the first steps.
    metrics: Vec<f64>,
}

/// A baseline's name, and a function that runs one of its turns.
type Side<'a> = (&'a str, Box<dyn Fn() -> Turn + 'a>);

/// The settings that all cases share.
pub struct TurnTaker {
    backend: Backend,
    /// `WARPWEAVE_TURNS`, which overrides each case's own number of turns.
    turns: Option<usize>,
    /// The options of each baseline. The first has none.
    variants: Vec<Vec<&'static str>>,
}

impl TurnTaker {
    pub fn from_environment(backend: Backend) -> std::result::Result<Self, String> {
        let option = |name: &str| {
            let known = OPTIONS.into_iter().find(|option| *option == name);
            known.ok_or(format!("WARPWEAVE_BASELINES has {name}, which is not one of {}", OPTIONS.join(", ")))
        };
        let mut variants = vec![Vec::new()];
        for variant in std::env::var("WARPWEAVE_BASELINES").unwrap_or_default().split_terminator(',') {
            variants.push(variant.split('+').map(option).collect::<std::result::Result<_, _>>()?);
        }
        let count = |text: String| {
            let count = text.parse().ok().filter(|&count| count > 0);
            count.ok_or(format!("WARPWEAVE_TURNS is {text}, and must be a whole number from 1 up"))
        };
        Ok(Self { backend, turns: std::env::var("WARPWEAVE_TURNS").ok().map(count).transpose()?, variants })
    }

    /// Compiles the baselines of a group's selected cases in parallel, and then times one case after another.
    pub fn compare_all(&self, harness: &mut Harness, group: &str, mut cases: Vec<Case>) {
        cases.retain(|case| harness.selects(group, &case.name));
        let began = Instant::now();
        let baselines: Vec<Vec<Baseline>> = cases.iter().map(|case| self.start_baselines(case)).collect();
        let ready: Vec<Vec<_>> = (baselines.iter())
            .map(|of_case| of_case.iter().filter_map(|one| Some((&one.name, one.ready()?.0))).collect())
            .collect();
        for (case, baselines) in cases.iter().zip(ready) {
            let show = |side: &str, Turn { step_us, peak_bytes, metrics }: &Turn| {
                let seconds = began.elapsed().as_secs();
                let speed = describe_speed(&case.recipe, *step_us, *peak_bytes);
                let milliseconds = step_us / 1e3;
                println!("[{seconds} s] {}, {side}: {milliseconds:.2} ms, {speed}; {metrics:.4?}", case.name);
            };
            harness.record(group, &case.name, |harness| {
                let baselines = self.other_sides(case, &baselines);
                let mut pairs = vec![Vec::new(); baselines.len()];
                let mut notes = vec![(0.0, [0.0; 2], String::new()); baselines.len()];
                for _ in 0..self.turns.unwrap_or(case.turns.count) {
                    let ours = self.our_turn(case, &case.recipe).unwrap();
                    show("ours", &ours);
                    for (index, (name, take_turn)) in baselines.iter().enumerate() {
                        let theirs = take_turn();
                        show(name, &theirs);
                        let worst =
                            assert_agreement(name, &ours.metrics, &theirs.metrics).max(notes[index].0);
                        notes[index] = (
                            worst,
                            [ours.peak_bytes, theirs.peak_bytes],
                            describe_check(&ours.metrics, worst),
                        );
                        pairs[index].push([ours.step_us, theirs.step_us]);
                    }
                }
                let work = case.recipe.flops_per_token() * case.recipe.batch as f64;
                for (((name, _), pairs), (_, bytes, check)) in baselines.iter().zip(pairs).zip(notes) {
                    let row = ResultRow::new([group, &case.name, name], &pairs, work);
                    let ours = describe_speed(&case.recipe, row.ours_us, bytes[0]);
                    let theirs = describe_speed(&case.recipe, row.baseline_us, bytes[1]);
                    harness
                        .rows
                        .push(ResultRow { note: format!("ours {ours}; baseline {theirs}; {check}"), ..row });
                }
            });
        }
    }

    /// What a case is compared with: each of PyTorch's variants and, if the case is in FP8, our own run in bf16.
    fn other_sides<'a>(&'a self, case: &'a Case, baselines: &[(&'a String, &'a Torch)]) -> Vec<Side<'a>> {
        let Turns { untimed, timed, .. } = case.turns;
        let mut sides: Vec<Side> = Vec::new();
        for &(name, torch) in baselines {
            let take_turn = move || {
                let answer = numbers(&torch.ask(&format!("turn {untimed} {timed}")).unwrap());
                Turn { step_us: answer[0], peak_bytes: answer[1], metrics: answer[2..].into() }
            };
            sides.push((name, Box::new(take_turn)));
        }
        if case.recipe.fp8 {
            let take_turn = || self.our_turn(case, &Recipe { fp8: false, ..case.recipe }).unwrap();
            sides.push(("ours in bf16", Box::new(take_turn)));
        }
        sides
    }

    fn start_baselines(&self, case: &Case) -> Vec<Baseline> {
        let Some((name, model)) = &case.baseline else { return Vec::new() };
        let applies = |options: &&Vec<&str>| {
            case.batches.is_some() || options.iter().all(|option| !OPTIONS[..2].contains(option))
        };
        let start = |options: &Vec<&str>| {
            let name = [&[*name], &options[..]].concat().join(", ");
            Baseline::start(&name, &case.recipe, model.clone(), options, "compile")
        };
        self.variants.iter().filter(applies).map(start).collect()
    }

    fn our_turn(&self, Case { turns, batches, .. }: &Case, recipe: &Recipe) -> Result<Turn> {
        let lowered = recipe.lower(0);
        let batches = batches.as_ref().map_or(&[][..], |(batches, _)| batches);
        let steps = Job::new(self.backend, 1, Duration::from_secs(120)).run(|rank| {
            let mut executor = rank.load(&lowered.program, &[])?;
            InitialState::Fresh.upload(&mut *executor, &lowered)?;
            let mut feeder = Feeder { feeds: &lowered.feeds, batches, steps: Vec::new() };
            executor.drive(RoutineId::MAIN, turns.untimed + turns.timed, &mut feeder)?;
            Ok(feeder.steps)
        })?;
        let steps = steps.expect("this process holds the only rank");
        assert!(steps.iter().all(|step| step.metrics[metric::LOSS].is_finite()), "a loss is not finite");
        let metrics = |step: &Step| [metric::LOSS, metric::NORM].map(|place| f64::from(step.metrics[place]));
        let timed = &steps[turns.untimed as usize..];
        Ok(Turn {
            step_us: timed.iter().map(|step| step.device_us).sum::<f64>() / timed.len() as f64,
            peak_bytes: device_bytes(&lowered.program, recipe.dtype, self.backend) as f64,
            metrics: steps.iter().take(CHECKED_STEPS as usize).flat_map(metrics).collect(),
        })
    }
}

fn describe_speed(recipe: &Recipe, step_us: f64, peak_bytes: f64) -> String {
    format!(
        "{:.0} tokens/s in {:.1} GiB",
        recipe.batch as f64 / step_us * 1e6,
        peak_bytes / f64::from(1 << 30)
    )
}

struct Feeder<'a> {
    feeds: &'a [Feed],
    batches: &'a [TokenBatch],
    steps: Vec<Step>,
}

impl Driver for Feeder<'_> {
    fn feed(&mut self, step: u64, bytes: &mut [u8]) -> Result<()> {
        self.batches[step as usize % self.batches.len()].fill(self.feeds, 0, bytes);
        Ok(())
    }

    fn wants_stop(&mut self) -> bool {
        false
    }

    fn report(&mut self, step: Step) -> ControlFlow<()> {
        self.steps.push(step);
        ControlFlow::Continue(())
    }
}
