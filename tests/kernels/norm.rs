//! RMSNorm and its backward.

use crate::rig::{Rig, assert_near, for_each_shape};
use gpu_kernels::norm::{Norm, NormInputGradient, NormWeightGradient};
use warpweave::program::kernels::FinalNormInputGradient;
use warpweave::program::{DType, Kernel};

on_both!(the_norm_and_its_gradients_match_float64);

fn the_norm_and_its_gradients_match_float64(rig: &mut Rig) {
    for_each_shape(rig, |rig, dtype, shape @ [rows, cols]| {
        if cols == 0 {
            return;
        }
        let [input, gradient, residual] = [(); 3].map(|()| rig.reals(dtype, shape, 2.0));
        let gain = rig.reals(dtype, [1, cols], 2.0);
        let scales = rig.dense(DType::F32, [rows, 1], f32::NAN);
        let [x, g, dy, around] = [input, gain, gradient, residual].map(|view| rig.read(view));
        let n = cols as usize;
        let all = || 0..x.len();
        let row_means = |of: &dyn Fn(usize) -> f64| -> Vec<f64> {
            all().step_by(n).map(|first| (first..first + n).map(of).sum::<f64>() / n as f64).collect()
        };
        let scale: Vec<f64> =
            row_means(&|i| x[i] * x[i]).iter().map(|mean| (mean + 0.5).powf(-0.5)).collect();
        let normed = |i: usize| x[i] * scale[i / n];

        let out = rig.blank(dtype, shape);
        rig.run(Kernel::Norm(Norm { input, gain, out, scales, epsilon: 0.5 }));
        assert_near(rig, scales, scale.clone());
        assert_near(rig, out, all().map(|i| normed(i) * g[i % n]));

        let out = rig.blank(dtype, shape);
        let along = row_means(&|i| dy[i] * g[i % n] * normed(i));
        rig.run(Kernel::NormInputGradient(NormInputGradient {
            input,
            gain,
            scales,
            gradient,
            residual,
            out,
        }));
        assert_near(
            rig,
            out,
            all().map(|i| around[i] + scale[i / n] * (dy[i] * g[i % n] - normed(i) * along[i / n])),
        );

        let out = rig.blank(dtype, shape);
        rig.run(FinalNormInputGradient { input, gain, scales, gradient, out }.into());
        assert_near(rig, out, all().map(|i| scale[i / n] * (dy[i] * g[i % n] - normed(i) * along[i / n])));

        let out = rig.list(DType::F32, cols);
        for accumulate in [0, 1] {
            rig.run(Kernel::NormWeightGradient(NormWeightGradient {
                input,
                scales,
                gradient,
                out,
                accumulate,
            }));
            let column = |col| (col..x.len()).step_by(n).map(|i| dy[i] * normed(i)).sum::<f64>();
            assert_near(rig, out, (0..n).map(|col| f64::from(1 + accumulate) * column(col)));
        }
    });
}
