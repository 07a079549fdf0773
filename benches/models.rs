//! Whole steps of users' models, in bf16 with AdamW, against `torch.compile`.

mod support;

use std::iter::once;
use std::sync::mpsc::channel;
use support::float64::assert_close;
use support::harness::{Comparison, Harness, Implementation, implementation};
use support::ranks::{RankThreads, step_microseconds};
use support::torch::Torch;
use warpweave::backend::Rank;
use warpweave::cuda::Gpu;
use warpweave::cuda::driver::cuda_version;
use warpweave::model::{
    Block, DataSource, Model, Optimizer, OptimizerKind, Parallelism, Purpose, Recipe, Stack, metric,
};
use warpweave::program::DType;
use warpweave::train::InitialState;

const BASELINE_SCRIPT: &str = include_str!("baselines/models.py");
/// The baseline's script has the same.
const CHECKED_STEPS: u64 = 3;

fn recipe(block: Block, layers: usize, hidden: u64, [experts, top_k]: [usize; 2]) -> Recipe {
    Recipe {
        model: Model::Stack(Stack {
            block,
            layers,
            d_model: 4096,
            hidden,
            experts,
            top_k,
            bare: false,
            balance: 0.01,
            epsilon: 1e-5,
        }),
        purpose: Purpose::Train,
        parallelism: Parallelism::ALONE,
        optimizer: Optimizer::new(OptimizerKind::Adamw, 1e-5),
        batch: 8192,
        seq_len: 1,
        dtype: DType::Bf16,
        seed: 0,
        source: DataSource::Teacher,
        inspect: false,
    }
}

/// An implementation, and the loss and gradient norm of each of its first steps.
type Checked<'a> = (Implementation<'a>, &'a [f64]);

struct Ours(RankThreads, Vec<f64>);

impl Ours {
    fn start(recipe: Recipe) -> Self {
        let (tell, figures) = channel();
        let ranks = RankThreads::start(recipe.mesh().world(), move |rank, server| {
            let lowered = recipe.lower(rank.rank());
            let mut executor = rank.load(&lowered.program, &[])?;
            InitialState::Fresh.upload(&mut *executor, &lowered)?;
            rank.barrier()?;
            executor.run(CHECKED_STEPS, &mut |step| {
                if rank.rank() == 0 {
                    tell.send([metric::LOSS, metric::NORM].map(|place| f64::from(step.metrics[place])))
                        .unwrap();
                }
            })?;
            server.serve(rank, |_, steps| step_microseconds(&mut *executor, steps))
        });
        Self(ranks, figures.try_iter().flatten().collect())
    }

    fn implementation(&self, name: &str) -> Checked<'_> {
        (implementation(name, |steps| self.0.time(0, steps)), &self.1)
    }
}

/// A comparison of implementations whose first steps agree.
fn comparison(recipe: Recipe, checked: Vec<Checked>) -> Comparison {
    let first = checked[0].1;
    let mut worst = 0.0f64;
    for ((name, _), figures) in &checked[1..] {
        assert_close(&format!("losses and norms against {name}"), first, figures, 0.02, 0.0);
        worst = first.iter().zip(*figures).fold(worst, |worst, (a, b)| worst.max((a / b - 1.0).abs()));
    }
    Comparison {
        implementations: checked.into_iter().map(|(implementation, _)| implementation).collect(),
        work: recipe.flops_per_token() * recipe.batch as f64,
        note: format!("loss {:.3} to {:.3}; differences up to {worst:.1e}", first[0], first[first.len() - 2]),
    }
}

/// PyTorch with one kind of model from the script, which it starts to compile at once.
struct Baseline(&'static str, Result<Torch, String>);

impl Baseline {
    fn start(name: &'static str, kind: &str, recipe: Recipe) -> Self {
        let Model::Stack(Stack { layers, d_model, hidden, experts, top_k, .. }) = recipe.model else {
            unreachable!("the baseline is a stack")
        };
        let request = format!("{kind} {layers} {d_model} {hidden} {experts} {top_k} {}", recipe.batch);
        Self(name, Torch::spawn(BASELINE_SCRIPT).and_then(|torch| torch.send(&request).map(|()| torch)))
    }

    /// Waits until it has taken its first steps and left the GPU alone.
    fn ready(&self) -> Option<(&'static str, &Torch, Vec<f64>)> {
        let answer = self.1.as_ref().map_err(String::clone).and_then(|torch| Ok((torch, torch.receive()?)));
        let (torch, figures) = answer.inspect_err(|why| println!("{} is skipped: {why}", self.0)).ok()?;
        Some((self.0, torch, figures.split(' ').map(|figure| figure.parse().unwrap()).collect()))
    }
}

fn main() -> warpweave::Result<()> {
    // SAFETY: no other thread has started.
    unsafe { warpweave::launch::reserve_hardware_queues() };
    if let Err(why) = warpweave::Kernels::available() {
        println!(
            "There is no GPU ({why}), so there is nothing to benchmark. `runtime train` times a step on the CPU."
        );
        return Ok(());
    }
    let gpu = Gpu::open(0)?;
    let mut harness = Harness::new(1000);
    let dense = recipe(Block::Swiglu, 4, 11008, [1, 1]);
    let experts = recipe(Block::Moe, 2, 2752, [8, 2]);
    let parallelism = Parallelism { tp: 2, pp: 2, sp: true, microbatches: 8, ..Parallelism::ALONE };
    let baselines = [
        Baseline::start("torch.compile", "dense", dense),
        Baseline::start("torch.compile, grouped GEMM", "grouped", experts),
        Baseline::start("torch.compile, loop over experts", "loop", experts),
    ];
    let [alone, routed, sharded] = [dense, experts, Recipe { parallelism, ..dense }].map(Ours::start);
    let ready = baselines.each_ref().map(Baseline::ready);
    let version = ready.iter().flatten().find_map(|(_, torch, _)| torch.ask("version").ok());
    let against = |baselines: std::ops::Range<usize>| {
        ready[baselines].iter().flatten().map(|(name, torch, figures)| {
            (implementation(*name, |steps| torch.microseconds(steps)), &figures[..])
        })
    };

    harness.compare("dense", "four SwiGLU blocks, 4096 x 11008", || {
        comparison(dense, once(alone.implementation("ours")).chain(against(0..1)).collect())
    });
    harness.compare("experts", "two blocks of eight experts, 4096 x 2752, top 2", || {
        comparison(experts, once(routed.implementation("ours")).chain(against(1..3)).collect())
    });
    harness.compare("sharded", "the SwiGLU blocks as tp 2 x pp 2, --sp, 8 microbatches", || {
        comparison(dense, vec![sharded.implementation("ours"), alone.implementation("ours on one rank")])
    });
    let name = &gpu.properties.name;
    let cuda = cuda_version()?;
    let torch = version.as_deref().unwrap_or("none");
    harness.report(
        "models",
        &format!(
            "{name}; driver for CUDA {cuda}; PyTorch {torch}; Warpweave {}.\n\n\
            A step draws 8,192 tokens and their targets, and runs forward, backward and AdamW, in bf16 with f32 master weights. \
            Ours also takes\nthe gradients' norm, which PyTorch is spared. First all start from the same weights and tokens, and \
            three steps' losses and\ngradient norms must agree within 2%. Sharded ranks share the GPU.\n\n\
            Speed-up is the baseline's time over ours, the median of 10 interleaved samples. Throughput is in TFLOP/s.",
            env!("CARGO_PKG_VERSION")
        ),
    );
    harness.finish();
    Ok(())
}
