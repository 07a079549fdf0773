//! The end of a step: the kernel that sets the learning rate and the clipping, and the optimisers.

use super::checks::{expect, expect_like};
use super::host_math::sum_of;
use super::host_rows::PIECE_ELEMENTS;
use super::launch::{flat, sweep};
use super::{Cost, HostMemory, KernelOp, LaunchList, StepControl, bytes};
use crate::Result;
use crate::error::require;
use crate::program::{DType, Mat};
use gpu_kernels::control::{metric, total, update_param};
use gpu_kernels::optimizer::{AdamWArgs, AdamWOperands, DEPTH, SgdArgs, descend};
use gpu_kernels::{operands, table};

pub(super) fn expect_update_params(params: &Mat) -> Result<()> {
    expect("row of update parameters", params, DType::F32, 1, update_param::COUNT)
}

impl KernelOp for StepControl {
    fn name(&self) -> &'static str {
        "decide"
    }

    fn validate(&self) -> Result<()> {
        expect("row of totals", &self.totals, DType::F32, 1, total::COUNT)?;
        expect("step number", &self.step, DType::U32, 1, 2)?;
        expect("row of metrics", &self.metrics, DType::F32, 1, metric::COUNT as u64)?;
        expect_update_params(&self.update_params)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        memory.run_per_thread(self);
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        launches.push_per_thread(table::decide, *self)
    }
}

operands! {
    /// `master -= learning_rate * scale * gradient` in f32, with a bf16 copy of the result in `rounded`.
    Sgd
    reads { gradient, learning_rate, }
    writes { master, }
    may_write { rounded, }
    with { scale: f32, }
}

impl KernelOp for Sgd {
    fn name(&self) -> &'static str {
        "SGD"
    }

    fn validate(&self) -> Result<()> {
        let master = &self.master;
        expect("weight", master, DType::F32, master.rows, master.cols)?;
        expect_like("gradient", &self.gradient, master)?;
        expect_like("rounded copy", &self.rounded, &Mat { dtype: DType::Bf16, ..*master })?;
        expect("learning rate", &self.learning_rate, DType::F32, 1, 1)
    }

    fn cost(&self, one_pass: Cost) -> Cost {
        // It also reads the weights that it writes.
        Cost { bytes: one_pass.bytes + bytes(&self.master), ..one_pass }
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let step = -memory.read(&self.learning_rate)[0] * self.scale;
        memory.map_elements(
            [self.master, self.gradient],
            [self.master, self.rounded.unwrap_or_default()],
            #[inline(always)]
            |_, [old, gradients], [weights, rounded]| {
                for ((weight, &old), &gradient) in weights.iter_mut().zip(old).zip(gradients) {
                    *weight = descend(old, gradient, step);
                }
                rounded.copy_from_slice(&weights[..rounded.len()]);
            },
        );
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let mats @ [master, gradient, rounded] =
            flat([self.master, self.gradient, self.rounded.unwrap_or_default()]);
        let sweep = sweep(&mats, DEPTH)?;
        let args = SgdArgs {
            master,
            gradient,
            rounded,
            learning_rate: self.learning_rate.address,
            scale: self.scale,
            deadline: launches.deadline(),
            sweep,
        };
        launches.push(table::sgd, sweep.patches.into(), args)
    }
}

operands! {
    /// AdamW's update, as PyTorch makes it. See [`AdamWOperands`] for the operands that it shares with the device code.
    AdamW
    reads { gradient, update_params, }
    writes { master, first_moment, second_moment, }
    may_write {
        /// The new weights in bf16.
        rounded,
        /// [`AdamWOperands::partial_sums`] of the gradient's squares. A step without an update leaves them alone.
        squares,
    }
    with { betas: [f32; 2], epsilon: f32, weight_decay: f32, }
}

/// The gradient elements that add up to one element of [`AdamW::squares`]: as many as one warp loads.
const SQUARES_IN_A_SUM: usize = 32 * 4 * DEPTH;

impl AdamW {
    fn operands(&self) -> AdamWOperands {
        let Self {
            gradient,
            update_params,
            master,
            first_moment,
            second_moment,
            betas,
            epsilon,
            weight_decay,
            ..
        } = *self;
        AdamWOperands {
            gradient,
            update_params,
            master,
            first_moment,
            second_moment,
            betas,
            epsilon,
            weight_decay,
        }
    }
}

impl KernelOp for AdamW {
    fn name(&self) -> &'static str {
        "AdamW"
    }

    fn validate(&self) -> Result<()> {
        let Self { gradient, master, first_moment, second_moment, rounded, .. } = self;
        let state = [
            ("weight", master),
            ("gradient", gradient),
            ("first moment", first_moment),
            ("second moment", second_moment),
        ];
        for (name, mat) in state {
            expect_like(name, mat, &Mat { dtype: DType::F32, ..*master })?;
        }
        expect_like("rounded copy", rounded, &Mat { dtype: DType::Bf16, ..*master })?;
        if let Some(squares) = &self.squares {
            let whole = state.iter().map(|(_, mat)| *mat).chain(rounded).all(|mat| mat.splits_into(4));
            require!(master.rows == 1 && whole, "squares are summed only along one row of whole vectors");
            expect("row of squares", squares, DType::F32, 1, AdamWOperands::partial_sums(master.cols))?;
        }
        expect_update_params(&self.update_params)
    }

    fn cost(&self, one_pass: Cost) -> Cost {
        // It also reads the weights and both moments that it writes.
        Cost { bytes: one_pass.bytes + 3.0 * bytes(&self.master), ..one_pass }
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let Some(rule) = self.operands().rule(memory) else { return };
        let Self { gradient, master, first_moment, second_moment, rounded, squares, .. } = *self;
        let sums = memory.map_elements(
            [master, first_moment, second_moment, gradient],
            [master, first_moment, second_moment, rounded.unwrap_or_default()],
            #[inline(always)]
            |_, old @ [.., gradients], [weights, firsts, seconds, rounded]| {
                let old = old[0].iter().zip(old[1]).zip(old[2]).zip(gradients);
                let new = weights.iter_mut().zip(firsts).zip(seconds);
                for (((weight, first), second), (((&w, &m), &v), &g)) in new.zip(old) {
                    [*weight, *first, *second] = rule([w, m, v, g]);
                }
                rounded.copy_from_slice(&weights[..rounded.len()]);
                let mut sums = [0.0; PIECE_ELEMENTS as usize / SQUARES_IN_A_SUM];
                for (sum, run) in sums.iter_mut().zip(gradients.chunks(SQUARES_IN_A_SUM)) {
                    *sum = sum_of([run], |[gradient]| f64::from(gradient) * f64::from(gradient)) as f32;
                }
                sums
            },
        );
        if let Some(squares) = squares {
            let mut sums = sums.into_flattened();
            sums.resize(squares.cols as usize, 0.0);
            memory.write(&squares, &sums);
        }
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let rounded = self.rounded.unwrap_or_default();
        let mats @ [master, first_moment, second_moment, gradient, rounded] =
            flat([self.master, self.first_moment, self.second_moment, self.gradient, rounded]);
        let sweep = sweep(&mats, DEPTH)?;
        let args = AdamWArgs {
            operands: AdamWOperands { master, first_moment, second_moment, gradient, ..self.operands() },
            rounded,
            deadline: launches.deadline(),
            sweep,
            squares: self.squares.unwrap_or_default().address,
        };
        launches.push(table::adamw, sweep.patches.into(), args)
    }
}
