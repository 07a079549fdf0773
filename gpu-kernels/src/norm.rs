//! RMSNorm, `y = x * scale * gain` with `scale = 1 / sqrt(mean(x^2) + epsilon)` for each row, and its backward.

use crate::operands;
use crate::reduce::AxisSumArgs;

operands! {
    /// The operands of `rms_norm`.
    Norm
    reads {
        /// `x`, `[tokens, width]`.
        input,
        /// One row, of the input's type.
        gain,
    }
    writes {
        /// `y`, shaped like `x`.
        out,
        /// `[tokens, 1]` in f32: each token's reciprocal RMS, which the backward pass reads.
        scales,
    }
    with {
        /// Added to the mean square.
        epsilon: f32,
    }
}

operands! {
    /// The operands of `rms_norm_dgrad`.
    NormInputGradient
    reads {
        /// `x`, `[tokens, width]`, kept from the forward pass.
        input,
        /// `[1, width]`, of the input's type.
        gain,
        /// `[tokens, 1]` in f32: each token's reciprocal RMS, from the forward pass.
        scales,
        /// The gradient of `y`.
        gradient,
        /// The gradient that reaches `x` along the residual connection, to be added. A launch may leave it absent.
        residual,
    }
    writes {
        /// The gradient of `x`.
        out,
    }
}

operands! {
    /// The operands of `rms_norm_wgrad`.
    NormWeightGradient
    reads {
        /// `x`, `[tokens, width]`, kept from the forward pass.
        input,
        /// `[tokens, 1]` in f32: each token's reciprocal RMS, from the forward pass.
        scales,
        /// The gradient of `y`.
        gradient,
    }
    writes {
        /// The gain's gradient, in f32.
        out,
    }
    with {
        /// 1 to add to it, 0 to replace it.
        accumulate: u32,
    }
}

/// The argument of `rms_norm_wgrad`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NormWeightGradientArgs {
    /// What is multiplied.
    pub operands: NormWeightGradient,
    /// How the products are summed down the columns.
    pub sum: AxisSumArgs,
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{F32, Scalar, for_element};
    use crate::math::{fma, reciprocal, sqrt};
    use crate::ptx::{KernelParam, lane, load_f32, warp_sum};
    use crate::reduce::axis::down_columns;
    use crate::rows::ByRow;
    use crate::rows::device::{for_each_vector, warp_row};
    use core::array::from_fn;

    #[inline(always)]
    unsafe fn forward<T: Scalar, const N: usize>(args: &Norm) {
        let Some(row) = warp_row(args.input.rows) else { return };
        let cols = args.input.cols;
        let mut squares = 0.0;
        for_each_vector::<N, _>(
            cols,
            |col| T::fetch::<N>(&args.input, row, col),
            |_, x| squares = T::widen::<N>(x).iter().fold(squares, |sum, &x| fma(x, x, sum)),
        );
        let scale = reciprocal(sqrt(warp_sum(squares) / cols as f32 + args.epsilon));
        if lane() == 0 {
            F32::put(&args.scales, row, 0, [scale]);
        }
        for_each_vector::<N, _>(
            cols,
            |col| (T::fetch::<N>(&args.input, row, col), T::fetch::<N>(&args.gain, 0, col)),
            |col, (x, gain)| {
                T::put::<N>(&args.out, row, col, from_fn(|i| T::get(&x, i) * scale * T::get(&gain, i)));
            },
        );
    }

    #[inline(always)]
    unsafe fn input_gradient<T: Scalar, const N: usize>(args: &NormInputGradient) {
        let Some(row) = warp_row(args.input.rows) else { return };
        let cols = args.input.cols;
        let scale = load_f32(F32::at(&args.scales, row, 0));
        let mut dot = 0.0;
        let fetch = |col| {
            [(&args.input, row), (&args.gain, 0), (&args.gradient, row)]
                .map(|(mat, row)| T::fetch::<N>(mat, row, col))
        };
        for_each_vector::<N, _>(cols, fetch, |_, [x, gain, dy]| {
            for i in 0..N {
                dot = fma(T::get(&dy, i) * T::get(&gain, i), T::get(&x, i), dot);
            }
        });
        let along_x = warp_sum(dot) * scale * scale / cols as f32;
        for_each_vector::<N, _>(
            cols,
            |col| {
                (
                    fetch(col),
                    if args.residual.is_present() { T::fetch::<N>(&args.residual, row, col) } else { [0; 4] },
                )
            },
            |col, ([x, gain, dy], residual)| {
                let across = |i| T::get(&dy, i) * T::get(&gain, i) - T::get(&x, i) * along_x;
                T::put::<N>(&args.out, row, col, from_fn(|i| fma(scale, across(i), T::get(&residual, i))));
            },
        );
    }

    #[inline(always)]
    unsafe fn weight_gradient<T: Scalar, const N: usize>(args: &NormWeightGradientArgs) {
        let NormWeightGradient { input, scales, gradient, .. } = &args.operands;
        down_columns::<N>(
            &args.sum,
            #[inline(always)]
            |(mut row, step, end), col| {
                let mut sums = [0.0; N];
                while row < end {
                    let x = T::fetch::<N>(input, row, col);
                    let dy = T::fetch::<N>(gradient, row, col);
                    let scale = load_f32(F32::at(scales, row, 0));
                    sums = from_fn(|i| fma(T::get(&x, i) * scale, T::get(&dy, i), sums[i]));
                    row += step;
                }
                sums
            },
        );
    }

    #[inline(always)]
    pub unsafe fn norm(args: KernelParam<ByRow<Norm>>) {
        let ByRow { operands, vector_width } = args.read();
        for_element!(operands.input.dtype, vector_width, forward(&operands));
    }

    #[inline(always)]
    pub unsafe fn dgrad(args: KernelParam<ByRow<NormInputGradient>>) {
        let ByRow { operands, vector_width } = args.read();
        for_element!(operands.input.dtype, vector_width, input_gradient(&operands));
    }

    #[inline(always)]
    pub unsafe fn wgrad(args: KernelParam<NormWeightGradientArgs>) {
        let args = args.read();
        for_element!(args.sum.input.dtype, args.sum.vector_width, weight_gradient(&args));
    }
}
