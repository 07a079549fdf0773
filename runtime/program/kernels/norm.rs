//! RMSNorm and its two gradients.

use super::checks::{expect, expect_column, expect_float, expect_like};
use super::host_math::sum_of;
use super::reduce::axis_sum;
use super::{HostMemory, KernelOp, LaunchList, Norm, NormInputGradient, NormWeightGradient, Over};
use crate::Result;
use crate::program::{DType, Mat};
use gpu_kernels::norm::NormWeightGradientArgs;
use gpu_kernels::{operands, table};

fn expect_input(input: &Mat, scales: &Mat) -> Result<()> {
    expect_float("input", input)?;
    expect_column("list of scales", scales, DType::F32, input.rows)
}

impl KernelOp for Norm {
    fn name(&self) -> &'static str {
        "norm"
    }

    fn validate(&self) -> Result<()> {
        expect_input(&self.input, &self.scales)?;
        expect("gain", &self.gain, self.input.dtype, 1, self.input.cols)?;
        expect_like("output", &self.out, &self.input)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let gain = memory.read(&self.gain);
        memory.map_rows(
            [self.input],
            [self.out, self.scales],
            #[inline(always)]
            |_, [x], [y, scales]| {
                let mean_square = (sum_of([x], |[x]| f64::from(x * x)) / x.len() as f64) as f32;
                let scale = (mean_square + self.epsilon).sqrt().recip();
                for ((y, x), gain) in y.iter_mut().zip(x).zip(&gain) {
                    *y = x * scale * gain;
                }
                scales[0] = scale;
            },
        );
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        launches.push_by_row(table::rms_norm, *self, &[self.input, self.gain, self.out])
    }
}

impl KernelOp for NormInputGradient {
    fn name(&self) -> &'static str {
        "norm's input gradient"
    }

    fn validate(&self) -> Result<()> {
        let Self { input, gain, scales, gradient, residual, out } = *self;
        Norm { input, gain, out, scales, epsilon: 0.0 }.validate()?;
        expect_like("gradient", &gradient, &input)?;
        expect_like("residual", &residual, &input)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let gain = memory.read(&self.gain);
        memory.map_rows(
            [self.input, self.gradient, self.residual, self.scales],
            [self.out],
            #[inline(always)]
            |_, [x, dy, residual, scales], [dx]| {
                let scale = scales[0];
                let dot = sum_of([dy, &gain, x], |[dy, gain, x]| f64::from(dy * gain * x));
                let along_x = (dot / x.len() as f64) as f32 * scale * scale;
                if residual.is_empty() {
                    dx.fill(0.0)
                } else {
                    dx.copy_from_slice(residual)
                }
                for (((dx, dy), gain), x) in dx.iter_mut().zip(dy).zip(&gain).zip(x) {
                    *dx = scale.mul_add(dy * gain - x * along_x, *dx);
                }
            },
        );
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let mats = [self.input, self.gain, self.gradient, self.residual, self.out];
        launches.push_by_row(table::rms_norm_dgrad, *self, &mats)
    }
}

operands! {
    /// [`NormInputGradient`] for a norm that no residual connection goes round, such as the one before a model's head.
    FinalNormInputGradient
    reads { input, gain, scales, gradient, }
    writes { out, }
}

impl FinalNormInputGradient {
    fn with_residual(&self, residual: Mat) -> NormInputGradient {
        let Self { input, gain, scales, gradient, out } = *self;
        NormInputGradient { input, gain, scales, gradient, residual, out }
    }
}

impl KernelOp for FinalNormInputGradient {
    fn name(&self) -> &'static str {
        self.with_residual(Mat::default()).name()
    }

    fn validate(&self) -> Result<()> {
        self.with_residual(self.input).validate()
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        self.with_residual(Mat::default()).run_on_cpu(memory);
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        self.with_residual(Mat::default()).launch(launches)
    }
}

impl KernelOp for NormWeightGradient {
    fn name(&self) -> &'static str {
        "norm's weight gradient"
    }

    fn validate(&self) -> Result<()> {
        expect_input(&self.input, &self.scales)?;
        expect_like("gradient", &self.gradient, &self.input)?;
        expect("output", &self.out, DType::F32, 1, self.input.cols)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let scales = memory.read(&self.scales);
        let term = |row: usize, [x, dy]: [f32; 2]| f64::from(x * scales[row]) * f64::from(dy);
        let sums = memory.column_sums([self.input, self.gradient], term);
        memory.store_or_add(&self.out, self.accumulate != 0, &sums);
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let inputs = [self.input, self.gradient];
        let (blocks, sum) = axis_sum(launches, &inputs, Over::EachColumn, self.out, self.accumulate != 0);
        launches.push(table::rms_norm_wgrad, blocks, NormWeightGradientArgs { operands: *self, sum })
    }
}
