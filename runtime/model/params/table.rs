//! Where layers declare their weights, and later look up the values and the gradients.

use super::init::STANDARD_DEVIATION;
use super::{Bucket, Init, Parameter, StateFormat, Weight, WeightShape};
use crate::model::module::{Module, StageModule};
use crate::program::{Axis, Builder, Group, Mesh, View};

/// What a layer keeps of a weight that it declared, or of several that it stacked into one matrix.
///
/// Two modules of a stage may use the same one. The earlier module declares it, because a gradient is summed over the
/// replicas once its module's backward pass has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParamId(usize);

/// The weights that one rank's modules declare. It allocates nothing until [`Self::allocate`].
pub struct WeightTable {
    mesh: Mesh,
    rank: usize,
    seed: u64,
    /// In the order of their declaration, which is their order in a checkpoint.
    weights: Vec<Weight>,
    /// For each [`ParamId`], the indices of its weights from top to bottom.
    stacks: Vec<Vec<usize>>,
    buckets: Vec<BucketMembers>,
    module: OpenModule,
    /// The buckets that a new weight may join.
    open_buckets: Vec<usize>,
    /// A bucket with fewer elements than this stays open for later modules.
    min_bucket_elements: usize,
    /// The standard deviation of random weights.
    deviation: f32,
}

/// The module whose weights are being declared.
#[derive(Clone, Copy, Default)]
struct OpenModule {
    /// Its place among the rank's modules.
    ordinal: usize,
    layer: Option<usize>,
    /// Its number in the whole model, from which its weights' random draws are numbered.
    draws: u32,
    first_weight: usize,
}

/// A bucket before it is allocated.
struct BucketMembers {
    module: OpenModule,
    params: Vec<ParamId>,
    elements: usize,
}

impl WeightTable {
    pub fn new(mesh: Mesh, rank: usize, seed: u64) -> Self {
        Self {
            mesh,
            rank,
            seed,
            weights: Vec::new(),
            stacks: Vec::new(),
            buckets: Vec::new(),
            module: OpenModule::default(),
            open_buckets: Vec::new(),
            min_bucket_elements: 0,
            deviation: STANDARD_DEVIATION,
        }
    }

    /// Sets the standard deviation of the random weights that follow.
    pub fn set_deviation(&mut self, deviation: f32) {
        self.deviation = deviation;
    }

    /// Lets later modules add to a bucket until it is large, so that a step has few collectives and updates. A bucket's
    /// sum cannot start until its first module's backward pass has ended. So with several replicas the threshold is
    /// lower, which lets the sums overlap with the backward pass.
    pub fn join_small_buckets(&mut self) {
        self.min_bucket_elements = if self.mesh.dp > 1 { 1 << 23 } else { 1 << 28 };
    }

    /// This rank's group along an axis.
    pub fn group(&self, axis: Axis) -> Group {
        self.mesh.group(axis, self.rank)
    }

    /// Starts the weights of a module. `layer` goes into the tags of its ops. `draws` numbers its random weights, so
    /// it must be unique among the modules of the whole model that have any, and must not depend on the layout.
    pub fn begin_module(&mut self, layer: Option<usize>, draws: u32) {
        let ordinal = self.module.ordinal + 1;
        self.module = OpenModule { ordinal, layer, draws, first_weight: self.weights.len() };
        self.begin_bucket();
    }

    /// Joins a module with the weights that were declared since [`Self::begin_module`].
    pub fn end_module(&mut self, module: impl Module + 'static) -> StageModule {
        StageModule { layer: self.module.layer, ordinal: Some(self.module.ordinal), module: Box::new(module) }
    }

    /// Closes the open buckets, so that the weights that follow start new ones. After [`Self::join_small_buckets`],
    /// small buckets stay open. Weights share an open bucket whenever they are replicated, summed and decayed alike.
    pub fn begin_bucket(&mut self) {
        self.open_buckets.retain(|&bucket| self.buckets[bucket].elements < self.min_bucket_elements);
    }

    /// Random initial values for the next weight that is declared.
    pub fn normal_init(&self) -> Init {
        let index = (self.weights.len() - self.module.first_weight) as u64;
        Init::Normal {
            seed: self.seed,
            draw: u64::from(self.module.draws) << 32 | index,
            deviation: self.deviation,
        }
    }

    /// Declares a weight that is used by itself.
    pub fn declare(&mut self, weight: Weight) -> ParamId {
        let id = self.new_stack();
        self.declare_in(id, weight);
        id
    }

    /// An empty matrix for [`Self::declare_in`] to fill.
    pub fn new_stack(&mut self) -> ParamId {
        self.stacks.push(Vec::new());
        ParamId(self.stacks.len() - 1)
    }

    /// Declares a weight whose shard goes below those already in a stack, so that one GEMM multiplies by all of them.
    /// They stay separate tensors in files. Their shards must be equally wide, and belong in the same bucket. Vectors go
    /// side by side instead, and may differ in length.
    pub fn declare_in(&mut self, stack: ParamId, weight: Weight) {
        if let Some(shard) = weight.shard() {
            let bucket = self.bucket_for(&weight);
            self.buckets[bucket].elements += shard.elements();
            if let Some(top) = self.top(stack) {
                let same_width = is_vector(top) || top.shard().is_some_and(|top| top.cols == shard.cols);
                assert!(
                    same_width && share_a_bucket(top, &weight),
                    "{} cannot go below {}",
                    weight.name,
                    top.name
                );
            } else {
                self.buckets[bucket].params.push(stack);
            }
            self.stacks[stack.0].push(self.weights.len());
        }
        self.weights.push(weight);
    }

    fn top(&self, stack: ParamId) -> Option<&Weight> {
        self.stacks[stack.0].first().map(|&index| &self.weights[index])
    }

    /// The open bucket that suits a weight, or else a new one.
    fn bucket_for(&mut self, weight: &Weight) -> usize {
        let suits = |&bucket: &usize| {
            self.top(self.buckets[bucket].params[0]).is_some_and(|other| share_a_bucket(other, weight))
        };
        self.open_buckets.iter().copied().find(suits).unwrap_or_else(|| {
            self.open_buckets.push(self.buckets.len());
            self.buckets.push(BucketMembers { module: self.module, params: Vec::new(), elements: 0 });
            self.buckets.len() - 1
        })
    }

    /// The weights, in the order of their declaration.
    pub fn into_weights(self) -> Vec<Weight> {
        self.weights
    }

    /// Gives this rank's shards their buffers.
    pub fn allocate(self, builder: &mut Builder, format: StateFormat) -> Params {
        let mut views = vec![ParamViews::default(); self.stacks.len()];
        let mut buckets = Vec::new();
        for BucketMembers { module, params, .. } in &self.buckets {
            let indices = params.iter().flat_map(|id| &self.stacks[id.0]);
            let weights = Vec::from_iter(indices.map(|&index| self.weights[index].clone()));
            let (whole, parts) = Bucket::allocate(builder, format, module.ordinal, module.layer, &weights);
            buckets.extend(parts);
            let mut start = 0;
            for id in params {
                let top = &self.weights[self.stacks[id.0][0]];
                let shards = || self.stacks[id.0].iter().filter_map(|&index| self.weights[index].shard());
                let count: u64 = shards().map(|shard| shard.rows * shard.cols).sum();
                let rows = if is_vector(top) { 1 } else { shards().map(|shard| shard.rows).sum() };
                let cols = if is_vector(top) { count } else { top.shard().map_or(0, |shard| shard.cols) };
                let slice = |row: View| row.cols(start, count).shaped(rows, cols);
                views[id.0] = ParamViews {
                    value: slice(whole.values),
                    gradient: whole.gradient.map(slice).unwrap_or_default(),
                };
                start += count;
            }
        }
        Params { views, buckets }
    }
}

fn is_vector(weight: &Weight) -> bool {
    matches!(weight.shape, WeightShape::Vector(_))
}

fn share_a_bucket(a: &Weight, b: &Weight) -> bool {
    a.replicated_over == b.replicated_over && a.summed_over == b.summed_over && a.decays == b.decays
}

#[derive(Clone, Copy, Default)]
struct ParamViews {
    value: View,
    gradient: View,
}

/// One rank's shards of the weights, in a program's persistent buffers.
pub struct Params {
    /// By [`ParamId`].
    views: Vec<ParamViews>,
    /// In the order of their modules.
    pub buckets: Vec<Bucket>,
}

impl Params {
    /// The matrix that a layer multiplies by.
    pub fn value(&self, id: ParamId) -> View {
        self.views[id.0].value
    }

    /// A weight's gradient. Layers write it through [`crate::model::module::Context::gradient`].
    pub(in crate::model) fn gradient(&self, id: ParamId) -> View {
        self.views[id.0].gradient
    }

    /// The buckets whose first weight a module declared, by [`StageModule::ordinal`].
    pub fn buckets_of(&self, module: usize) -> &[Bucket] {
        let before = |module| self.buckets.partition_point(|bucket| bucket.module < module);
        &self.buckets[before(module)..before(module + 1)]
    }

    /// All that the rank updates, for the host to load and to save.
    pub fn into_parameters(self) -> Vec<Parameter> {
        self.buckets.into_iter().flat_map(|bucket| bucket.parameters).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::module::Context;
    use crate::model::params::{KeptState, Split};
    use crate::program::DType;

    #[test]
    fn uneven_shards_stack_into_one_matrix_whose_first_gradient_stores() {
        let mesh = Mesh::new(2, 1, 1);
        let mut table = WeightTable::new(mesh, 1, 0);
        let matrix = |name: &str, split| Weight {
            split,
            ..Weight::new(name, WeightShape::Matrix { rows: 8, cols: 4 }, Init::Zeros)
        };
        let stack = table.new_stack();
        table.declare_in(stack, matrix("a", Split::Rows(5..8)));
        table.declare(matrix("between", Split::Whole));
        table.declare(Weight { decays: false, ..matrix("gain", Split::Whole) });
        table.declare_in(stack, matrix("absent", Split::Elsewhere));
        table.declare_in(stack, matrix("b", Split::Rows(2..4)));

        let mut builder = Builder::new(mesh, 1, 1);
        let params = table.allocate(
            &mut builder,
            StateFormat { dtype: DType::Bf16, state: KeptState::Gradients, sharded: false },
        );
        let names = |bucket: &Bucket| bucket.parameters.iter().map(|own| own.weight.name.clone()).collect();
        let names: Vec<Vec<String>> = params.buckets.iter().map(names).collect();
        assert_eq!(names, [&["a", "b", "between"][..], &["gain"]]);
        assert_eq!(params.value(stack).mat.rows, 5);
        assert_eq!(params.value(stack).rows(3, 2), params.buckets[0].parameters[1].value);

        let mut ctx = Context::new(builder, params);
        assert!(!ctx.gradient(stack).accumulate);
        assert!(ctx.gradient(stack).accumulate);
        ctx.builder.begin_routine(1);
        assert!(!ctx.gradient(stack).accumulate);
    }
}
