//! The memory-bound kernels.

use crate::float64::{assert_close, gelu, gelu_slope};
use crate::rig::{FLOATS, FUNCTIONS, Rig, assert_rounded, for_each_shape};
use warpweave::bf16;
use warpweave::program::kernels::{Normal, Pack, Pointwise, SquaredError, Sum, SumRanks, Unpack};
use warpweave::program::{DType, Draw, Epilogue, Function, Kernel, Over};

on_both!(
    gelu_is_finite_and_right_for_every_bf16_and_for_extreme_f32,
    functions_and_casts_match_float64,
    sums_are_exact,
    the_sum_over_ranks_rounds_once,
    losses_and_their_gradients_match_float64,
    pack_and_unpack_move_the_right_rows,
    random_numbers_follow_the_step_and_the_rule,
);

fn gelu_is_finite_and_right_for_every_bf16_and_for_extreme_f32(rig: &mut Rig) {
    let mut inputs: Vec<f32> = (0..=u16::MAX).map(|bits| bf16::from_bits(bits).to_f32()).collect();
    inputs.extend([10.5, -10.5, 1e20, -1e20, 3e38, -3e38]);
    inputs.extend((-8000..8002).map(|step| step as f32 / 999.0));
    for dtype in FLOATS {
        let shape = [1, inputs.len() as u64];
        let x = rig.given(dtype, shape, &inputs);
        let ones = rig.given(dtype, shape, &vec![1.0; inputs.len()]);
        let y = rig.blank(dtype, shape);
        let slope = rig.blank(dtype, shape);
        rig.run(Kernel::Pointwise(Pointwise { input: x, epilogue: Epilogue::new(Function::Gelu, y, &[]) }));
        rig.run(Kernel::Pointwise(Pointwise {
            input: ones,
            epilogue: Epilogue::new(Function::GeluBackward, slope, &[x]),
        }));

        let relative = if dtype == DType::F32 { 3e-7 } else { 1.01 / 256.0 };
        for (x, (y, slope)) in rig.read(x).into_iter().zip(rig.read(y).into_iter().zip(rig.read(slope))) {
            if x.is_finite() {
                assert!(
                    (y - gelu(x)).abs() <= relative * gelu(x).abs() + 2e-7 * x.abs().min(3.0) + 1e-38,
                    "gelu({x}) = {y}"
                );
                assert!(
                    (slope - gelu_slope(x)).abs() <= relative * gelu_slope(x).abs() + 3e-7,
                    "slope({x}) = {slope}"
                );
                assert!(x.abs() < 20.0 || slope == if x > 0.0 { 1.0 } else { 0.0 }, "slope({x}) = {slope}");
            }
            assert!(!x.is_nan() || (y.is_nan() && slope.is_nan()));
        }
    }
}

fn functions_and_casts_match_float64(rig: &mut Rig) {
    for_each_shape(rig, |rig, dtype, shape| {
        for (function, extras) in
            FUNCTIONS.into_iter().flat_map(|function| [(function, false), (function, true)])
        {
            for out_dtype in FLOATS {
                rig.clear();
                let input = rig.reals(dtype, shape, 6.0);
                let epilogue = rig.epilogue(function, out_dtype, shape, extras);
                rig.run(Kernel::Pointwise(Pointwise { input, epilogue: epilogue.clone() }));
                rig.check_epilogue(&epilogue, &rig.read(input));
                if (function, extras) == (Function::Store, false) {
                    assert_rounded(rig, epilogue.out, rig.read(input));
                }
            }
        }
    });
}

fn sums_are_exact(rig: &mut Rig) {
    for_each_shape(rig, |rig, dtype, [rows, cols]| {
        let input = rig.integers(dtype, [rows, cols]);
        for (over, count) in [(Over::All, 1), (Over::EachRow, rows), (Over::EachColumn, cols)] {
            let mut sums = vec![0.0; count as usize];
            for (index, value) in (0..).zip(rig.read(input)) {
                sums[(if over == Over::EachRow { index / cols } else { index } % count) as usize] += value;
            }
            let out = rig.list(DType::F32, count);
            for (accumulate, times) in [(false, 1.0), (true, 2.0)] {
                rig.run(Kernel::Sum(Sum { input, over, out, accumulate }));
                assert_rounded(rig, out, sums.iter().map(|sum| times * sum));
            }
        }
    });
}

fn the_sum_over_ranks_rounds_once(rig: &mut Rig) {
    let input = rig.given(DType::Bf16, [3, 1], &[256.0, 1.0, 1.0]);
    let out = rig.blank(DType::Bf16, [1, 1]);
    rig.run(Kernel::SumRanks(SumRanks { input, out }));
    assert_eq!(rig.read(out), [258.0]);
    for_each_shape(rig, |rig, dtype, [rows, cols]| {
        let input = rig.integers(dtype, [5 * rows, cols]);
        let out = rig.blank(dtype, [rows, cols]);
        rig.run(Kernel::SumRanks(SumRanks { input, out }));
        let values = rig.read(input);
        let each = (rows * cols) as usize;
        assert_rounded(rig, out, (0..each).map(|index| values[index..].iter().step_by(each).sum()));
    });
}

fn losses_and_their_gradients_match_float64(rig: &mut Rig) {
    for_each_shape(rig, |rig, dtype, shape| {
        let input = rig.reals(dtype, shape, 2.0);
        let loss = rig.list(DType::F32, 1);
        let mut expected = 0.0;
        for target in [None, Some(rig.reals(dtype, shape, 2.0))] {
            let mut errors = rig.read(input);
            errors
                .iter_mut()
                .zip(target.map_or(Vec::new(), |target| rig.read(target)))
                .for_each(|(error, t)| *error -= t);
            let gradient = rig.blank(dtype, shape);
            rig.run(Kernel::SquaredError(SquaredError {
                input,
                target,
                scale: 0.25,
                loss,
                accumulate: target.is_some(),
                gradient: Some(gradient),
            }));
            expected += errors.iter().map(|error| 0.25 * error * error).sum::<f64>();
            assert_close("loss", &rig.read(loss), &[expected], 1e-6, 0.0);
            assert_rounded(rig, gradient, errors.iter().map(|error| 0.5 * error));
        }
    });
}

fn pack_and_unpack_move_the_right_rows(rig: &mut Rig) {
    for_each_shape(rig, |rig, dtype, [rows, cols]| {
        let input = rig.integers(dtype, [rows, cols]);
        let count = rows + 5;
        // Some of the indices are past the last row.
        let sources: Vec<f32> = (0..3 * count).map(|_| rig.below(rows as u32 + 2) as f32).collect();
        let values = rig.read(input);
        let element = |choice: u64, col: u64| {
            values.get((sources[choice as usize] as u64 * cols + col) as usize).copied().unwrap_or(0.0)
        };
        let places = || (0..count).flat_map(|row| (0..cols).map(move |col| (row, col)));

        let index = rig.given(DType::U32, [1, count], &sources[..count as usize]);
        let out = rig.blank(dtype, [count, cols]);
        rig.run(Kernel::Pack(Pack { input, index, limit: None, out }));
        assert_rounded(rig, out, places().map(|(row, col)| element(row, col)));

        let limit = Some(rig.given(DType::U32, [1, 1], &[3.0]));
        let out = rig.blank(dtype, [count, cols]);
        rig.run(Kernel::Pack(Pack { input, index, limit, out }));
        assert_rounded(
            rig,
            out.rows(0, 3),
            places().take(3 * cols as usize).map(|(row, col)| element(row, col)),
        );

        let index = rig.given(DType::U32, [count, 3], &sources);
        for weights in [None, Some(rig.integers(DType::F32, [count, 3]))] {
            let out = rig.blank(dtype, [count, cols]);
            let factors = weights.map_or(vec![1.0; sources.len()], |w| rig.read(w));
            rig.run(Kernel::Unpack(Unpack { input, index, weights, addend: None, out }));
            let combined = |(row, col)| {
                (3 * row..3 * row + 3).map(|choice| factors[choice as usize] * element(choice, col)).sum()
            };
            assert_rounded(rig, out, places().map(combined));

            let addend = rig.integers(dtype, [count, cols]);
            let sums = rig.read(out);
            rig.run(Kernel::Unpack(Unpack { input, index, weights, addend: Some(addend), out }));
            assert_rounded(rig, out, sums.iter().zip(rig.read(addend)).map(|(sum, value)| sum + value));
        }
    });
}

fn random_numbers_follow_the_step_and_the_rule(rig: &mut Rig) {
    for_each_shape(rig, |rig, dtype, shape| {
        let out = rig.blank(dtype, shape);
        let step = rig.given(DType::U32, [1, 2], &[5.0, 1.0]);
        rig.run(Kernel::Normal(Normal {
            out,
            step,
            draw: Draw { seed: 7, per_step: 3, index: 2, first: 0 },
        }));
        let draw = ((1 << 32) + 5) * 3 + 2;
        assert_rounded(
            rig,
            out,
            (0..shape[0] * shape[1]).map(|index| gpu_kernels::random::normal(7, draw, index).into()),
        );
    });
}
