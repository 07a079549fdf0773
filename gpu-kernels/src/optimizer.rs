//! The weight updates.

use crate::control::update_param;
use crate::deadline::Deadline;
use crate::math::{fma, reciprocal, sqrt};
use crate::matrix::Mat;
use crate::operands;
use crate::operands::ElementAccess;
use crate::sweep::{Sweep, THREADS};

/// Vectors that a thread takes.
pub const DEPTH: usize = 2;

/// The argument of the `sgd` kernel: `master -= learning_rate * scale * gradient`. See [`descend`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SgdArgs {
    /// The weights, in f32.
    pub master: Mat,
    /// Their gradient, in f32.
    pub gradient: Mat,
    /// Takes the new weights in bf16, if it is present.
    pub rounded: Mat,
    /// The address of the learning rate.
    pub learning_rate: u64,
    /// A constant factor of the gradient.
    pub scale: f32,
    /// After a wait has timed out the gradient is not to be trusted, and the update is skipped.
    pub deadline: Deadline,
    /// Vectors of four elements, or one.
    pub sweep: Sweep,
}

/// A weight after a step along its gradient. A step of 0 leaves it as it is, whatever the gradient.
#[inline(always)]
pub fn descend(weight: f32, gradient: f32, step: f32) -> f32 {
    if step == 0.0 { weight } else { fma(step, gradient, weight) }
}

operands! {
    /// The operands of `adamw`, all in f32.
    AdamWOperands
    reads {
        /// The gradient, not yet clipped.
        gradient,
        /// See [`update_param`].
        update_params,
    }
    writes {
        /// The weights.
        master,
        /// The running mean of the gradient.
        first_moment,
        /// The running mean of the gradient's square.
        second_moment,
    }
    with {
        /// The decay rates of the first and second moments.
        betas: [f32; 2],
        /// Added to the root of the second moment.
        epsilon: f32,
        /// Each step scales the weights by `1 - learning_rate * weight_decay`.
        weight_decay: f32,
    }
}

impl AdamWOperands {
    /// How many partial sums of squared gradients the kernel writes for one row of `length` elements in whole vectors.
    /// There is one for each warp.
    pub const fn partial_sums(length: u64) -> u64 {
        length.div_ceil(4 * DEPTH as u64 * THREADS as u64) * (THREADS / 32) as u64
    }

    /// This step's update as a function from `[weight, first_moment, second_moment, gradient]` to the new weight and
    /// moments. It is `None` if the step makes no update.
    #[inline(always)]
    pub fn rule<C: ElementAccess>(&self, memory: &C) -> Option<impl Fn([f32; 4]) -> [f32; 3] + use<C>> {
        let param = |place| memory.number(&self.update_params, 0, place);
        let [beta1, beta2] = self.betas;
        let learning_rate = param(update_param::LEARNING_RATE);
        let clip = param(update_param::CLIP);
        let epsilon = self.epsilon;
        let decay_factor = 1.0 - learning_rate * self.weight_decay;
        let step = learning_rate * param(update_param::FIRST_CORRECTION);
        let correction = param(update_param::SECOND_CORRECTION);
        (param(update_param::UPDATE) != 0.0).then_some(
            move |[weight, first_moment, second_moment, gradient]: [f32; 4]| {
                let gradient = gradient * clip;
                let first_moment = fma(1.0 - beta1, gradient - first_moment, first_moment);
                let second_moment = fma((1.0 - beta2) * gradient, gradient, beta2 * second_moment);
                [
                    fma(
                        -step,
                        first_moment * reciprocal(fma(sqrt(second_moment), correction, epsilon)),
                        weight * decay_factor,
                    ),
                    first_moment,
                    second_moment,
                ]
            },
        )
    }
}

/// The argument of the `adamw` kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AdamWArgs {
    /// What it works on.
    pub operands: AdamWOperands,
    /// Takes the new weights in bf16, if it is present.
    pub rounded: Mat,
    /// After a wait has timed out the gradient is not to be trusted, and the update is skipped.
    pub deadline: Deadline,
    /// Over the weights, in vectors of four elements or one.
    pub sweep: Sweep,
    /// The address of its [`AdamWOperands::partial_sums`], or 0.
    pub squares: u64,
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{Bf16, F32, Scalar};
    use crate::ptx::{KernelParam, block, lane, load_f32, load_u32, store_f32, thread, warp_sum};

    #[inline(always)]
    unsafe fn plain<const N: usize>(args: &SgdArgs) {
        let step = -load_f32(args.learning_rate) * args.scale;
        let expired = load_u32(args.deadline.status) != 0;
        args.sweep.visit::<DEPTH, _>(
            block(),
            |row, col| (F32::fetch::<N>(&args.master, row, col), F32::fetch::<N>(&args.gradient, row, col)),
            |row, col, (weight, gradient)| {
                if expired {
                    return;
                }
                let new: [f32; N] =
                    core::array::from_fn(|i| descend(F32::get(&weight, i), F32::get(&gradient, i), step));
                F32::put(&args.master, row, col, new);
                if args.rounded.is_present() {
                    Bf16::put(&args.rounded, row, col, new);
                }
            },
        );
    }

    #[inline(always)]
    pub unsafe fn sgd(args: KernelParam<SgdArgs>) {
        let args = args.read();
        if args.sweep.vector_width == 1 { plain::<1>(&args) } else { plain::<4>(&args) }
    }

    #[inline(always)]
    unsafe fn adaptive<const N: usize>(args: &AdamWArgs) {
        let AdamWOperands { gradient, master, first_moment, second_moment, .. } = &args.operands;
        let rule = args.operands.rule(&crate::operands::device::Global);
        let Some(rule) = rule.filter(|_| load_u32(args.deadline.status) == 0) else { return };
        let mut squares = 0.0;
        args.sweep.visit::<DEPTH, _>(
            block(),
            #[inline(always)]
            |row, col| {
                [master, first_moment, second_moment, gradient].map(|mat| F32::fetch::<N>(mat, row, col))
            },
            #[inline(always)]
            |row, col, old| {
                squares = F32::widen::<N>(old[3]).iter().fold(squares, |sum, &g| fma(g, g, sum));
                let new: [[f32; 3]; N] = core::array::from_fn(|i| rule(old.map(|raw| F32::get(&raw, i))));
                F32::put(master, row, col, new.map(|new| new[0]));
                F32::put(first_moment, row, col, new.map(|new| new[1]));
                F32::put(second_moment, row, col, new.map(|new| new[2]));
                if args.rounded.is_present() {
                    Bf16::put(&args.rounded, row, col, new.map(|new| new[0]));
                }
            },
        );
        let squares = warp_sum(squares);
        if args.squares != 0 && lane() == 0 {
            let warp = u64::from(block()) * u64::from(THREADS / 32) + u64::from(thread() / 32);
            store_f32(args.squares + 4 * warp, squares);
        }
    }

    #[inline(always)]
    pub unsafe fn adamw(args: KernelParam<AdamWArgs>) {
        let args = args.read();
        if args.sweep.vector_width == 1 { adaptive::<1>(&args) } else { adaptive::<4>(&args) }
    }
}
