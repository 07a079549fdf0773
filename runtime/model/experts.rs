//! Routed experts: `y = sum over a token's top k of weight * expert(x)`. No token is dropped, so every buffer has
//! room for the worst case, and the kernels take their row counts from the device.

use super::dispatch::{Combine, Dispatch, Routed};
use super::layer::{Layer, Sequence};
use super::linear::{Linear, SwiGlu};
use super::parameter::Operand;
use crate::program::kernels::{Pack, Sum, Unpack};
use crate::program::{Axis, Builder, DType, Over, View, padded_rows};
use gpu_kernels::gemm::schedule::GROUP_ALIGNMENT;
use gpu_kernels::routing::choose::{Route, RouteBackward};
use gpu_kernels::routing::{sort::Sort, unpack_backward::UnpackBackward};

/// What all microbatches of a layer share.
#[derive(Clone, Copy)]
pub struct Router {
    /// `[experts, d_model]`.
    pub weight: Operand,
    pub top_k: u64,
    /// See [`Route`].
    pub expert_load: View,
    pub coefficient: f32,
    /// This rank's part of the step's load-balancing loss, and of each expert's number of choices.
    pub balance: View,
    pub totals: View,
}

pub struct Experts {
    router: Linear,
    route: Route<View>,
    balance: (View, bool),
    sort: Sort<View>,
    /// Where experts are shared out among ranks.
    routed: Option<Routed>,
    /// From sorted rows to sorted rows.
    inner: Sequence,
    rows: View,
}

impl Experts {
    /// `weights` are this rank's experts' gate and up, and their down. `tokens` is the number on each member of the
    /// expert-parallel group. `accumulate` says whether the balance, and the totals, already hold something.
    pub fn new(
        builder: &mut Builder,
        router: Router,
        weights: [Operand; 2],
        tokens: &[u64],
        accumulate: [bool; 2],
    ) -> Self {
        let group = builder.group(Axis::Ep);
        let experts = router.expert_load.mat.cols;
        let k = router.top_k;
        let own = tokens[group.me];
        let alignment = if group.size == 1 { GROUP_ALIGNMENT } else { 1 };
        let route = Route {
            scores: builder.temporary(DType::F32, own, experts),
            expert_load: router.expert_load,
            choices: builder.temporary(DType::U32, own, k),
            weights: builder.temporary(DType::F32, own, k),
            balance: builder.temporary(DType::F32, own, 1),
            coefficient: router.coefficient,
        };
        let rows = padded_rows(own * k, experts, alignment);
        let sort = Sort {
            choices: route.choices,
            counts: builder.temporary(DType::U32, 1, experts),
            totals: router.totals,
            row_of_choice: builder.like(route.choices),
            choice_of_row: builder.temporary(DType::U32, rows, 1),
            token_of_row: builder.temporary(DType::U32, rows, 1),
            alignment,
            accumulate: accumulate[1].into(),
        };

        let most_arrivals = tokens.iter().sum::<u64>() * k.min(experts / group.size as u64);
        let routed = (group.size > 1).then(|| Routed::new(builder, sort.counts, rows, most_arrivals));
        let counts = routed.map_or(sort.counts, |routed| routed.counts());
        let [both, down] = weights.map(|weight| Linear::new(weight).with_counts(counts));
        let inner = Sequence::default();
        let inner = match routed {
            Some(routed) => {
                inner.then(Dispatch(routed)).then(SwiGlu::new(both)).then(down).then(Combine(routed))
            }
            None => inner.then(SwiGlu::new(both)).then(down),
        };
        let balance = (router.balance, accumulate[0]);
        Self {
            router: Linear::new(router.weight),
            route,
            balance,
            sort,
            routed,
            inner,
            rows: View::default(),
        }
    }

    /// Each token's experts, the best first.
    pub fn choices(&self) -> View {
        self.route.choices
    }
}

impl Layer for Experts {
    fn forward(&mut self, builder: &mut Builder, x: View) -> View {
        let route = self.route;
        let sort = self.sort;
        let (balance, accumulate) = self.balance;
        self.router.forward_into(builder, x, route.scores);
        builder.kernel(route);
        builder.kernel(Sum { input: route.balance, over: Over::All, out: balance, accumulate });
        builder.kernel(sort);
        self.routed.iter().for_each(|routed| routed.agree(builder));

        let sorted = builder.temporary(x.mat.dtype, sort.token_of_row.mat.rows, x.mat.cols); // [rows, d_model]
        builder.kernel(Pack { input: x, index: sort.token_of_row, limit: None, out: sorted });
        self.rows = self.inner.forward(builder, sorted);
        let y = builder.like(x);
        let weights = Some(route.weights);
        builder.kernel(Unpack { input: self.rows, index: sort.row_of_choice, weights, addend: None, out: y });
        y
    }

    fn input_gradient(&mut self, builder: &mut Builder, dy: View) -> View {
        let Route { scores, expert_load, choices, weights, coefficient, .. } = self.route;
        let sort = self.sort;
        let rows = self.rows;
        let choice_of_row = sort.choice_of_row;
        let out = builder.like(rows);
        let weight_gradient = builder.like(weights);
        builder.kernel(UnpackBackward { rows, choice_of_row, weights, gradient: dy, out, weight_gradient });
        let input = self.inner.input_gradient(builder, out);

        let gradient = weight_gradient;
        let out = builder.temporary(dy.mat.dtype, scores.mat.rows, scores.mat.cols);
        builder.kernel(RouteBackward { scores, expert_load, choices, weights, gradient, out, coefficient });
        let addend = Some(self.router.input_gradient(builder, out));
        let dx = builder.like(dy);
        builder.kernel(Unpack { input, index: sort.row_of_choice, weights: None, addend, out: dx });
        dx
    }

    fn weight_gradient(&self, builder: &mut Builder, accumulate: bool) {
        self.inner.weight_gradient(builder, accumulate);
        self.router.weight_gradient(builder, accumulate);
    }
}
