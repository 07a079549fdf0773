//! The backward of a weighted unpack: each token's gradient is spread to its rows and to their weights.

use crate::operands;

operands! {
    /// The operands of `unpack_backward`.
    UnpackBackward
    reads {
        /// The rows that were unpacked.
        rows,
        /// A column with the choice that each row serves, or [`super::NONE`]. Every choice is there once.
        choice_of_row,
        /// `[tokens, k]`, dense, in f32.
        weights,
        /// `[tokens, width]`: the gradient of the unpacked tokens.
        gradient,
    }
    writes {
        /// The rows' gradient. Padding gets zeros.
        out,
        /// The weights' gradient, shaped like them.
        weight_gradient,
    }
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{F32, Scalar, for_element};
    use crate::ptx::{KernelParam, fma, lane, load_f32, load_u32, store_f32, warp_sum};
    use crate::rows::ByRow;
    use crate::rows::device::{for_each_vector, warp_row};

    #[inline(always)]
    unsafe fn one_row<T: Scalar, const N: usize>(args: &UnpackBackward) {
        let Some(row) = warp_row(args.out.rows) else { return };
        let choice = load_u32(F32::at(&args.choice_of_row, row, 0));
        let token = u64::from(choice / (args.weights.cols as u32).max(1));
        if token >= args.gradient.rows {
            return for_each_vector::<N, ()>(
                args.out.cols,
                |_| (),
                |col, ()| T::put(&args.out, row, col, [0.0; N]),
            );
        }
        let weight = load_f32(args.weights.address + 4 * u64::from(choice));
        let mut dot = 0.0;
        for_each_vector::<N, _>(
            args.out.cols,
            |col| (T::fetch::<N>(&args.gradient, token, col), T::fetch::<N>(&args.rows, row, col)),
            |col, (dy, y)| {
                for i in 0..N {
                    dot = fma(T::get(&dy, i), T::get(&y, i), dot);
                }
                T::put::<N>(&args.out, row, col, core::array::from_fn(|i| weight * T::get(&dy, i)));
            },
        );
        let dot = warp_sum(dot);
        if lane() == 0 {
            store_f32(args.weight_gradient.address + 4 * u64::from(choice), dot);
        }
    }

    #[inline(always)]
    pub unsafe fn spread(args: KernelParam<ByRow<UnpackBackward>>) {
        let ByRow { operands, vector_width } = args.read();
        for_element!(operands.out.dtype, vector_width, one_row(&operands));
    }
}
