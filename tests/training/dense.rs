//! The presets' gradients against an unsharded float64 model, at sizes that fit no tile.

use crate::float64::{assert_close, gelu, gelu_slope, norm};
use crate::ranks::{on_ranks, settings};
use gpu_kernels::random::normal;
use warpweave::backend::Rank;
use warpweave::launch::Backend;
use warpweave::program::{DType, View};
use warpweave::tools::presets::{InitialWeights, Settings, Training};
use warpweave::tools::presets::{LOSS, Mode, Preset};
use warpweave::train::upload;
use warpweave::values::{decode, round};

everywhere!(ragged_sizes_and_an_idle_expert_agree_with_float64);

/// One step of the whole model, a token at a time.
struct Float64Step {
    /// By rank.
    losses: [f64; 4],
    input_gradients: [Vec<f64>; 4],
    /// By weight: the sum over the two replicas.
    gradients: [Vec<f64>; 2],
}

fn times(w: &[f64], x: &[f64]) -> Vec<f64> {
    w.chunks(x.len()).map(|row| row.iter().zip(x).map(|(w, x)| w * x).sum()).collect()
}

/// Adds to a weight's gradient, and returns the input's.
fn back(w: &[f64], dw: &mut [f64], x: &[f64], dy: &[f64]) -> Vec<f64> {
    let mut dx = vec![0.0; x.len()];
    for (index, (w, dw)) in w.iter().zip(dw).enumerate() {
        *dw += dy[index / x.len()] * x[index % x.len()];
        dx[index % x.len()] += dy[index / x.len()] * w;
    }
    dx
}

impl Float64Step {
    fn new(preset: &Preset) -> Self {
        let weights = preset.weights().map(|w| {
            w.initial(w.whole()).iter().map(|&v| f64::from(round(preset.dtype, v))).collect::<Vec<_>>()
        });
        let gradients = weights.clone().map(|weight| vec![0.0; weight.len()]);
        let mut dense = Self { losses: [0.0; 4], input_gradients: Default::default(), gradients };
        let is_pipeline = preset.mode == Mode::Pp;
        let width = preset.d_model;
        let draws = if is_pipeline { preset.microbatches } else { 1 };
        let mean = 1.0 / (draws * preset.tokens() * width) as f64;

        // Every rank with a loss adds its gradient, so the two of a tensor-parallel pair count theirs twice.
        for rank in (0..4).filter(|rank| !is_pipeline || rank % 2 == 1) {
            for (draw, row) in (0..draws).flat_map(|draw| (0..preset.tokens()).map(move |row| (draw, row))) {
                let element = |col| {
                    round(preset.dtype, normal(preset.input_seeds(rank).training, draw, row * width + col))
                        .into()
                };
                let x: Vec<f64> = (0..width).map(element).collect();
                let first = usize::from(preset.mode.has_experts() && row >= preset.expert_counts()[0]);
                let z = times(&weights[first], &x);
                let h: Vec<f64> = z.iter().map(|&z| gelu(z)).collect();
                let y = if preset.mode.has_experts() { h.clone() } else { times(&weights[1], &h) };

                let errors: Vec<f64> =
                    y.iter().zip(&x).map(|(y, x)| if is_pipeline { y - x } else { *y }).collect();
                dense.losses[rank] += errors.iter().map(|error| error * error * mean).sum::<f64>();
                let dy: Vec<f64> = errors.iter().map(|error| 2.0 * error * mean).collect();
                let dh = if preset.mode.has_experts() {
                    dy
                } else {
                    back(&weights[1], &mut dense.gradients[1], &h, &dy)
                };
                let dz: Vec<f64> = dh.iter().zip(&z).map(|(dh, &z)| dh * gelu_slope(z)).collect();
                dense.input_gradients[rank].extend(back(
                    &weights[first],
                    &mut dense.gradients[first],
                    &x,
                    &dz,
                ));
            }
        }
        dense
    }
}

fn compare(rank: &dyn Rank, backend: Backend, settings: Settings) -> warpweave::Result<()> {
    let preset = settings.preset;
    let me = rank.rank();
    let dense = Float64Step::new(&preset);
    let training = Training::new(settings, backend)?;
    let lowered = &training.ranks[me];
    let mut executor = rank.load(&lowered.program, &[])?;
    let mut loss = f32::NAN;
    upload(&mut *executor, &lowered.parameters, &InitialWeights::new(preset.weights()))?;
    executor.run(1, &mut |step| loss = step.metrics[LOSS])?;

    let tolerance: f64 = if preset.dtype == DType::F32 { 1e-5 } else { 5e-2 };
    let mut check = |what: &str, view: View, expected: &[f64], tolerance: f64| {
        let actual: Vec<f64> =
            decode(view.mat.dtype, &executor.read(view).unwrap()).into_iter().map(f64::from).collect();
        let typical = norm(expected.iter().copied()) / (expected.len() as f64).sqrt();
        assert_close(
            &format!("{preset:?}, rank {me}, {what}"),
            &actual,
            expected,
            tolerance,
            tolerance * typical,
        );
        actual
    };
    assert_close("loss", &[loss.into()], &[dense.losses[me]], tolerance.min(1e-2), 0.0);
    for parameter in &lowered.parameters {
        let index = preset.weights().iter().position(|weight| weight.name == parameter.weight.name).unwrap();
        let expected: Vec<f64> = parameter.region.cut(&dense.gradients[index], parameter.weight.cols());
        let gradient = check("gradient", parameter.gradient, &expected, tolerance);
        let initial = parameter.weight.initial(parameter.region);
        let learning_rate = if matches!(preset.mode, Mode::TpAr | Mode::TpSp) { 2e-3 } else { 1e-3 };
        let updated: Vec<f64> = initial
            .iter()
            .zip(gradient)
            .map(|(&w, gradient)| f64::from(w) - learning_rate * gradient / 2.0)
            .collect();
        check("updated weight", parameter.master, &updated, 7e-8);
    }
    assert_eq!(lowered.input_gradient.is_some(), preset.mode.has_experts());
    lowered.input_gradient.map(|view| check("input gradient", view, &dense.input_gradients[me], tolerance));
    Ok(())
}

fn ragged_sizes_and_an_idle_expert_agree_with_float64(backend: Backend) {
    // At batch 2 each rank has one token, and the first expert gets none.
    let cases = [
        (Mode::TpAr, 37),
        (Mode::TpSp, 38),
        (Mode::Pp, 35),
        (Mode::EpBalanced, 38),
        (Mode::EpSkewed, 38),
        (Mode::EpSkewed, 2),
    ];
    on_ranks(backend, 4, |rank| {
        for ((mode, batch), dtype) in
            cases.into_iter().flat_map(|case| [(case, DType::F32), (case, DType::Bf16)])
        {
            let settings = settings(mode, batch, 5);
            compare(
                rank,
                backend,
                Settings {
                    preset: Preset { d_model: 200, hidden: 330, dtype, ..settings.preset },
                    ..settings
                },
            )?;
        }
        Ok(())
    });
}

#[test]
fn packing_for_nccl_gives_the_same_gradients_as_picking_rows_in_the_transport() {
    for batch in [38, 2] {
        on_ranks(Backend::Cpu, 4, |rank| {
            compare(rank, crate::ranks::NCCL, settings(Mode::EpSkewed, batch, 1))
        });
    }
}
