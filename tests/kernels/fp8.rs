//! Rounding to FP8, and its GEMM. Small integers and scales that are powers of two make a whole GEMM exact.

use crate::api::{TestResult, view, view_mut};
use crate::float64::assert_close;
use crate::rig::{FUNCTIONS, Rig, assert_rounded};
use gpu_kernels::gemm::wgmma::Multicast;
use warpweave::cuda::launcher::Tuning;
use warpweave::cudarc::driver::CudaContext;
use warpweave::program::kernels::{Quantize, Quantized, QuantizingGemm};
use warpweave::program::{DType, Epilogue, Function, Gemm, Kernel, Mat, View};
use warpweave::{ErrorKind, Fp8Scaling, Kernels, Output, bf16};

on_both!(
    every_form_of_copy_has_the_nearest_values,
    every_bf16_rounds_to_the_nearest_even,
    zeros_and_tiny_blocks_stay_finite_and_an_overflow_does_not,
    gemms_are_exact_in_every_variant_and_form_of_scales,
    epilogues_and_parts_take_their_own_scales,
    rounding_in_the_epilogue_has_the_bits_of_a_separate_kernel,
    long_sums_keep_their_accuracy,
);

/// A matrix of NaN, with more NaN after each of its aligned rows and below the last.
fn padded(rig: &mut Rig, dtype: DType, [rows, cols]: [u64; 2]) -> View {
    rig.blank(dtype, [rows + 1, cols.next_multiple_of(16) + 16]).rows(0, rows).cols(0, cols)
}

/// An FP8 matrix of NaN, each of whose scales serves `height` rows and `width` columns.
fn blank(rig: &mut Rig, [rows, cols]: [u64; 2], [height, width]: [u64; 2]) -> Quantized<View> {
    let scales = padded(rig, DType::F32, [rows.div_ceil(height), cols.div_ceil(width)]);
    Quantized { values: padded(rig, DType::Fp8, [rows, cols]), scales }
}

// The rows and columns that share one scale.
const ROWS: [u64; 2] = [1, 128];
const BLOCKS: [u64; 2] = [128, 128];
const WHOLE_ROWS: [u64; 2] = [1, u64::MAX];
const WHOLE: [u64; 2] = [u64::MAX; 2];

/// The elements that an FP8 matrix stands for.
fn elements(rig: &Rig, Quantized { values, scales }: Quantized<View>, [height, width]: [u64; 2]) -> Vec<f64> {
    let cols = values.mat.cols;
    let all_scales = rig.read(scales);
    let scale = |at: u64| all_scales[(at / cols / height * scales.mat.cols + at % cols / width) as usize];
    (0..).zip(rig.read(values)).map(|(at, value)| value * scale(at)).collect()
}

/// E4M3 has four significant bits, and no steps finer than 2^-9.
fn nearest_e4m3(value: f64) -> f64 {
    let step = 2f64.powf(value.abs().log2().floor().max(-6.0) - 3.0);
    (value / step).round_ties_even() * step
}

/// What a matrix becomes when each block gets the least power of two that brings it within 448.
fn rounded(matrix: &[f64], cols: u64, [height, width]: [u64; 2]) -> Vec<f64> {
    let block = |at: u64| (at / cols / height * cols + at % cols / width) as usize;
    let mut largest = vec![0f64; matrix.len()];
    (0..).zip(matrix).for_each(|(at, value)| largest[block(at)] = largest[block(at)].max(value.abs()));
    let scale = |at| 2f64.powf((largest[block(at)] / 448.0).log2().ceil().max(-126.0));
    (0..).zip(matrix).map(|(at, value)| nearest_e4m3(value / scale(at)) * scale(at)).collect()
}

/// The transpose, with zeros up to a multiple of 8 columns.
fn transpose(matrix: &[f64], cols: u64) -> Vec<f64> {
    let cols = cols as usize;
    let height = (matrix.len() / cols).next_multiple_of(8);
    (0..cols * height).map(|at| *matrix.get(at % height * cols + at / height).unwrap_or(&0.0)).collect()
}

fn every_form_of_copy_has_the_nearest_values(rig: &mut Rig) {
    for shape @ [rows, cols] in [[1, 8], [128, 128], [200, 136], [37, 576], [389, 24], [0, 8]] {
        rig.clear();
        // Magnitudes differ so much that each block has another scale, and some elements are subnormal under it.
        let values = Vec::from_iter((0..rows * cols).map(|at| {
            let exponent = rig.below(24) + (at / cols % 7 + at % cols / 128 + at / cols / 128) as u32;
            (rig.below(511) as f32 - 255.0) * 2f32.powi(exponent as i32 - 30)
        }));
        let input = padded(rig, DType::Bf16, shape);
        rig.set(input, &values);
        let exact = rig.read(input);
        let flipped = [cols, rows.next_multiple_of(8)];
        let check_transposed = |rig: &Rig, copy, source: &[f64]| {
            let expected = rounded(&transpose(source, cols), flipped[1], BLOCKS);
            assert_close(&format!("{shape:?} transposed"), &elements(rig, copy, BLOCKS), &expected, 0.0, 0.0);
        };
        for (scale_block, transposes) in
            [(Some(ROWS), true), (Some(ROWS), false), (Some(BLOCKS), true), (None, true)]
        {
            let out = scale_block.map(|scale_block| blank(rig, shape, scale_block));
            let transposed = transposes.then(|| blank(rig, flipped, BLOCKS));
            rig.run(Quantize { input, input_scales: None, out, transposed }.into());
            transposed.into_iter().for_each(|copy| check_transposed(rig, copy, &exact));
            let Some((out, scale_block)) = out.zip(scale_block) else { continue };
            let expected = rounded(&exact, cols, scale_block);
            assert_close(
                &format!("{shape:?} by {scale_block:?}"),
                &elements(rig, out, scale_block),
                &expected,
                0.0,
                0.0,
            );
            if !transposes {
                let copy = blank(rig, flipped, BLOCKS);
                let input_scales = Some(out.scales);
                rig.run(
                    Quantize { input: out.values, input_scales, out: None, transposed: Some(copy) }.into(),
                );
                check_transposed(rig, copy, &expected);
            }
        }
    }
}

/// Rounds rows of 8 elements, each under a scale of its own.
fn quantize_rows(rig: &mut Rig, rows: &[[f32; 8]]) -> Quantized<View> {
    let shape = [rows.len() as u64, 8];
    let input = rig.given(DType::Bf16, shape, rows.as_flattened());
    let out = blank(rig, shape, ROWS);
    rig.run(Quantize { input, input_scales: None, out: Some(out), transposed: None }.into());
    out
}

fn every_bf16_rounds_to_the_nearest_even(rig: &mut Rig) {
    let values = Vec::from_iter(
        (0..=u16::MAX).map(|bits| bf16::from_bits(bits).to_f32()).filter(|x| x.abs() <= 448.0),
    );
    let rows = Vec::from_iter(values.iter().map(|&value| [value, 448.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]));
    let out = quantize_rows(rig, &rows);
    let expected = Vec::from_iter(values.iter().map(|&value| nearest_e4m3(value.into())));
    assert_close("values", &rig.read(out.values.cols(0, 1)), &expected, 0.0, 0.0);
    assert!(rig.read(out.scales).iter().all(|&scale| scale == 1.0));
}

fn zeros_and_tiny_blocks_stay_finite_and_an_overflow_does_not(rig: &mut Rig) {
    let out = quantize_rows(
        rig,
        &[0.0, 1e-38, 3e38, f32::INFINITY, f32::NAN].map(|first| [first, 0., 0., 0., 0., 0., 0., 0.]),
    );
    let all = elements(rig, out, ROWS);
    let (finite, overflowed) = all.split_at(3 * 8);
    for (row, first) in finite.chunks(8).zip([0.0, 1e-38, 3e38]) {
        assert_close("finite rows", row, &[first, 0., 0., 0., 0., 0., 0., 0.], 1.0 / 16.0, 0.0);
    }
    assert!(overflowed.iter().all(|element| element.is_nan()));
}

/// An FP8 matrix, and the elements that it stands for.
struct Operand {
    matrix: Quantized<View>,
    elements: Vec<f64>,
}

impl Operand {
    fn new(rig: &mut Rig, shape: [u64; 2], scale_block: [u64; 2], value: impl Fn(&mut Rig) -> f32) -> Self {
        let matrix = blank(rig, shape, scale_block);
        let values = Vec::from_iter((0..shape[0] * shape[1]).map(|_| value(rig)));
        let Mat { rows, cols, .. } = matrix.scales.mat;
        let scales = Vec::from_iter((0..rows * cols).map(|_| 0.5f32.powi(2 + rig.below(4) as i32)));
        rig.set(matrix.values, &values);
        rig.set(matrix.scales, &scales);
        Self { matrix, elements: elements(rig, matrix, scale_block) }
    }

    fn integers(rig: &mut Rig, shape: [u64; 2], scale_block: [u64; 2]) -> Self {
        Self::new(rig, shape, scale_block, |rig| rig.below(7) as f32 - 3.0)
    }

    fn times_transposed(&self, b: &Self) -> Vec<f64> {
        let k = self.matrix.values.mat.cols as usize;
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum();
        self.elements.chunks(k).flat_map(|a| b.elements.chunks(k).map(move |b| dot(a, b))).collect()
    }
}

/// Every way that the GPU can tile an FP8 GEMM, whole and split.
fn tunings(rig: &Rig) -> Vec<Tuning> {
    let mut all = vec![Tuning::default()];
    for k_splits in (1..=3).filter(|_| rig.device.is_some()) {
        for width in [128, 256] {
            all.extend([Multicast::None, Multicast::B, Multicast::A].map(|multicast| Tuning {
                width: Some(width),
                height: Some([128, 128, 64][(multicast as usize + k_splits as usize) % 3]),
                multicast: Some(multicast),
                k_splits: Some(k_splits),
                piece_interval_mask: Some([0, 1, 3][multicast as usize]),
                ..Tuning::default()
            }));
        }
    }
    all
}

fn gemms_are_exact_in_every_variant_and_form_of_scales(rig: &mut Rig) {
    let cases = [
        ([1, 8, 8], ROWS, BLOCKS),
        ([65, 200, 136], ROWS, BLOCKS),
        ([300, 264, 1416], ROWS, BLOCKS),
        // The kernel loads the scales for 16 K-steps at a time, and this K needs three such loads.
        ([136, 264, 4232], ROWS, BLOCKS),
        ([264, 136, 584], BLOCKS, BLOCKS),
        ([140, 136, 272], WHOLE_ROWS, WHOLE),
        ([140, 136, 272], WHOLE, BLOCKS),
    ];
    // With two multiprocessors, each block has several tiles.
    for (tuning, budget) in tunings(rig).into_iter().zip([u32::MAX, 2].into_iter().cycle()) {
        rig.tune(tuning);
        rig.budget = budget;
        for ([m, n, k], of_a, of_b) in cases {
            rig.clear();
            let a = Operand::integers(rig, [m, k], of_a);
            let b = Operand::integers(rig, [n, k], of_b);
            let exact = a.times_transposed(&b);
            let stored = padded(rig, DType::Bf16, [m, n]);
            let added = rig.integers(DType::F32, [m, n]);
            let before = rig.read(added);
            for epilogue in [Epilogue::store(stored), Epilogue::accumulate(added)] {
                rig.run(Gemm::in_fp8(a.matrix, vec![(b.matrix, epilogue)]).into());
            }
            assert_rounded(rig, added, exact.iter().zip(before).map(|(sum, before)| sum + before));
            assert_rounded(rig, stored, exact);
        }
    }
}

fn epilogues_and_parts_take_their_own_scales(rig: &mut Rig) {
    for tuning in tunings(rig) {
        rig.tune(tuning);
        rig.clear();
        let a = Operand::integers(rig, [150, 392], ROWS);
        let widths = [200, 8, 328, 64, 72, 136];
        let parts = Vec::from_iter(FUNCTIONS.into_iter().zip(widths).map(|(function, n)| {
            (Operand::integers(rig, [n, 392], BLOCKS), rig.full_epilogue(function, DType::Bf16, [150, n]))
        }));
        let [gate, up] = [(); 2].map(|()| Operand::integers(rig, [328, 392], BLOCKS));
        let [kept, gated] = [(); 2].map(|()| rig.blank(DType::Bf16, [150, 328]));
        let swiglu = [(gate, Epilogue::store(kept)), (up, Epilogue::new(Function::SwiGlu, gated, &[kept]))];
        for parts in [&parts[..4], &parts[4..5], &parts[5..], &swiglu] {
            let weights = parts.iter().map(|(b, epilogue)| (b.matrix, epilogue.clone())).collect();
            rig.run(Gemm::in_fp8(a.matrix, weights).into());
            parts.iter().for_each(|(b, epilogue)| rig.check_epilogue(epilogue, &a.times_transposed(b)));
        }
    }
}

/// A SwiGLU GEMM with new outputs, its result, and the other matrices that it writes.
fn swiglu(
    rig: &mut Rig,
    a: &Operand,
    [gate, up]: &[Operand; 2],
    keeps_up: bool,
) -> (Gemm<View>, View, Vec<View>) {
    let shape = [a, gate].map(|operand| operand.matrix.values.mat.rows);
    let [kept_gate, kept_up, result] = [(); 3].map(|()| padded(rig, DType::Bf16, shape));
    let second = keeps_up.then_some(kept_up);
    let gated = Epilogue { second, ..Epilogue::new(Function::SwiGlu, result, &[kept_gate]) };
    let parts = vec![(gate.matrix, Epilogue::store(kept_gate)), (up.matrix, gated)];
    (Gemm::in_fp8(a.matrix, parts), result, vec![kept_gate, kept_up])
}

/// A GEMM whose epilogue is SwiGLU's backward, its result, and an empty list, since it writes no other matrix.
fn swiglu_backward(
    rig: &mut Rig,
    a: &Operand,
    b: &Operand,
    inputs: [View; 2],
) -> (Gemm<View>, View, Vec<View>) {
    let Mat { rows, cols, .. } = inputs[0].mat;
    let both = padded(rig, DType::Bf16, [rows, 2 * cols]);
    let epilogue = Epilogue {
        second: Some(both.cols(cols, cols)),
        ..Epilogue::new(Function::SwiGluBackward, both.cols(0, cols), &inputs)
    };
    (Gemm::in_fp8(a.matrix, vec![(b.matrix, epilogue)]), both, Vec::new())
}

/// Runs a GEMM and rounds its result, as one kernel and as two. Both ways must write the same bits.
fn assert_same_in_one_kernel(
    rig: &mut Rig,
    transposes: bool,
    gemm: impl Fn(&mut Rig) -> (Gemm<View>, View, Vec<View>),
) {
    let [apart, together] = [false, true].map(|is_one_kernel| {
        let (gemm, input, mut written) = gemm(rig);
        let Mat { rows, cols, .. } = input.mat;
        let out = Some(blank(rig, [rows, cols], ROWS));
        let transposed = transposes.then(|| blank(rig, [cols, rows.next_multiple_of(8)], BLOCKS));
        if is_one_kernel {
            rig.run(QuantizingGemm { gemm, out, transposed }.into());
        } else {
            rig.run(gemm.into());
            rig.run(Quantize { input, input_scales: None, out, transposed }.into());
        }
        written.extend([out, transposed].into_iter().flatten().flat_map(|copy| [copy.values, copy.scales]));
        Vec::from_iter(
            written.into_iter().map(|view| Vec::from_iter(rig.read(view).into_iter().map(f64::to_bits))),
        )
    });
    for (nth, (apart, together)) in apart.iter().zip(&together).enumerate() {
        let differing = apart.iter().zip(together).position(|(apart, together)| apart != together);
        assert_eq!(differing, None, "matrix {nth} of {} elements, {}", apart.len(), rig.context());
    }
}

fn rounding_in_the_epilogue_has_the_bits_of_a_separate_kernel(rig: &mut Rig) {
    let mut multicasts = vec![None];
    multicasts.extend(
        [Multicast::None, Multicast::B, Multicast::A].map(Some).into_iter().filter(|_| rig.device.is_some()),
    );
    // With two multiprocessors, each block has several tiles.
    for (multicast, budget) in multicasts.into_iter().zip([u32::MAX, 2, 2, 2]) {
        rig.tune(Tuning { multicast, ..Tuning::default() });
        rig.budget = budget;
        for (case, [m, n, k]) in
            [[1, 8, 8], [37, 200, 136], [131, 128, 2184], [389, 384, 136], [280, 640, 264]]
                .into_iter()
                .enumerate()
        {
            rig.clear();
            let real = |rig: &mut Rig| (rig.below(225) as f32 - 112.0) / 32.0;
            let a = Operand::new(rig, [m, k], ROWS, real);
            let weights = [(); 2].map(|()| Operand::new(rig, [n, k], BLOCKS, real));
            let inputs = [(); 2].map(|()| rig.reals(DType::Bf16, [m, n], 4.0));
            if m > 256 {
                // One token overflows, which must spoil the same scales both ways.
                rig.set(a.matrix.scales.rows(200, 1).cols(0, 1), &[f32::INFINITY]);
            }
            for transposes in [true, false] {
                assert_same_in_one_kernel(rig, transposes, |rig| {
                    swiglu(rig, &a, &weights, transposes || case == 1)
                });
                if n.is_multiple_of(128) {
                    assert_same_in_one_kernel(rig, transposes, |rig| {
                        swiglu_backward(rig, &a, &weights[0], inputs)
                    });
                }
            }
        }
    }
}

/// Positive terms are the worst for tensor cores, which truncate.
fn long_sums_keep_their_accuracy(rig: &mut Rig) {
    rig.tune(Tuning { k_splits: Some(1), ..Tuning::default() });
    let [a, b] = [ROWS, BLOCKS]
        .map(|scale_block| Operand::new(rig, [16, 1 << 16], scale_block, |rig| rig.below(449) as f32));
    let out = rig.blank(DType::F32, [16, 16]);
    rig.run_repeatedly(Gemm::in_fp8(a.matrix, vec![(b.matrix, Epilogue::store(out))]).into(), 20, &[out]);
    assert_close("sums", &rig.read(out), &a.times_transposed(&b), 1.0 / 512.0, 0.0);
}

#[test]
fn operands_that_the_kernels_cannot_take_are_refused() {
    let rig = &mut Rig::cpu();
    let a = blank(rig, [200, 264], ROWS);
    let b = blank(rig, [136, 264], BLOCKS);
    let out = Epilogue::store(rig.blank(DType::F32, [200, 136]));
    let gemm = |a, b, out: &Epilogue<View>| Kernel::from(Gemm::in_fp8(a, vec![(b, out.clone())]));
    let quantize =
        |input, out| Kernel::from(Quantize { input, input_scales: None, out: Some(out), transposed: None });
    let rounding = |gemm, out| Kernel::from(QuantizingGemm { gemm, out: Some(out), transposed: None });
    let [x, gate, up] = [(200, ROWS), (136, BLOCKS), (136, BLOCKS)]
        .map(|(rows, scale_block)| Operand::integers(rig, [rows, 8], scale_block));
    let kept = [rig.blank(DType::Bf16, [200, 136]); 2];
    let keeps_up = true;
    let cases = [
        (rounding(swiglu_backward(rig, &x, &up, kept).0, a), "cannot round its result"),
        (
            rounding(swiglu(rig, &x, &[gate, up], keeps_up).0, blank(rig, [200, 136], BLOCKS)),
            "scales for each row",
        ),
        (gemm(a, blank(rig, [136, 264], ROWS), &out), "Only the first operand may have scales for each row"),
        (gemm(Quantized { scales: a.scales.cols(0, 2), ..a }, b, &out), "has 200 x 2 scales"),
        (gemm(Quantized { values: a.values.cols(8, 256), ..a }, b, &out), "aligned to 16 bytes"),
        (gemm(a, b, &Epilogue { function: Function::Gelu, ..out.clone() }), "only be stored or added to"),
        (quantize(rig.blank(DType::Bf16, [200, 260]), a), "multiple of 8 elements"),
        (quantize(rig.blank(DType::F32, [200, 264]), a), "is f32, but must be bf16"),
        (quantize(rig.blank(DType::Bf16, [136, 264]), a), "must be 136 x 264"),
    ];
    gemm(a, b, &out).map(|view, _| view.mat).validate().unwrap();
    for (kernel, cause) in cases {
        let message = kernel.map(|view, _| view.mat).validate().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_public_calls_give_a_layers_three_results() -> TestResult {
    let _turn = crate::rig::gpu_turn();
    let stream = CudaContext::new(0)?.new_stream()?;
    let mut kernels = Kernels::new(&stream)?;
    let [tokens, outputs, inputs] = [141, 200, 136];
    let value = |row: usize, col: usize| ((3 * row + col * col) % 7) as f32 - 3.0;
    let copies = |rows: usize, cols: usize, scaling| -> Result<_, Box<dyn std::error::Error>> {
        let values = Vec::from_iter((0..rows * cols).map(|at| bf16::from_f32(value(at / cols, at % cols))));
        let mut plain = kernels.fp8_matrix(rows, cols, scaling)?;
        let mut transposed = kernels.fp8_matrix(cols, rows, Fp8Scaling::Blocks)?;
        kernels.quantize(
            view(&stream.clone_htod(&values)?, rows),
            Some(&mut plain),
            Some(&mut transposed),
        )?;
        Ok([plain, transposed])
    };
    let [x, x_t] = copies(tokens, inputs, Fp8Scaling::Rows)?;
    let [w, w_t] = copies(outputs, inputs, Fp8Scaling::Blocks)?;
    let [dy, _] = copies(tokens, outputs, Fp8Scaling::Rows)?;
    let mut dy_t = kernels.fp8_matrix(outputs, tokens, Fp8Scaling::Blocks)?;
    kernels.transpose_fp8(&dy, &mut dy_t)?;

    let check = |a, b, [m, n, k]: [usize; 3], term: &dyn Fn(usize, usize, usize) -> f32| -> TestResult {
        let mut out = stream.alloc_zeros::<f32>(m * n)?;
        kernels.linear_fp8(a, [(b, Output::from(view_mut(&mut out, m)))])?;
        let expected =
            Vec::from_iter((0..m * n).map(|at| (0..k).map(|k| term(at / n, at % n, k)).sum::<f32>()));
        assert_eq!(stream.clone_dtoh(&out)?, expected);
        Ok(())
    };
    check(&x, &w, [tokens, outputs, inputs], &|m, n, k| value(m, k) * value(n, k))?;
    check(&dy, &w_t, [tokens, inputs, outputs], &|m, n, k| value(m, k) * value(k, n))?;
    check(&dy_t, &x_t, [outputs, inputs, tokens], &|m, n, k| value(k, m) * value(k, n))?;

    kernels.force_mma_sync(true);
    let refusal = kernels.transpose_fp8(&dy, &mut dy_t).unwrap_err();
    assert!(refusal.kind() == ErrorKind::Input && refusal.to_string().contains("needs a Hopper GPU"));
    Ok(())
}
