//! Parameters that lie end to end, so that one collective sums their gradients and one kernel updates them.

use super::parameter::{Operand, Sharding, share};
use super::{Optimizer, Parameter, Weight};
use crate::program::kernels::{AdamW, Sgd, SquaredError};
use crate::program::{Axis, Builder, DType, Mat, Operation, View};
use gpu_kernels::control::update_param;
use gpu_kernels::optimizer::AdamWOperands;

/// What all of a model's buckets have in common.
#[derive(Clone, Copy)]
pub struct Storage {
    /// Of the values that the layers multiply by.
    pub dtype: DType,
    /// Shards are cut at multiples of this.
    pub grain: u64,
    pub has_moments: bool,
}

pub struct Bucket {
    pub parameters: Vec<Parameter>,
    /// Each is one row.
    master: View,
    value: View,
    gradient: View,
    moments: Option<[View; 2]>,
    /// The ranks along these axes hold the same values.
    holders: &'static [Axis],
    /// Along these of them, each has only a part of the gradient.
    sums: &'static [Axis],
}

impl Bucket {
    pub fn new(
        builder: &mut Builder,
        storage: Storage,
        shards: Vec<(Weight, Sharding)>,
        holders: &'static [Axis],
        sums: &'static [Axis],
    ) -> Self {
        let tp = builder.group(Axis::Tp);
        let cuts: Vec<_> =
            shards.iter().map(|(weight, sharding)| sharding.cut(weight, tp, storage.grain)).collect();
        let length = cuts.iter().map(|(_, [rows, cols])| rows * cols).sum();
        let mut row = |dtype| {
            let view = builder.temporary(dtype, 1, length);
            builder.keep(view)
        };
        let master = row(DType::F32);
        let gradient = row(DType::F32);
        let value = if storage.dtype == DType::F32 { master } else { row(storage.dtype) };
        let moments = storage.has_moments.then(|| [row(DType::F32), row(DType::F32)]);

        let owner = holders.iter().all(|&axis| builder.group(axis).me == 0);
        let mut end = 0;
        let parameter = |((weight, _), (origin, [rows, cols])): ((Weight, _), (_, [u64; 2]))| {
            end += rows * cols;
            let part = |row: View| row.cols(end - rows * cols, rows * cols).shaped(rows, cols);
            let master = part(master);
            let value = part(value);
            let gradient = part(gradient);
            Parameter {
                weight,
                origin,
                master,
                value,
                gradient,
                moments: moments.map(|both| both.map(part)),
                owner,
            }
        };
        let parameters = shards.into_iter().zip(cuts).map(parameter).collect();
        Self { parameters, master, value, gradient, moments, holders, sums }
    }

    /// The parameters whose names end in one of these ways, as one matrix. They must be neighbours of one width.
    pub fn stack(&self, endings: &[&str]) -> Option<Operand> {
        let named =
            |parameter: &&Parameter| endings.iter().any(|ending| parameter.weight.name.ends_with(ending));
        let rows = self.parameters.iter().filter(named).map(|parameter| parameter.master.mat.rows).sum();
        let first = self.parameters.iter().find(named)?;
        let [value, gradient] =
            [first.value, first.gradient].map(|view| View { mat: Mat { rows, ..view.mat }, ..view });
        Some(Operand { value, gradient })
    }

    /// Emits the sums that give every holder the whole gradient.
    pub fn sum(&self, builder: &mut Builder) {
        for &axis in self.sums {
            if builder.group(axis).size > 1 {
                builder.collective(axis, Operation::AllReduce { input: self.gradient, out: self.gradient });
            }
        }
    }

    /// Emits this holder's part of the sum of the gradient's squares. Each element is counted on one rank.
    pub fn measure(&self, builder: &mut Builder, squares: View, accumulate: bool) {
        let groups = self.holders.iter().map(|&axis| builder.group(axis));
        let (me, holders) =
            groups.fold((0, 1), |(me, size), group| (me * group.size + group.me, size * group.size));
        let length = self.gradient.mat.cols;
        let own = share(0..length.div_ceil(64), holders, me);
        let [start, end] = [own.start, own.end].map(|block| length.min(64 * block));
        let input = self.gradient.cols(start, end - start);
        builder.kernel(SquaredError {
            input,
            target: None,
            scale: 1.0,
            loss: squares,
            accumulate,
            gradient: None,
        });
    }

    /// Emits `weight -= rate * scale * gradient`.
    pub fn descend(&self, builder: &mut Builder, rate: View, scale: f32) {
        let Self { master, gradient, .. } = *self;
        builder.kernel(Sgd { master, gradient, rounded: self.rounded(), learning_rate: rate, scale });
    }

    /// Whether its update can sum the gradient's squares on the way.
    pub fn measures_in_update(&self) -> bool {
        self.moments.is_some() && self.gradient.mat.cols.is_multiple_of(4)
    }

    /// Emits the update that a step's [`update_param`]s ask for. If it `measures`, the first holder gets a row whose sum is
    /// that of the gradient's squares.
    pub fn update(
        &self,
        builder: &mut Builder,
        optimizer: Optimizer,
        update_params: View,
        measures: bool,
    ) -> Option<View> {
        let Some([first_moment, second_moment]) = self.moments else {
            self.descend(builder, update_params.cols(update_param::SGD_LEARNING_RATE, 1), 1.0);
            return None;
        };
        let Self { master, gradient, .. } = *self;
        let Optimizer { betas, epsilon, weight_decay, .. } = optimizer;
        let squares = (measures && self.parameters[0].owner)
            .then(|| builder.temporary(DType::F32, 1, AdamWOperands::partial_sums(gradient.mat.cols)));
        builder.kernel(AdamW {
            gradient,
            update_params,
            master,
            first_moment,
            second_moment,
            rounded: self.rounded(),
            squares,
            betas,
            epsilon,
            weight_decay,
        });
        squares
    }

    fn rounded(&self) -> Option<View> {
        (self.value != self.master).then_some(self.value)
    }
}
