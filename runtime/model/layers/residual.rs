//! A pre-norm block: `y = x + f(rmsnorm(x)) + b`, or with no norm `y = f(x) + b`.

use super::linear::bias_gradient;
use super::norm::RmsNorm;
use crate::model::module::{Context, Layer, Microbatch, Module};
use crate::model::params::{Init, ParamId, Weight, WeightShape, WeightTable};
use crate::program::kernels::Pointwise;
use crate::program::{Axis, Epilogue, Function, View};

/// The norm and the bias that a [`Residual`] puts around its inner module.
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
    /// With sequence parallelism each tensor-parallel rank sees different tokens here, so the gradients of the gain and
    /// the bias are also summed over those ranks.
    pub sequence_parallel: bool,
}

/// The axes that the gradient of a weight between blocks is summed over.
pub fn between_blocks(sequence_parallel: bool) -> &'static [Axis] {
    if sequence_parallel { &[Axis::Tp, Axis::Dp] } else { &[Axis::Dp] }
}

pub struct Residual {
    inner: Box<dyn Module>,
    norm: Option<RmsNorm>,
    bias: Option<ParamId>,
}

impl Residual {
    pub fn new(table: &mut WeightTable, config: ResidualConfig, inner: impl Module + 'static) -> Self {
        let ResidualConfig { d_model, gain_name, epsilon, bias_name, decays, sequence_parallel } = config;
        let summed_over = between_blocks(sequence_parallel);
        table.begin_bucket();
        let mut declare = |name: String, init| {
            table.declare(Weight {
                summed_over,
                decays,
                ..Weight::new(name, WeightShape::Vector(d_model), init)
            })
        };
        let bias = bias_name.map(|name| declare(name, Init::Zeros));
        let norm = gain_name.map(|name| RmsNorm::new(declare(name, Init::Ones), epsilon));
        Self { inner: Box::new(inner), norm, bias }
    }
}

impl Module for Residual {
    fn layer(&self, ctx: &mut Context, microbatch: &Microbatch) -> Box<dyn Layer> {
        Box::new(ResidualLayer {
            inner: self.inner.layer(ctx, microbatch),
            norm: self.norm.clone(),
            bias: self.bias,
            dy: View::default(),
        })
    }
}

struct ResidualLayer {
    inner: Box<dyn Layer>,
    norm: Option<RmsNorm>,
    bias: Option<ParamId>,
    dy: View,
}

impl Layer for ResidualLayer {
    fn prefetch(&mut self, ctx: &mut Context) {
        self.inner.prefetch(ctx);
    }

    fn forward(&mut self, ctx: &mut Context, x: View) -> View {
        let normed = self.norm.as_mut().map_or(x, |norm| norm.forward(ctx, x));
        let branch = self.inner.forward(ctx, normed);
        if self.norm.is_none() && self.bias.is_none() {
            return branch;
        }
        let y = ctx.builder.like(x);
        let epilogue =
            if self.norm.is_some() { Epilogue::new(Function::Add, y, &[x]) } else { Epilogue::store(y) };
        let bias = self.bias.map(|bias| ctx.params.value(bias));
        ctx.builder.kernel(Pointwise { input: branch, epilogue: Epilogue { bias, ..epilogue } });
        y
    }

    fn input_gradient(&mut self, ctx: &mut Context, dy: View) -> View {
        self.dy = dy;
        let branch = self.inner.input_gradient(ctx, dy);
        self.norm.as_mut().map_or(branch, |norm| norm.input_gradient_plus(ctx, branch, Some(dy)))
    }

    fn weight_gradient(&self, ctx: &mut Context) {
        self.inner.weight_gradient(ctx);
        if let Some(bias) = self.bias {
            bias_gradient(ctx, bias, self.dy);
        }
        if let Some(norm) = &self.norm {
            norm.weight_gradient(ctx);
        }
    }
}
