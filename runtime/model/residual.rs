//! A block: `y = x + f(rmsnorm(x)) + b`, or with no norm `y = f(x) + b`.

use super::layer::{Layer, Sequence};
use super::parameter::Operand;
use crate::program::kernels::Pointwise;
use crate::program::{Builder, DType, Epilogue, Function, View};
use gpu_kernels::norm::{Norm, NormInputGradient, NormWeightGradient};

#[derive(Default)]
pub struct Residual {
    /// The norm's gain and epsilon.
    norm: Option<(Operand, f32)>,
    inner: Sequence,
    /// It is added here, after `f` has summed its shards.
    bias: Option<Operand>,
    x: View,
    scales: View,
    dy: View,
    normed_gradient: View,
}

impl Residual {
    pub fn new(norm: Option<(Operand, f32)>, inner: Sequence, bias: Option<Operand>) -> Self {
        Self { norm, inner, bias, ..Self::default() }
    }
}

impl Layer for Residual {
    fn forward(&mut self, builder: &mut Builder, x: View) -> View {
        self.x = x;
        self.scales = builder.temporary(DType::F32, x.mat.rows, 1);
        let normed = self.norm.map_or(x, |(gain, epsilon)| {
            let out = builder.like(x);
            builder.kernel(Norm { input: x, gain: gain.value, out, scales: self.scales, epsilon });
            out
        });
        let input = self.inner.forward(builder, normed);
        let y = builder.like(x);
        let epilogue = match (self.norm, self.bias) {
            (None, None) => return input,
            (None, Some(_)) => Epilogue::store(y),
            (Some(_), _) => Epilogue::new(Function::Add, y, &[x]),
        };
        builder.kernel(Pointwise {
            input,
            epilogue: Epilogue { bias: self.bias.map(|bias| bias.value), ..epilogue },
        });
        y
    }

    fn input_gradient(&mut self, builder: &mut Builder, dy: View) -> View {
        let gradient = self.inner.input_gradient(builder, dy);
        self.dy = dy;
        self.normed_gradient = gradient;
        let Some((gain, _)) = self.norm else { return gradient };
        let input = self.x;
        let scales = self.scales;
        let out = builder.like(dy);
        let norm = NormInputGradient { input, gain: gain.value, scales, gradient, residual: dy, out };
        builder.kernel(norm);
        out
    }

    fn weight_gradient(&self, builder: &mut Builder, accumulate: bool) {
        self.inner.weight_gradient(builder, accumulate);
        if let Some(bias) = self.bias {
            bias.bias_gradient(builder, self.dy, accumulate);
        }
        if let Some((gain, _)) = self.norm {
            builder.kernel(NormWeightGradient {
                input: self.x,
                scales: self.scales,
                gradient: self.normed_gradient,
                out: gain.gradient,
                accumulate: accumulate.into(),
            });
        }
    }
}
