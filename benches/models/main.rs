//! Whole steps of users' models, in bf16 with f32 master weights, against `torch.compile`.

mod baseline;
mod language;
mod stacks;
#[path = "../support/mod.rs"]
mod support;
mod turns;

use support::harness::Harness;
use turns::TurnTaker;
use warpweave::cuda::Gpu;
use warpweave::cuda::driver::cuda_version;
use warpweave::launch::Backend;
use warpweave::model::{DataSource, Model, Optimizer, OptimizerKind, Parallelism, Purpose, Recipe};
use warpweave::program::DType;

const METHOD: &str = "\
A step runs forward, backward and the update, in bf16 with f32 master weights. Both sides start from the same weights and
tokens, and their first steps' losses and gradient norms must agree within 2%.

In `language`, `accumulation` and `expert_layers` the two sides take turns on the GPU. Both use AdamW and clip, except in the
rows for SGD. The expert layers are two blocks on 24,576 tokens. Memory is the peak of each side's tensors.

In `fp8`, which needs Hopper, ours runs with `--dtype fp8`, and takes turns with PyTorch in bf16 and with itself in bf16.
In `widths_in_fp8` it takes turns only with itself.

In `dense`, `experts` and `sharded` a step has 8,192 tokens, and AdamW with no clipping. Ours also takes the gradients' norm,
which PyTorch is spared. Sharded ranks share the GPU.

Speed-up is the baseline's time over ours: the median over the turns, or over 10 interleaved samples. Throughput is in TFLOP/s.";

/// With `WARPWEAVE_TINY` set, the models are shrunk until a CPU can check that both sides agree. The cases of
/// [`stacks::compare_resident`] are then left out.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scale {
    Real,
    Tiny,
}

/// A model on one rank, with AdamW and clipping.
fn clipped_recipe(model: Model, batch: u64) -> Recipe {
    Recipe {
        model,
        purpose: Purpose::Train,
        parallelism: Parallelism::ALONE,
        optimizer: Optimizer { clip: Some(1.0), ..Optimizer::new(OptimizerKind::Adamw, 1e-5) },
        batch,
        seq_len: 1,
        dtype: DType::Bf16,
        fp8: false,
        seed: 0,
        source: DataSource::Teacher,
        inspect: false,
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // SAFETY: no other thread has started.
    unsafe { warpweave::launch::reserve_hardware_queues() };
    let scale = if std::env::var_os("WARPWEAVE_TINY").is_some() { Scale::Tiny } else { Scale::Real };
    let (backend, device) = match warpweave::Kernels::available() {
        Ok(_) => (
            Backend::SharedGpu,
            format!("{}; driver for CUDA {}", Gpu::open(0)?.properties.name, cuda_version()?),
        ),
        Err(_) if scale == Scale::Tiny => (Backend::Cpu, "The CPU".into()),
        Err(why) => {
            println!(
                "There is no GPU ({why}), so there is nothing to benchmark. `runtime train` times a step on the CPU."
            );
            return Ok(());
        }
    };
    let mut harness = Harness::new(1000);
    let taker = TurnTaker::from_environment(backend)?;
    taker.compare_all(&mut harness, "language", language::whole_batches(scale));
    taker.compare_all(&mut harness, "accumulation", language::accumulating(scale));
    if backend == Backend::Cpu || Gpu::open(0)?.is_hopper() {
        taker.compare_all(&mut harness, "fp8", language::in_fp8(scale));
        taker.compare_all(&mut harness, "widths_in_fp8", language::widths_in_fp8(scale));
    }
    taker.compare_all(&mut harness, "expert_layers", stacks::expert_layers(scale));
    if scale == Scale::Real {
        stacks::compare_resident(&mut harness);
    }
    let torch = baseline::VERSION.get().map_or("none", String::as_str);
    let version = env!("CARGO_PKG_VERSION");
    let caveat =
        if scale == Scale::Tiny { " The models were shrunk, so the times mean nothing." } else { "" };
    harness.report("models", &format!("{device}; PyTorch {torch}; Warpweave {version}.{caveat}\n\n{METHOD}"));
    harness.finish();
    Ok(())
}
