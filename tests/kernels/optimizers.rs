//! The step-control kernel, which sets the learning rate and the clipping, and the updates that follow it.

use crate::rig::{Rig, assert_near, assert_rounded, for_each_shape};
use gpu_kernels::control::{StepControl, StepState, UpdateExpertLoad, metric, update_param};
use gpu_kernels::optimizer::AdamWOperands;
use warpweave::program::kernels::{AdamW, Sgd};
use warpweave::program::{DType, Kernel, View};

on_both!(
    sgd_updates_the_master_and_its_copy,
    adamw_matches_float64,
    adamw_sums_the_gradients_squares_on_its_way,
    the_learning_rate_warms_up_and_decays,
    a_stop_makes_its_update_and_a_non_finite_step_does_not,
);

const BETAS: [f32; 2] = [0.9, 0.999];

/// Runs the step-control kernel after `done` steps, at a learning rate of 1/8 with clipping at 1. `totals` has the
/// loss, the balance loss, the gradients' sum of squares and the requests to stop.
fn decide(rig: &mut Rig, done: u64, totals: [f32; 4], [warmup, decay_steps]: [u64; 2]) -> StepControl<View> {
    let kernel = StepControl {
        totals: rig.given(DType::F32, [1, 4], &totals),
        step: rig.given(DType::U32, [1, 2], &[done as u32 as f32, (done >> 32) as f32]),
        metrics: rig.dense(DType::F32, [1, metric::COUNT as u64], 0.0),
        update_params: rig.list(DType::F32, update_param::COUNT),
        warmup,
        constant_steps: 0,
        decay_steps,
        min_learning_rate: 0.0,
        learning_rate: 0.125,
        clip: 1.0,
        betas: BETAS,
    };
    rig.run(Kernel::StepControl(kernel));
    kernel
}

/// An update of random weights and moments.
fn adamw(rig: &mut Rig, shape: [u64; 2], update_params: View) -> AdamW<View> {
    let [gradient, master, first, second] = [(); 4].map(|()| rig.reals(DType::F32, shape, 1.0));
    let squares: Vec<f32> = rig.read(second).iter().map(|&value| (value * value) as f32).collect();
    rig.set(second, &squares);
    AdamW {
        gradient,
        update_params,
        master,
        first_moment: first,
        second_moment: second,
        rounded: None,
        squares: None,
        betas: BETAS,
        epsilon: 0.01,
        weight_decay: 0.25,
    }
}

fn sgd_updates_the_master_and_its_copy(rig: &mut Rig) {
    for_each_shape(rig, |rig, dtype, shape| {
        let master = rig.reals(DType::F32, shape, 1.0);
        let gradient = rig.integers(DType::F32, shape);
        let learning_rate = rig.given(DType::F32, [1, 1], &[0.125]);
        let rounded = (dtype == DType::Bf16).then(|| rig.blank(dtype, shape));
        let expected: Vec<f64> =
            rig.read(master).iter().zip(rig.read(gradient)).map(|(w, g)| w - g / 16.0).collect();
        rig.run(Kernel::Sgd(Sgd { master, gradient, rounded, learning_rate, scale: 0.5 }));
        [Some(master), rounded]
            .into_iter()
            .flatten()
            .for_each(|view| assert_rounded(rig, view, expected.clone()));
    });
}

fn adamw_matches_float64(rig: &mut Rig) {
    for_each_shape(rig, |rig, dtype, shape| {
        // The seventh step, with a norm of 4.
        let update_params = decide(rig, 6, [1.0, 0.0, 16.0, 0.0], [0, 0]).update_params;
        let kernel = adamw(rig, shape, update_params);
        let rounded = (dtype == DType::Bf16).then(|| rig.blank(dtype, shape));
        let [g, w, m, v] = [kernel.gradient, kernel.master, kernel.first_moment, kernel.second_moment]
            .map(|view| rig.read(view));
        rig.run(Kernel::AdamW(AdamW { rounded, ..kernel }));

        let [b1, b2] = BETAS.map(f64::from);
        let all = || 0..g.len();
        let first = |i: usize| b1 * m[i] + (1.0 - b1) * g[i] / 4.000001;
        let second = |i: usize| b2 * v[i] + (1.0 - b2) * (g[i] / 4.000001).powi(2);
        let change = |i| first(i) / (1.0 - b1.powi(7)) / ((second(i) / (1.0 - b2.powi(7))).sqrt() + 0.01);
        assert_near(rig, kernel.first_moment, all().map(first));
        assert_near(rig, kernel.second_moment, all().map(second));
        assert_near(rig, kernel.master, all().map(|i| w[i] - 0.125 * (0.25 * w[i] + change(i))));
        rounded.into_iter().for_each(|rounded| assert_rounded(rig, rounded, rig.read(kernel.master)));
    });
}

fn adamw_sums_the_gradients_squares_on_its_way(rig: &mut Rig) {
    let update_params = decide(rig, 0, [0.0; 4], [0, 0]).update_params;
    for length in [4, 300, 2048, 2052, 70_000] {
        let gradient = rig.integers(DType::F32, [1, length]);
        let squares = rig.list(DType::F32, AdamWOperands::partial_sums(length));
        let operands = AdamW { gradient, ..adamw(rig, [1, length], update_params) };
        let rounded = rig.list(DType::Bf16, length);
        rig.run(Kernel::AdamW(AdamW { rounded: Some(rounded), squares: Some(squares), ..operands }));
        assert_eq!(
            rig.read(squares).iter().sum::<f64>(),
            rig.read(gradient).iter().map(|g| g * g).sum::<f64>()
        );
    }
}

fn the_learning_rate_warms_up_and_decays(rig: &mut Rig) {
    let cosine = |past: f64| (1.0 + (past / 10.0 * std::f64::consts::PI).cos()) / 2.0;
    for (done, factor) in
        [(0, 0.25), (3, 1.0), (4, 1.0), (7, cosine(3.0)), (13, cosine(9.0)), (14, 0.0), (1 << 32, 0.0)]
    {
        let metrics = decide(rig, done, [2.0, 0.5, 0.25, 0.0], [4, 10]).metrics;
        assert_near(rig, metrics, [2.0, 0.5, 0.5, 0.125 * factor, 0.0]);
    }
}

fn a_stop_makes_its_update_and_a_non_finite_step_does_not(rig: &mut Rig) {
    for (totals, state) in [
        ([1.0, 0.0, 1.0, 2.0], StepState::Stopped),
        ([f32::NAN, 0.0, 1.0, 0.0], StepState::NonFinite),
        ([1.0, 0.0, f32::INFINITY, 1.0], StepState::NonFinite),
    ] {
        let decision = decide(rig, 0, totals, [0, 0]);
        for state in [state, StepState::Halted] {
            assert_eq!(rig.read(decision.metrics)[metric::STATE], f64::from(state as u8));
            let update_params = decision.update_params;
            let counts = rig.given(DType::F32, [1, 2], &[6.0, 2.0]);
            let update = adamw(rig, [5, 8], update_params);
            let expert_load = rig.dense(DType::F32, [1, 2], 0.5);
            let before = rig.read(update.master);
            rig.run(Kernel::AdamW(update));
            rig.run(Kernel::UpdateExpertLoad(UpdateExpertLoad { counts, update_params, expert_load }));
            assert_eq!(rig.read(update.master) != before, state == StepState::Stopped, "{state:?}");
            assert_rounded(
                rig,
                expert_load,
                if state == StepState::Stopped { [0.75, 0.25] } else { [0.5; 2] },
            );
            rig.run(Kernel::StepControl(decision));
        }
    }
}
