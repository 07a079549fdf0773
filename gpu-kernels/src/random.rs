//! Normal random numbers, by the rule that PyTorch's CUDA generator follows for small tensors.

use crate::math::{fma, ln, sin_turns, sqrt};
use crate::matrix::Mat;
use crate::sweep::Sweep;

/// Philox4x32-10 (Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3").
#[inline(always)]
fn philox(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let first = u64::from(counter[0]) * 0xd251_1f53;
        let second = u64::from(counter[2]) * 0xcd9e_8d57;
        counter = [
            (second >> 32) as u32 ^ counter[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ counter[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
    }
    counter
}

/// Element `index` of a generator's `draw`th tensor.
#[inline(always)]
pub fn normal(seed: u64, draw: u64, index: u64) -> f32 {
    const UNIT: f32 = 1.0 / 4_294_967_296.0;
    let counter = [draw as u32, (draw >> 32) as u32, index as u32, (index >> 32) as u32];
    let [radius, angle, ..] = philox(counter, [seed as u32, (seed >> 32) as u32]);
    sqrt(-2.0 * ln(fma(radius as f32, UNIT, UNIT / 2.0))) * sin_turns(angle)
}

/// Which of a generator's tensors a step draws.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Draw {
    /// The generator.
    pub seed: u64,
    /// How many tensors it gives in each step.
    pub per_step: u64,
    /// Which of those this is.
    pub index: u64,
    /// The element of that tensor at which the output starts.
    pub first: u64,
}

impl Draw {
    /// The whole of the one tensor that a generator gives in each step.
    pub const fn each_step(seed: u64) -> Self {
        Self { seed, per_step: 1, index: 0, first: 0 }
    }

    /// How many tensors the generator gave before this one.
    #[inline(always)]
    pub const fn at(&self, step: u64) -> u64 {
        step.wrapping_mul(self.per_step).wrapping_add(self.index)
    }
}

/// The argument of the `normal` kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NormalArgs {
    /// The tensor.
    pub out: Mat,
    /// The address of the step number: two words, the low one first.
    pub step: u64,
    /// Its place in the generator's sequence.
    pub draw: Draw,
    /// One vector a thread.
    pub sweep: Sweep,
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{Scalar, for_element};
    use crate::ptx::{KernelParam, block, load_u32, thread};

    #[inline(always)]
    unsafe fn fill<T: Scalar, const N: usize>(args: &NormalArgs) {
        let Some((row, col)) = args.sweep.place(block(), thread(), 0) else { return };
        let draw = args.draw.at(u64::from(load_u32(args.step + 4)) << 32 | u64::from(load_u32(args.step)));
        let mut values = [0.0; N];
        for lane in 0..N {
            values[lane] = super::normal(
                args.draw.seed,
                draw,
                args.draw.first + row * args.out.cols + col + lane as u64,
            );
        }
        T::put(&args.out, row, col, values);
    }

    #[inline(always)]
    pub unsafe fn normal(args: KernelParam<NormalArgs>) {
        let args = args.read();
        for_element!(args.out.dtype, args.sweep.vector_width, fill(&args));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn draws_start_as_pytorchs_do() {
        let recorded =
            [(0, 0, -3.455143), (0, 1, -0.660285), (0, 2, -1.069534), (1, 0, 0.614389), (1, 1, 0.521685)];
        for (draw, index, expected) in recorded {
            assert!(
                (super::normal(32100, draw, index) - expected).abs() < 2e-6,
                "draw {draw}, element {index}"
            );
        }
    }
}
