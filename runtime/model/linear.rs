//! `y = x W^T + b`, and the pair of such products that SwiGLU joins.

use super::layer::Layer;
use super::parameter::Operand;
use crate::plan::{Builder, Function, Gemm, Kernel, Layout, Sink, View};

#[derive(Default)]
pub struct Linear {
    /// `[out, in]`, or with counts `[experts * out, in]`.
    weight: Operand,
    bias: Option<Operand>,
    /// Each expert's rows. See [`Gemm::counts`].
    counts: Option<View>,
    x: View,
    dy: View,
}

impl Linear {
    pub fn new(weight: Operand) -> Self {
        Self { weight, ..Self::default() }
    }

    pub fn with_bias(self, bias: Operand) -> Self {
        Self { bias: Some(bias), ..self }
    }

    pub fn with_counts(self, counts: View) -> Self {
        Self { counts: Some(counts), ..self }
    }

    fn width(&self) -> u64 {
        self.weight.value.mat.rows / self.counts.map_or(1, |counts| counts.mat.cols)
    }

    fn product(&self, step: &mut Builder, layout: Layout, a: View, b: View, sink: Sink<View>) {
        step.kernel(Kernel::Gemm(Gemm { counts: self.counts, ..Gemm::new(layout, a, b, sink) }));
    }

    /// The forward pass into a matrix of any type.
    pub fn forward_into(&mut self, step: &mut Builder, x: View, y: View) {
        self.x = x;
        let sink = Sink { bias: self.bias.map(|bias| bias.value), ..Sink::store(y) };
        self.product(step, Layout::Forward, x, self.weight.value, sink);
    }
}

impl Layer for Linear {
    fn forward(&mut self, step: &mut Builder, x: View) -> View {
        let y = step.temporary(x.mat.dtype, x.mat.rows, self.width()); // [rows, out]
        self.forward_into(step, x, y);
        y
    }

    fn input_gradient(&mut self, step: &mut Builder, dy: View) -> View {
        self.dy = dy;
        let dx = step.like(self.x); // [rows, in]
        self.product(step, Layout::InputGradient, dy, self.weight.value, Sink::store(dx));
        dx
    }

    fn weight_gradient(&self, step: &mut Builder, accumulate: bool) {
        let dw = self.weight.gradient; // [out, in]
        let sink = if accumulate { Sink::accumulate(dw) } else { Sink::store(dw) };
        self.product(step, Layout::WeightGradient, self.dy, self.x, sink);
        if let Some(bias) = self.bias {
            bias.bias_gradient(step, self.dy, accumulate);
        }
    }
}

/// `y = silu(x G^T) * (x U^T)`. The weight is `G` above `U`, so that the backward is that of one linear layer.
pub struct SwiGlu {
    both: Linear,
    /// `x G^T` and `x U^T`.
    halves: [View; 2],
}

impl SwiGlu {
    pub fn new(both: Linear) -> Self {
        Self { both, halves: Default::default() }
    }
}

impl Layer for SwiGlu {
    fn forward(&mut self, step: &mut Builder, x: View) -> View {
        let weight = self.both.weight.value;
        let hidden = self.both.width() / 2;
        let [gate, up, y] = [(); 3].map(|()| step.temporary(x.mat.dtype, x.mat.rows, hidden)); // [rows, hidden]
        self.both.x = x;
        self.halves = [gate, up];
        let half = |first| weight.rows(first, weight.mat.rows - hidden);
        let gated = Sink { second: Some(up), ..Sink::new(Function::SwiGlu, y, &[gate]) };
        let parts = vec![(half(0), Sink::store(gate)), (half(hidden), gated)];
        let counts = self.both.counts;
        step.kernel(Kernel::Gemm(Gemm { layout: Layout::Forward, a: x, parts, counts, gap: hidden }));
        y
    }

    fn input_gradient(&mut self, step: &mut Builder, dy: View) -> View {
        let hidden = dy.mat.cols;
        let both = step.temporary(dy.mat.dtype, dy.mat.rows, 2 * hidden); // [rows, gate and up]
        let sink = Sink::new(Function::SwiGluBackward, both.cols(0, hidden), &self.halves);
        step.kernel(Kernel::Pointwise {
            input: dy,
            sink: Sink { second: Some(both.cols(hidden, hidden)), ..sink },
        });
        self.both.input_gradient(step, both)
    }

    fn weight_gradient(&self, step: &mut Builder, accumulate: bool) {
        self.both.weight_gradient(step, accumulate);
    }
}
