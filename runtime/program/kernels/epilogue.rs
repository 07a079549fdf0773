//! Elementwise epilogues (a bias, an activation, a residual), fused into a GEMM or run as a kernel of their own.

use super::checks::{expect, expect_float, expect_like};
use super::host_math::round_all;
use super::launch::{flat, sweep};
use super::{HostMemory, KernelOp, LaunchList};
use crate::Result;
use crate::error::require;
use crate::program::Access::{self, Read, Write};
use crate::program::{DType, Function, Mat};
use gpu_kernels::pointwise::{DEPTH, EpilogueArgs, PointwiseArgs};
use gpu_kernels::table;

/// A [`Function`] to apply to each value, with the matrices that it reads and writes.
#[derive(Clone, Debug, PartialEq)]
pub struct Epilogue<M> {
    pub function: Function,
    pub out: M,
    pub second: Option<M>,
    pub inputs: [Option<M>; 2],
    pub bias: Option<M>,
}

impl<M: Copy> Epilogue<M> {
    /// `out = function(value, inputs)`.
    pub fn new(function: Function, out: M, inputs: &[M]) -> Self {
        Self { function, out, second: None, inputs: [0, 1].map(|i| inputs.get(i).copied()), bias: None }
    }

    /// `out = value`.
    pub fn store(out: M) -> Self {
        Self::new(Function::Store, out, &[])
    }

    /// `out += value`.
    pub fn accumulate(out: M) -> Self {
        Self::new(Function::Add, out, &[out])
    }

    pub(crate) fn map<N>(&self, f: &mut impl FnMut(M, Access) -> N) -> Epilogue<N> {
        Epilogue {
            function: self.function,
            inputs: self.inputs.map(|input| input.map(|m| f(m, Read))),
            bias: self.bias.map(|m| f(m, Read)),
            out: f(self.out, Write),
            second: self.second.map(|m| f(m, Write)),
        }
    }
}

impl Epilogue<Mat> {
    /// The epilogue of `count` rows from `first` on.
    pub fn rows(&self, first: u64, count: u64) -> Self {
        let slice = |mat: Mat| mat.slice_rows(first, count);
        Self {
            out: slice(self.out),
            second: self.second.map(slice),
            inputs: self.inputs.map(|m| m.map(slice)),
            ..*self
        }
    }

    /// The epilogue of `count` columns from `first` on.
    pub(super) fn cols(&self, first: u64, count: u64) -> Self {
        self.map(&mut |mat, _| mat.slice_cols(first, count))
    }

    /// The same epilogue as device code takes it.
    pub fn args(&self) -> EpilogueArgs {
        EpilogueArgs {
            function: self.function,
            out: self.out,
            second: self.second.unwrap_or_default(),
            inputs: self.inputs.map(Option::unwrap_or_default),
            bias: self.bias.unwrap_or_default(),
        }
    }

    /// Whether the Hopper GEMM can run it. That epilogue moves eight columns at a time and keeps strides in 32 bits,
    /// and it can only store or accumulate an f32 output.
    pub fn suits_wgmma(&self) -> bool {
        let plain = *self == Self::store(self.out) || *self == Self::accumulate(self.out);
        let vector_width = 16 / self.out.dtype.bytes();
        let mut strides_fit = true;
        self.map(&mut |mat, _| strides_fit &= u32::try_from(mat.stride).is_ok());
        strides_fit
            && self.args().splits_into(vector_width)
            && self.out.cols.is_multiple_of(8)
            && (self.out.dtype == DType::Bf16 || plain)
    }

    pub(super) fn validate(&self, rows: u64, cols: u64) -> Result<()> {
        let function = self.function;
        expect_float("output", &self.out)?;
        expect("output", &self.out, self.out.dtype, rows, cols)?;
        expect_like("second output", self.second.as_ref(), &self.out)?;
        expect_like("bias", self.bias.as_ref(), &Mat { rows: 1, ..self.out })?;
        for (index, input) in self.inputs.iter().enumerate() {
            require!(
                input.is_some() == (index < function.inputs()),
                "{function:?} takes {} inputs",
                function.inputs()
            );
            expect_like("epilogue's input", input.as_ref(), &self.out)?;
        }
        require!(
            function != Function::SwiGluBackward || self.second.is_some(),
            "{function:?} has two outputs"
        );
        Ok(())
    }

    /// Passes a row of values through the function on the CPU. The rows of absent matrices are empty.
    #[inline(always)]
    pub(super) fn apply(
        &self,
        values: &[f32],
        bias: &[f32],
        inputs: [&[f32]; 2],
        [first, second]: [&mut [f32]; 2],
    ) {
        first.copy_from_slice(values);
        round_all(self.out.dtype, first);
        if !bias.is_empty() {
            first.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
            round_all(self.out.dtype, first);
        }
        // An input that the function ignores may be any row of the right length.
        let inputs = inputs.map(|input| if input.is_empty() { values } else { input });
        // Each arm is a loop of its own, with no branch on the function inside it.
        match self.function {
            Function::Store => apply_to_row(Function::Store, inputs, first, second),
            Function::Add => apply_to_row(Function::Add, inputs, first, second),
            other => apply_to_row(other, inputs, first, second),
        }
    }
}

/// Replaces each value with the function's first result, and stores the second results that `seconds` has room for.
#[inline(always)]
fn apply_to_row(function: Function, [a, b]: [&[f32]; 2], values: &mut [f32], seconds: &mut [f32]) {
    let elements = values.iter_mut().zip(a).zip(b);
    if seconds.is_empty() {
        for ((value, &a), &b) in elements {
            ([*value], _) = function.apply([*value], [a], [b]);
        }
    } else {
        for (((value, &a), &b), second) in elements.zip(seconds) {
            ([*value], [*second]) = function.apply([*value], [a], [b]);
        }
    }
}

/// An epilogue on its own, applied to `input`.
#[derive(Clone, Debug, PartialEq)]
pub struct Pointwise<M> {
    pub input: M,
    pub epilogue: Epilogue<M>,
}

impl<M: Copy> Pointwise<M> {
    pub(super) fn map<N>(&self, mut f: impl FnMut(M, Access) -> N) -> Pointwise<N> {
        Pointwise { input: f(self.input, Read), epilogue: self.epilogue.map(&mut f) }
    }
}

impl KernelOp for Pointwise<Mat> {
    fn name(&self) -> &'static str {
        "pointwise"
    }

    fn validate(&self) -> Result<()> {
        expect_float("input", &self.input)?;
        self.epilogue.validate(self.input.rows, self.input.cols)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let EpilogueArgs { out, second, inputs: [a, b], bias, .. } = self.epilogue.args();
        let bias = memory.read(&bias);
        memory.map_elements(
            [self.input, a, b],
            [out, second],
            #[inline(always)]
            |col, [values, a, b], outputs| {
                self.epilogue.apply(values, bias.get(col..).unwrap_or_default(), [a, b], outputs)
            },
        );
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let Self { input, ref epilogue } = *self;
        let EpilogueArgs { function, out, second, inputs: [a, b], bias } = epilogue.args();
        let mats = [input, out, second, a, b, bias];
        let mats @ [input, out, second, a, b, _] = if epilogue.bias.is_none() { flat(mats) } else { mats };
        let sweep = sweep(&mats, DEPTH)?;
        let entry = match function {
            _ if epilogue.bias.is_some() || epilogue.second.is_some() => table::pointwise_any,
            Function::Store => table::cast,
            Function::Gelu if input.dtype == out.dtype => table::gelu,
            Function::GeluBackward if input.dtype == out.dtype => table::gelu_backward,
            _ => table::pointwise_any,
        };
        let output = EpilogueArgs { function, out, second, inputs: [a, b], bias };
        launches.push(entry, sweep.patches.into(), PointwiseArgs { input, output, sweep })
    }
}
