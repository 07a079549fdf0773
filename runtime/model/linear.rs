//! `y = x W^T`.

use super::{Layer, Parameter};
use crate::plan::{Builder, Gemm, Kernel, Layout, Sink, View};

/// Its weight is `[out, in]`.
pub struct Linear(pub Parameter);

impl Layer for Linear {
    fn forward(&self, step: &mut Builder, x: View) -> View {
        let y = step.temporary(x.mat.dtype, x.mat.rows, self.0.value.mat.rows); // [rows, out]
        step.kernel(Kernel::Gemm(Gemm::new(Layout::Forward, x, self.0.value, Sink::store(y))));
        y
    }

    fn input_gradient(&self, step: &mut Builder, x: View, dy: View) -> View {
        let dx = step.like(x); // [rows, in]
        step.kernel(Kernel::Gemm(Gemm::new(Layout::InputGradient, dy, self.0.value, Sink::store(dx))));
        dx
    }

    fn weight_gradient(&self, step: &mut Builder, x: View, dy: View, accumulate: bool) {
        let dw = if accumulate { Sink::accumulate(self.0.gradient) } else { Sink::store(self.0.gradient) }; // [out, in]
        step.kernel(Kernel::Gemm(Gemm::new(Layout::WeightGradient, dy, x, dw)));
    }

    fn parameters(&self) -> &[Parameter] {
        std::slice::from_ref(&self.0)
    }
}
