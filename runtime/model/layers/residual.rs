//! A pre-norm block: `y = x + f(rmsnorm(x)) + b`, or with no norm `y = f(x) + b`.

use super::linear::bias_gradient;
use crate::model::module::{Context, Layer, Microbatch, Module};
use crate::model::params::{Init, ParamId, Weight, WeightShape, WeightTable};
use crate::program::kernels::{Norm, NormInputGradient, NormWeightGradient, Pointwise};
use crate::program::{Accumulator, Axis, DType, Epilogue, Function, View};

/// What a [`Residual`] has round its inner module.
pub struct ResidualConfig {
    pub d_model: u64,
    /// The name of the norm's gain. With none there is neither a norm nor a skip connection.
    pub gain_name: Option<String>,
    /// Added to the mean square in the norm.
    pub epsilon: f32,
    /// The name of a bias. It is added here, after `f` has summed its shards.
    pub bias_name: Option<String>,
    /// Whether weight decay applies to the gain and the bias.
    pub decays: bool,
    /// With sequence parallelism each tensor-parallel rank sees other tokens here, so their gradients are summed too.
    pub sequence_parallel: bool,
}

pub struct Residual {
    inner: Box<dyn Module>,
    weights: ResidualWeights,
}

#[derive(Clone, Copy)]
struct ResidualWeights {
    gain: Option<ParamId>,
    epsilon: f32,
    bias: Option<ParamId>,
}

impl Residual {
    pub fn new(table: &mut WeightTable, config: ResidualConfig, inner: impl Module + 'static) -> Self {
        let ResidualConfig { d_model, gain_name, epsilon, bias_name, decays, sequence_parallel } = config;
        let summed_over: &[Axis] = if sequence_parallel { &[Axis::Tp, Axis::Dp] } else { &[Axis::Dp] };
        table.begin_bucket();
        let mut declare = |name: String, init| {
            table.declare(Weight {
                summed_over,
                decays,
                ..Weight::new(name, WeightShape::Vector(d_model), init)
            })
        };
        let bias = bias_name.map(|name| declare(name, Init::Zeros));
        let gain = gain_name.map(|name| declare(name, Init::Ones));
        Self { inner: Box::new(inner), weights: ResidualWeights { gain, epsilon, bias } }
    }
}

impl Module for Residual {
    fn layer(&self, ctx: &mut Context, microbatch: &Microbatch) -> Box<dyn Layer> {
        Box::new(ResidualLayer {
            inner: self.inner.layer(ctx, microbatch),
            weights: self.weights,
            scales: ctx.builder.temporary(DType::F32, microbatch.local_count(), 1),
            x: View::default(),
            dy: View::default(),
            normed_gradient: View::default(),
        })
    }
}

struct ResidualLayer {
    inner: Box<dyn Layer>,
    weights: ResidualWeights,
    /// `[tokens, 1]`: the reciprocal of each token's root mean square, which both backward kernels of the norm read.
    scales: View,
    x: View,
    dy: View,
    /// The gradient of the norm's output.
    normed_gradient: View,
}

impl Layer for ResidualLayer {
    fn forward(&mut self, ctx: &mut Context, x: View) -> View {
        let ResidualWeights { gain, epsilon, bias } = self.weights;
        self.x = x;
        let normed = gain.map_or(x, |gain| {
            let out = ctx.builder.like(x);
            ctx.builder.kernel(Norm {
                input: x,
                gain: ctx.params.value(gain),
                out,
                scales: self.scales,
                epsilon,
            });
            out
        });
        let branch = self.inner.forward(ctx, normed);
        if gain.is_none() && bias.is_none() {
            return branch;
        }
        let y = ctx.builder.like(x);
        let epilogue =
            if gain.is_some() { Epilogue::new(Function::Add, y, &[x]) } else { Epilogue::store(y) };
        let bias = bias.map(|bias| ctx.params.value(bias));
        ctx.builder.kernel(Pointwise { input: branch, epilogue: Epilogue { bias, ..epilogue } });
        y
    }

    fn input_gradient(&mut self, ctx: &mut Context, dy: View) -> View {
        self.dy = dy;
        self.normed_gradient = self.inner.input_gradient(ctx, dy);
        let Some(gain) = self.weights.gain else { return self.normed_gradient };
        let dx = ctx.builder.like(dy);
        ctx.builder.kernel(NormInputGradient {
            input: self.x,
            gain: ctx.params.value(gain),
            scales: self.scales,
            gradient: self.normed_gradient,
            residual: dy,
            out: dx,
        });
        dx
    }

    fn weight_gradient(&self, ctx: &mut Context) {
        self.inner.weight_gradient(ctx);
        if let Some(bias) = self.weights.bias {
            bias_gradient(ctx, bias, self.dy);
        }
        if let Some(gain) = self.weights.gain {
            let Accumulator { out, accumulate } = ctx.gradient(gain);
            ctx.builder.kernel(NormWeightGradient {
                input: self.x,
                scales: self.scales,
                gradient: self.normed_gradient,
                out,
                accumulate: accumulate.into(),
            });
        }
    }
}
