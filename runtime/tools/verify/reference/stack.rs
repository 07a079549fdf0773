//! A stack in float64.

use super::experts::ReferenceExperts;
use super::{Applied, NamedMatrices, PROJECTIONS, ReferenceModel, ReferenceStep};
use crate::model::{Block, Stack};
use crate::tools::verify::matrix::{MatrixF64, dot};
use std::f64::consts::{FRAC_1_SQRT_2, TAU};

impl<'a> ReferenceModel<'a> {
    /// The step's output starts as the inputs.
    pub(super) fn stack_step(self, stack: Stack, targets: &MatrixF64, step: &mut ReferenceStep) {
        let mut backwards = Vec::new();
        for layer in 0..stack.layers {
            let (y, backward) = self.block(stack, layer, step.output.clone(), step);
            step.output = y;
            backwards.push(backward);
        }
        let errors = targets.like(|row, col| step.output.at(row, col) - targets.at(row, col));
        let count = errors.values.len() as f64;
        step.loss = dot(&errors.values, &errors.values) / count;
        let dy = errors.map(|error| (self.store)(2.0 * error / count));
        backwards.into_iter().rfold(dy, |dy, backward| backward(&dy, &mut step.gradients));
    }

    fn block(self, stack: Stack, layer: usize, x: MatrixF64, step: &mut ReferenceStep) -> Applied<'a> {
        let prefix = format!("layers.{layer}.");
        let mut f = |x| match stack.block {
            Block::Mlp => self.mlp(&prefix, x),
            Block::Swiglu => self.swiglu(&prefix, PROJECTIONS, x),
            Block::Moe => {
                let experts = ReferenceExperts {
                    prefix: &prefix,
                    router: "router",
                    projections: PROJECTIONS,
                    top_k: stack.top_k,
                    renormalize: stack.top_k > 1,
                    balance: stack.balance.into(),
                };
                self.experts(experts, x, step)
            }
        };
        if stack.bare { f(x) } else { self.residual(format!("{prefix}norm.weight"), x, f) }
    }

    fn mlp(self, prefix: &str, x: MatrixF64) -> Applied<'a> {
        let normal_cdf = |x: f64| 0.5 * libm::erfc(-x * FRAC_1_SQRT_2);
        let (up, through_up) = self.linear(format!("{prefix}up_proj"), x);
        let hidden = up.clone().map(|x| (self.store)(x * normal_cdf(x)));
        let (y, through_down) = self.linear(format!("{prefix}down_proj"), hidden);
        let backward = move |dy: &MatrixF64, gradients: &mut NamedMatrices| {
            let slopes = up.map(|x| normal_cdf(x) + x * (-x * x / 2.0).exp() / TAU.sqrt());
            let d_hidden = through_down(dy, gradients);
            through_up(
                &slopes.like(|row, col| (self.store)(slopes.at(row, col) * d_hidden.at(row, col))),
                gradients,
            )
        };
        (y, Box::new(backward))
    }
}
