//! Whole steps of the presets, with four ranks sharing one GPU, against cuBLAS and PyTorch on all of it.

mod support;

use std::sync::Arc;
use support::gpu::BenchGpu;
use support::harness::{Comparison, Harness, Implementation, implementation};
use support::ranks::{RankThreads, step_microseconds};
use warpweave::launch::Backend;
use warpweave::program::{DType, Gemm, Kernel, Mat, Work};
use warpweave::tools::presets::{Mode, Preset, WORLD};
use warpweave::tools::presets::{Settings, Training};

fn ours<'a>(training: Arc<Training>) -> Implementation<'a> {
    let ranks = RankThreads::start(WORLD, move |rank, server| {
        let mut executor = training.load(rank)?;
        assert!(training.check_forward(rank, &mut *executor)?.holds());
        server.serve(rank, |_, steps| step_microseconds(&mut *executor, steps))
    });
    implementation("ours", move |steps| ranks.time(0, steps))
}

fn comparison(gpu: &BenchGpu, preset: Preset) -> Comparison<'_> {
    let settings = Settings { preset, warmup: 0, cycles: 1, profile: false, timeline: false, export: false };
    let training = Arc::new(Training::new(settings, Backend::SharedGpu).unwrap());
    let gemms = |rank: usize| {
        training.ranks[rank].program.main().ops.iter().filter_map(|op| {
            match op.work.map(|view, _| view.mat) {
                Work::Kernel(Kernel::Gemm(gemm)) => Some(gemm),
                _ => None,
            }
        })
    };
    let flops = |gemm: Gemm<Mat>| 2.0 * (gemm.a.rows * gemm.a.cols * gemm.parts[0].1.out.cols) as f64;
    let work = (0..WORLD).flat_map(gemms).map(flops).sum();

    let baseline = if preset.dtype == DType::Bf16 {
        gpu.clear();
        let random = |mat: Mat| gpu.random(preset.dtype, [mat.rows, mat.cols]);
        let same: Vec<_> = gemms(0)
            .map(|gemm| (gemm.layout, [gemm.a, gemm.parts[0].0, gemm.parts[0].1.out].map(random)))
            .collect();
        // SAFETY: the matrices have the shapes of a checked GEMM, and are in the benchmark's memory pool.
        let all = || {
            (0..WORLD)
                .flat_map(|_| &same)
                .for_each(|(layout, [a, b, out])| unsafe { gpu.cublas.gemm(*layout, a, b, out) }.unwrap())
        };
        Some(gpu.replaying("cuBLAS on the GEMMs alone", 1, all))
    } else {
        let Preset { mode, batch, microbatches, d_model, hidden, .. } = preset;
        gpu.pytorch(
            "PyTorch, unsharded",
            &format!("preset/{} f32 {batch} {microbatches} {d_model} {hidden}", mode.name()),
        )
    };
    Comparison {
        implementations: std::iter::once(ours(training)).chain(baseline).collect(),
        work,
        note: String::new(),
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
    let gpu = BenchGpu::open()?;
    let mut harness = Harness::new(600);
    let small = |mode, batch, microbatches| Preset {
        mode,
        batch,
        d_model: 512,
        hidden: 1024,
        microbatches,
        dtype: DType::F32,
    };
    let large = Preset { d_model: 4096, hidden: 16384, dtype: DType::Bf16, ..small(Mode::TpAr, 8192, 1) };
    harness.compare("large", "tp_ar bf16, batch 8192, 4096 x 16384", || comparison(&gpu, large));
    for (name, preset) in [
        ("tp_ar_b32", small(Mode::TpAr, 32, 1)),
        ("tp_ar_b128", small(Mode::TpAr, 128, 1)),
        ("pp_mb1", small(Mode::Pp, 64, 1)),
        ("pp_mb8", small(Mode::Pp, 64, 8)),
    ] {
        harness.compare("small", name, || comparison(&gpu, preset));
    }
    let method = "Ours is a whole step of the slowest of four ranks, each on its partition of the GPU: input, forward, backward, \
        collectives and update.\nThe baselines have the whole GPU and no communication. cuBLAS runs only the four ranks' GEMMs, \
        into bf16. PyTorch replays\nboth replicas' tokens through the unsharded model as a CUDA graph.\n\n\
        Speed-up is the baseline's time over ours, the median of 10 interleaved samples. Throughput is in TFLOP/s.";
    harness.report("training", &format!("{}\n\n{method}", gpu.describe()));
    harness.finish();
    Ok(())
}
