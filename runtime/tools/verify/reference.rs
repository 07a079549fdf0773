//! The whole model in float64, forward and backward. It shares no code with the layers or the kernels.

use super::matrix::{MatrixF64, add_scaled, dot};
use crate::model::{Block, Stack};
use std::collections::BTreeMap;
use std::f64::consts::{FRAC_1_SQRT_2, TAU};

/// Weights or their gradients, by name.
pub type NamedMatrices = BTreeMap<String, MatrixF64>;

/// For each token in a layer, its experts, the best first.
pub type Choices = Vec<Vec<usize>>;

/// A model and its state, in float64.
#[derive(Clone, Copy)]
pub struct ReferenceModel<'a> {
    pub model: Stack,
    pub weights: &'a NamedMatrices,
    /// `[layers, experts]`: each expert's fraction of the choices in the step before.
    pub expert_load: &'a MatrixF64,
    /// Each layer's routing, in place of the router's own.
    pub choices: Option<&'a [Choices]>,
    /// Applied to every activation and its gradient. Rounding here shows how much of an error is the format's.
    pub store: &'a dyn Fn(f64) -> f64,
}

/// The results of a forward and a backward pass.
pub struct ReferenceStep {
    pub output: MatrixF64,
    /// The mean squared error.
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

impl<'a> ReferenceModel<'a> {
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
        let mut backwards = Vec::new();
        for layer in 0..self.model.layers {
            let (y, backward) = self.block(layer, step.output.clone(), &mut step);
            step.output = y;
            backwards.push(backward);
        }
        let errors = targets.like(|row, col| step.output.at(row, col) - targets.at(row, col));
        let count = errors.values.len() as f64;
        step.loss = dot(&errors.values, &errors.values) / count;
        let dy = errors.map(|error| (self.store)(2.0 * error / count));
        backwards.into_iter().rfold(dy, |dy, backward| backward(&dy, &mut step.gradients));
        step
    }

    fn block(self, layer: usize, x: MatrixF64, step: &mut ReferenceStep) -> (MatrixF64, BackwardFn<'a>) {
        let prefix = format!("layers.{layer}.");
        let mut f = |x| match self.model.block {
            Block::Mlp => self.mlp(&prefix, x),
            Block::Swiglu => self.swiglu(&prefix, x),
            Block::Moe => self.experts(layer, x, step),
        };
        if self.model.bare {
            return f(x);
        }
        let (normed, through_norm) = self.norm(format!("{prefix}norm.weight"), x.clone());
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

    fn norm(self, name: String, x: MatrixF64) -> (MatrixF64, BackwardFn<'a>) {
        let gain = &self.weights[&name].values;
        let width = x.cols as f64;
        let epsilon = f64::from(self.model.epsilon);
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

    /// A linear layer, with a bias if the model has one of that name.
    fn linear(self, name: String, x: MatrixF64) -> (MatrixF64, BackwardFn<'a>) {
        let [weight_name, bias_name] = ["weight", "bias"].map(|kind| format!("{name}.{kind}"));
        let weight = &self.weights[&weight_name];
        let bias = self.weights.get(&bias_name);
        let mut y = x.times_transposed(weight);
        if let Some(bias) = bias {
            (0..y.rows).for_each(|row| add_scaled(y.row_mut(row), 1.0, &bias.values));
        }
        let backward = move |dy: &MatrixF64, gradients: &mut NamedMatrices| {
            gradients.insert(weight_name, dy.transposed_times(&x));
            gradients.extend(bias.map(|_| (bias_name, dy.column_sums())));
            dy.times(weight).map(self.store)
        };
        (y.map(self.store), Box::new(backward))
    }

    fn mlp(self, prefix: &str, x: MatrixF64) -> (MatrixF64, BackwardFn<'a>) {
        let below = |x: f64| 0.5 * libm::erfc(-x * FRAC_1_SQRT_2);
        let (up, through_up) = self.linear(format!("{prefix}up_proj"), x);
        let hidden = up.clone().map(|x| (self.store)(x * below(x)));
        let (y, through_down) = self.linear(format!("{prefix}down_proj"), hidden);
        let backward = move |dy: &MatrixF64, gradients: &mut NamedMatrices| {
            let slopes = up.map(|x| below(x) + x * (-x * x / 2.0).exp() / TAU.sqrt());
            let d_hidden = through_down(dy, gradients);
            through_up(
                &slopes.like(|row, col| (self.store)(slopes.at(row, col) * d_hidden.at(row, col))),
                gradients,
            )
        };
        (y, Box::new(backward))
    }

    fn swiglu(self, prefix: &str, x: MatrixF64) -> (MatrixF64, BackwardFn<'a>) {
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let (gate, through_gate) = self.linear(format!("{prefix}gate_proj"), x.clone());
        let (up, through_up) = self.linear(format!("{prefix}up_proj"), x);
        let silu = gate.clone().map(|x| x * sigmoid(x));
        let hidden = up.like(|row, col| (self.store)(silu.at(row, col) * up.at(row, col)));
        let (y, through_down) = self.linear(format!("{prefix}down_proj"), hidden);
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

    fn experts(self, layer: usize, x: MatrixF64, step: &mut ReferenceStep) -> (MatrixF64, BackwardFn<'a>) {
        let Stack { experts, top_k, balance, .. } = self.model;
        let tokens = x.rows;
        let (logits, through_router) = self.linear(format!("layers.{layer}.router"), x.clone());
        let choices: Choices = match self.choices {
            Some(given) => given[layer].clone(),
            None => (0..tokens).map(|token| ranking(logits.row(token))[..top_k].to_vec()).collect(),
        };
        let everyone: Vec<usize> = (0..experts).collect();
        let probabilities = softmax(&logits, |_| &everyone);
        // Renormalising over the chosen is a softmax over them alone.
        let mixture =
            if top_k == 1 { probabilities.clone() } else { softmax(&logits, |token| &choices[token]) };
        // The balance loss is linear in the probabilities, with this slope for each expert.
        let scale = f64::from(balance) * experts as f64 / tokens as f64;
        let slopes: Vec<f64> = self.expert_load.row(layer).iter().map(|load| scale * load).collect();
        step.balance += dot(&slopes, &probabilities.column_sums().values);

        let mut y = x.like(|_, _| 0.0);
        let mut visits = Vec::new();
        for expert in 0..experts {
            let own: Vec<usize> = (0..tokens).filter(|&token| choices[token].contains(&expert)).collect();
            step.expert_load.row_mut(layer)[expert] = own.len() as f64 / (tokens * top_k) as f64;
            let picked = MatrixF64::from_fn(own.len(), x.cols, |index, col| x.at(own[index], col));
            let (out, backward) = self.swiglu(&format!("layers.{layer}.experts.{expert}."), picked);
            for (index, &token) in own.iter().enumerate() {
                add_scaled(y.row_mut(token), mixture.at(token, expert), out.row(index));
            }
            visits.push((own, out, backward));
        }
        step.logits.push(logits);
        step.choices.push(choices);

        let backward = move |dy: &MatrixF64, gradients: &mut NamedMatrices| {
            let mut dx = dy.like(|_, _| 0.0);
            let mut d_mixture = mixture.like(|_, _| 0.0);
            for (expert, (own, out, backward)) in visits.into_iter().enumerate() {
                let d_out = out.like(|index, col| mixture.at(own[index], expert) * dy.at(own[index], col));
                let d_picked = backward(&d_out.map(self.store), gradients);
                for (index, &token) in own.iter().enumerate() {
                    add_scaled(dx.row_mut(token), 1.0, d_picked.row(index));
                    d_mixture.row_mut(token)[expert] = (self.store)(dot(dy.row(token), out.row(index)));
                }
            }
            let from_balance =
                softmax_backward(&probabilities, &probabilities.like(|_, expert| slopes[expert]));
            let d_logits = self.sum(&softmax_backward(&mixture, &d_mixture), &from_balance);
            self.sum(&dx, &through_router(&d_logits, gradients))
        };
        (y.map(self.store), Box::new(backward))
    }
}

/// The experts from the highest logit down. Of equals the lower comes first.
fn ranking(logits: &[f64]) -> Vec<usize> {
    let mut experts: Vec<usize> = (0..logits.len()).collect();
    experts.sort_by(|&a, &b| (logits[b] + 0.0).total_cmp(&(logits[a] + 0.0)));
    experts
}

/// The softmax over some of each row's columns. The others are 0.
fn softmax<'a>(logits: &MatrixF64, among: impl Fn(usize) -> &'a Vec<usize>) -> MatrixF64 {
    let mut out = logits.like(|_, _| 0.0);
    for row in 0..logits.rows {
        let highest = among(row).iter().map(|&col| logits.at(row, col)).fold(f64::NEG_INFINITY, f64::max);
        let raised = |col: usize| (logits.at(row, col) - highest).exp();
        let total: f64 = among(row).iter().map(|&col| raised(col)).sum();
        among(row).iter().for_each(|&col| out.row_mut(row)[col] = raised(col) / total);
    }
    out
}

fn softmax_backward(out: &MatrixF64, d_out: &MatrixF64) -> MatrixF64 {
    let means: Vec<f64> = (0..out.rows).map(|row| dot(out.row(row), d_out.row(row))).collect();
    out.like(|row, col| out.at(row, col) * (d_out.at(row, col) - means[row]))
}
