//! GEMMs against cuBLAS.

use crate::support::float64::{LAYOUTS, assert_close, gelu, gemm, operand_shapes, relative_error};
use crate::support::gpu::{Track, sampled_rows};
use crate::support::race::{Entrant, Heat, Races};
use gpu_kernels::gemm::wgmma::Multicast;
use warpweave::cuda::launcher::Tuning;
use warpweave::program::DType::{self, Bf16, F32};
use warpweave::program::kernels::Pack;
use warpweave::program::{Epilogue, Function, Gemm, Kernel, Layout, Mat};

/// Rows, outputs and inputs of the layers in xformers' sequence-parallel benchmark at 8 ranks. The weights that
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

/// Those of the presets' layers on one rank.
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
fn of_layer(layout: Layout, [rows, outputs, inputs]: [u64; 3]) -> (&'static str, [u64; 3]) {
    match layout {
        Layout::Forward => ("forward", [rows, outputs, inputs]),
        Layout::InputGradient => ("dgrad", [rows, inputs, outputs]),
        Layout::WeightGradient => ("wgrad", [outputs, inputs, rows]),
    }
}

pub fn race_all(races: &mut Races, track: &Track) {
    let mut layers = |group: &str, dtype, layers: &[[u64; 3]], layouts: &[Layout], copies: u64, tuning| {
        for (&layer, &layout) in
            layers.iter().flat_map(|layer| layouts.iter().map(move |layout| (layer, layout)))
        {
            let (name, size @ [m, n, k]) = of_layer(layout, layer);
            races.race(group, &format!("{name} {m}x{n}x{k}"), || {
                plain(track, layout, dtype, size, copies, tuning)
            });
        }
    };
    let auto = Tuning::default();
    let forward = &LAYOUTS[..1];
    layers("bf16", Bf16, &[&[[4096; 3], [8192; 3]], &LLAMA[..]].concat(), &LAYOUTS, 1, auto);
    // Twelve weights in turn are many times the size of L2.
    let few: Vec<_> =
        [4096, 8192].into_iter().flat_map(|side| [1, 8, 32, 128].map(|rows| [rows, side, side])).collect();
    layers("bf16 few rows", Bf16, &few, forward, 12, auto);
    layers("bf16 mma.sync forced", Bf16, &[[4096; 3]], &LAYOUTS, 1, Tuning { force_mma: true, ..auto });
    layers("f32", F32, &[[4096; 3]], &LAYOUTS, 1, auto);
    layers("f32 presets", F32, &PRESETS, &LAYOUTS, 1, auto);

    for (case, keep) in [("8192x16384x4096", false), ("8192x16384x4096 keeping the argument", true)] {
        races.race("linear + GELU", case, || linear_gelu(track, [8192, 16384, 4096], keep));
    }
    for (spread, counts) in [("balanced", [2048; 8]), ("skewed", [7168, 3608, 2304, 1496, 1000, 560, 248, 0])]
    {
        for layout in LAYOUTS {
            let name = of_layer(layout, [0; 3]).0;
            races.race("grouped", &format!("{name} {spread}"), || grouped(track, layout, &counts));
        }
    }
}

/// Sampled rows of a GEMM in float64.
fn reference(track: &Track, layout: Layout, [a, b]: [Mat; 2], rows: &[u64]) -> Vec<f64> {
    track.fetch(a, |a| track.fetch(b, |b| gemm(layout, a, b, rows)))
}

/// Checks those rows element by element, and returns their relative error.
fn check(track: &Track, who: &str, out: Mat, rows: &[u64], expected: &[f64], k: u64) -> f64 {
    let actual = track.rows(out, rows);
    // cuBLAS may round partial sums to bf16, so it gets more room.
    let room = if who == "cuBLAS" && out.dtype == Bf16 { 2e-2 } else { 2e-4 };
    let (relative, absolute) = if out.dtype == Bf16 { (1.0 / 128.0, room) } else { (0.0, 2e-5) };
    assert_close(who, &actual, expected, relative, absolute * (k as f64).sqrt());
    relative_error(&actual, expected)
}

/// Races each kernel in turn, `times` over.
fn ours<'a>(track: &'a Track, kernels: &[Kernel<Mat>], times: u64, tuning: Tuning) -> Entrant<'a> {
    let launches: Vec<_> = kernels.iter().flat_map(|kernel| track.prepare(kernel, tuning)).collect();
    track.replaying(launches[0].to_string(), times * kernels.len() as u64, || {
        (0..times).for_each(|_| track.enqueue(&launches))
    })
}

/// Adds the other tilings, if they are asked for.
fn sweep<'a>(
    track: &'a Track,
    entrants: &mut Vec<Entrant<'a>>,
    kernels: &[Kernel<Mat>],
    times: u64,
    large: bool,
    base: Tuning,
) {
    let mut tunings = Vec::new();
    let multicasts = [Multicast::B, Multicast::A, Multicast::None].map(Some);
    if large {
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
        let name = track.prepare(&kernels[0], tuning)[0].to_string();
        if entrants.iter().all(|(other, _)| *other != name) {
            entrants.push(ours(track, kernels, times, tuning));
        }
    }
}

fn plain(
    track: &Track,
    layout: Layout,
    dtype: DType,
    size @ [m, n, k]: [u64; 3],
    copies: u64,
    tuning: Tuning,
) -> Heat<'_> {
    track.clear();
    let [a_shape, b_shape] = operand_shapes(layout, size);
    let a = track.random(dtype, a_shape);
    let out = track.random(dtype, [m, n]);
    let theirs = track.random(dtype, [m, n]);
    let weights: Vec<Mat> = (0..copies).map(|_| track.random(dtype, b_shape)).collect();
    let kernels: Vec<_> =
        weights.iter().map(|&b| Kernel::Gemm(Gemm::new(layout, a, b, Epilogue::store(out)))).collect();
    let large = m * n * k > 1 << 34;
    let times = if large { 4 } else { 48 / copies };
    // SAFETY: the matrices fit each other, and are in the track's pool.
    let cublas = || {
        (0..times)
            .flat_map(|_| &weights)
            .for_each(|b| unsafe { track.cublas.gemm(layout, &a, b, &theirs) }.unwrap())
    };
    let mut entrants =
        vec![ours(track, &kernels, times, tuning), track.replaying("cuBLAS", times * copies, cublas)];

    let rows = sampled_rows(m);
    let expected = reference(track, layout, [a, weights[weights.len() - 1]], &rows);
    let [our_error, their_error] =
        [("ours", out), ("cuBLAS", theirs)].map(|(who, out)| check(track, who, out, &rows, &expected, k));
    let errors = if dtype == F32 {
        format!("; error {our_error:.1e}, {:.2} of cuBLAS's", our_error / their_error)
    } else {
        String::new()
    };
    sweep(track, &mut entrants, &kernels, times, large, tuning);
    Heat { note: format!("{}{errors}", entrants[0].0), entrants, work: (2 * m * n * k) as f64 }
}

fn linear_gelu(track: &Track, [m, n, k]: [u64; 3], keep: bool) -> Heat<'_> {
    track.clear();
    let [x, w, out, kept] = [[m, k], [n, k], [m, n], [m, n]].map(|shape| track.random(Bf16, shape));
    let epilogue = Epilogue { second: keep.then_some(kept), ..Epilogue::new(Function::Gelu, out, &[]) };
    let kernel = Kernel::Gemm(Gemm::new(Layout::Forward, x, w, epilogue));
    let mut entrants = vec![ours(track, std::slice::from_ref(&kernel), 4, Tuning::default())];
    let rows = sampled_rows(m);
    check(
        track,
        "ours",
        out,
        &rows,
        &reference(track, Layout::Forward, [x, w], &rows).into_iter().map(gelu).collect::<Vec<_>>(),
        k,
    );
    entrants.extend(track.pytorch("cuBLAS, then PyTorch's GELU", &format!("linear_gelu bf16 {m} {n} {k}")));
    // SAFETY: the matrices fit each other, and are in the track's pool.
    let alone = || (0..4).for_each(|_| unsafe { track.cublas.gemm(Layout::Forward, &x, &w, &out) }.unwrap());
    entrants.push(track.replaying("cuBLAS with no GELU", 4, alone));
    sweep(track, &mut entrants, &[kernel], 4, true, Tuning::default());
    Heat { note: entrants[0].0.clone(), entrants, work: (2 * m * n * k) as f64 }
}

/// Experts of 4096 inputs and 2752 outputs. Our rows are padded as `pack` leaves them; the peers' are not.
fn grouped<'a>(track: &'a Track, layout: Layout, counts: &[u32]) -> Heat<'a> {
    let outputs = 2752;
    let inputs = 4096;
    let experts = counts.len() as u64;
    track.clear();
    let mut index = Vec::new();
    let mut starts = Vec::new();
    for &count in counts {
        starts.push(index.len() as u64);
        index.extend((index.len() as u32..).take(count as usize));
        index.resize(index.len().next_multiple_of(64), u32::MAX);
    }
    let capacity = index.len() as u64;
    let index = track.indices([capacity, 1], &index);
    let [x, dy] = [inputs, outputs].map(|cols| {
        let input = track.random(Bf16, [capacity, cols]);
        let out = track.random(Bf16, [capacity, cols]);
        track.run(&Kernel::Pack(Pack { input, index, limit: None, out }));
        out
    });
    let w = track.random(Bf16, [experts * outputs, inputs]);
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
    let listed = Some(track.indices([1, experts], counts));
    let kernels = [Kernel::Gemm(Gemm { counts: listed, ..Gemm::new(layout, a, b, Epilogue::store(out)) })];
    let mut entrants = vec![ours(track, &kernels, 4, Tuning::default())];
    let each: Vec<_> = (0..counts.len()).map(of_expert).filter(|[.., out]| !out.is_empty()).collect();
    for &[a, b, out] in &each {
        let rows = [0, out.rows / 2, out.rows - 1];
        check(track, "ours", out, &rows, &reference(track, layout, [a, b], &rows), inputs);
    }

    // SAFETY: the matrices fit each other, and are in the track's pool.
    let looped = || {
        (0..4)
            .flat_map(|_| &each)
            .for_each(|[a, b, out]| unsafe { track.cublas.gemm(layout, a, b, out) }.unwrap())
    };
    entrants.push(track.replaying("a cuBLAS loop", 4, looped));
    let listed: Vec<String> = counts.iter().map(u32::to_string).collect();
    let request =
        format!("grouped/{} bf16 {outputs} {inputs} {}", of_layer(layout, [0; 3]).0, listed.join(" "));
    entrants.extend(track.pytorch("PyTorch's grouped GEMM", &request));
    sweep(track, &mut entrants, &kernels, 4, true, Tuning::default());
    let work = 2.0 * f64::from(counts.iter().sum::<u32>()) * (outputs * inputs) as f64;
    Heat { note: format!("{}; rows {}", entrants[0].0, listed.join(" ")), entrants, work }
}
