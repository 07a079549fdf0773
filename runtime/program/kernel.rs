//! The operations that a rank runs by itself.
//!
//! `M` is how a matrix is named: a [`super::View`] in a program, or a [`Mat`] once it has an address.

use super::Access::{self, Read, Write};
use super::{Draw, Function, Layout, Mat};
use gpu_kernels::control::{Decide, Shares};
use gpu_kernels::norm::{Norm, NormInputGradient, NormWeightGradient};
use gpu_kernels::optimizer::AdamW;
use gpu_kernels::routing::choose::{Route, RouteBackward};
use gpu_kernels::routing::{regroup::Regroup, sort::Sort, spread::Spread};

/// Where values go, and through which [`Function`].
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

    pub(super) fn map<N>(&self, f: &mut impl FnMut(M, Access) -> N) -> Epilogue<N> {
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
}

/// One matrix times one or several others.
#[derive(Clone, Debug, PartialEq)]
pub struct Gemm<M> {
    pub layout: Layout,
    pub a: M,
    /// Each B, and what becomes of its GEMM. An epilogue may read what an earlier one stored.
    pub parts: Vec<(M, Epilogue<M>)>,
    /// Routed rows: one row of counts on the device, with A's rows as their capacity. Each group's rows start at a
    /// multiple of 64, with zeros between. The groups' weights, or their gradients, are stacked down the rows.
    pub counts: Option<M>,
    /// Rows of something else that lie between one group's weight and the next's.
    pub gap: u64,
}

impl<M: Copy> Gemm<M> {
    /// A GEMM with one B and fixed rows.
    pub fn new(layout: Layout, a: M, b: M, epilogue: Epilogue<M>) -> Self {
        Self { layout, a, parts: vec![(b, epilogue)], counts: None, gap: 0 }
    }

    pub(super) fn map<N>(&self, f: &mut impl FnMut(M, Access) -> N) -> Gemm<N> {
        Gemm {
            layout: self.layout,
            gap: self.gap,
            a: f(self.a, Read),
            counts: self.counts.map(|m| f(m, Read)),
            parts: self.parts.iter().map(|(b, epilogue)| (f(*b, Read), epilogue.map(f))).collect(),
        }
    }
}

/// What a sum leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Over {
    /// One number.
    All,
    /// A number for each row.
    EachRow,
    /// A number for each column.
    EachColumn,
}

/// One kernel launch.
#[derive(Clone, Debug, PartialEq)]
pub enum Kernel<M> {
    Gemm(Gemm<M>),
    Pointwise {
        input: M,
        epilogue: Epilogue<M>,
    },
    /// `out` is dense f32.
    Sum {
        input: M,
        over: Over,
        out: M,
        accumulate: bool,
    },
    /// The sum of the matrices of `out`'s shape that are stacked in `input`, in order, rounded once.
    SumRanks {
        input: M,
        out: M,
    },
    /// `loss = scale * sum((input - target)^2)`, and its gradient.
    SquaredError {
        input: M,
        target: Option<M>,
        scale: f32,
        loss: M,
        accumulate: bool,
        gradient: Option<M>,
    },
    /// `out[r] = input[index[r]]`, or zeros where that is past the last row. `limit` holds how many rows are wanted.
    Pack {
        input: M,
        index: M,
        limit: Option<M>,
        out: M,
    },
    /// `out[r] = sum over j of weights[r, j] * input[index[r, j]]`, likewise, and then plus the addend.
    Unpack {
        input: M,
        index: M,
        weights: Option<M>,
        addend: Option<M>,
        out: M,
    },
    /// `master -= rate * scale * gradient`, with a copy in `rounded`.
    Sgd {
        master: M,
        gradient: M,
        rounded: Option<M>,
        rate: M,
        scale: f32,
    },
    /// Normal random numbers for the step whose number `step` holds.
    Normal {
        out: M,
        step: M,
        draw: Draw,
    },
    Norm(Norm<M>),
    NormInputGradient(NormInputGradient<M>),
    NormWeightGradient(NormWeightGradient<M>),
    Route(Route<M>),
    RouteBackward(RouteBackward<M>),
    Sort(Sort<M>),
    Regroup(Regroup<M>),
    Spread(Spread<M>),
    Decide(Decide<M>),
    Shares(Shares<M>),
    /// `rounded` takes the new weights in bf16. `squares` takes [`AdamW::partial_sums`], unless there is no update.
    AdamW {
        operands: AdamW<M>,
        rounded: Option<M>,
        squares: Option<M>,
    },
}

impl<M: Copy> Kernel<M> {
    /// The same kernel with every matrix passed through `f`. This alone says what a kernel reads and writes.
    pub fn map<N>(&self, mut f: impl FnMut(M, Access) -> N) -> Kernel<N> {
        match *self {
            Self::Gemm(ref gemm) => Kernel::Gemm(gemm.map(&mut f)),
            Self::Pointwise { input, ref epilogue } => {
                Kernel::Pointwise { input: f(input, Read), epilogue: epilogue.map(&mut f) }
            }
            Self::Sum { input, over, out, accumulate } => {
                Kernel::Sum { input: f(input, Read), over, out: f(out, Write), accumulate }
            }
            Self::SumRanks { input, out } => Kernel::SumRanks { input: f(input, Read), out: f(out, Write) },
            Self::SquaredError { input, target, scale, loss, accumulate, gradient } => Kernel::SquaredError {
                input: f(input, Read),
                target: target.map(|m| f(m, Read)),
                scale,
                loss: f(loss, Write),
                accumulate,
                gradient: gradient.map(|m| f(m, Write)),
            },
            Self::Pack { input, index, limit, out } => Kernel::Pack {
                input: f(input, Read),
                index: f(index, Read),
                limit: limit.map(|m| f(m, Read)),
                out: f(out, Write),
            },
            Self::Unpack { input, index, weights, addend, out } => Kernel::Unpack {
                input: f(input, Read),
                index: f(index, Read),
                weights: weights.map(|m| f(m, Read)),
                addend: addend.map(|m| f(m, Read)),
                out: f(out, Write),
            },
            Self::Sgd { master, gradient, rounded, rate, scale } => Kernel::Sgd {
                gradient: f(gradient, Read),
                rate: f(rate, Read),
                master: f(master, Write),
                rounded: rounded.map(|m| f(m, Write)),
                scale,
            },
            Self::Normal { out, step, draw } => {
                Kernel::Normal { step: f(step, Read), out: f(out, Write), draw }
            }
            Self::Norm(kernel) => Kernel::Norm(kernel.map(f)),
            Self::NormInputGradient(kernel) => Kernel::NormInputGradient(kernel.map(f)),
            Self::NormWeightGradient(kernel) => Kernel::NormWeightGradient(kernel.map(f)),
            Self::Route(kernel) => Kernel::Route(kernel.map(f)),
            Self::RouteBackward(kernel) => Kernel::RouteBackward(kernel.map(f)),
            Self::Sort(kernel) => Kernel::Sort(kernel.map(f)),
            Self::Regroup(kernel) => Kernel::Regroup(kernel.map(f)),
            Self::Spread(kernel) => Kernel::Spread(kernel.map(f)),
            Self::Decide(kernel) => Kernel::Decide(kernel.map(f)),
            Self::Shares(kernel) => Kernel::Shares(kernel.map(f)),
            Self::AdamW { operands, rounded, squares } => Kernel::AdamW {
                operands: operands.map(&mut f),
                rounded: rounded.map(|m| f(m, Write)),
                squares: squares.map(|m| f(m, Write)),
            },
        }
    }

    /// Its name in messages and traces.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Gemm(gemm) => match gemm.layout {
                Layout::Forward => "linear",
                Layout::InputGradient => "input gradient",
                Layout::WeightGradient => "weight gradient",
            },
            Self::Pointwise { .. } => "pointwise",
            Self::Sum { .. } => "sum",
            Self::SumRanks { .. } => "sum over ranks",
            Self::SquaredError { .. } => "squared error",
            Self::Pack { .. } => "pack",
            Self::Unpack { .. } => "unpack",
            Self::Sgd { .. } => "SGD",
            Self::Normal { .. } => "random input",
            Self::Norm(_) => "norm",
            Self::NormInputGradient(_) => "norm's input gradient",
            Self::NormWeightGradient(_) => "norm's weight gradient",
            Self::Route(_) => "route",
            Self::RouteBackward(_) => "route backward",
            Self::Sort(_) => "sort by expert",
            Self::Regroup(_) => "regroup",
            Self::Spread(_) => "unpack backward",
            Self::Decide(_) => "decide",
            Self::Shares(_) => "update shares",
            Self::AdamW { .. } => "AdamW",
        }
    }
}
