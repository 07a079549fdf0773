//! The weight update.

use crate::matrix::Mat;
use crate::sweep::Sweep;
use crate::watch::Watch;

/// Vectors that a thread takes.
pub const DEPTH: usize = 2;

/// The argument of the `sgd` kernel: `master -= rate * scale * gradient`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Sgd {
    /// The weights, in f32.
    pub master: Mat,
    /// Their gradient, in f32.
    pub gradient: Mat,
    /// Takes the new weights in bf16, if it is present.
    pub rounded: Mat,
    /// The address of the learning rate.
    pub rate: u64,
    /// A constant factor of the gradient.
    pub scale: f32,
    /// After a wait has run out the gradient is not to be trusted, and the update is skipped.
    pub watch: Watch,
    /// Vectors of four elements, or one.
    pub sweep: Sweep,
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{Bf16, Element, F32};
    use crate::ptx::{Parameter, block, fma, load_f32, load_u32};

    #[inline(always)]
    unsafe fn descend<const N: usize>(args: &Sgd) {
        let (step, expired) = (-load_f32(args.rate) * args.scale, load_u32(args.watch.status) != 0);
        args.sweep.visit::<DEPTH, _>(
            block(),
            |row, col| (F32::fetch::<N>(&args.master, row, col), F32::fetch::<N>(&args.gradient, row, col)),
            |row, col, (weight, gradient)| {
                if expired {
                    return;
                }
                let new: [f32; N] =
                    core::array::from_fn(|i| fma(step, F32::get(&gradient, i), F32::get(&weight, i)));
                F32::put(&args.master, row, col, new);
                if args.rounded.is_present() {
                    Bf16::put(&args.rounded, row, col, new);
                }
            },
        );
    }

    #[inline(always)]
    pub unsafe fn sgd(args: Parameter<Sgd>) {
        let args = args.read();
        if args.sweep.lanes == 1 { descend::<1>(&args) } else { descend::<4>(&args) }
    }
}
