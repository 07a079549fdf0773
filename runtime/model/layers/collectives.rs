//! Collectives as layers: one operation in the forward pass, and one in the backward pass.

use super::sequential::Sequential;
use crate::model::module::{Context, Layer, Microbatch, Module};
use crate::program::{Axis, Builder, Operation, View};

/// Wraps a module whose ranks each take all tokens and compute a partial sum of the result.
///
/// The partial sums are all-reduced. With sequence parallelism the tokens are all-gathered before the module, and the
/// partial sums are reduce-scattered after it.
pub fn tensor_parallel(inner: impl Module + 'static) -> Sequential {
    Sequential::default().then(TensorParallelEdge::Enter).then(inner).then(TensorParallelEdge::Leave)
}

/// One side of [`tensor_parallel`].
pub enum TensorParallelEdge {
    /// Gives every rank all tokens.
    Enter,
    /// Adds up the ranks' partial sums.
    Leave,
}

impl Module for TensorParallelEdge {
    fn layer(&self, _ctx: &mut Context, microbatch: &Microbatch) -> Box<dyn Layer> {
        let enter = match &microbatch.sequence_counts {
            Some(counts) => CollectiveLayer {
                axis: Axis::Tp,
                forward: Flow::AllGather(counts.clone()),
                backward: Flow::ReduceScatter(counts.clone()),
            },
            None => CollectiveLayer { axis: Axis::Tp, forward: Flow::Identity, backward: Flow::AllReduce },
        };
        Box::new(match self {
            Self::Enter => enter,
            Self::Leave => enter.reversed(),
        })
    }
}

/// What a [`CollectiveLayer`] does to the tokens in one direction.
#[derive(Clone)]
pub enum Flow {
    Identity,
    /// Every member gets the sum.
    AllReduce,
    /// Each member gets its count of the sum's tokens.
    ReduceScatter(Vec<u64>),
    /// Each member brings its count of tokens, and gets all of them.
    AllGather(Vec<u64>),
}

/// A layer that runs one collective in the forward pass and another in the backward pass.
///
/// Suppose that every member goes on to compute the same loss. If the two flows are each other's transposes, the
/// gradient is that of the sum of the members' losses. If `Identity` is paired with `AllReduce`, it is that of one
/// member's loss.
#[derive(Clone)]
pub struct CollectiveLayer {
    pub axis: Axis,
    pub forward: Flow,
    pub backward: Flow,
}

impl CollectiveLayer {
    /// The layer whose forward pass is this one's backward pass.
    pub fn reversed(&self) -> Self {
        Self { axis: self.axis, forward: self.backward.clone(), backward: self.forward.clone() }
    }

    fn emit(&self, builder: &mut Builder, flow: &Flow, input: View) -> View {
        let group = builder.group(self.axis);
        let mut output = |tokens| builder.temporary(input.mat.dtype, tokens, input.mat.cols);
        let (out, operation) = match flow.clone() {
            _ if group.size == 1 => return input,
            Flow::Identity => return input,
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

impl Layer for CollectiveLayer {
    fn forward(&mut self, ctx: &mut Context, x: View) -> View {
        self.emit(&mut ctx.builder, &self.forward, x)
    }

    fn input_gradient(&mut self, ctx: &mut Context, dy: View) -> View {
        self.emit(&mut ctx.builder, &self.backward, dy)
    }
}
