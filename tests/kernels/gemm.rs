//! GEMMs. Small integers make a whole GEMM exact.

use crate::float64::{LAYOUTS, assert_close, gemm, operand_shapes, relative_error};
use crate::rig::{FLOATS, FUNCTIONS, Placing, Rig};
use gpu_kernels::gemm::wgmma::Multicast;
use gpu_kernels::table::{
    HOPPER_GEMMS, MMA_GEMMS, f32_forward_few_rows, f32_wgrad_short_sums, wgmma_sum_k_splits,
};
use warpweave::cuda::launcher::Tuning;
use warpweave::program::kernels::Pointwise;
use warpweave::program::{DType, Epilogue, Function, Gemm, Kernel, Layout, View};
use warpweave::values::round;

on_both!(
    ragged_shapes_are_exact_in_every_variant,
    every_depth_of_the_pipeline_is_exact,
    unaligned_operands_and_empty_sides_are_exact,
    more_tiles_than_multiprocessors_are_exact,
    epilogues_match_float64_and_the_separate_kernels_bits,
    thin_gemms_are_exact_with_every_epilogue,
    several_weights_share_an_input,
    gate_and_up_share_a_launch,
    groups_may_be_empty_and_ignore_what_follows_them,
    each_groups_gate_lies_above_its_up,
    gradients_accumulate_in_f32,
    f32_gemms_are_f32_accurate,
    repeats_are_bit_identical,
);

/// Every way that the GPU can tile a GEMM of this type, whole and split.
fn tunings(rig: &Rig, dtype: DType) -> Vec<Tuning> {
    let Some(device) = &rig.device else { return vec![Tuning::default()] };
    let mut all = vec![Tuning::default()];
    for k_splits in [Some(1), Some(2), Some(3)] {
        let widths = if dtype == DType::F32 { &[128, 64, 32][..] } else { &[256, 128] };
        all.extend(widths.iter().map(|&width| Tuning {
            force_mma: true,
            width: Some(width),
            k_splits,
            ..Tuning::default()
        }));
        for width in [256, 192, 128, 64]
            .into_iter()
            .filter(|_| dtype == DType::Bf16 && device.partition.gpu.is_hopper())
        {
            let multicasts = [Multicast::None, Multicast::B, Multicast::A].map(Some);
            all.extend(multicasts.map(|multicast| Tuning {
                width: Some(width),
                // Each tile height is tried with each width, multicast and number of K-splits.
                height: multicast.zip(k_splits).map(|(multicast, k_splits)| {
                    [128, 128, 64][(multicast as u32 + k_splits + width / 64) as usize % 3]
                }),
                multicast,
                k_splits,
                band: Some(2),
                // Each interval between the epilogue's stores is tried with each width.
                piece_interval_mask: multicast.map(|multicast| [0, 1, 3][multicast as usize]),
                ..Tuning::default()
            }));
        }
    }
    all
}

/// Runs `case` for each type, tuning and layout.
fn for_each_variant(rig: &mut Rig, layouts: &[Layout], mut case: impl FnMut(&mut Rig, DType, Layout)) {
    for dtype in FLOATS {
        for (tuning, &layout) in
            tunings(rig, dtype).into_iter().flat_map(|t| layouts.iter().map(move |layout| (t, layout)))
        {
            rig.tune(tuning);
            rig.clear();
            case(rig, dtype, layout);
        }
    }
}

fn exact_gemm(rig: &Rig, layout: Layout, a: View, b: View) -> Vec<f64> {
    let rows: Vec<u64> = (0..if layout.a_transposed() { a.mat.cols } else { a.mat.rows }).collect();
    gemm(layout, rig.host(a), rig.host(b), &rows)
}

#[track_caller]
fn assert_exact(rig: &Rig, layout: Layout, a: View, b: View, out: View) {
    let expected: Vec<f64> =
        exact_gemm(rig, layout, a, b).iter().map(|&v| round(out.mat.dtype, v as f32).into()).collect();
    assert_close(
        &format!("{:?} by {:?}, {}", a.mat, b.mat, rig.context()),
        &rig.read(out),
        &expected,
        0.0,
        0.0,
    );
}

#[track_caller]
fn check_exactly(rig: &mut Rig, layout: Layout, [dtype, out_dtype]: [DType; 2], size: [u64; 3]) {
    rig.clear();
    let [a, b] = operand_shapes(layout, size).map(|shape| rig.integers(dtype, shape));
    let out = rig.blank(out_dtype, [size[0], size[1]]);
    rig.run(Kernel::Gemm(Gemm::new(layout, a, b, Epilogue::store(out))));
    assert_exact(rig, layout, a, b, out);
}

fn ragged_shapes_are_exact_in_every_variant(rig: &mut Rig) {
    rig.placing = Placing::Padded;
    for_each_variant(rig, &LAYOUTS, |rig, dtype, layout| {
        for size in [[128, 256, 64], [1, 8, 1], [37, 200, 330], [65, 72, 103], [300, 584, 391]] {
            check_exactly(rig, layout, [dtype, dtype], size);
        }
        check_exactly(rig, layout, [dtype, DType::F32], [131, 328, 200]);
    });
    if let Some(device) = &rig.device {
        let hopper = HOPPER_GEMMS
            .iter()
            .map(|(.., entry)| entry.0.name)
            .chain([wgmma_sum_k_splits.0.name])
            .filter(|_| device.partition.gpu.is_hopper());
        assert_eq!(rig.launched, hopper.chain(MMA_GEMMS.iter().map(|(.., entry)| entry.0.name)).collect());
    }
}

fn every_depth_of_the_pipeline_is_exact(rig: &mut Rig) {
    // With two multiprocessors each block takes several tiles, so a tile starts at every stage of the ring buffer.
    rig.budget = 2;
    let mut case = 0;
    for_each_variant(rig, &[Layout::Forward], |rig, dtype, _| {
        for steps in 1..=17 {
            case += 1;
            check_exactly(rig, LAYOUTS[case % 3], [dtype, dtype], [264, 264, steps * 128 / dtype.bytes()]);
        }
    });
}

fn unaligned_operands_and_empty_sides_are_exact(rig: &mut Rig) {
    for (placing, dtype) in [Placing::Unaligned, Placing::Dense]
        .into_iter()
        .flat_map(|placing| FLOATS.map(|dtype| (placing, dtype)))
    {
        rig.placing = placing;
        // An unaligned matrix of 64 columns has a leading dimension of 65.
        for size in [
            [64, 64, 64],
            [37, 165, 200],
            [165, 200, 1],
            [200, 165, 103],
            [3, 5, 2000],
            [0, 8, 8],
            [8, 0, 8],
            [8, 8, 0],
        ] {
            for (layout, out_dtype) in
                LAYOUTS.into_iter().flat_map(|layout| [(layout, dtype), (layout, DType::F32)])
            {
                check_exactly(rig, layout, [dtype, out_dtype], size);
            }
        }
    }
}

fn more_tiles_than_multiprocessors_are_exact(rig: &mut Rig) {
    for (layout, budget) in LAYOUTS.into_iter().zip([u32::MAX, 78, 15]) {
        rig.budget = budget;
        FLOATS.into_iter().for_each(|dtype| check_exactly(rig, layout, [dtype, dtype], [2312, 2568, 136]));
    }
}

fn epilogues_match_float64_and_the_separate_kernels_bits(rig: &mut Rig) {
    rig.budget = 4;
    let mut case = 0;
    for_each_variant(rig, &[Layout::Forward], |rig, dtype, _| {
        for function in FUNCTIONS {
            case += 1;
            rig.clear();
            rig.placing = if case % 11 == 0 { Placing::Unaligned } else { Placing::Padded };
            let layout = LAYOUTS[case % 5 % 3];
            let shape = [290, 328];
            let [a, b] = operand_shapes(layout, [290, 328, 200]).map(|shape| rig.integers(dtype, shape));
            // Sixteenths keep the sums exact, and small enough for GELU's nonlinear range.
            rig.set(b, &rig.read(b).iter().map(|&value| value as f32 / 16.0).collect::<Vec<_>>());
            let epilogue = rig.epilogue(function, dtype, shape, case % 7 < 4);
            let values = exact_gemm(rig, layout, a, b);
            rig.run(Kernel::Gemm(Gemm::new(layout, a, b, epilogue.clone())));
            rig.check_epilogue(&epilogue, &values);

            let fused = rig.read(epilogue.out);
            let input = rig.given(dtype, shape, &values.iter().map(|&v| v as f32).collect::<Vec<_>>());
            let separate = Epilogue { out: rig.blank(dtype, shape), ..epilogue };
            rig.run(Kernel::Pointwise(Pointwise { input, epilogue: separate.clone() }));
            assert_close(&format!("{function:?} alone"), &rig.read(separate.out), &fused, 0.0, 0.0);
        }
    });
}

fn thin_gemms_are_exact_with_every_epilogue(rig: &mut Rig) {
    rig.placing = Placing::Padded;
    let few_rows = [[1, 4, 4], [5, 204, 332], [8, 64, 2048]].map(|size| (Layout::Forward, size));
    let short_sums = [[4, 4, 1], [36, 204, 11], [64, 256, 16]].map(|size| (Layout::WeightGradient, size));
    for (case, (layout, size)) in few_rows.into_iter().chain(short_sums).enumerate() {
        check_exactly(rig, layout, [DType::F32; 2], size);
        let [a, b] = operand_shapes(layout, size).map(|shape| rig.integers(DType::F32, shape));
        for function in FUNCTIONS {
            let epilogue = rig.epilogue(function, DType::F32, [size[0], size[1]], case % 2 == 0);
            rig.run(Kernel::Gemm(Gemm::new(layout, a, b, epilogue.clone())));
            rig.check_epilogue(&epilogue, &exact_gemm(rig, layout, a, b));
        }
    }
    if rig.device.is_some() {
        assert_eq!(rig.launched, [f32_forward_few_rows.0.name, f32_wgrad_short_sums.0.name].into());
    }
}

fn several_weights_share_an_input(rig: &mut Rig) {
    for_each_variant(rig, &LAYOUTS, |rig, dtype, layout| {
        let a = rig.integers(dtype, operand_shapes(layout, [136, 0, 200])[0]);
        let part = |n| {
            (
                rig.integers(dtype, operand_shapes(layout, [136, n, 200])[1]),
                Epilogue::store(rig.blank(dtype, [136, n])),
            )
        };
        let parts = Vec::from([328, 8, 72, 64, 16].map(part));
        rig.run(Kernel::Gemm(Gemm::with_parts(layout, a, parts.clone())));
        parts.iter().for_each(|(b, epilogue)| assert_exact(rig, layout, a, *b, epilogue.out));
    });
}

fn gate_and_up_share_a_launch(rig: &mut Rig) {
    for_each_variant(rig, &[Layout::Forward], |rig, dtype, layout| {
        let a = rig.integers(dtype, [150, 200]);
        let weights = rig.integers(dtype, [656, 200]);
        let kept = rig.blank(dtype, [150, 656]);
        let [w_gate, w_up] = [0, 328].map(|at| weights.rows(at, 328));
        let [gate, up] = [0, 328].map(|at| kept.cols(at, 328));
        let gated = Epilogue {
            second: Some(up),
            ..Epilogue::new(Function::SwiGlu, rig.blank(dtype, [150, 328]), &[gate])
        };
        rig.run(Kernel::Gemm(Gemm::with_parts(
            layout,
            a,
            vec![(w_gate, Epilogue::store(gate)), (w_up, gated.clone())],
        )));
        assert_exact(rig, layout, a, weights, kept);
        rig.check_epilogue(&gated, &rig.read(up));
    });
}

fn groups_may_be_empty_and_ignore_what_follows_them(rig: &mut Rig) {
    const CAPACITY: u64 = 704;
    let n = 200;
    let k = 136;
    for counts in [&[4u64, 4][..], &[8, 0], &[0, 300, 0, 129, 64]] {
        for_each_variant(rig, &LAYOUTS, |rig, dtype, layout| {
            let groups = counts.len() as u64;
            let start =
                |group: usize| counts[..group].iter().map(|count| count.next_multiple_of(64)).sum::<u64>();
            let rows_of = |view: View, group: usize| view.rows(start(group), start(group + 1) - start(group));
            // Each group's rows, then zeros up to the next group, and NaN after the last.
            let mut routed = |cols: u64| {
                let view = rig.blank(dtype, [CAPACITY, cols]);
                for (group, &count) in counts.iter().enumerate() {
                    let value = |at| if at < count * cols { rig.below(7) as f32 - 3.0 } else { 0.0 };
                    let values: Vec<f32> = (0..count.next_multiple_of(64) * cols).map(value).collect();
                    rig.set(rows_of(view, group), &values);
                }
                view
            };
            let a = routed(k);
            let x = routed(n);
            let [weight_rows, weight_cols] = operand_shapes(layout, [0, n, k])[1];
            let (b, out) = match layout {
                Layout::WeightGradient => (x, rig.blank(DType::F32, [groups * k, n])),
                _ => (
                    rig.integers(dtype, [groups * weight_rows, weight_cols]),
                    rig.blank(dtype, [CAPACITY, n]),
                ),
            };
            let listed = rig.given(
                DType::U32,
                [1, groups],
                &counts.iter().map(|&count| count as f32).collect::<Vec<_>>(),
            );
            rig.run(Kernel::Gemm(Gemm {
                counts: Some(listed),
                ..Gemm::new(layout, a, b, Epilogue::store(out))
            }));

            for (group, index) in (0..counts.len()).zip(0..) {
                if layout == Layout::WeightGradient {
                    assert_exact(rig, layout, rows_of(a, group), rows_of(b, group), out.rows(index * k, k));
                } else {
                    assert_exact(
                        rig,
                        layout,
                        rows_of(a, group),
                        b.rows(index * weight_rows, weight_rows),
                        rows_of(out, group),
                    );
                    let end = start(counts.len());
                    assert!(rig.read(out.rows(end, CAPACITY - end)).iter().all(|value| value.is_nan()));
                }
            }
        });
    }
}

fn each_groups_gate_lies_above_its_up(rig: &mut Rig) {
    let n = 72;
    let k = 136;
    for_each_variant(rig, &[Layout::Forward], |rig, dtype, layout| {
        let a = rig.integers(dtype, [256, k]);
        let weights = rig.integers(dtype, [3 * 2 * n, k]);
        let counts = Some(rig.given(DType::U32, [1, 3], &[192.0, 0.0, 64.0]));
        let [gate, up, y] = [(); 3].map(|()| rig.blank(dtype, [256, n]));
        let gated = Epilogue { second: Some(up), ..Epilogue::new(Function::SwiGlu, y, &[gate]) };
        let parts =
            vec![(weights.rows(0, 5 * n), Epilogue::store(gate)), (weights.rows(n, 5 * n), gated.clone())];
        rig.run(Kernel::Gemm(Gemm { counts, gap: n, ..Gemm::with_parts(layout, a, parts) }));
        for (group, first, count) in [(0, 0, 192), (2, 192, 64)] {
            for (half, out) in [(0, gate), (1, up)] {
                let weight = weights.rows((2 * group + half) * n, n);
                assert_exact(rig, layout, a.rows(first, count), weight, out.rows(first, count));
            }
        }
        rig.check_epilogue(&gated, &rig.read(up));
    });
}

fn gradients_accumulate_in_f32(rig: &mut Rig) {
    for_each_variant(rig, &[Layout::WeightGradient], |rig, dtype, layout| {
        // Rounding to bf16 at each addition would leave 256.
        let x = rig.given(dtype, [1, 72], &[1.0; 72]);
        let sum = rig.blank(DType::F32, [136, 72]);
        for (value, epilogue) in [
            (256.0, Epilogue::store(sum)),
            (1.0, Epilogue::accumulate(sum)),
            (1.0, Epilogue::accumulate(sum)),
        ] {
            let dy = rig.given(dtype, [1, 136], &[value; 136]);
            rig.run(Kernel::Gemm(Gemm::new(layout, dy, x, epilogue)));
        }
        assert_close(&rig.context(), &rig.read(sum), &[258.0; 136 * 72], 0.0, 0.0);
    });
}

fn f32_gemms_are_f32_accurate(rig: &mut Rig) {
    for_each_variant(rig, &LAYOUTS, |rig, dtype, layout| {
        if dtype == DType::F32 {
            let [a, b] = operand_shapes(layout, [70, 90, 4000]).map(|shape| rig.reals(dtype, shape, 1.0));
            let out = rig.blank(dtype, [70, 90]);
            rig.run(Kernel::Gemm(Gemm::new(layout, a, b, Epilogue::store(out))));
            // Plain TF32 is at 3e-4, and leaving the sum to the tensor cores' truncation at 3e-5.
            let error = relative_error(&rig.read(out), &exact_gemm(rig, layout, a, b));
            assert!(error < 1e-6, "{error:e} {}", rig.context());
        }
    });
}

fn repeats_are_bit_identical(rig: &mut Rig) {
    rig.tune(Tuning { k_splits: Some(5), ..Tuning::default() });
    for dtype in FLOATS {
        let dy = rig.reals(dtype, [700, 136], 1.0);
        let x = rig.reals(dtype, [700, 264], 1.0);
        let out = rig.blank(DType::F32, [136, 264]);
        let mut first = None;
        for _ in 0..200 {
            rig.set(out, &vec![f32::NAN; 136 * 264]);
            rig.run(Kernel::Gemm(Gemm::new(Layout::WeightGradient, dy, x, Epilogue::store(out))));
            assert!(*first.get_or_insert_with(|| rig.read(out)) == rig.read(out), "{}", rig.context());
        }
    }
}
