//! Collectives as layers.
//!
//! Each backward is the exact transpose of its forward over the whole group. So where every member goes on to
//! compute the same loss, the gradient is that of the members' losses added up.

use super::Layer;
use crate::plan::{Axis, Builder, Operation, View};

#[derive(Clone, Copy)]
pub enum Parallel {
    /// Every member gets the sum. It is its own backward.
    AllReduce(Axis),
    /// Each member gets its share of the sum's rows. Its backward is `AllGather`.
    ReduceScatter(Axis),
    /// Every member gets all the rows. Its backward is `ReduceScatter`.
    AllGather(Axis),
}

impl Layer for Parallel {
    fn forward(&self, step: &mut Builder, input: View) -> View {
        let (Self::AllReduce(axis) | Self::ReduceScatter(axis) | Self::AllGather(axis)) = *self;
        let (members, rows) = (step.group(axis).size, input.mat.rows);
        let (out_rows, each) = match self {
            Self::AllReduce(_) => (rows, rows),
            Self::ReduceScatter(_) => (rows / members as u64, rows / members as u64),
            Self::AllGather(_) => (rows * members as u64, rows),
        };
        let (out, counts) = (step.temporary(input.mat.dtype, out_rows, input.mat.cols), vec![each; members]);
        let operation = match self {
            Self::AllReduce(_) => Operation::AllReduce { input, out },
            Self::ReduceScatter(_) => Operation::ReduceScatter { input, out, counts },
            Self::AllGather(_) => Operation::AllGather { input, out, counts },
        };
        step.collective(axis, operation);
        out
    }

    fn input_gradient(&self, step: &mut Builder, _x: View, dy: View) -> View {
        let transpose = match *self {
            Self::AllReduce(axis) => Self::AllReduce(axis),
            Self::ReduceScatter(axis) => Self::AllGather(axis),
            Self::AllGather(axis) => Self::ReduceScatter(axis),
        };
        transpose.forward(step, dy)
    }
}
