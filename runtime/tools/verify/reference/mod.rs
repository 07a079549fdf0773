//! The whole model in float64, forward and backward. It shares no code with the layers or the kernels.

mod decoder;
mod experts;
mod stack;

use super::matrix::{MatrixF64, add_scaled, dot};
use crate::model::Model;
use std::borrow::Cow;
use std::collections::BTreeMap;

/// Weights or their gradients, by name.
pub type NamedMatrices = BTreeMap<String, MatrixF64>;

/// For each token in a layer, its experts, the best first.
pub type Choices = Vec<Vec<usize>>;

/// A model and its state, in float64.
#[derive(Clone, Copy)]
pub struct ReferenceModel<'a> {
    pub model: Model,
    pub weights: &'a NamedMatrices,
    /// `[layers, experts]`: each expert's fraction of the choices in the step before.
    pub expert_load: &'a MatrixF64,
    /// Each layer's routing, in place of the router's own.
    pub choices: Option<&'a [Choices]>,
    /// Applied to every activation and its gradient. Rounding here shows how much of an error is the format's.
    pub store: &'a dyn Fn(f64) -> f64,
    /// Applied to both operands of each GEMM that an FP8 run computes in FP8. It is `None` for other runs.
    pub gemm_operand: Option<&'a dyn Fn(f64) -> f64>,
}

const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// The results of a forward and a backward pass.
pub struct ReferenceStep {
    /// The last layer's output.
    pub output: MatrixF64,
    /// The mean squared error, or the mean cross-entropy.
    pub loss: f64,
    pub balance: f64,
    /// The gradients of the sum of the two losses.
    pub gradients: NamedMatrices,
    /// The router's logits in each expert layer.
    pub logits: Vec<MatrixF64>,
    pub choices: Vec<Choices>,
    /// The expert load that the next step would take.
    pub expert_load: MatrixF64,
}

impl ReferenceStep {
    /// The norm of all gradients together.
    pub fn norm(&self) -> f64 {
        self.gradients.values().map(|gradient| dot(&gradient.values, &gradient.values)).sum::<f64>().sqrt()
    }
}

/// The backward half of a function: it takes the output's gradient, records the weights' and gives the input's.
type BackwardFn<'a> = Box<dyn FnOnce(&MatrixF64, &mut NamedMatrices) -> MatrixF64 + 'a>;

/// A function's output, and its backward half.
type Applied<'a> = (MatrixF64, BackwardFn<'a>);

impl<'a> ReferenceModel<'a> {
    /// See [`super::TestStep`] for what the inputs and the targets hold.
    pub fn step(self, inputs: &MatrixF64, targets: &MatrixF64) -> ReferenceStep {
        let mut step = ReferenceStep {
            output: inputs.clone(),
            loss: 0.0,
            balance: 0.0,
            gradients: NamedMatrices::new(),
            logits: Vec::new(),
            choices: Vec::new(),
            expert_load: self.expert_load.like(|_, _| 0.0),
        };
        match self.model {
            Model::Stack(stack) => self.stack_step(stack, targets, &mut step),
            Model::Decoder(decoder) => self.decoder_step(decoder, inputs, targets, &mut step),
        }
        step
    }

    /// `x + f(rmsnorm(x))`.
    fn residual(
        self,
        gain_name: String,
        x: MatrixF64,
        f: impl FnOnce(MatrixF64) -> Applied<'a>,
    ) -> Applied<'a> {
        let (normed, through_norm) = self.norm(gain_name, x.clone());
        let (y, through_f) = f(normed);
        let backward = move |dy: &MatrixF64, gradients: &mut NamedMatrices| {
            let branch = through_f(dy, gradients);
            self.sum(dy, &through_norm(&branch, gradients))
        };
        (self.sum(&x, &y), Box::new(backward))
    }

    fn sum(self, a: &MatrixF64, b: &MatrixF64) -> MatrixF64 {
        a.like(|row, col| (self.store)(a.at(row, col) + b.at(row, col)))
    }

    fn norm(self, name: String, x: MatrixF64) -> Applied<'a> {
        let gain = &self.weights[&name].values;
        let width = x.cols as f64;
        let epsilon = f64::from(match self.model {
            Model::Stack(stack) => stack.epsilon,
            Model::Decoder(decoder) => decoder.epsilon,
        });
        let roots: Vec<f64> =
            (0..x.rows).map(|row| (dot(x.row(row), x.row(row)) / width + epsilon).sqrt()).collect();
        let unit = x.like(|row, col| x.at(row, col) / roots[row]);
        let y = x.like(|row, col| (self.store)(unit.at(row, col) * gain[col]));
        let backward = move |dy: &MatrixF64, gradients: &mut NamedMatrices| {
            gradients.insert(name, dy.like(|row, col| dy.at(row, col) * unit.at(row, col)).column_sums());
            let scaled = dy.like(|row, col| dy.at(row, col) * gain[col]);
            let along: Vec<f64> =
                (0..dy.rows).map(|row| dot(scaled.row(row), unit.row(row)) / width).collect();
            dy.like(|row, col| {
                (self.store)((scaled.at(row, col) - unit.at(row, col) * along[row]) / roots[row])
            })
        };
        (y, Box::new(backward))
    }

    /// The same model, for a part that a run in FP8 leaves in bf16.
    fn without_fp8(self) -> Self {
        Self { gemm_operand: None, ..self }
    }

    fn operand(self, matrix: &MatrixF64) -> Cow<'_, MatrixF64> {
        self.gemm_operand.map_or(Cow::Borrowed(matrix), |round| Cow::Owned(matrix.clone().map(round)))
    }

    /// A linear layer, with a bias if the model has one of that name.
    fn linear(self, name: String, x: MatrixF64) -> Applied<'a> {
        let [weight_name, bias_name] = ["weight", "bias"].map(|kind| format!("{name}.{kind}"));
        let weight = &self.weights[&weight_name];
        let bias = self.weights.get(&bias_name);
        let x = if let Some(round) = self.gemm_operand { x.map(round) } else { x };
        let mut y = x.times_transposed(&self.operand(weight));
        if let Some(bias) = bias {
            (0..y.rows).for_each(|row| add_scaled(y.row_mut(row), 1.0, &bias.values));
        }
        let backward = move |dy: &MatrixF64, gradients: &mut NamedMatrices| {
            let operand = self.operand(dy);
            gradients.insert(weight_name, operand.transposed_times(&x));
            gradients.extend(bias.map(|_| (bias_name, dy.column_sums())));
            operand.times(&self.operand(weight)).map(self.store)
        };
        (y.map(self.store), Box::new(backward))
    }

    /// A SwiGLU MLP. The array holds the names of its gate, up and down projections.
    fn swiglu(self, prefix: &str, [gate, up, down]: [&str; 3], x: MatrixF64) -> Applied<'a> {
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let (gate, through_gate) = self.linear(format!("{prefix}{gate}"), x.clone());
        let (up, through_up) = self.linear(format!("{prefix}{up}"), x);
        let silu = gate.clone().map(|x| x * sigmoid(x));
        let hidden = up.like(|row, col| (self.store)(silu.at(row, col) * up.at(row, col)));
        let (y, through_down) = self.linear(format!("{prefix}{down}"), hidden);
        let backward = move |dy: &MatrixF64, gradients: &mut NamedMatrices| {
            let slopes = gate.map(|x| sigmoid(x) * (1.0 + x * sigmoid(-x)));
            let d_hidden = through_down(dy, gradients);
            let d_gate = up.like(|row, col| d_hidden.at(row, col) * up.at(row, col) * slopes.at(row, col));
            let d_up = up.like(|row, col| d_hidden.at(row, col) * silu.at(row, col));
            let from_gate = through_gate(&d_gate.map(self.store), gradients);
            self.sum(&from_gate, &through_up(&d_up.map(self.store), gradients))
        };
        (y, Box::new(backward))
    }
}
