//! `y = x W^T + b`, and the pair of such GEMMs that SwiGLU joins.

use crate::model::module::{Context, Layer};
use crate::model::params::ParamId;
use crate::program::kernels::{Pointwise, Sum};
use crate::program::{Accumulator, Builder, Epilogue, Function, Gemm, Layout, Over, View};

#[derive(Clone)]
pub struct Linear {
    /// `[out, in]`, or with counts `[experts * out, in]`.
    weight: ParamId,
    bias: Option<ParamId>,
    /// The number of tokens of each expert, which makes the GEMMs grouped ones. See [`Gemm::counts`].
    counts: Option<View>,
    /// Whether its GEMMs run in FP8 when the model does.
    allows_fp8: bool,
    x: View,
    dy: View,
}

impl Linear {
    pub fn new(weight: ParamId) -> Self {
        Self { weight, bias: None, counts: None, allows_fp8: true, x: View::default(), dy: View::default() }
    }

    pub fn with_bias(self, bias: ParamId) -> Self {
        Self { bias: Some(bias), ..self }
    }

    pub fn with_optional_bias(self, bias: Option<ParamId>) -> Self {
        Self { bias, ..self }
    }

    pub fn with_counts(self, counts: View) -> Self {
        Self { counts: Some(counts), ..self.without_fp8() }
    }

    pub fn without_fp8(self) -> Self {
        Self { allows_fp8: false, ..self }
    }

    fn out_features(&self, ctx: &Context) -> u64 {
        ctx.params.value(self.weight).mat.rows / self.counts.map_or(1, |counts| counts.mat.cols)
    }

    fn emit(&self, builder: &mut Builder, gemm: Gemm<View>) {
        if self.allows_fp8 {
            builder.dense_gemm(gemm)
        } else {
            builder.kernel(Gemm { counts: self.counts, ..gemm })
        }
    }

    /// The forward pass into a given matrix, which may be of another type than `x`.
    pub fn forward_into(&mut self, ctx: &mut Context, x: View, y: View) {
        self.x = x;
        let epilogue = Epilogue { bias: self.bias.map(|bias| ctx.params.value(bias)), ..Epilogue::store(y) };
        self.emit(&mut ctx.builder, Gemm::new(Layout::Forward, x, ctx.params.value(self.weight), epilogue));
    }
}

impl Layer for Linear {
    fn forward(&mut self, ctx: &mut Context, x: View) -> View {
        let out_features = self.out_features(ctx);
        let y = ctx.builder.temporary(x.mat.dtype, x.mat.rows, out_features); // [tokens, out]
        self.forward_into(ctx, x, y);
        y
    }

    fn input_gradient(&mut self, ctx: &mut Context, dy: View) -> View {
        self.dy = dy;
        let dx = ctx.builder.like(self.x); // [tokens, in]
        let weight = ctx.params.value(self.weight);
        self.emit(&mut ctx.builder, Gemm::new(Layout::InputGradient, dy, weight, Epilogue::store(dx)));
        dx
    }

    fn weight_gradient(&self, ctx: &mut Context) {
        let epilogue = ctx.gradient(self.weight).epilogue(); // [out, in]
        self.emit(&mut ctx.builder, Gemm::new(Layout::WeightGradient, self.dy, self.x, epilogue));
        if let Some(bias) = self.bias {
            bias_gradient(ctx, bias, self.dy);
        }
    }
}

/// Emits the gradient of a bias, given that of the tokens that it was added to.
pub fn bias_gradient(ctx: &mut Context, bias: ParamId, dy: View) {
    let Accumulator { out, accumulate } = ctx.gradient(bias);
    ctx.builder.kernel(Sum { input: dy, over: Over::EachColumn, out, accumulate });
}

/// `y = silu(x G^T) * (x U^T)`. The weight is `G` stacked above `U`, so the backward pass is that of one linear layer.
#[derive(Clone)]
pub struct SwiGlu {
    gate_up: Linear,
    /// `x G^T` and `x U^T`, each `[tokens, hidden]`.
    halves: [View; 2],
}

impl SwiGlu {
    pub fn new(gate_up: Linear) -> Self {
        Self { gate_up, halves: Default::default() }
    }
}

impl Layer for SwiGlu {
    fn forward(&mut self, ctx: &mut Context, x: View) -> View {
        let weight = ctx.params.value(self.gate_up.weight);
        let hidden = self.gate_up.out_features(ctx) / 2;
        let gate = ctx.builder.temporary(x.mat.dtype, x.mat.rows, hidden); // [tokens, hidden]
        let up = ctx.builder.like(gate);
        let y = ctx.builder.like(gate);
        self.gate_up.x = x;
        self.halves = [gate, up];
        // With experts, gate and up weights alternate down the stack. Each half is a view of all but `hidden` rows, and
        // `gap` skips the other half's rows between experts.
        let half = |first| weight.rows(first, weight.mat.rows - hidden);
        let bias = |first| self.gate_up.bias.map(|bias| ctx.params.value(bias).cols(first, hidden));
        let stored = Epilogue { bias: bias(0), ..Epilogue::store(gate) };
        let gated =
            Epilogue { bias: bias(hidden), second: Some(up), ..Epilogue::new(Function::SwiGlu, y, &[gate]) };
        let parts = vec![(half(0), stored), (half(hidden), gated)];
        self.gate_up
            .emit(&mut ctx.builder, Gemm { gap: hidden, ..Gemm::with_parts(Layout::Forward, x, parts) });
        y
    }

    fn input_gradient(&mut self, ctx: &mut Context, dy: View) -> View {
        let hidden = dy.mat.cols;
        let both = ctx.builder.temporary(dy.mat.dtype, dy.mat.rows, 2 * hidden); // [tokens, gate and up]
        let epilogue = Epilogue {
            second: Some(both.cols(hidden, hidden)),
            ..Epilogue::new(Function::SwiGluBackward, both.cols(0, hidden), &self.halves)
        };
        ctx.builder.kernel(Pointwise { input: dy, epilogue });
        self.gate_up.input_gradient(ctx, both)
    }

    fn weight_gradient(&self, ctx: &mut Context) {
        self.gate_up.weight_gradient(ctx);
    }
}
