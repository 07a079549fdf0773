//! Where gradients are summed over the replicas.
//!
//! [`super::pipeline`] emits each module's sum once the last microbatch has added to its gradients, so that the
//! all-reduce runs beside the backward pass of the modules before it.

use super::params::Bucket;
use crate::program::{Builder, Operation, Phase, Tag};

/// Emits an all-reduce of a bucket's gradient along each axis of its weights' `summed_over`. Afterwards every rank that
/// holds the bucket has the gradient of the whole batch.
pub fn sum_gradient_over_replicas(builder: &mut Builder, bucket: &Bucket) {
    let tag = Tag { phase: Phase::DpGradient, layer: bucket.layer, microbatch: None };
    builder.tagged(tag, |builder| {
        for &axis in bucket.first_weight().summed_over {
            if builder.group(axis).size > 1 {
                builder
                    .collective(axis, Operation::AllReduce { input: bucket.gradient, out: bucket.gradient });
            }
        }
    });
}
