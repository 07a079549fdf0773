//! RMSNorm and its backward pass.

use super::checks::{expect, expect_column, expect_float, expect_like};
use super::host_math::sum_of;
use super::launch::vector_width;
use super::{HostMemory, KernelOp, LaunchList, Norm};
use crate::Result;
use crate::program::{DType, Mat};
use gpu_kernels::norm::{ByTeam, NormGradientArgs};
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
        let args = ByTeam::new(*self, self.input.cols, vector_width(&[self.input, self.gain, self.out]));
        let blocks = self.input.rows.div_ceil(args.teams().into()) * u64::from(args.chunks);
        launches.push(table::rms_norm, blocks, args)
    }
}

operands! {
    /// The backward pass of [`Norm`].
    NormGradient
    reads {
        /// `x`, `[tokens, width]`, kept from the forward pass.
        input,
        /// `[1, width]`, of the input's type.
        gain,
        /// `[tokens, 1]` in f32: each token's reciprocal RMS, from the forward pass.
        scales,
        /// The gradient of `y`.
        gradient,
    }
    may_read {
        /// The gradient that reaches `x` along a residual connection, to be added.
        residual,
    }
    writes {
        /// The gradient of `x`.
        out,
        /// `[runs, width]` in f32. The tokens are cut into that many equal runs, and each row gets a run's term of the
        /// gain's gradient. A `Sum` over `EachColumn` gives the gradient.
        gain_terms,
    }
}

impl NormGradient {
    /// The number of rows to give `gain_terms`: enough blocks to fill a GPU, but far fewer than there are tokens.
    pub fn runs(tokens: u64) -> u64 {
        tokens.div_ceil(16).clamp(1, 512)
    }

    fn run_tokens(&self) -> u64 {
        self.input.rows.div_ceil(self.gain_terms.rows)
    }
}

impl KernelOp for NormGradient {
    fn name(&self) -> &'static str {
        "norm's input gradient"
    }

    fn validate(&self) -> Result<()> {
        let Self { input, gain, scales, gradient, residual, out, gain_terms } = *self;
        Norm { input, gain, out, scales, epsilon: 0.0 }.validate()?;
        expect_like("gradient", &gradient, &input)?;
        expect_like("residual", residual.as_ref(), &input)?;
        expect("matrix of the gain's terms", &gain_terms, DType::F32, gain_terms.rows.max(1), input.cols)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let scales = memory.read(&self.scales);
        for run in 0..self.gain_terms.rows {
            let first = self.input.rows.min(run * self.run_tokens());
            let count = self.run_tokens().min(self.input.rows - first);
            let scales = &scales[first as usize..];
            let term = |row: usize, [x, dy]: [f32; 2]| f64::from(x * dy) * f64::from(scales[row]);
            let sums =
                memory.column_sums([self.input, self.gradient].map(|mat| mat.slice_rows(first, count)), term);
            let sums: Vec<f32> = sums.into_iter().map(|sum| sum as f32).collect();
            memory.write(&self.gain_terms.slice_rows(run, 1), &sums);
        }
        let gain = memory.read(&self.gain);
        memory.map_rows(
            [self.input, self.gradient, self.residual.unwrap_or_default(), self.scales],
            [self.out],
            #[inline(always)]
            |_, [x, dy, residual, scales], [dx]| {
                let scale = scales[0];
                let dot = sum_of([dy, &gain, x], |[dy, gain, x]| f64::from(x * dy * gain));
                let along_x = (dot / x.len() as f64) as f32 * scale * scale;
                if residual.is_empty() {
                    dx.fill(0.0)
                } else {
                    dx.copy_from_slice(residual)
                }
                for (((dx, dy), gain), x) in dx.iter_mut().zip(dy).zip(&gain).zip(x) {
                    *dx = scale.mul_add(x.mul_add(-along_x, dy * gain), *dx);
                }
            },
        );
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let Self { input, gain, scales, gradient, out, gain_terms, .. } = *self;
        let residual = self.residual.unwrap_or_default();
        let run_tokens = self.run_tokens();
        let operands =
            NormGradientArgs { input, gain, scales, gradient, residual, out, gain_terms, run_tokens };
        let args = ByTeam::new(operands, input.cols, vector_width(&[input, gain, gradient, residual, out]));
        launches.push(table::rms_norm_dgrad, gain_terms.rows * u64::from(args.chunks), args)
    }
}
