//! RMSNorm and its two gradients.

use super::checks::{expect, expect_column, expect_float, expect_like};
use super::reduce::axis_sum;
use super::{HostMemory, KernelOp, LaunchList, Norm, NormInputGradient, NormWeightGradient, Over};
use crate::Result;
use crate::program::{DType, Mat};
use gpu_kernels::norm::NormWeightGradientArgs;
use gpu_kernels::operands::ElementAccess;
use gpu_kernels::table;

fn expect_input(input: &Mat, scales: &Mat) -> Result<()> {
    expect_float("input", input)?;
    expect_column("list of scales", scales, DType::F32, input.rows)
}

fn mean(terms: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = terms.len() as f64;
    (terms.map(f64::from).sum::<f64>() / count) as f32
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
        for row in 0..self.input.rows {
            let x = memory.read(&self.input.slice_rows(row, 1));
            let scale = (mean(x.iter().map(|x| x * x)) + self.epsilon).sqrt().recip();
            let y: Vec<f32> = x.iter().zip(&gain).map(|(x, gain)| x * scale * gain).collect();
            memory.write(&self.out.slice_rows(row, 1), &y);
            memory.set_number(&self.scales, row, 0, scale);
        }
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
        for (row, scale) in (0..).zip(memory.read(&self.scales)) {
            let [x, dy, residual] =
                [self.input, self.gradient, self.residual].map(|mat| memory.read(&mat.slice_rows(row, 1)));
            let along_x = mean((0..x.len()).map(|i| dy[i] * gain[i] * x[i])) * scale * scale;
            let dx = (0..x.len()).map(|i| scale.mul_add(dy[i] * gain[i] - x[i] * along_x, residual[i]));
            memory.write(&self.out.slice_rows(row, 1), &dx.collect::<Vec<_>>());
        }
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let mats = [self.input, self.gain, self.gradient, self.residual, self.out];
        launches.push_by_row(table::rms_norm_dgrad, *self, &mats)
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
        let mut sums = vec![0.0; self.input.cols as usize];
        for (row, scale) in (0..).zip(memory.read(&self.scales)) {
            let [x, dy] = [self.input, self.gradient].map(|mat| memory.read(&mat.slice_rows(row, 1)));
            sums.iter_mut()
                .enumerate()
                .for_each(|(i, sum)| *sum += f64::from(x[i] * scale) * f64::from(dy[i]));
        }
        memory.store_or_add(&self.out, self.accumulate != 0, &sums);
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let inputs = [self.input, self.gradient];
        let (blocks, sum) = axis_sum(launches, &inputs, Over::EachColumn, self.out, self.accumulate != 0);
        launches.push(table::rms_norm_wgrad, blocks, NormWeightGradientArgs { operands: *self, sum })
    }
}
