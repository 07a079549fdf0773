//! Whole steps of users' models, in bf16 with AdamW, against `torch.compile`.

mod support;

use std::sync::mpsc::channel;
use support::float64::assert_close;
use support::race::{Entrant, Heat, Races, entrant};
use support::ranks::{Crew, step_microseconds};
use support::torch::Torch;
use warpweave::cuda::Gpu;
use warpweave::cuda::driver::cuda_version;
use warpweave::executor::Rank;
use warpweave::model::{Block, Model, Optimizer, OptimizerKind, Parallelism, Recipe, Source, metric};
use warpweave::plan::DType;
use warpweave::train::Start;

const PEER: &str = include_str!("peers/models.py");
/// The peer's script has the same.
const CHECKED_STEPS: u64 = 3;

fn recipe(block: Block, layers: usize, hidden: u64, [experts, top_k]: [usize; 2]) -> Recipe {
    Recipe {
        model: Model {
            block,
            layers,
            d_model: 4096,
            hidden,
            experts,
            top_k,
            bare: false,
            balance: 0.01,
            epsilon: 1e-5,
        },
        parallelism: Parallelism::ALONE,
        optimizer: Optimizer::new(OptimizerKind::Adamw, 1e-5),
        batch: 8192,
        dtype: DType::Bf16,
        seed: 0,
        source: Source::Teacher,
        inspect: false,
    }
}

/// An entrant, and the loss and gradient norm of each of its first steps.
type Checked = (Entrant<'static>, Vec<f64>);

fn ours(name: &str, recipe: Recipe) -> Checked {
    let (tell, figures) = channel();
    let crew = Crew::start(recipe.mesh().world(), move |rank, desk| {
        let training = recipe.lower(rank.rank());
        let mut executor = rank.load(&training.program, &[])?;
        Start::Fresh.upload(&mut *executor, &training, &recipe.model)?;
        rank.barrier()?;
        executor.run(CHECKED_STEPS, &mut |step| {
            if rank.rank() == 0 {
                tell.send([metric::LOSS, metric::NORM].map(|place| f64::from(step.metrics[place]))).unwrap();
            }
        })?;
        desk.serve(rank, |_, steps| step_microseconds(&mut *executor, steps))
    });
    (entrant(name, move |steps| crew.time(0, steps)), figures.try_iter().flatten().collect())
}

/// A race of entrants whose first steps agree.
fn heat(recipe: Recipe, checked: Vec<Checked>) -> Heat<'static> {
    let (first, mut worst) = (checked[0].1.clone(), 0.0f64);
    for ((name, _), figures) in &checked[1..] {
        assert_close(&format!("losses and norms against {name}"), &first, figures, 0.02, 0.0);
        worst = first.iter().zip(figures).fold(worst, |worst, (a, b)| worst.max((a / b - 1.0).abs()));
    }
    Heat {
        entrants: checked.into_iter().map(|(entrant, _)| entrant).collect(),
        work: recipe.model.flops_per_row() * recipe.batch as f64,
        note: format!("loss {:.3} to {:.3}; differences up to {worst:.1e}", first[0], first[first.len() - 2]),
    }
}

/// Each peer is a name and a kind of model in the script. They compile while we load.
fn against_pytorch(
    recipe: Recipe,
    peers: &[(&str, &str)],
    version: &std::cell::OnceCell<String>,
) -> Heat<'static> {
    let Model { layers, d_model, hidden, experts, top_k, .. } = recipe.model;
    let start = |&(_, kind): &(&str, &str)| {
        let torch = Torch::spawn(PEER)?;
        torch
            .send(&format!("{kind} {layers} {d_model} {hidden} {experts} {top_k} {}", recipe.batch))
            .map(|()| torch)
    };
    let started: Vec<_> = peers.iter().map(start).collect();
    let mut checked = vec![ours("ours", recipe)];
    for ((name, _), torch) in peers.iter().zip(started) {
        match torch.and_then(|torch| Ok((torch.receive()?, torch.ask("version")?, torch))) {
            Ok((figures, its_version, torch)) => {
                version.get_or_init(|| its_version);
                let figures = figures.split(' ').map(|figure| figure.parse().unwrap()).collect();
                checked.push((entrant(*name, move |steps| torch.microseconds(steps)), figures));
            }
            Err(why) => println!("{name} is skipped: {why}"),
        }
    }
    heat(recipe, checked)
}

fn main() -> warpweave::Result<()> {
    if let Err(why) = warpweave::Kernels::available() {
        println!(
            "There is no GPU ({why}), so there is nothing to race. `runtime train` times a step on the CPU."
        );
        return Ok(());
    }
    let (gpu, mut races, version) = (Gpu::open(0)?, Races::new(1200), Default::default());
    let (dense, experts) = (recipe(Block::Swiglu, 4, 11008, [1, 1]), recipe(Block::Moe, 2, 2752, [8, 2]));
    let parallelism = Parallelism { tp: 2, pp: 2, sp: true, microbatches: 8, ..Parallelism::ALONE };
    races.race("sharded", "the SwiGLU blocks as tp 2 x pp 2, --sp, 8 microbatches", || {
        heat(dense, vec![ours("ours", Recipe { parallelism, ..dense }), ours("ours on one rank", dense)])
    });
    races.race("dense", "four SwiGLU blocks, 4096 x 11008", || {
        against_pytorch(dense, &[("torch.compile", "dense")], &version)
    });
    races.race("experts", "two blocks of eight experts, 4096 x 2752, top 2", || {
        let peers =
            [("torch.compile, grouped product", "grouped"), ("torch.compile, loop over experts", "loop")];
        against_pytorch(experts, &peers, &version)
    });
    let (name, cuda, torch) =
        (&gpu.properties.name, cuda_version()?, version.get().map_or("none", |version| version));
    races.report(
        "models",
        &format!(
            "{name}; driver for CUDA {cuda}; PyTorch {torch}; Warpweave {}.\n\n\
            A step draws 8,192 rows and their targets, and runs forward, backward and AdamW, in bf16 with f32 master weights. \
            Ours also takes\nthe gradients' norm, which PyTorch is spared. First all start from the same weights and rows, and \
            three steps' losses and\ngradient norms must agree within 2%. Sharded ranks share the GPU.\n\n\
            Speed-up is the peer's time over ours, the median of 10 interleaved samples. Rates are TFLOP/s.",
            env!("CARGO_PKG_VERSION")
        ),
    );
    Ok(())
}
