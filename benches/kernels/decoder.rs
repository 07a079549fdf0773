//! A decoder's memory-bound kernels in bf16 at real models' sizes, against PyTorch and the bandwidth of a device copy.

use crate::support::float64::relative_error;
use crate::support::gpu::{BenchGpu, sampled_rows};
use crate::support::harness::{Comparison, Harness, implementation};
use warpweave::cuda::launcher::Tuning;
use warpweave::cudarc::driver::sys::cuMemcpyDtoDAsync_v2;
use warpweave::program::DType::{Bf16, F32};
use warpweave::program::kernels::*;
use warpweave::program::{Access, Kernel, Mat};

const HEAD_WIDTH: u64 = 128;
const VOCABULARY: u64 = 49_152;

/// Each kernel with its tokens and columns.
const CASES: [(&str, &[[u64; 2]]); 9] = [
    ("rms_norm", &[[32_768, 576], [16_384, 2048], [16_384, 8192]]),
    ("rms_norm_dgrad", &[[32_768, 576], [16_384, 2048], [16_384, 8192]]),
    ("rope", &[[32_768, 768], [16_384, 5120]]),
    ("norm_rope", &[[16_384, 3072]]),
    ("norm_rope_gradient", &[[16_384, 3072]]),
    ("embedding", &[[16_384, 2048]]),
    ("embedding_gradient", &[[32_768, 576], [16_384, 2048]]),
    ("embedding_gradient_of_one_token", &[[32_768, 576]]),
    ("cross_entropy", &[[4096, 32_000], [4096, 49_152], [2048, 151_936]]),
];

pub fn compare_all(harness: &mut Harness, gpu: &BenchGpu) {
    for (name, shapes) in CASES {
        for &shape @ [tokens, cols] in shapes {
            harness.compare("decoder", &format!("{name} {tokens} x {cols}"), || comparison(gpu, name, shape));
        }
    }
}

fn kernel(gpu: &BenchGpu, name: &str, shape @ [tokens, cols]: [u64; 2]) -> Kernel<Mat> {
    let like = || gpu.random(Bf16, shape);
    let input = like();
    let ids = |below: u64| {
        gpu.indices([tokens, 1], &(0..tokens).map(|i| (i * 12_347 % below) as u32).collect::<Vec<_>>())
    };
    let gain = gpu.random(Bf16, [1, cols]);
    let scales = gpu.random(F32, [tokens, 1]);
    let table = gpu.random(F32, [tokens, HEAD_WIDTH]);
    let [query_gain, key_gain] = [(); 2].map(|()| gpu.random(Bf16, [1, HEAD_WIDTH]));
    let query_heads = 16;
    let epsilon = 1e-5;
    match name {
        "rms_norm" => Norm { input, gain, out: like(), scales, epsilon }.into(),
        "rms_norm_dgrad" => {
            let gain_terms = gpu.random(F32, [NormGradient::runs(tokens), cols]);
            let residual = Some(like());
            NormGradient { input, gain, scales, gradient: like(), residual, out: like(), gain_terms }.into()
        }
        "rope" => Rope { input, table, out: like(), rotation: Rotation::Forward }.into(),
        "norm_rope" => {
            NormRope { input, table, query_gain, key_gain, out: like(), query_heads, epsilon }.into()
        }
        "norm_rope_gradient" => {
            let gain_terms = gpu.random(F32, [tokens, 2 * HEAD_WIDTH]);
            NormRopeGradient {
                input,
                table,
                query_gain,
                key_gain,
                gradient: like(),
                out: like(),
                gain_terms,
                query_heads,
                epsilon,
            }
            .into()
        }
        "embedding" => Embedding {
            weight: gpu.random(Bf16, [VOCABULARY, cols]),
            tokens: ids(VOCABULARY),
            out: input,
            first_token: 0,
        }
        .into(),
        "cross_entropy" => CrossEntropy {
            labels: ids(cols),
            scale: scales,
            logits: input,
            losses: gpu.random(F32, [tokens, 1]),
        }
        .into(),
        _ => EmbeddingGradient {
            gradient: input,
            tokens: ids(if name == "embedding_gradient" { VOCABULARY } else { 1 }),
            out: gpu.random(F32, [VOCABULARY, cols]),
            workspace: gpu.random(F32, [1, embedding_workspace(tokens, cols)]),
            first_token: 0,
            accumulate: false,
        }
        .into(),
    }
}

/// Runs a kernel once, and compares sampled rows of its outputs with those of its CPU implementation, which the tests
/// check against float64.
fn check(gpu: &BenchGpu, kernel: &Kernel<Mat>) {
    let mut operands = Vec::new();
    let mut bytes = 0;
    let on_cpu = kernel.map(|mat, access| {
        let on_host = Mat { address: bytes, ..mat };
        bytes += mat.extent().next_multiple_of(16);
        operands.push((mat, on_host, access));
        on_host
    });
    let mut memory = HostMemory::new(bytes).unwrap();
    for (mat, on_host, _) in &operands {
        gpu.fetch(*mat, |copy| memory.bytes_mut(on_host.address, mat.extent()).copy_from_slice(copy.1));
    }
    on_cpu.run_on_cpu(&mut memory).unwrap();
    gpu.run(kernel);
    for (mat, on_host, access) in operands {
        let is_workspace = matches!(kernel, Kernel::EmbeddingGradient(kernel) if kernel.workspace == mat);
        if access == Access::Write && !is_workspace {
            let rows = sampled_rows(mat.rows);
            let expected =
                rows.iter().flat_map(|&row| memory.read(&on_host.slice_rows(row, 1))).map(f64::from);
            let error = relative_error(&gpu.rows(mat, &rows), &expected.collect::<Vec<_>>());
            assert!(
                error < if mat.dtype == Bf16 { 4e-3 } else { 1e-5 },
                "{} is {error:e} from its CPU implementation",
                kernel.name()
            );
        }
    }
}

fn comparison<'a>(gpu: &'a BenchGpu, name: &str, shape @ [tokens, cols]: [u64; 2]) -> Comparison<'a> {
    gpu.clear();
    let kernel = kernel(gpu, name, shape);
    check(gpu, &kernel);
    let bytes = kernel.cost().bytes;
    let launches = gpu.prepare(&kernel, Tuning::default());
    let mut implementations = vec![gpu.replaying("ours", 4, || (0..4).for_each(|_| gpu.enqueue(&launches)))];
    let [from, to] = [(); 2].map(|()| gpu.random(Bf16, [1, (bytes as u64 / 4).next_multiple_of(8)]));
    // SAFETY: both matrices are that long, and in the benchmark's memory pool.
    let copy = move || {
        unsafe { cuMemcpyDtoDAsync_v2(to.address, from.address, to.extent() as usize, gpu.stream().raw()) }
            .result()
            .unwrap()
    };
    implementations.push(implementation("a copy of as many bytes", move |runs| gpu.microseconds(runs, copy)));
    // PyTorch has no single kernel for the other cases, so it is no baseline for them.
    if name == "rms_norm" || name.starts_with("embedding") {
        implementations
            .extend(gpu.pytorch("PyTorch", &format!("decoder/{name} bf16 {tokens} {cols} {VOCABULARY}")));
    }
    Comparison { implementations, work: bytes, note: String::new() }
}
