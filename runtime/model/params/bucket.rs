//! Shards that lie end to end, so that one collective sums their gradients and one kernel updates them.

use super::{Holders, Parameter, Weight};
use crate::files::Region;
use crate::program::{Axis, Builder, DType, Group, View};
use std::ops::Range;

/// Each replica's part of a sharded bucket starts at a multiple of this many elements.
const PART_ALIGNMENT: u64 = 64;

/// What a rank keeps of each weight.
#[derive(Clone, Copy)]
pub struct StateFormat {
    /// The type of the values that the layers multiply by.
    pub dtype: DType,
    pub state: KeptState,
    /// Whether the replicas divide the master weights and the moments among them (ZeRO-1).
    pub sharded: bool,
}

/// How much state a rank keeps for each weight. Each variant includes the ones before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeptState {
    /// Only what the layers multiply by.
    Values,
    /// The master copy and the gradient, in f32.
    Gradients,
    /// AdamW's moments.
    Moments,
}

/// Shards that are replicated, summed and decayed alike. Each view is one row that spans the elements that this rank
/// updates: all of them, or with [`Self::sharding`] its own part, which may be empty.
pub struct Bucket {
    /// At least one.
    weights: Vec<Weight>,
    /// The same elements as rectangles of the weights.
    pub parameters: Vec<Parameter>,
    /// The place among the rank's modules of the one that declared its first weight.
    pub module: usize,
    /// That module's layer, for tags.
    pub layer: Option<usize>,
    pub master: View,
    /// The bf16 copy of the master weights, unless the model runs in f32.
    pub rounded: Option<View>,
    pub gradient: View,
    pub moments: Option<[View; 2]>,
    pub sharding: Option<Sharding>,
}

/// How the replicas divide a bucket. All of them hold its values and its gradient whole.
pub struct Sharding {
    pub axis: Axis,
    /// For each replica, its number of rows of `values` and of `gradient`.
    pub counts: Vec<u64>,
    pub values: View,
    pub gradient: View,
    /// This rank's rows.
    own_rows: Range<u64>,
}

impl Sharding {
    /// Divides a bucket's values and its gradient among the replicas. Each is one row, of `count` elements and then
    /// padding.
    fn new(replicas: Group, values: View, gradient: View, count: u64) -> Self {
        let padded = values.mat.cols;
        let part = |member| part_of(count, replicas.size, member, padded);
        // A collective counts in rows, so a row gets the greatest width that divides every part.
        let width = greatest_common_divisor(padded, part_length(count, replicas.size));
        let own = part(replicas.me);
        Self {
            axis: replicas.axis,
            counts: (0..replicas.size).map(part).map(|part| (part.end - part.start) / width).collect(),
            values: values.shaped(padded / width, width),
            gradient: gradient.shaped(padded / width, width),
            own_rows: own.start / width..own.end / width,
        }
    }

    /// This rank's rows of `values` or of `gradient`.
    pub fn own(&self, all: View) -> View {
        all.rows(self.own_rows.start, self.own_rows.end - self.own_rows.start)
    }
}

/// The values and the gradients of some shards, each as one row. The layers see slices of these.
#[derive(Clone, Copy)]
pub(super) struct WholeRows {
    pub values: View,
    pub gradient: Option<View>,
}

impl WholeRows {
    fn cols(self, first: u64, count: u64) -> Self {
        let slice = |row: View| row.cols(first, count).shaped(1, count);
        Self { values: slice(self.values), gradient: self.gradient.map(slice) }
    }
}

fn elements(weights: &[Weight]) -> u64 {
    weights.iter().filter_map(Weight::shard).map(|region| region.rows * region.cols).sum()
}

/// The length of a full part when `elements` are divided among `replicas`. The last replicas may get fewer, or none.
fn part_length(elements: u64, replicas: usize) -> u64 {
    elements.div_ceil(replicas as u64).next_multiple_of(PART_ALIGNMENT)
}

/// The range of `elements` that one replica gets, cut off at `limit`.
fn part_of(elements: u64, replicas: usize, member: usize, limit: u64) -> Range<u64> {
    let start = |member: usize| limit.min(part_length(elements, replicas) * member as u64);
    start(member)..start(member + 1)
}

fn persistent_row(builder: &mut Builder, dtype: DType, length: u64) -> View {
    let view = builder.temporary(dtype, 1, length);
    builder.keep(view)
}

impl Bucket {
    /// Allocates the state of some weights that this rank has shards of.
    ///
    /// The weights make one bucket, unless the optimiser is sharded and they differ in their `copies`. Each run of
    /// weights with equal `copies` is then its own bucket, so that all holders of a copy update the same elements of
    /// it.
    pub(super) fn allocate(
        builder: &mut Builder,
        format: StateFormat,
        module: usize,
        layer: Option<usize>,
        weights: &[Weight],
    ) -> (WholeRows, Vec<Self>) {
        let trains = format.state != KeptState::Values;
        let is_rounded = trains && format.dtype != DType::F32;
        let replicas = weights[0].replicas().map(|axis| builder.group(axis));
        let replicas = replicas.filter(|group| format.sharded && trains && group.size > 1);
        let runs = Vec::from_iter(weights.chunk_by(|a, b| replicas.is_none() || a.copies == b.copies));
        let own_elements = |run: &[Weight]| {
            let count = elements(run);
            replicas.map_or(0..count, |group| part_of(count, group.size, group.me, count))
        };
        let own_row = |builder: &mut Builder, run: &[Weight]| {
            let own = own_elements(run);
            persistent_row(builder, DType::F32, own.end - own.start)
        };
        // NCCL is fastest with equal parts. Only the last run has room for padding, which nothing but collectives touch.
        let last = elements(runs[runs.len() - 1]);
        let padding = replicas.map_or(0, |group| part_length(last, group.size) * group.size as u64 - last);
        let length = elements(weights) + padding;

        // The master weights come first, then the gradient, the rounded values and the moments.
        let masters = Vec::from_iter(runs.iter().map(|run| is_rounded.then(|| own_row(builder, run))));
        let unrounded = (!is_rounded).then(|| persistent_row(builder, format.dtype, length));
        let gradient = trains.then(|| persistent_row(builder, DType::F32, length));
        let values = unrounded.unwrap_or_else(|| persistent_row(builder, format.dtype, length));
        let whole = WholeRows { values, gradient };

        let mut buckets = Vec::new();
        let mut start = 0;
        for (index, (run, master)) in runs.iter().zip(masters).enumerate() {
            let count = elements(run);
            let rows = whole.cols(start, if index + 1 == runs.len() { count + padding } else { count });
            start += count;
            let own = own_elements(run);
            let WholeRows { values, gradient } = rows.cols(own.start, own.end - own.start);
            let divide = |(replicas, gradient)| Sharding::new(replicas, rows.values, gradient, count);
            let mut bucket = Self {
                weights: run.to_vec(),
                parameters: Vec::new(),
                module,
                layer,
                master: master.unwrap_or(values),
                rounded: is_rounded.then_some(values),
                gradient: gradient.unwrap_or_default(),
                moments: (format.state == KeptState::Moments)
                    .then(|| [(); 2].map(|()| own_row(builder, run))),
                sharding: replicas.zip(rows.gradient).map(divide),
            };
            bucket.parameters = bucket.rectangles(builder, own);
            buckets.push(bucket);
        }
        (whole, buckets)
    }

    /// Lists the bucket's elements in the range `own` as rectangles of its weights.
    fn rectangles(&self, builder: &Builder, own: Range<u64>) -> Vec<Parameter> {
        let mut parameters = Vec::new();
        let mut start = 0;
        let mut done = 0;
        for (weight, shard) in self.weights.iter().filter_map(|weight| Some((weight, weight.shard()?))) {
            let end = start + shard.rows * shard.cols;
            let within = |element: u64| element.clamp(start, end) - start;
            for region in cover(shard, within(own.start)..within(own.end)) {
                let count = region.rows * region.cols;
                let slice = |row: View| row.cols(done, count).shaped(region.rows, region.cols);
                parameters.push(Parameter {
                    weight: weight.clone(),
                    region,
                    master: slice(self.master),
                    value: slice(self.rounded.unwrap_or(self.master)),
                    gradient: if self.gradient.mat.is_empty() {
                        View::default()
                    } else {
                        slice(self.gradient)
                    },
                    moments: self.moments.map(|both| both.map(slice)),
                    holders: self.holders(builder, weight),
                });
                done += count;
            }
            start = end;
        }
        parameters
    }

    /// The ranks that update the same elements of one of its weights as this rank does.
    pub fn holders(&self, builder: &Builder, weight: &Weight) -> Holders {
        weight.holders(builder, self.sharding.as_ref().map(|sharding| sharding.axis))
    }

    /// Cuts its gradient into runs of weights that have the same `copies`, and gives the first weight of each. One GEMM
    /// multiplies by a rank's own query heads and its copied KV head, so a bucket may mix the two.
    pub fn runs_of_copies(&self) -> impl Iterator<Item = (&Weight, View)> {
        let mut end = 0;
        self.parameters.chunk_by(|a, b| a.weight.copies == b.weight.copies).map(move |run| {
            let length: u64 = run.iter().map(|parameter| parameter.region.elements() as u64).sum();
            end += length;
            (&run[0].weight, self.gradient.cols(end - length, length))
        })
    }

    /// Its first weight, which stands for all of them in `replicated_over`, `summed_over` and `decays`.
    pub fn first_weight(&self) -> &Weight {
        &self.weights[0]
    }
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// The rectangles that some consecutive elements of a region make up: the end of a row, whole rows, and the start of one.
fn cover(region: Region, mut elements: Range<u64>) -> Vec<Region> {
    let mut rectangles = Vec::new();
    while !elements.is_empty() {
        let row = elements.start / region.cols;
        let col = elements.start % region.cols;
        let left = elements.end - elements.start;
        let rectangle = if col == 0 && left >= region.cols {
            region.slice_rows(row, left / region.cols)
        } else {
            let cols = left.min(region.cols - col);
            Region { first_col: region.first_col + col, cols, ..region.slice_rows(row, 1) }
        };
        elements.start += rectangle.rows * rectangle.cols;
        rectangles.push(rectangle);
    }
    rectangles
}
