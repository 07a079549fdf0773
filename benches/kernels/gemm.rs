//! GEMMs against cuBLAS.

use crate::layers;
use crate::support::float64::{LAYOUTS, assert_close, gelu, gemm, operand_shapes, relative_error};
use crate::support::gpu::{BenchGpu, sampled_rows};
use crate::support::harness::{Comparison, Harness, Implementation};
use gpu_kernels::gemm::wgmma::Multicast;
use warpweave::cuda::launcher::Tuning;
use warpweave::program::DType::{self, Bf16, F32};
use warpweave::program::kernels::Pack;
use warpweave::program::{Epilogue, Function, Gemm, Kernel, Layout, Mat};

/// The tokens, output features and input features of the layers in xformers' sequence-parallel benchmark at 8 ranks. The weights that
/// share an input count as one, which is how cuBLAS runs them fastest.
const LLAMA: [[u64; 3]; 8] = [
    [32768, 3 * 512, 4096],
    [32768, 2 * 1376, 4096],
    [16384, 3 * 1024, 8192],
    [16384, 2 * 2752, 8192],
    [32768, 4096, 512],
    [32768, 4096, 1376],
    [16384, 8192, 1024],
    [16384, 8192, 2752],
];

/// The tokens, output features and input features of the presets' layers on one rank.
const PRESETS: [[u64; 3]; 9] = [
    [32, 512, 512],
    [128, 512, 512],
    [64, 1024, 512],
    [64, 512, 1024],
    [8, 1024, 512],
    [8, 512, 1024],
    [64, 512, 512],
    [112, 512, 512],
    [16, 512, 512],
];

/// One of a layer's three GEMMs: its name and its M, N and K.
fn of_layer(layout: Layout, [tokens, outputs, inputs]: [u64; 3]) -> (&'static str, [u64; 3]) {
    match layout {
        Layout::Forward => ("forward", [tokens, outputs, inputs]),
        Layout::InputGradient => ("dgrad", [tokens, inputs, outputs]),
        Layout::WeightGradient => ("wgrad", [outputs, inputs, tokens]),
    }
}

pub fn compare_all(harness: &mut Harness, gpu: &BenchGpu) {
    let mut layers = |group: &str, dtype, layers: &[[u64; 3]], layouts: &[Layout], copies: u64, tuning| {
        for (&layer, &layout) in
            layers.iter().flat_map(|layer| layouts.iter().map(move |layout| (layer, layout)))
        {
            let (name, size @ [m, n, k]) = of_layer(layout, layer);
            harness.compare(group, &format!("{name} {m}x{n}x{k}"), || {
                plain(gpu, layout, dtype, size, copies, tuning)
            });
        }
    };
    let auto = Tuning::default();
    let forward = &LAYOUTS[..1];
    layers("bf16", Bf16, &[&[[4096; 3], [8192; 3]], &LLAMA[..]].concat(), &LAYOUTS, 1, auto);
    // Twelve copies of the weight, used in turn, are many times the size of L2.
    let few: Vec<_> =
        [4096, 8192].into_iter().flat_map(|side| [1, 8, 32, 128].map(|rows| [rows, side, side])).collect();
    layers("bf16 few rows", Bf16, &few, forward, 12, auto);
    layers("bf16 mma.sync forced", Bf16, &[[4096; 3]], &LAYOUTS, 1, Tuning { force_mma: true, ..auto });
    layers("f32", F32, &[[4096; 3]], &LAYOUTS, 1, auto);
    layers("f32 presets", F32, &PRESETS, &LAYOUTS, 1, auto);

    for (case, input) in
        [("8192x16384x4096", GeluInput::Dropped), ("8192x16384x4096 keeping the argument", GeluInput::Stored)]
    {
        harness.compare("linear + GELU", case, || linear_gelu(gpu, [8192, 16384, 4096], input));
    }
    for (spread, counts) in [("balanced", [2048; 8]), ("skewed", [7168, 3608, 2304, 1496, 1000, 560, 248, 0])]
    {
        for layout in LAYOUTS {
            let name = of_layer(layout, [0; 3]).0;
            harness.compare("grouped", &format!("{name} {spread}"), || grouped(gpu, layout, &counts));
        }
    }
}

/// Times the forward, dgrad and wgrad GEMMs of real models' layers.
pub fn compare_real_layers(harness: &mut Harness, gpu: &BenchGpu, seed: u64) {
    let awkward = layers::AWKWARD.map(|layer| ("awkward layers", String::new(), layer));
    let drawn = layers::draw(seed)
        .into_iter()
        .map(|(source, layer)| ("drawn layers", format!(" of {source}"), layer));
    for (group, source, layer) in awkward.into_iter().chain(drawn) {
        for layout in LAYOUTS {
            let (name, size @ [m, n, k]) = of_layer(layout, layer);
            harness
                .compare(group, &format!("{name} {m}x{n}x{k}{source}"), || as_in_training(gpu, layout, size));
        }
    }
}

/// Sampled rows of a GEMM in float64.
fn reference(gpu: &BenchGpu, layout: Layout, [a, b]: [Mat; 2], rows: &[u64]) -> Vec<f64> {
    gpu.fetch(a, |a| gpu.fetch(b, |b| gemm(layout, a, b, rows)))
}

/// Checks sampled rows of `out` element by element, and returns their relative error.
fn check(gpu: &BenchGpu, who: &str, out: Mat, rows: &[u64], expected: &[f64], k: u64) -> f64 {
    let actual = gpu.rows(out, rows);
    // cuBLAS may round partial sums to bf16, so it gets a wider tolerance.
    let bf16_tolerance = if who == "cuBLAS" && out.dtype == Bf16 { 2e-2 } else { 2e-4 };
    let (relative, absolute) = if out.dtype == Bf16 { (1.0 / 128.0, bf16_tolerance) } else { (0.0, 2e-5) };
    assert_close(who, &actual, expected, relative, absolute * (k as f64).sqrt());
    relative_error(&actual, expected)
}

/// Our implementation: a CUDA graph that runs these kernels one after another, `times` times.
fn ours<'a>(gpu: &'a BenchGpu, kernels: &[Kernel<Mat>], times: u64, tuning: Tuning) -> Implementation<'a> {
    let launches: Vec<_> = kernels.iter().flat_map(|kernel| gpu.prepare(kernel, tuning)).collect();
    gpu.replaying(launches[0].to_string(), times * kernels.len() as u64, || {
        (0..times).for_each(|_| gpu.enqueue(&launches))
    })
}

/// Whether a GEMM has enough work to fill the GPU with the largest tiles.
#[derive(Clone, Copy, PartialEq)]
enum GemmSize {
    Small,
    Large,
}

/// Adds the other tilings, if `WARPWEAVE_SWEEP` asks for them.
fn sweep<'a>(
    gpu: &'a BenchGpu,
    implementations: &mut Vec<Implementation<'a>>,
    kernels: &[Kernel<Mat>],
    times: u64,
    size: GemmSize,
    base: Tuning,
) {
    let mut tunings = Vec::new();
    let multicasts = [Multicast::B, Multicast::A, Multicast::None].map(Some);
    if size == GemmSize::Large {
        tunings.extend(multicasts.map(|multicast| Tuning { multicast, ..base }));
        tunings.extend([1, 4, 8, 16].map(|band| Tuning { band: Some(band), ..base }));
        tunings.extend([1, 2].map(|k_splits| Tuning { k_splits: Some(k_splits), ..base }));
    } else {
        for (width, k_splits) in [256, 128, 64, 32]
            .into_iter()
            .flat_map(|width| [1, 2, 4, 8].map(|k_splits| (Some(width), Some(k_splits))))
        {
            tunings.extend(multicasts[1..].iter().map(|&multicast| Tuning {
                width,
                k_splits,
                multicast,
                ..base
            }));
        }
    }
    for tuning in tunings.into_iter().filter(|_| std::env::var_os("WARPWEAVE_SWEEP").is_some()) {
        let name = gpu.prepare(&kernels[0], tuning)[0].to_string();
        if implementations.iter().all(|(other, _)| *other != name) {
            implementations.push(ours(gpu, kernels, times, tuning));
        }
    }
}

fn plain(
    gpu: &BenchGpu,
    layout: Layout,
    dtype: DType,
    size @ [m, n, k]: [u64; 3],
    copies: u64,
    tuning: Tuning,
) -> Comparison<'_> {
    gpu.clear();
    let [a_shape, b_shape] = operand_shapes(layout, size);
    let a = gpu.random(dtype, a_shape);
    let out = gpu.random(dtype, [m, n]);
    let theirs = gpu.random(dtype, [m, n]);
    let weights: Vec<Mat> = (0..copies).map(|_| gpu.random(dtype, b_shape)).collect();
    let kernels: Vec<_> =
        weights.iter().map(|&b| Kernel::Gemm(Gemm::new(layout, a, b, Epilogue::store(out)))).collect();
    let gemm_size = if m * n * k > 1 << 34 { GemmSize::Large } else { GemmSize::Small };
    let times = if gemm_size == GemmSize::Large { 4 } else { 48 / copies };
    // SAFETY: the matrices fit each other, and are in the benchmark's memory pool.
    let cublas = || {
        (0..times)
            .flat_map(|_| &weights)
            .for_each(|b| unsafe { gpu.cublas.gemm(layout, &a, b, &theirs) }.unwrap())
    };
    let mut implementations =
        vec![ours(gpu, &kernels, times, tuning), gpu.replaying("cuBLAS", times * copies, cublas)];

    let rows = sampled_rows(m);
    let expected = reference(gpu, layout, [a, weights[weights.len() - 1]], &rows);
    let [our_error, their_error] =
        [("ours", out), ("cuBLAS", theirs)].map(|(who, out)| check(gpu, who, out, &rows, &expected, k));
    let errors = if dtype == F32 {
        format!("; error {our_error:.1e}, {:.2} of cuBLAS's", our_error / their_error)
    } else {
        String::new()
    };
    sweep(gpu, &mut implementations, &kernels, times, gemm_size, tuning);
    Comparison {
        note: format!("{}{errors}", implementations[0].0),
        implementations,
        work: (2 * m * n * k) as f64,
    }
}

/// A GEMM of bf16 operands, whose result is f32 if it is a weight's gradient. It is checked against cuBLAS's result,
/// since float64 on the host would take far longer than the timing does.
fn as_in_training(gpu: &BenchGpu, layout: Layout, size @ [m, n, k]: [u64; 3]) -> Comparison<'_> {
    gpu.clear();
    let [a, b] = operand_shapes(layout, size).map(|shape| gpu.random(Bf16, shape));
    let out_type = if layout == Layout::WeightGradient { F32 } else { Bf16 };
    let out = gpu.random(out_type, [m, n]);
    let theirs = gpu.random(out_type, [m, n]);
    let kernels = [Kernel::Gemm(Gemm::new(layout, a, b, Epilogue::store(out)))];
    // A graph of this many runs takes about a millisecond, unless one run is longer.
    let times = ((1 << 38) / (m * n * k)).clamp(1, 48);
    // SAFETY: the matrices fit each other, and are in the benchmark's memory pool.
    let cublas = || (0..times).for_each(|_| unsafe { gpu.cublas.gemm(layout, &a, &b, &theirs) }.unwrap());
    let mut implementations =
        vec![ours(gpu, &kernels, times, Tuning::default()), gpu.replaying("cuBLAS", times, cublas)];

    let rows: Vec<u64> = sampled_rows(m).into_iter().step_by(3).collect();
    // Each side rounds a bf16 result, and cuBLAS may round its partial sums too.
    let (relative, absolute) = if out_type == Bf16 { (1.0 / 64.0, 2e-2) } else { (1e-3, 1e-3) };
    let tolerance = absolute * (k as f64).sqrt();
    assert_close("ours against cuBLAS", &gpu.rows(out, &rows), &gpu.rows(theirs, &rows), relative, tolerance);
    let gemm_size = if m * n * k > 1 << 34 { GemmSize::Large } else { GemmSize::Small };
    sweep(gpu, &mut implementations, &kernels, times, gemm_size, Tuning::default());
    Comparison { note: implementations[0].0.clone(), implementations, work: (2 * m * n * k) as f64 }
}

/// Whether the epilogue also stores GELU's input, which the backward pass needs.
#[derive(Clone, Copy, PartialEq)]
enum GeluInput {
    Dropped,
    Stored,
}

fn linear_gelu(gpu: &BenchGpu, [m, n, k]: [u64; 3], input: GeluInput) -> Comparison<'_> {
    gpu.clear();
    let [x, w, out, kept] = [[m, k], [n, k], [m, n], [m, n]].map(|shape| gpu.random(Bf16, shape));
    let epilogue = Epilogue {
        second: (input == GeluInput::Stored).then_some(kept),
        ..Epilogue::new(Function::Gelu, out, &[])
    };
    let kernel = Kernel::Gemm(Gemm::new(Layout::Forward, x, w, epilogue));
    let mut implementations = vec![ours(gpu, std::slice::from_ref(&kernel), 4, Tuning::default())];
    let rows = sampled_rows(m);
    check(
        gpu,
        "ours",
        out,
        &rows,
        &reference(gpu, Layout::Forward, [x, w], &rows).into_iter().map(gelu).collect::<Vec<_>>(),
        k,
    );
    implementations
        .extend(gpu.pytorch("cuBLAS, then PyTorch's GELU", &format!("linear_gelu bf16 {m} {n} {k}")));
    // SAFETY: the matrices fit each other, and are in the benchmark's memory pool.
    let alone = || (0..4).for_each(|_| unsafe { gpu.cublas.gemm(Layout::Forward, &x, &w, &out) }.unwrap());
    implementations.push(gpu.replaying("cuBLAS with no GELU", 4, alone));
    sweep(gpu, &mut implementations, &[kernel], 4, GemmSize::Large, Tuning::default());
    Comparison { note: implementations[0].0.clone(), implementations, work: (2 * m * n * k) as f64 }
}

/// Experts of 4096 inputs and 2752 outputs. Our rows are padded as `pack` leaves them; the baselines' rows are not.
fn grouped<'a>(gpu: &'a BenchGpu, layout: Layout, counts: &[u32]) -> Comparison<'a> {
    let outputs = 2752;
    let inputs = 4096;
    let experts = counts.len() as u64;
    gpu.clear();
    let mut index = Vec::new();
    let mut starts = Vec::new();
    for &count in counts {
        starts.push(index.len() as u64);
        index.extend((index.len() as u32..).take(count as usize));
        index.resize(index.len().next_multiple_of(64), u32::MAX);
    }
    let capacity = index.len() as u64;
    let index = gpu.indices([capacity, 1], &index);
    let [x, dy] = [inputs, outputs].map(|cols| {
        let input = gpu.random(Bf16, [capacity, cols]);
        let out = gpu.random(Bf16, [capacity, cols]);
        gpu.run(&Kernel::Pack(Pack { input, index, limit: None, out }));
        out
    });
    let w = gpu.random(Bf16, [experts * outputs, inputs]);
    let operands = |x, dy, w| match layout {
        Layout::Forward => [x, w, dy],
        Layout::InputGradient => [dy, w, x],
        Layout::WeightGradient => [dy, x, w],
    };
    let of_expert = |e: usize| {
        let rows = |mat: Mat| mat.slice_rows(starts[e], counts[e].into());
        operands(rows(x), rows(dy), w.slice_rows(e as u64 * outputs, outputs))
    };
    let [a, b, out] = operands(x, dy, w);
    let listed = Some(gpu.indices([1, experts], counts));
    let kernels = [Kernel::Gemm(Gemm { counts: listed, ..Gemm::new(layout, a, b, Epilogue::store(out)) })];
    let mut implementations = vec![ours(gpu, &kernels, 4, Tuning::default())];
    let each: Vec<_> = (0..counts.len()).map(of_expert).filter(|[.., out]| !out.is_empty()).collect();
    for &[a, b, out] in &each {
        let rows = [0, out.rows / 2, out.rows - 1];
        check(gpu, "ours", out, &rows, &reference(gpu, layout, [a, b], &rows), inputs);
    }

    // SAFETY: the matrices fit each other, and are in the benchmark's memory pool.
    let looped = || {
        (0..4)
            .flat_map(|_| &each)
            .for_each(|[a, b, out]| unsafe { gpu.cublas.gemm(layout, a, b, out) }.unwrap())
    };
    implementations.push(gpu.replaying("a cuBLAS loop", 4, looped));
    let listed: Vec<String> = counts.iter().map(u32::to_string).collect();
    let request =
        format!("grouped/{} bf16 {outputs} {inputs} {}", of_layer(layout, [0; 3]).0, listed.join(" "));
    implementations.extend(gpu.pytorch("PyTorch's grouped GEMM", &request));
    sweep(gpu, &mut implementations, &kernels, 4, GemmSize::Large, Tuning::default());
    let work = 2.0 * f64::from(counts.iter().sum::<u32>()) * (outputs * inputs) as f64;
    Comparison { note: format!("{}; rows {}", implementations[0].0, listed.join(" ")), implementations, work }
}
