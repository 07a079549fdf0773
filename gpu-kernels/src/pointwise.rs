//! Functions of one element: as kernels of their own, and as the epilogue of a GEMM.
//!
//! A value is rounded to the output's type before the bias and again before the function. So an epilogue gives
//! the same bits as a plain GEMM followed by the separate kernel.

use crate::math::{gelu, gelu_slope, silu_and_slope};
use crate::matrix::Mat;
use crate::sweep::Sweep;
use core::array::from_fn;

/// The function applied to a value `v`, given the elements `a` and `b` of the [`EpilogueArgs::inputs`].
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Function {
    /// `v`.
    #[default]
    Store,
    /// `v + a`. With `a` as the output itself, it accumulates.
    Add,
    /// `gelu(v)`; the second result is `v`.
    Gelu,
    /// `v gelu'(a)`.
    GeluBackward,
    /// `silu(a) v` for the gate `a`; the second result is `v`.
    SwiGlu,
    /// The gate's gradient `v b silu'(a)`; the second result is the other half's, `v silu(a)`.
    SwiGluBackward,
}

impl Function {
    /// How many of the inputs it reads.
    #[inline(always)]
    pub const fn inputs(self) -> usize {
        // The compiler would turn a `match` into a table in global memory, and a GEMM's epilogue would load from it.
        let read_two = Self::SwiGluBackward.bit();
        let read_any = Self::Add.bit() | Self::GeluBackward.bit() | Self::SwiGlu.bit() | read_two;
        (self.bit() & read_any != 0) as usize + (self.bit() & read_two != 0) as usize
    }

    /// Its bit in a set of functions.
    #[inline(always)]
    const fn bit(self) -> u32 {
        1 << self as u32
    }

    /// The first and second results.
    #[inline(always)]
    pub fn apply<const N: usize>(self, v: [f32; N], a: [f32; N], b: [f32; N]) -> ([f32; N], [f32; N]) {
        match self {
            Self::Store => (v, v),
            Self::Add => (from_fn(|i| v[i] + a[i]), v),
            Self::Gelu => (v.map(gelu), v),
            Self::GeluBackward => (from_fn(|i| v[i] * gelu_slope(a[i])), v),
            Self::SwiGlu => (from_fn(|i| silu_and_slope(a[i]).0 * v[i]), v),
            Self::SwiGluBackward => {
                let gate = a.map(silu_and_slope);
                (from_fn(|i| v[i] * b[i] * gate[i].1), from_fn(|i| v[i] * gate[i].0))
            }
        }
    }
}

/// Where values go, and through which function. All its matrices have one type.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct EpilogueArgs {
    /// The first result.
    pub out: Mat,
    /// The second result, if it is wanted.
    pub second: Mat,
    /// The function's other operands.
    pub inputs: [Mat; 2],
    /// One row, added to every row of values first, if it is present.
    pub bias: Mat,
    /// The function.
    pub function: Function,
}

impl EpilogueArgs {
    /// Whether every matrix can be accessed in vectors of `vector_width` elements.
    pub fn splits_into(&self, vector_width: u64) -> bool {
        [self.out, self.second, self.inputs[0], self.inputs[1], self.bias]
            .iter()
            .all(|m| m.splits_into(vector_width))
    }
}

/// Vectors that a thread takes.
pub const DEPTH: usize = 1;

/// The argument of the pointwise kernels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PointwiseArgs {
    /// The values.
    pub input: Mat,
    /// The function to apply to them, and where its results go.
    pub output: EpilogueArgs,
    /// Vectors hold 16 bytes of the wider type, or one element.
    pub sweep: Sweep,
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{Bf16, F32, Scalar, add, for_element};
    use crate::matrix::DType;
    use crate::ptx::{KernelParam, Raw, block};

    impl EpilogueArgs {
        /// Starts loading the bias of `N` columns.
        #[inline(always)]
        pub(crate) unsafe fn fetch_bias<T: Scalar, const N: usize>(&self, col: u64) -> Raw {
            if self.bias.is_present() { T::fetch::<N>(&self.bias, 0, col) } else { [0; 4] }
        }

        /// Starts loading the function's other operands.
        #[inline(always)]
        pub(crate) unsafe fn fetch_inputs<T: Scalar, const N: usize>(&self, row: u64, col: u64) -> [Raw; 2] {
            let mut fetched = [[0; 4]; 2];
            for i in 0..2 {
                if i < self.function.inputs() {
                    fetched[i] = T::fetch::<N>(&self.inputs[i], row, col);
                }
            }
            fetched
        }

        /// Stores the results for `N` values that are already rounded to `T`.
        #[inline(always)]
        pub(crate) unsafe fn finish<T: Scalar, const N: usize>(
            &self,
            (row, col): (u64, u64),
            mut values: [f32; N],
            bias: Raw,
            [a, b]: [Raw; 2],
        ) {
            if self.bias.is_present() {
                values = T::round(add(values, T::widen(bias)));
            }
            let (first, second) = self.function.apply(values, T::widen(a), T::widen(b));
            T::put(&self.out, row, col, first);
            if self.second.is_present() {
                T::put(&self.second, row, col, second);
            }
        }

        /// Rounds `N` values, loads what the function needs and stores the results.
        #[inline(always)]
        pub(crate) unsafe fn write<T: Scalar, const N: usize>(&self, row: u64, col: u64, values: [f32; N]) {
            let bias = self.fetch_bias::<T, N>(col);
            let inputs = self.fetch_inputs::<T, N>(row, col);
            self.finish::<T, N>((row, col), T::round(values), bias, inputs);
        }
    }

    #[inline(always)]
    unsafe fn convert<I: Scalar, O: Scalar, const N: usize>(args: &PointwiseArgs) {
        let PointwiseArgs { input, output, sweep } = args;
        sweep.visit::<DEPTH, _>(
            block(),
            #[inline(always)]
            |row, col| {
                (
                    I::fetch::<N>(input, row, col),
                    output.fetch_bias::<O, N>(col),
                    output.fetch_inputs::<O, N>(row, col),
                )
            },
            #[inline(always)]
            |row, col, (values, bias, inputs)| {
                let values = if I::BYTES > O::BYTES { O::round(I::widen(values)) } else { I::widen(values) };
                output.finish::<O, N>((row, col), values, bias, inputs);
            },
        );
    }

    #[inline(always)]
    unsafe fn map<T: Scalar, const N: usize>(args: &PointwiseArgs) {
        convert::<T, T, N>(args);
    }

    /// The argument with a constant function, no bias and no second result. That saves enough registers for full
    /// occupancy.
    #[inline(always)]
    unsafe fn plain(args: KernelParam<PointwiseArgs>, function: Function) -> PointwiseArgs {
        let mut args = args.read();
        args.output = EpilogueArgs { function, bias: Mat::default(), second: Mat::default(), ..args.output };
        args
    }

    /// Any function, between any two types.
    #[inline(always)]
    pub unsafe fn pointwise(args: KernelParam<PointwiseArgs>) {
        any_types(&args.read());
    }

    /// A copy between any two types.
    #[inline(always)]
    pub unsafe fn cast(args: KernelParam<PointwiseArgs>) {
        any_types(&plain(args, Function::Store));
    }

    /// One function within one type.
    #[inline(always)]
    pub unsafe fn only(args: KernelParam<PointwiseArgs>, function: Function) {
        let args = plain(args, function);
        for_element!(args.input.dtype, args.sweep.vector_width, map(&args));
    }

    #[inline(always)]
    unsafe fn any_types(args: &PointwiseArgs) {
        match (args.input.dtype, args.output.out.dtype, args.sweep.vector_width) {
            (DType::F32, DType::Bf16, 1) => convert::<F32, Bf16, 1>(args),
            (DType::F32, DType::Bf16, _) => convert::<F32, Bf16, 4>(args),
            (DType::Bf16, DType::F32, 1) => convert::<Bf16, F32, 1>(args),
            (DType::Bf16, DType::F32, _) => convert::<Bf16, F32, 4>(args),
            (dtype, _, vector_width) => for_element!(dtype, vector_width, map(args)),
        }
    }
}
