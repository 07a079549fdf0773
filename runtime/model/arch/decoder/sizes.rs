//! What follows from a decoder's sizes: its weights' count, its FLOPs, and its split into a pipeline's chunks.

use super::Decoder;
use crate::model::split_range;
use std::ops::Range;

/// A number of tensors, and of the elements in them.
#[derive(Clone, Copy, Default)]
pub(super) struct WeightCounts {
    pub tensors: u64,
    pub elements: u64,
}

impl WeightCounts {
    fn add(&mut self, tensors: u64, elements_in_each: u64) {
        self.tensors += tensors;
        self.elements = self.elements.saturating_add(tensors * elements_in_each);
    }
}

impl Decoder {
    /// Counts the weights without listing them.
    pub(super) fn weight_counts(&self) -> WeightCounts {
        let Self { d_model, hidden, head_width, .. } = *self;
        let q_width = self.heads * head_width;
        let kv_width = self.kv_heads * head_width;
        let mut counts = WeightCounts::default();
        counts.add(if self.tied { 1 } else { 2 }, self.vocabulary * d_model);
        counts.add(1, d_model);
        for layer in 0..self.layers {
            counts.add(2, q_width * d_model);
            counts.add(2, kv_width * d_model);
            counts.add(self.qkv_bias.into(), q_width);
            counts.add(2 * u64::from(self.qkv_bias), kv_width);
            counts.add(2 * u64::from(self.qk_norm), head_width);
            counts.add(2 + u64::from(self.output_bias), d_model);
            if let Some(experts) = self.experts_of(layer) {
                counts.add(3 * experts.count as u64, experts.hidden * d_model);
                counts.add(1, experts.count as u64 * d_model);
            } else {
                counts.add(3, hidden * d_model);
                counts.add(2 * u64::from(self.mlp_bias), hidden);
                counts.add(self.mlp_bias.into(), d_model);
            }
        }
        counts
    }

    /// A token's FLOPs in one layer's forward pass. Under the causal mask it attends to half of a sequence on average.
    pub(super) fn layer_flops(&self, layer: usize, seq_len: u64) -> f64 {
        let projections = 2 * (self.heads + self.kv_heads) * self.head_width;
        let feed_forward = match self.experts_of(layer) {
            Some(experts) => 3 * experts.hidden * experts.top_k as u64 + experts.count as u64,
            None => 3 * self.hidden,
        };
        2.0 * (self.d_model * (projections + feed_forward) + self.heads * self.head_width * seq_len) as f64
    }

    /// A token's FLOPs in the head's forward pass.
    pub(super) fn head_flops(&self) -> f64 {
        2.0 * (self.vocabulary * self.d_model) as f64
    }

    /// The layers of each of `count` chunks. The last chunk also has the head, so it gets the number of layers, perhaps
    /// none, that minimises the FLOPs of the largest chunk. The other chunks split the rest evenly, and each has at
    /// least one.
    pub(super) fn balanced_chunks(&self, count: usize, seq_len: u64) -> Vec<Range<usize>> {
        let mut flops_before = vec![0.0];
        for layer in 0..self.layers {
            flops_before.push(flops_before[layer] + self.layer_flops(layer, seq_len));
        }
        let ending_at = |last_start: usize| {
            let earlier =
                (0..count - 1).map(move |chunk| split_range(0..last_start as u64, count - 1, chunk));
            let earlier = earlier.map(|layers| layers.start as usize..layers.end as usize);
            earlier.chain(std::iter::once(last_start..self.layers))
        };
        let costliest = |last_start: usize| {
            let head = |chunk| if chunk + 1 == count { self.head_flops() } else { 0.0 };
            let cost = |(chunk, layers): (usize, Range<usize>)| {
                flops_before[layers.end] - flops_before[layers.start] + head(chunk)
            };
            ending_at(last_start).enumerate().map(cost).fold(0.0, f64::max)
        };
        let starts = count - 1..=if count == 1 { 0 } else { self.layers };
        let costs = starts.map(|start| (start, costliest(start)));
        let best = costs.min_by(|(_, a), (_, b)| a.total_cmp(b)).map_or(0, |(start, _)| start);
        ending_at(best).collect()
    }
}
