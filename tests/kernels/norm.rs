//! RMSNorm and its backward.

use crate::rig::{Rig, assert_near, for_each_shape};
use warpweave::program::kernels::{Norm, NormGradient};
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

        let along = row_means(&|i| dy[i] * g[i % n] * normed(i));
        // The gain's gradient is summed in `runs` ranges of tokens. With the last count, some ranges are empty.
        for (residual, runs) in [(Some(residual), NormGradient::runs(rows)), (None, 1), (None, rows / 2 + 3)]
        {
            let out = rig.blank(dtype, shape);
            let gain_terms = rig.blank(DType::F32, [runs, cols]);
            rig.run(NormGradient { input, gain, scales, gradient, residual, out, gain_terms }.into());
            let added = |i: usize| residual.map_or(0.0, |_| around[i]);
            assert_near(
                rig,
                out,
                all().map(|i| added(i) + scale[i / n] * (dy[i] * g[i % n] - normed(i) * along[i / n])),
            );
            let each = rows.div_ceil(runs) as usize * n;
            let term = |at: usize| {
                let run = at / n * each..x.len().min((at / n + 1) * each);
                run.skip(at % n).step_by(n).map(|i| dy[i] * normed(i)).sum::<f64>()
            };
            assert_near(rig, gain_terms, (0..runs as usize * n).map(term));
        }
    });
}
