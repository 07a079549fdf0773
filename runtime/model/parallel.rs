//! Collectives as layers: one operation forward, and one backward.

use super::layer::Layer;
use crate::program::{Axis, Builder, Operation, View};

/// What happens to the rows in one direction.
#[derive(Clone)]
pub enum Flow {
    /// Nothing.
    Keep,
    /// Every member gets the sum.
    AllReduce,
    /// Each member gets its count of the sum's rows.
    ReduceScatter(Vec<u64>),
    /// Each member brings its count of rows, and gets all.
    AllGather(Vec<u64>),
}

/// Where the two flows are each other's transposes, and every member goes on to compute the same loss, the gradient
/// is that of the members' losses added up. With `Keep` opposite `AllReduce` it is that of one.
pub struct Parallel {
    pub axis: Axis,
    pub forward: Flow,
    pub backward: Flow,
}

impl Parallel {
    /// The layer whose forward is this one's backward.
    pub fn reversed(&self) -> Self {
        Self { axis: self.axis, forward: self.backward.clone(), backward: self.forward.clone() }
    }

    fn emit(&self, builder: &mut Builder, flow: &Flow, input: View) -> View {
        let group = builder.group(self.axis);
        let mut output = |rows| builder.temporary(input.mat.dtype, rows, input.mat.cols);
        let (out, operation) = match flow.clone() {
            _ if group.size == 1 => return input,
            Flow::Keep => return input,
            Flow::AllReduce => {
                let out = output(input.mat.rows);
                (out, Operation::AllReduce { input, out })
            }
            Flow::ReduceScatter(counts) => {
                let out = output(counts[group.me]);
                (out, Operation::ReduceScatter { input, out, counts })
            }
            Flow::AllGather(counts) => {
                let out = output(counts.iter().sum());
                (out, Operation::AllGather { input, out, counts })
            }
        };
        builder.collective(self.axis, operation);
        out
    }
}

impl Layer for Parallel {
    fn forward(&mut self, builder: &mut Builder, x: View) -> View {
        self.emit(builder, &self.forward, x)
    }

    fn input_gradient(&mut self, builder: &mut Builder, dy: View) -> View {
        self.emit(builder, &self.backward, dy)
    }
}
