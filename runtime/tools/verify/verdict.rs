//! How far what a step computed is from float64, and how far it may be.

use super::{Case, Choices, Dense, Matrix, Observed, Pass};
use crate::model::metric;
use crate::program::DType;
use crate::values::{round, worse};
use std::fmt;

/// An error may be this many times what rounding the activations does to the float64 model.
const NOISE_FACTOR: f64 = 8.0;
const ROUNDED_PASSES: u32 = 6;
/// An error above this could be a wrong factor, whatever rounding may explain.
const USELESS: f64 = 0.25;

/// Takes one tensor from a pass.
type Pick<'a> = Box<dyn Fn(&Pass) -> Vec<f64> + 'a>;

/// One tensor or figure.
#[derive(Clone, Debug)]
pub struct Comparison {
    pub name: String,
    /// The largest error of an element, over the largest magnitude in the float64 tensor.
    pub error: f64,
    pub bound: f64,
    /// Whether that tensor is zero, so that the error and the bound are absolute.
    pub absolute: bool,
}

impl Comparison {
    /// NaN does not.
    pub fn holds(&self) -> bool {
        self.error <= self.bound
    }

    /// How much of its bound it takes.
    fn error_ratio(&self) -> f64 {
        if self.error.is_nan() { f64::INFINITY } else { self.error / self.bound }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.absolute { "absolute" } else { "relative" };
        write!(f, "{}: {kind} error {:.2e}, bound {:.2e}", self.name, self.error, self.bound)
    }
}

/// The comparisons, each list with its worst first.
#[derive(Clone, Debug, Default)]
pub struct Verdict {
    pub gradients: Vec<Comparison>,
    /// The output, the losses, the gradients' norm, the routing and the shares.
    pub others: Vec<Comparison>,
    /// What is wrong and has no size.
    pub faults: Vec<String>,
}

impl Verdict {
    /// How many gradients show nothing by being within their bounds: rounding swamps them, or all are zero.
    pub fn unproved(&self) -> usize {
        let sized = self.gradients.iter().filter(|gradient| !gradient.absolute);
        if sized.clone().count() == 0 {
            self.gradients.len()
        } else {
            sized.filter(|gradient| gradient.error > USELESS).count()
        }
    }

    /// Everything that is wrong, the worst gradient first.
    pub fn mismatches(&self) -> Vec<String> {
        let beyond = self.gradients.iter().chain(&self.others).filter(|comparison| !comparison.holds());
        beyond.map(Comparison::to_string).chain(self.faults.iter().cloned()).collect()
    }
}

impl Case {
    /// The relative error that is always allowed.
    pub fn tolerance(&self) -> f64 {
        if self.recipe.dtype == DType::F32 { 1e-5 } else { 1.0 / 32.0 }
    }

    /// The float64 model takes the run's routing, and its own logits show whether that was a top-k.
    pub fn judge(&self, observed: &Observed) -> Verdict {
        let mut verdict = Verdict { faults: observed.disagreements.clone(), ..Verdict::default() };
        if let Some(fault) = self.misrouted(&observed.choices) {
            verdict.faults.push(fault);
            return verdict;
        }
        let dense = Dense { choices: Some(&observed.choices), ..self.dense() };
        let exact = dense.pass(&self.inputs, &self.targets);
        let mut trials = self.trials(observed, &exact);
        // A small tensor may round well by chance, so each further pass rounds at other places.
        for shift in (0..ROUNDED_PASSES).map(|pass| 1.0 + f64::from(pass) / 7.0) {
            if trials.iter().all(|(comparison, _)| comparison.holds() || !comparison.error.is_finite()) {
                break;
            }
            let store = |value: f64| f64::from(round(self.recipe.dtype, (value * shift) as f32)) / shift;
            let rounded = Dense { store: &store, ..dense }.pass(&self.inputs, &self.targets);
            for (comparison, pick) in trials.iter_mut().filter(|(comparison, _)| !comparison.holds()) {
                let expected = pick(&exact);
                let scale = if comparison.absolute { 1.0 } else { largest(&expected) };
                let allowed = NOISE_FACTOR * distance(&pick(&rounded), &expected) / scale;
                comparison.bound = comparison.bound.max(if allowed.is_finite() { allowed } else { 0.0 });
            }
        }
        verdict.gradients = trials.into_iter().map(|(comparison, _)| comparison).collect();
        verdict.others = verdict.gradients.split_off(exact.gradients.len());
        if !observed.choices.is_empty() {
            let error = distance(&Matrix::from_f32(1, &observed.shares).values, &exact.shares.values);
            verdict.others.push(Comparison {
                name: "expert shares".into(),
                error,
                bound: 1e-6,
                absolute: true,
            });
        }
        for list in [&mut verdict.gradients, &mut verdict.others] {
            list.sort_by(|a, b| b.error_ratio().total_cmp(&a.error_ratio()));
        }
        verdict
    }

    /// Each comparison under its plain bound, the gradients first.
    fn trials<'a>(&self, observed: &Observed, exact: &'a Pass) -> Vec<(Comparison, Pick<'a>)> {
        // A tensor counts as zero if it is as nothing beside its `context`.
        let trial = |name: &str, error: f64, context: f64, pick: Pick<'a>| {
            let size = largest(&pick(exact));
            let absolute = size <= 1e-12 * context;
            let (scale, bound) =
                if absolute { (1.0, f64::from(f32::EPSILON) * context) } else { (size, self.tolerance()) };
            // A GPU may flush what is smaller to zero.
            let bound = bound.max(f64::from(f32::MIN_POSITIVE) / scale);
            (Comparison { name: name.into(), error: error / scale, bound, absolute }, pick)
        };
        let between = |name: &str, actual: &[f64], context, pick: Pick<'a>| {
            trial(name, distance(actual, &pick(exact)), context, pick)
        };

        let steepest = exact.gradients.values().map(|gradient| largest(&gradient.values)).fold(0.0, f64::max);
        let mut trials = Vec::new();
        for name in exact.gradients.keys() {
            let actual = observed.gradients.get(name).map_or(&[][..], |gradient| &gradient.values);
            trials.push(between(
                name,
                actual,
                steepest,
                Box::new(move |pass| pass.gradients[name].values.clone()),
            ));
        }
        let figure = |place: usize| [f64::from(observed.metrics[place])];
        let (mut norm, pick_norm) =
            between("gradient norm", &figure(metric::NORM), 0.0, Box::new(|pass| vec![pass.norm()]));
        // The norm is a sum of squares in f32, and those of tiny gradients underflow.
        let count: usize = exact.gradients.values().map(|gradient| gradient.values.len()).sum();
        let lost = (count as f64 * f64::from(f32::MIN_POSITIVE)).sqrt();
        norm.bound = norm.bound.max(if norm.absolute { lost } else { lost / exact.norm() });
        trials.extend([
            between("output", &observed.output.values, 0.0, Box::new(|pass| pass.output.values.clone())),
            between("loss", &figure(metric::LOSS), 0.0, Box::new(|pass| vec![pass.loss])),
            between("balance loss", &figure(metric::BALANCE), 0.0, Box::new(|pass| vec![pass.balance])),
            (norm, pick_norm),
        ]);
        for (layer, (logits, choices)) in exact.logits.iter().zip(&observed.choices).enumerate() {
            let pick = Box::new(move |pass: &Pass| pass.logits[layer].values.clone());
            trials.push(trial(&format!("routing of layer {layer}"), shortfall(logits, choices), 0.0, pick));
        }
        trials
    }

    /// The first row whose experts are not distinct and in range.
    fn misrouted(&self, layers: &[Choices]) -> Option<String> {
        let is_bad = |chosen: &Vec<usize>| {
            (0..chosen.len())
                .any(|at| chosen[at] >= self.recipe.model.experts || chosen[..at].contains(&chosen[at]))
        };
        layers.iter().enumerate().find_map(|(layer, choices)| {
            let row = choices.iter().position(is_bad)?;
            Some(format!("layer {layer} sends row {row} to the experts {:?}", choices[row]))
        })
    }
}

/// The most by which an expert that was passed over beats the one that was chosen. Losing a tie is infinite.
fn shortfall(logits: &Matrix, choices: &Choices) -> f64 {
    let mut most = 0.0;
    for (row, chosen) in choices.iter().enumerate() {
        for (place, &taken) in chosen.iter().enumerate() {
            for other in (0..logits.cols).filter(|other| !chosen[..=place].contains(other)) {
                let lead = logits.at(row, other) - logits.at(row, taken);
                most = worse(most, if lead == 0.0 && other < taken { f64::INFINITY } else { lead });
            }
        }
    }
    most
}

fn largest(values: &[f64]) -> f64 {
    values.iter().map(|value| value.abs()).fold(0.0, worse)
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    if a.len() == b.len() { a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, worse) } else { f64::NAN }
}
