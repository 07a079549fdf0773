//! A GEMM while another stream holds some multiprocessors, as a collective of NCCL's does.

use crate::support::gpu::{BenchGpu, sampled_rows};
use crate::support::harness::{Comparison, Harness, implementation};
use warpweave::cuda::launcher::Tuning;
use warpweave::program::DType::Bf16;
use warpweave::program::{Epilogue, Gemm, Kernel, Layout, Mat};

/// How many runs of our GEMM are timed during one run of the other stream's GEMM, which must outlast them.
const RUNS: u64 = 4;

pub fn compare_all(harness: &mut Harness, gpu: &BenchGpu) {
    for size @ [m, n, k] in [[8192; 3], [16384, 14336, 4096], [8192, 4096, 4096]] {
        for held in [16, 24, 32] {
            let case = format!("forward {m}x{n}x{k}, {held} held");
            harness.compare("fewer multiprocessors", &case, || comparison(gpu, size, held));
        }
    }
}

fn random_gemm(gpu: &BenchGpu, [m, n, k]: [u64; 3]) -> (Kernel<Mat>, Mat) {
    let [a, b, out] = [[m, k], [n, k], [m, n]].map(|shape| gpu.random(Bf16, shape));
    (Kernel::Gemm(Gemm::new(Layout::Forward, a, b, Epilogue::store(out))), out)
}

fn comparison(gpu: &BenchGpu, size @ [m, n, k]: [u64; 3], held: u32) -> Comparison<'_> {
    gpu.clear();
    let (kernel, out) = random_gemm(gpu, size);
    let (other, _) = random_gemm(gpu, [4 * m, n, k]);
    let launches = || gpu.prepare(&kernel, Tuning::default());
    let [alone, crowded] = [launches(), launches()];
    let holder = gpu.holder(&other, held);

    let rows = sampled_rows(m);
    holder.beside(|| gpu.enqueue(&crowded));
    let result = gpu.rows(out, &rows);
    gpu.enqueue(&alone);
    assert!(result == gpu.rows(out, &rows), "the bits depend on the multiprocessors that are free");

    let note = alone[0].to_string();
    let free_fraction = f64::from(gpu.multiprocessors() - held) / f64::from(gpu.multiprocessors());
    let ours = move |_| holder.beside(|| gpu.microseconds(RUNS, || gpu.enqueue(&crowded)));
    let predicted = move |_| gpu.microseconds(RUNS, || gpu.enqueue(&alone)) / free_fraction;
    Comparison {
        implementations: vec![
            implementation("ours", ours),
            implementation("ours alone, over its share", predicted),
        ],
        work: (2 * m * n * k) as f64,
        note,
    }
}
