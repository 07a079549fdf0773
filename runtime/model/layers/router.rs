//! From a router's scores to each token's experts and their weights, and back.

use crate::program::kernels::{Pointwise, Route, RouteBackward};
use crate::program::{Builder, DType, Epilogue, View};

/// What the weights of a token's chosen experts are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertWeighting {
    /// Their probabilities among all experts.
    Probabilities,
    /// Those, scaled to add up to 1.
    Renormalized,
}

impl ExpertWeighting {
    /// What [`Route`] itself gives for this many choices.
    pub fn of_kernel(top_k: usize) -> Self {
        if top_k == 1 { Self::Probabilities } else { Self::Renormalized }
    }
}

/// One microbatch's choices in one layer.
#[derive(Clone, Copy)]
pub(super) struct Router {
    pub route: Route<View>,
    /// `[tokens, top_k]` in f32, once [`Self::forward`] has run.
    pub weights: View,
    source: WeightsSource,
}

/// How a weighting is made from what [`Route`] gives.
#[derive(Clone, Copy)]
enum WeightsSource {
    Kernel,
    /// A single choice that is renormalised has the weight 1, which gives the scores no gradient.
    Ones,
    /// Choosing every expert gives all their probabilities, the best first. The weights are the first of those.
    Ranking {
        choices: View,
        weights: View,
    },
}

impl Router {
    pub fn new(builder: &mut Builder, route: Route<View>, weighting: ExpertWeighting) -> Self {
        let tokens = route.scores.mat.rows;
        let (source, weights) = match weighting {
            _ if weighting == ExpertWeighting::of_kernel(route.choices.mat.cols as usize) => {
                (WeightsSource::Kernel, route.weights)
            }
            ExpertWeighting::Renormalized => (WeightsSource::Ones, builder.filled(tokens, 1, 1.0)),
            ExpertWeighting::Probabilities => {
                let choices = builder.temporary(DType::U32, tokens, route.scores.mat.cols);
                let weights = builder.like(route.scores);
                (WeightsSource::Ranking { choices, weights }, builder.like(route.weights))
            }
        };
        Self { route, weights, source }
    }

    pub fn forward(&self, builder: &mut Builder) {
        builder.kernel(self.route);
        if let WeightsSource::Ranking { choices, weights } = self.source {
            builder.kernel(Route { choices, weights, ..self.route });
            let input = weights.cols(0, self.weights.mat.cols);
            builder.kernel(Pointwise { input, epilogue: Epilogue::store(self.weights) });
        }
    }

    /// Emits the scores' gradient into `out`, given that of the weights.
    pub fn backward(&self, builder: &mut Builder, d_weights: View, out: View) {
        let tokens = d_weights.mat.rows;
        let (route, gradient) = match self.source {
            WeightsSource::Kernel => (self.route, d_weights),
            WeightsSource::Ones => (self.route, builder.filled(tokens, 1, 0.0)),
            WeightsSource::Ranking { choices, weights } => {
                let gradient = builder.filled(tokens, out.mat.cols, 0.0);
                let epilogue = Epilogue::store(gradient.cols(0, d_weights.mat.cols));
                builder.kernel(Pointwise { input: d_weights, epilogue });
                (Route { choices, weights, ..self.route }, gradient)
            }
        };
        let Route { scores, expert_load, choices, weights, coefficient, .. } = route;
        builder.kernel(RouteBackward { scores, expert_load, choices, weights, gradient, out, coefficient });
    }
}
