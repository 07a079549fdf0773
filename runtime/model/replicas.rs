//! What passes between the ranks that hold the same weights: the sums of their gradients, and with a sharded optimiser
//! the new values (ZeRO-1, from Rajbhandari et al., "ZeRO: Memory Optimizations Toward Training Trillion Parameter Models").
//!
//! [`super::pipeline`] emits each module's sum over the replicas once the last microbatch has added to its gradients,
//! so that it runs beside the backward pass of the modules before it.

use super::params::{Bucket, Copies};
use crate::program::kernels::{Pointwise, SumRanks};
use crate::program::{Builder, DType, Epilogue, Operation, Phase, Role, Tag, Transfer, View};

fn tag(bucket: &Bucket) -> Tag {
    Tag { phase: Phase::DpGradient, layer: bucket.layer, microbatch: None }
}

/// Emits the sum of a bucket's gradient along each axis of its weights' `summed_over`. Afterwards every rank has the
/// whole batch's gradient of the elements that it updates.
pub fn sum_gradient_over_replicas(builder: &mut Builder, bucket: &Bucket) {
    builder.tagged(tag(bucket), |builder| {
        for &axis in bucket.first_weight().summed_over {
            let operation = match &bucket.sharding {
                _ if builder.group(axis).size == 1 => continue,
                Some(sharding) if sharding.axis == axis => Operation::ReduceScatter {
                    input: sharding.gradient,
                    out: sharding.own(sharding.gradient),
                    counts: sharding.counts.clone(),
                },
                Some(sharding) => Operation::AllReduce { input: sharding.gradient, out: sharding.gradient },
                None => Operation::AllReduce { input: bucket.gradient, out: bucket.gradient },
            };
            builder.collective(axis, operation);
        }
    });
}

/// Emits the all-gather of a sharded bucket's values. Between steps only each rank's own part of them is current, so
/// every routine starts with this.
pub fn gather_values(builder: &mut Builder, bucket: &Bucket) {
    let Some(sharding) = &bucket.sharding else { return };
    let out = sharding.values;
    let operation = Operation::AllGather { input: sharding.own(out), out, counts: sharding.counts.clone() };
    builder.tagged(Tag { phase: Phase::WeightGather, ..tag(bucket) }, |builder| {
        builder.in_role(Role::Background, |builder| builder.collective(sharding.axis, operation));
    });
}

/// Emits the sums of the gradients of those weights in a bucket that have [`Copies`]: those that a few ranks of
/// one replica hold, such as a KV head under tensor parallelism or a tied embedding on two stages.
pub fn sum_gradient_over_copies(builder: &mut Builder, bucket: &Bucket) {
    for (weight, gradient) in bucket.runs_of_copies() {
        if let Some(copies) = &weight.copies {
            builder.tagged(tag(bucket), |builder| sum_among(builder, copies, gradient));
        }
    }
}

/// Sums a gradient over the ranks that hold copies of a weight. They are only part of a group, so they cannot
/// all-reduce. Instead they send each other their gradients, and each adds them in the same order.
fn sum_among(builder: &mut Builder, Copies { axis, members }: &Copies, gradient: View) {
    let me = builder.group(*axis).me;
    let terms = builder.temporary(DType::F32, members.len() as u64, gradient.mat.cols);
    let mut sends = Vec::new();
    let mut receives = Vec::new();
    for (row, &member) in (0..).zip(members) {
        let term = terms.rows(row, 1);
        if member == me {
            builder.kernel(Pointwise { input: gradient, epilogue: Epilogue::store(term) });
        } else {
            sends.push(Transfer::whole(member, gradient));
            receives.push(Transfer::whole(member, term));
        }
    }
    builder.in_role(Role::Background, |builder| {
        builder.collective(*axis, Operation::Exchange { sends, receives })
    });
    builder.kernel(SumRanks { input: terms, out: gradient });
}
