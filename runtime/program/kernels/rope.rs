//! RoPE: its frequencies, the table of a microbatch's angles, and the rotation with or without a norm.
//!
//! Emit one [`RopeTable`] for each microbatch. Every layer then runs [`Rope`] in place on the columns of Q and K, and
//! in the backward pass on those of their gradients. With a norm it runs [`NormRope`] and [`NormRopeGradient`].

use super::checks::{expect, expect_float, expect_like};
use super::host_math::sum_of;
use super::launch::vector_width;
use super::{HostMemory, KernelOp, LaunchList, NormRope, NormRopeGradient, Rope};
use crate::Result;
use crate::error::require;
use crate::program::{DType, Mat};
use gpu_kernels::rope::{MAX_HEAD_WIDTH, RopeTableArgs, cos_sin};
use gpu_kernels::rows::{ByRow, PER_BLOCK};
use gpu_kernels::sweep::THREADS;
use gpu_kernels::table::Entry;
use gpu_kernels::{operands, table};

/// How a model stretches RoPE's wavelengths. The names are those of `rope_type` and its keys in `config.json`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// It leaves them as they are.
    Default,
    /// It stretches all of them.
    Linear {
        /// Every frequency is divided by this.
        factor: f64,
    },
    /// It stretches the long ones, keeps the short ones, and blends the two in between.
    Llama3 {
        /// The low frequencies are divided by this.
        factor: f64,
        /// A frequency is low if it makes fewer turns than this over the original context.
        low_freq_factor: f64,
        /// A frequency is high if it makes more turns than this over the original context.
        high_freq_factor: f64,
        /// The length of the original context.
        original_max_position_embeddings: u64,
    },
}

/// The angle by which each pair of a head turns from one position to the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopeFrequencies {
    head_width: u64,
    values: [f32; MAX_HEAD_WIDTH / 2],
}

impl RopeFrequencies {
    /// The frequencies `theta^(-2 i / head_width)`, scaled. Each step is rounded to f32 as transformers rounds it.
    /// The head width is even, and at most 128.
    pub fn new(head_width: u64, theta: f64, scaling: RopeScaling) -> Result<Self> {
        expect_head_width(head_width)?;
        if let RopeScaling::Llama3 { low_freq_factor: low, high_freq_factor: high, .. } = scaling {
            require!(
                0.0 < low && low < high,
                "RoPE needs 0 < low_freq_factor < high_freq_factor, not {low} and {high}"
            );
        }
        let mut values = [0.0; MAX_HEAD_WIDTH / 2];
        for (pair, value) in values.iter_mut().enumerate().take(head_width as usize / 2) {
            let exponent = (2 * pair) as f32 / head_width as f32;
            *value = scaling.apply((f64::from(theta as f32).powf(exponent.into()) as f32).recip());
            require!(
                theta > 0.0 && *value > 0.0 && value.is_finite(),
                "RoPE's theta of {theta} with the scaling {scaling:?} does not give positive, finite frequencies"
            );
        }
        Ok(Self { head_width, values })
    }

    /// One frequency for each pair, in radians. Transformers calls them `inv_freq`.
    pub fn as_slice(&self) -> &[f32] {
        &self.values[..self.head_width as usize / 2]
    }
}

impl RopeScaling {
    fn apply(self, frequency: f32) -> f32 {
        match self {
            Self::Default => frequency,
            Self::Linear { factor } => frequency / factor as f32,
            Self::Llama3 { factor, low_freq_factor, high_freq_factor, original_max_position_embeddings } => {
                let context = original_max_position_embeddings as f64;
                // PyTorch divides a number by a tensor by multiplying with the tensor's reciprocal.
                let wavelength = frequency.recip() * std::f32::consts::TAU;
                if wavelength > (context / low_freq_factor) as f32 {
                    frequency / factor as f32
                } else if wavelength < (context / high_freq_factor) as f32 {
                    frequency
                } else {
                    let turns = wavelength.recip() * context as f32;
                    let blend =
                        (turns - low_freq_factor as f32) / (high_freq_factor - low_freq_factor) as f32;
                    (1.0 - blend) * frequency / factor as f32 + blend * frequency
                }
            }
        }
    }
}

fn expect_head_width(width: u64) -> Result<()> {
    require!(
        width.is_multiple_of(2) && (2..=MAX_HEAD_WIDTH as u64).contains(&width),
        "RoPE needs an even head width from 2 to {MAX_HEAD_WIDTH}, not {width}"
    );
    Ok(())
}

operands! {
    /// The cosines and sines of each token's angles.
    RopeTable
    reads {
        /// `[tokens, 1]` in u32.
        positions,
    }
    writes {
        /// `[tokens, head_width]` in f32: the cosines, then the sines.
        out,
    }
    with { frequencies: RopeFrequencies, }
}

impl KernelOp for RopeTable {
    fn name(&self) -> &'static str {
        "RoPE's table"
    }

    fn validate(&self) -> Result<()> {
        expect("column of positions", &self.positions, DType::U32, self.positions.rows, 1)?;
        expect("table", &self.out, DType::F32, self.positions.rows, self.frequencies.head_width)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let positions = memory.indices(&self.positions);
        let frequencies = self.frequencies.as_slice();
        memory.map_rows([], [self.out], |row, [], [out]| {
            for (pair, &frequency) in frequencies.iter().enumerate() {
                [out[pair], out[frequencies.len() + pair]] = cos_sin(positions[row] as u32, frequency);
            }
        });
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let Self { positions, out, frequencies } = *self;
        let blocks = (out.rows * out.cols / 2).div_ceil(THREADS.into());
        launches.push(
            table::rope_table,
            blocks,
            RopeTableArgs { positions, out, frequencies: frequencies.values },
        )
    }
}

fn expect_heads(input: &Mat, table: &Mat, out: &Mat) -> Result<()> {
    expect_float("input", input)?;
    expect_head_width(table.cols)?;
    expect("table", table, DType::F32, input.rows, table.cols)?;
    require!(
        input.cols.is_multiple_of(table.cols) && input.cols < 1 << 31,
        "the input's {} columns are not whole heads of width {}",
        input.cols,
        table.cols
    );
    expect_like("output", out, input)
}

/// Adds a launch with a warp for each token. `typed` are the matrices of the input's type, and `floats` those of f32.
fn push_by_token<A: 'static>(
    launches: &mut impl LaunchList,
    entry: Entry<ByRow<A>>,
    operands: A,
    typed: &[Mat],
    floats: &[Mat],
) -> Result<()> {
    let width = vector_width(typed);
    let aligned = (floats[0].cols / 2).is_multiple_of(width.into()) && vector_width(floats) > 1;
    let args = ByRow { operands, vector_width: if aligned { width } else { 1 } };
    launches.push(entry, typed[0].rows.div_ceil(PER_BLOCK.into()), args)
}

/// Rotates one head in place by a row of the table, whose sines are multiplied by `sign`.
#[inline(always)]
fn rotate(head: &mut [f32], angles: &[f32], sign: f32) {
    let (cos, sin) = angles.split_at(angles.len() / 2);
    let (first, second) = head.split_at_mut(cos.len());
    for (((a, b), &cos), &sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
        [*a, *b] = [a.mul_add(cos, -(*b * (sign * sin))), b.mul_add(cos, *a * (sign * sin))];
    }
}

#[inline(always)]
fn mean_product(a: &[f32], b: &[f32]) -> f32 {
    (sum_of([a, b], |[a, b]| f64::from(a * b)) / a.len() as f64) as f32
}

impl KernelOp for Rope {
    fn name(&self) -> &'static str {
        "RoPE"
    }

    fn validate(&self) -> Result<()> {
        expect_heads(&self.input, &self.table, &self.out)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        memory.map_rows(
            [self.input, self.table],
            [self.out],
            #[inline(always)]
            |_, [x, angles], [out]| {
                out.copy_from_slice(x);
                for head in out.chunks_mut(angles.len()) {
                    rotate(head, angles, self.rotation.sign());
                }
            },
        );
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        push_by_token(launches, table::rope, *self, &[self.input, self.out], &[self.table])
    }
}

impl KernelOp for NormRope {
    fn name(&self) -> &'static str {
        "norm and RoPE"
    }

    fn validate(&self) -> Result<()> {
        let Self { input, table, query_gain, key_gain, out, query_heads, .. } = self;
        expect_heads(input, table, out)?;
        let heads = input.cols / table.cols;
        require!(u64::from(*query_heads) <= heads, "{query_heads} query heads do not fit in {heads} heads");
        expect("query gain", query_gain, input.dtype, 1, table.cols)?;
        expect("key gain", key_gain, input.dtype, 1, table.cols)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let gains = [self.query_gain, self.key_gain].map(|gain| memory.read(&gain));
        memory.map_rows(
            [self.input, self.table],
            [self.out],
            #[inline(always)]
            |_, [x, angles], [out]| {
                for (head, (x, out)) in (0..).zip(x.chunks(angles.len()).zip(out.chunks_mut(angles.len()))) {
                    let gain = &gains[usize::from(head >= self.query_heads)];
                    let scale = (mean_product(x, x) + self.epsilon).sqrt().recip();
                    for ((out, x), gain) in out.iter_mut().zip(x).zip(gain) {
                        *out = x * scale * gain;
                    }
                    rotate(out, angles, 1.0);
                }
            },
        );
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let typed = [self.input, self.query_gain, self.key_gain, self.out];
        push_by_token(launches, table::norm_rope, *self, &typed, &[self.table])
    }
}

impl KernelOp for NormRopeGradient {
    fn name(&self) -> &'static str {
        "norm and RoPE's gradient"
    }

    fn validate(&self) -> Result<()> {
        let Self { input, table, query_gain, key_gain, gradient, out, gain_terms, query_heads, epsilon } =
            *self;
        NormRope { input, table, query_gain, key_gain, out, query_heads, epsilon }.validate()?;
        expect_like("gradient", &gradient, &input)?;
        expect("matrix of the gains' terms", &gain_terms, DType::F32, input.rows, 2 * table.cols)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let gains = [self.query_gain, self.key_gain].map(|gain| memory.read(&gain));
        let width = self.table.cols as usize;
        memory.map_rows(
            [self.input, self.gradient, self.table],
            [self.out, self.gain_terms],
            #[inline(always)]
            |_, [x, dy, angles], [out, terms]| {
                out.copy_from_slice(dy);
                terms.fill(0.0);
                for (head, (x, out)) in (0..).zip(x.chunks(width).zip(out.chunks_mut(width))) {
                    let kind = usize::from(head >= self.query_heads);
                    let scale = (mean_product(x, x) + self.epsilon).sqrt().recip();
                    rotate(out, angles, -1.0);
                    let terms = &mut terms[kind * width..];
                    for (((dy, x), gain), term) in out.iter_mut().zip(x).zip(&gains[kind]).zip(terms) {
                        *term = (x * scale).mul_add(*dy, *term);
                        *dy *= gain;
                    }
                    let along = mean_product(out, x) * scale;
                    for (out, x) in out.iter_mut().zip(x) {
                        *out = scale * (-along).mul_add(x * scale, *out);
                    }
                }
            },
        );
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let typed = [self.input, self.query_gain, self.key_gain, self.gradient, self.out];
        push_by_token(launches, table::norm_rope_gradient, *self, &typed, &[self.table, self.gain_terms])
    }
}
