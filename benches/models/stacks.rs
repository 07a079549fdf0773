//! Stacks of feed-forward and expert blocks. Their targets come from a teacher, which is a fixed random MLP.

use crate::Scale;
use crate::baseline::{Baseline, CHECKED_STEPS, assert_agreement, describe_check, numbers};
use crate::support::harness::{Comparison, Harness, Implementation, implementation};
use crate::support::ranks::{RankThreads, step_microseconds};
use crate::turns::{Case, Turns};
use serde_json::{Value, json};
use std::cell::OnceCell;
use std::iter::once;
use std::sync::mpsc::channel;
use warpweave::backend::Rank;
use warpweave::model::{Block, Model, Optimizer, OptimizerKind, Parallelism, Recipe, Stack, metric};
use warpweave::train::InitialState;

const DENSE: Stack = Stack {
    block: Block::Swiglu,
    layers: 4,
    d_model: 4096,
    hidden: 11008,
    experts: 1,
    top_k: 1,
    bare: false,
    balance: 0.01,
    epsilon: 1e-5,
};
const EXPERTS: Stack = Stack { block: Block::Moe, layers: 2, hidden: 2752, experts: 8, top_k: 2, ..DENSE };
const GROUPED: &str = "torch.compile, grouped GEMM";

/// A stack as `baselines/stack.py` takes it.
fn describe(stack: Stack, kind: &str) -> Value {
    let Stack { layers, d_model, hidden, experts, top_k, .. } = stack;
    json!({ "kind": kind, "layers": layers, "d_model": d_model, "hidden": hidden, "experts": experts, "top_k": top_k })
}

/// Two blocks of many narrow experts, and two of fewer and wider ones. Each is trained with AdamW and clipping, and
/// with plain SGD, whose step is little but the forward and backward passes.
pub fn expert_layers(scale: Scale) -> Vec<Case> {
    let narrow = Stack { d_model: 1536, hidden: 256, experts: 128, top_k: 8, ..EXPERTS };
    let wide = Stack { hidden: 1024, experts: 32, top_k: 2, ..narrow };
    let mut cases = Vec::new();
    for stack in [narrow, wide] {
        let (stack, batch) = match scale {
            Scale::Real => (stack, 24_576),
            Scale::Tiny => (Stack { d_model: 64, hidden: stack.hidden / 16, ..stack }, 512),
        };
        let Stack { d_model, hidden, experts, top_k, .. } = stack;
        let adamw = crate::clipped_recipe(Model::Stack(stack), batch);
        let sgd = Recipe { optimizer: Optimizer::new(OptimizerKind::Sgd, 1e-5), ..adamw };
        cases.extend([("AdamW", adamw), ("SGD", sgd)].map(|(optimizer, recipe)| Case {
            name: format!("{experts} experts of {d_model} x {hidden}, top {top_k}, {optimizer}"),
            recipe,
            turns: Turns { count: 2, untimed: 15, timed: 30 },
            baseline: Some((GROUPED, describe(stack, "grouped"))),
            batches: None,
        }));
    }
    cases
}

/// An implementation, and the loss and gradient norm of each of its first steps.
type Checked<'a> = (Implementation<'a>, &'a [f64]);

/// Our running ranks, and the loss and gradient norm of each of their first steps.
struct Ours(RankThreads, Vec<f64>);

impl Ours {
    fn start(recipe: Recipe) -> Self {
        let (sender, metrics) = channel();
        let ranks = RankThreads::start(recipe.mesh().world(), move |rank, server| {
            let lowered = recipe.lower(rank.rank());
            let mut executor = rank.load(&lowered.program, &[])?;
            InitialState::Fresh.upload(&mut *executor, &lowered)?;
            rank.barrier()?;
            executor.run(CHECKED_STEPS, &mut |step| {
                if rank.rank() == 0 {
                    sender
                        .send([metric::LOSS, metric::NORM].map(|place| f64::from(step.metrics[place])))
                        .unwrap();
                }
            })?;
            server.serve(rank, |_, steps| step_microseconds(&mut *executor, steps))
        });
        Self(ranks, metrics.try_iter().flatten().collect())
    }

    fn implementation(&self, name: &str) -> Checked<'_> {
        (implementation(name, |steps| self.0.time(0, steps)), &self.1)
    }
}

/// A comparison of implementations whose first steps agree.
fn comparison(recipe: Recipe, checked: Vec<Checked>) -> Comparison {
    let first = checked[0].1;
    let differences = checked[1..].iter().map(|((name, _), metrics)| assert_agreement(name, first, metrics));
    Comparison {
        note: describe_check(first, differences.fold(0.0, f64::max)),
        implementations: checked.into_iter().map(|(implementation, _)| implementation).collect(),
        work: recipe.flops_per_token() * recipe.batch as f64,
    }
}

/// The models that fit on the GPU beside their baselines, so that every sample times both. None of them clips.
pub fn compare_resident(harness: &mut Harness) {
    const DENSE_CASE: &str = "four SwiGLU blocks, 4096 x 11008";
    const EXPERTS_CASE: &str = "two blocks of eight experts, 4096 x 2752, top 2";
    const SHARDED_CASE: &str = "the SwiGLU blocks as tp 2 x pp 2, --sp, 8 microbatches";
    let recipe = |stack| {
        let clipped = crate::clipped_recipe(Model::Stack(stack), 8192);
        Recipe { optimizer: Optimizer { clip: None, ..clipped.optimizer }, ..clipped }
    };
    let cases = [
        ("dense", DENSE_CASE, DENSE, &[("torch.compile", "dense")][..]),
        (
            "experts",
            EXPERTS_CASE,
            EXPERTS,
            &[(GROUPED, "grouped"), ("torch.compile, loop over experts", "loop")],
        ),
    ];
    let start = |&(group, case, stack, baselines): &(&str, &str, Stack, &[(&str, &str)])| {
        let request = format!("load {CHECKED_STEPS}");
        let start = |&(name, kind)| {
            Baseline::start(name, &recipe(stack), describe(stack, kind), &["stock-optimizer"], &request)
        };
        baselines.iter().filter(|_| harness.selects(group, case)).map(start).collect::<Vec<_>>()
    };
    let baselines = cases.each_ref().map(start);
    let ready = baselines.each_ref().map(|of_case| {
        let ready = of_case.iter().filter_map(|baseline| Some((&baseline.name, baseline.ready()?)));
        ready.map(|(name, (torch, metrics))| (name, torch, numbers(&metrics))).collect::<Vec<_>>()
    });
    for ((group, case, stack, _), baselines) in cases.into_iter().zip(&ready) {
        let ours = OnceCell::new();
        harness.compare(group, case, || {
            let ours = ours.get_or_init(|| Ours::start(recipe(stack))).implementation("ours");
            let against = baselines.iter().map(|(name, torch, metrics)| {
                (implementation(*name, |steps| torch.microseconds(steps)), &metrics[..])
            });
            comparison(recipe(stack), once(ours).chain(against).collect())
        });
    }

    let dense = recipe(DENSE);
    let parallelism = Parallelism { tp: 2, pp: 2, sp: true, microbatches: 8, ..Parallelism::ALONE };
    let both = OnceCell::new();
    harness.compare("sharded", SHARDED_CASE, || {
        let [sharded, alone] = both.get_or_init(|| [Recipe { parallelism, ..dense }, dense].map(Ours::start));
        comparison(dense, vec![sharded.implementation("ours"), alone.implementation("ours on one rank")])
    });
}
