//! Weights: how a layer declares them, and where a rank keeps its shards of them.
//!
//! A layer declares each [`Weight`] in a [`WeightTable`] and keeps the [`ParamId`] that it gets. Once all are declared,
//! the table allocates [`Params`], in which the layer looks up the value or the gradient when it emits an op.

mod bucket;
mod init;
mod table;
mod weight;

pub use bucket::{Bucket, KeptState, Sharding, StateFormat};
pub use init::Init;
pub use table::{ParamId, Params, WeightTable};
pub use weight::{Copies, Holders, Split, Weight, WeightShape};

use crate::files::Region;
use crate::program::View;

/// A rectangle of a weight that a rank updates: its shard, or with a sharded optimiser a part of that, of which the rank
/// may have several or none. Each view is dense, and all but the gradient are always persistent.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub weight: Weight,
    /// Where it lies in the whole weight.
    pub region: Region,
    /// The f32 values that the optimiser updates. bf16 alone would lose small updates. A program that does not train has
    /// only `value`, and this is that too.
    pub master: View,
    /// What the layers multiply by: the master weights, or their bf16 copy.
    pub value: View,
    /// The f32 gradient. A step that is [inspected](super::Recipe::inspect) leaves it summed over the replicas, and not
    /// clipped. It is empty in a program that does not train.
    pub gradient: View,
    /// AdamW's first and second moments, in f32. The host writes them before the first step, as it does the values.
    pub moments: Option<[View; 2]>,
    /// The ranks that update the same rectangle. Each saves some of its rows.
    pub holders: Holders,
}
