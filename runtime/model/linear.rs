//! `y = x W^T + b`, and the pair of such GEMMs that SwiGLU joins.

use super::layer::Layer;
use super::parameter::Operand;
use crate::program::kernels::Pointwise;
use crate::program::{Builder, Epilogue, Function, Gemm, Layout, View};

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

    fn gemm(&self, builder: &mut Builder, layout: Layout, a: View, b: View, epilogue: Epilogue<View>) {
        builder.kernel(Gemm { counts: self.counts, ..Gemm::new(layout, a, b, epilogue) });
    }

    /// The forward pass into a matrix of any type.
    pub fn forward_into(&mut self, builder: &mut Builder, x: View, y: View) {
        self.x = x;
        let epilogue = Epilogue { bias: self.bias.map(|bias| bias.value), ..Epilogue::store(y) };
        self.gemm(builder, Layout::Forward, x, self.weight.value, epilogue);
    }
}

impl Layer for Linear {
    fn forward(&mut self, builder: &mut Builder, x: View) -> View {
        let y = builder.temporary(x.mat.dtype, x.mat.rows, self.width()); // [rows, out]
        self.forward_into(builder, x, y);
        y
    }

    fn input_gradient(&mut self, builder: &mut Builder, dy: View) -> View {
        self.dy = dy;
        let dx = builder.like(self.x); // [rows, in]
        self.gemm(builder, Layout::InputGradient, dy, self.weight.value, Epilogue::store(dx));
        dx
    }

    fn weight_gradient(&self, builder: &mut Builder, accumulate: bool) {
        let dw = self.weight.gradient; // [out, in]
        let epilogue = if accumulate { Epilogue::accumulate(dw) } else { Epilogue::store(dw) };
        self.gemm(builder, Layout::WeightGradient, self.dy, self.x, epilogue);
        if let Some(bias) = self.bias {
            bias.bias_gradient(builder, self.dy, accumulate);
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
    fn forward(&mut self, builder: &mut Builder, x: View) -> View {
        let weight = self.both.weight.value;
        let hidden = self.both.width() / 2;
        let [gate, up, y] = [(); 3].map(|()| builder.temporary(x.mat.dtype, x.mat.rows, hidden)); // [rows, hidden]
        self.both.x = x;
        self.halves = [gate, up];
        let half = |first| weight.rows(first, weight.mat.rows - hidden);
        let gated = Epilogue { second: Some(up), ..Epilogue::new(Function::SwiGlu, y, &[gate]) };
        let parts = vec![(half(0), Epilogue::store(gate)), (half(hidden), gated)];
        let counts = self.both.counts;
        builder.kernel(Gemm { layout: Layout::Forward, a: x, parts, counts, gap: hidden });
        y
    }

    fn input_gradient(&mut self, builder: &mut Builder, dy: View) -> View {
        let hidden = dy.mat.cols;
        let both = builder.temporary(dy.mat.dtype, dy.mat.rows, 2 * hidden); // [rows, gate and up]
        let epilogue = Epilogue::new(Function::SwiGluBackward, both.cols(0, hidden), &self.halves);
        builder.kernel(Pointwise {
            input: dy,
            epilogue: Epilogue { second: Some(both.cols(hidden, hidden)), ..epilogue },
        });
        self.both.input_gradient(builder, both)
    }

    fn weight_gradient(&self, builder: &mut Builder, accumulate: bool) {
        self.both.weight_gradient(builder, accumulate);
    }
}
