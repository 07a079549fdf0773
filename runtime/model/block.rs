//! One block of a recipe's model on one rank: its parameters, and the layers that use them.

use super::activation::Gelu;
use super::bucket::{Bucket, Storage};
use super::experts::{Experts, Router};
use super::layer::{Layer, Sequence};
use super::linear::{Linear, SwiGlu};
use super::parallel::{Flow, Parallel};
use super::parameter::{Operand, Sharding};
use super::residual::Residual;
use super::{Block, OptimizerKind, Recipe, Weight};
use crate::program::{Axis, Builder};

pub struct Parameters {
    pub buckets: Vec<Bucket>,
}

impl Parameters {
    pub fn new(builder: &mut Builder, recipe: &Recipe, layer: usize) -> Self {
        let weights = recipe.model.layer_weights(layer, recipe.seed);
        let experts = recipe.model.block == Block::Moe;
        // Each expert has three weights, and they come first.
        let ep = builder.group(Axis::Ep);
        let count = 3 * recipe.model.experts;
        let held = |index: usize| !experts || index >= count || index / (count / ep.size) == ep.me;
        let named = |endings: &[&str], sharding| -> Vec<(Weight, Sharding)> {
            let wanted = |(index, weight): &(usize, &Weight)| {
                held(*index) && endings.iter().any(|ending| weight.name.ends_with(ending))
            };
            weights.iter().enumerate().filter(wanted).map(|(_, weight)| (weight.clone(), sharding)).collect()
        };
        let sharded = [
            named(&["gate_proj.weight", "up_proj.weight"], Sharding::Rows),
            named(&["down_proj.weight", "up_proj.bias"], Sharding::Columns),
        ];

        const BOTH: &[Axis] = &[Axis::Tp, Axis::Dp];
        let replicas: &[Axis] = if experts { &[Axis::ExpertDp] } else { &[Axis::Dp] };
        let between_blocks = if recipe.parallelism.sp { BOTH } else { &[Axis::Dp] };
        let kinds = [
            (sharded.concat(), replicas, replicas),
            // Each shard of the experts sends the router its own part of the gradient.
            (named(&["router.weight"], Sharding::Whole), BOTH, BOTH),
            (named(&["down_proj.bias", "norm.weight"], Sharding::Whole), BOTH, between_blocks),
        ];
        let has_moments = recipe.optimizer.kind == OptimizerKind::Adamw;
        let storage = Storage { dtype: recipe.dtype, grain: recipe.grain(), has_moments };
        let present = kinds.into_iter().filter(|(shards, ..)| !shards.is_empty());
        Self {
            buckets: present
                .map(|(shards, holders, sums)| Bucket::new(builder, storage, shards, holders, sums))
                .collect(),
        }
    }

    fn find(&self, endings: &[&str]) -> Option<Operand> {
        self.buckets.iter().find_map(|bucket| bucket.stack(endings))
    }

    /// The weights into the hidden layer, and those out of it.
    fn projections(&self) -> [Operand; 2] {
        [&["gate_proj.weight", "up_proj.weight"][..], &["down_proj.weight"]]
            .map(|endings| self.find(endings).unwrap_or_default())
    }

    /// `router` needs no weight. See [`Experts::new`] for the rest.
    pub fn experts(
        &self,
        builder: &mut Builder,
        router: Router,
        tokens: &[u64],
        accumulate: [bool; 2],
    ) -> Experts {
        let router = Router { weight: self.find(&["router.weight"]).unwrap_or_default(), ..router };
        Experts::new(builder, router, self.projections(), tokens, accumulate)
    }

    /// The block for one microbatch. `counts` are the tensor-parallel members' rows, if they share them out.
    pub fn block(
        &self,
        recipe: &Recipe,
        counts: Option<Vec<u64>>,
        experts: Option<Experts>,
    ) -> impl Layer + use<> {
        let (forward, backward) = match counts {
            Some(counts) => (Flow::AllGather(counts.clone()), Flow::ReduceScatter(counts)),
            None => (Flow::Keep, Flow::AllReduce),
        };
        let enter = Parallel { axis: Axis::Tp, forward, backward };
        let leave = enter.reversed();
        let inner = Sequence::default().then(enter);
        let [up, down] = self.projections().map(Linear::new);
        let inner = match (experts, self.find(&["up_proj.bias"])) {
            (Some(experts), _) => inner.then(experts),
            (None, Some(bias)) => inner.then(up.with_bias(bias)).then(Gelu::default()).then(down),
            (None, None) => inner.then(SwiGlu::new(up)).then(down),
        };
        let norm = self.find(&["norm.weight"]).map(|gain| (gain, recipe.model.epsilon));
        Residual::new(norm, inner.then(leave), self.find(&["down_proj.bias"]))
    }
}
