//! The memory-bound kernels on an input of 512 MiB, against PyTorch and the bandwidth of a device copy.

use crate::support::float64::{HostMatrix, apply, assert_close};
use crate::support::gpu::{BenchGpu, sampled_rows};
use crate::support::harness::{Comparison, Harness, implementation};
use warpweave::cuda::launcher::Tuning;
use warpweave::cudarc::driver::sys::cuMemcpyDtoDAsync_v2;
use warpweave::program::DType::{self, Bf16, F32};
use warpweave::program::kernels::{Pack, Pointwise, Sgd, SquaredError, Sum, SumRanks, Unpack};
use warpweave::program::{Epilogue, Function, Kernel, Mat, Over};

const BYTES: u64 = 512 << 20;
const COLS: u64 = 8192;
const NAMES: [&str; 12] = [
    "gelu",
    "gelu_backward",
    "sum",
    "row_sums",
    "column_sums",
    "sum_ranks",
    "mean_square",
    "squared_error",
    "pack",
    "unpack",
    "cast",
    "sgd",
];

pub fn compare_all(harness: &mut Harness, gpu: &BenchGpu) {
    for (name, dtype) in NAMES.into_iter().flat_map(|name| [(name, F32), (name, Bf16)]) {
        harness.compare("memory-bound", &format!("{name} {}", dtype.name()), || comparison(gpu, name, dtype));
    }
}

/// A kernel, one of its outputs, and the values that this output's sampled rows must have after one run.
struct KernelCase {
    kernel: Kernel<Mat>,
    out: Mat,
    expected: Vec<f64>,
}

fn zipped(a: Vec<f64>, b: Vec<f64>, f: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    a.into_iter().zip(b).map(|(a, b)| f(a, b)).collect()
}

/// `requested` is the case's type. It differs from that of `x` only for SGD, whose master weights are always f32.
fn case(gpu: &BenchGpu, name: &str, x: Mat, requested: DType) -> KernelCase {
    let dtype = x.dtype;
    let rows = x.rows;
    let like = |dtype, rows| gpu.random(dtype, [rows, COLS]);
    let sample = |mat: Mat| gpu.rows(mat, &sampled_rows(mat.rows));
    let shuffled: Vec<u32> = (0..rows).map(|row| (row * 12_345 % rows) as u32).collect();
    let picked = |rows: Vec<u64>, each: u64, choice: u64| {
        gpu.rows(
            x,
            &rows.iter().map(|row| shuffled[(row * each + choice) as usize].into()).collect::<Vec<_>>(),
        )
    };
    let (kernel, out, expected) = match name {
        "gelu" | "gelu_backward" | "cast" => {
            let (function, out) = match name {
                "gelu" => (Function::Gelu, like(dtype, rows)),
                "gelu_backward" => (Function::GeluBackward, like(dtype, rows)),
                _ => (Function::Store, like(if dtype == F32 { Bf16 } else { F32 }, rows)),
            };
            let kept = like(dtype, rows);
            let kernel = Kernel::Pointwise(Pointwise {
                input: x,
                epilogue: Epilogue::new(function, out, &[kept][..function.inputs()]),
            });
            (kernel, out, zipped(sample(x), sample(kept), |v, a| apply(function, v, a, 0.0)[0]))
        }
        "sum" | "row_sums" | "column_sums" => {
            let total = |mat: Mat, bytes: &[u8]| {
                (0..mat.rows).flat_map(|row| HostMatrix(mat.slice_rows(row, 1), bytes).values()).sum()
            };
            let (over, count, expected) = gpu.fetch(x, |HostMatrix(x, bytes)| match name {
                "sum" => (Over::All, 1, vec![total(x, bytes)]),
                "row_sums" => (
                    Over::EachRow,
                    rows,
                    sampled_rows(rows).iter().map(|&row| total(x.slice_rows(row, 1), bytes)).collect(),
                ),
                _ => (
                    Over::EachColumn,
                    COLS,
                    sampled_rows(COLS).iter().map(|&col| total(x.slice_cols(col, 1), bytes)).collect(),
                ),
            });
            let out = gpu.random(F32, [count, 1]);
            (Kernel::Sum(Sum { input: x, over, out, accumulate: false }), out, expected)
        }
        "sum_ranks" => {
            let out = like(dtype, rows / 8);
            let parts = (0..8).map(|rank| sample(x.slice_rows(rank * rows / 8, rows / 8)));
            (
                Kernel::SumRanks(SumRanks { input: x, out }),
                out,
                parts.reduce(|a, b| zipped(a, b, |a, b| a + b)).unwrap(),
            )
        }
        "mean_square" | "squared_error" => {
            let other = like(dtype, rows);
            let out = like(dtype, rows);
            let loss = gpu.random(F32, [1, 1]);
            let factor = f64::from(name != "mean_square");
            let target = (name == "squared_error").then_some(other);
            let kernel = Kernel::SquaredError(SquaredError {
                input: x,
                target,
                scale: 0.5,
                loss,
                accumulate: false,
                gradient: Some(out),
            });
            (kernel, out, zipped(sample(x), sample(other), |y, target| y - factor * target))
        }
        "pack" => {
            let index = gpu.indices([rows, 1], &shuffled);
            let out = like(dtype, rows);
            (Kernel::Pack(Pack { input: x, index, limit: None, out }), out, picked(sampled_rows(rows), 1, 0))
        }
        "unpack" => {
            let index = gpu.indices([rows / 2, 2], &shuffled);
            let weights = gpu.random(F32, [rows / 2, 2]);
            let out = like(dtype, rows / 2);
            let [first, second] = [0, 1].map(|choice| {
                let factors = sample(weights.slice_cols(choice, 1))
                    .into_iter()
                    .flat_map(|weight| vec![weight; COLS as usize]);
                zipped(picked(sampled_rows(rows / 2), 2, choice), factors.collect(), |value, weight| {
                    value * weight
                })
            });
            (
                Kernel::Unpack(Unpack { input: x, index, weights: Some(weights), addend: None, out }),
                out,
                zipped(first, second, |a, b| a + b),
            )
        }
        _ => {
            let gradient = like(F32, rows);
            let learning_rate = gpu.random(F32, [1, 1]);
            let rounded = (requested != dtype).then(|| like(Bf16, rows));
            let step = sample(learning_rate)[0];
            let expected = zipped(sample(x), sample(gradient), |weight, gradient| weight - step * gradient);
            (
                Kernel::Sgd(Sgd { master: x, gradient, rounded, learning_rate, scale: 1.0 }),
                rounded.unwrap_or(x),
                expected,
            )
        }
    };
    KernelCase { kernel, out, expected }
}

fn comparison<'a>(gpu: &'a BenchGpu, name: &str, dtype: DType) -> Comparison<'a> {
    gpu.clear();
    // In bf16 the update still runs on f32 master weights, and also writes their bf16 copy.
    let (request, stored) =
        if (name, dtype) == ("sgd", Bf16) { ("sgd_and_cast", F32) } else { (name, dtype) };
    let x = gpu.random(stored, [BYTES / COLS / stored.bytes(), COLS]);
    let KernelCase { kernel, out, expected } = case(gpu, name, x, dtype);
    gpu.run(&kernel);
    let absolute = if out.cols == 1 { 1e-6 * ((x.rows * COLS / out.rows) as f64).sqrt() * 4.0 } else { 1e-5 };
    assert_close(
        name,
        &gpu.rows(out, &sampled_rows(out.rows)),
        &expected,
        if out.dtype == Bf16 { 0.004 } else { 1e-6 },
        absolute,
    );

    let mut bytes = if name == "sgd" { BYTES } else { 0 };
    kernel.map(|mat, _| bytes += mat.extent());
    let launches = gpu.prepare(&kernel, Tuning::default());
    let to = gpu.random(stored, [x.rows, COLS]);
    let mut implementations = vec![gpu.replaying("ours", 4, || (0..4).for_each(|_| gpu.enqueue(&launches)))];
    // SAFETY: both matrices are that long, and in the benchmark's memory pool.
    let copy = move || {
        unsafe { cuMemcpyDtoDAsync_v2(to.address, x.address, BYTES as usize, gpu.stream().raw()) }
            .result()
            .unwrap()
    };
    let scale = bytes as f64 / (2 * BYTES) as f64;
    implementations
        .push(implementation("a copy of as many bytes", move |runs| gpu.microseconds(runs, copy) * scale));
    implementations.extend(gpu.pytorch("PyTorch", &format!("{request} {} {} {COLS}", stored.name(), x.rows)));
    Comparison { implementations, work: bytes as f64, note: String::new() }
}
