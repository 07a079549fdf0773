//! How far what a step computed is from float64, and how far it may be.

use super::{Case, Choices, Dense, Matrix, Observed, Pass};
use crate::model::metric;
use crate::plan::DType;
use crate::values::{round, worse};
use std::cell::LazyCell;
use std::fmt;

/// An error may be this many times what rounding the activations does to the float64 model.
const NOISE_FACTOR: f64 = 8.0;
/// A bound above this would let a wrong factor through.
const USELESS: f64 = 0.25;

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

    /// Whether rounding alone moves the tensor so far that agreeing shows nothing.
    pub fn is_vacuous(&self) -> bool {
        !self.absolute && self.bound > USELESS
    }

    /// How much of its bound it takes.
    fn strain(&self) -> f64 {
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
        let store = |value: f64| round(self.recipe.dtype, value as f32).into();
        let rounded = LazyCell::new(|| Dense { store: &store, ..dense }.pass(&self.inputs, &self.targets));

        // Of a tensor that `pick` takes from a pass. It counts as zero if it is as nothing beside `context`.
        let compare = |name: &str, error: f64, context: f64, pick: &dyn Fn(&Pass) -> Vec<f64>| {
            let expected = pick(&exact);
            let absolute = largest(&expected) <= 1e-12 * context;
            let scale = if absolute { 1.0 } else { largest(&expected) };
            let mut bound = if absolute { f64::from(f32::EPSILON) * context } else { self.tolerance() };
            // A GPU may flush what is smaller to zero.
            bound = bound.max(f64::from(f32::MIN_POSITIVE) / scale);
            if error / scale > bound {
                let noise = distance(&pick(&rounded), &expected) / scale;
                bound = bound.max(if noise.is_finite() { NOISE_FACTOR * noise } else { 0.0 });
            }
            Comparison { name: name.into(), error: error / scale, bound, absolute }
        };
        let between = |name: &str, actual: &[f64], context: f64, pick: &dyn Fn(&Pass) -> Vec<f64>| {
            compare(name, distance(actual, &pick(&exact)), context, pick)
        };

        let steepest = exact.gradients.values().map(|gradient| largest(&gradient.values)).fold(0.0, f64::max);
        for name in exact.gradients.keys() {
            let actual = observed.gradients.get(name).map_or(&[][..], |gradient| &gradient.values);
            verdict
                .gradients
                .push(between(name, actual, steepest, &|pass| pass.gradients[name].values.clone()));
        }
        let figure = |place: usize| [f64::from(observed.metrics[place])];
        verdict.others = vec![
            between("output", &observed.output.values, 0.0, &|pass| pass.output.values.clone()),
            between("loss", &figure(metric::LOSS), 0.0, &|pass| vec![pass.loss]),
            between("balance loss", &figure(metric::BALANCE), 0.0, &|pass| vec![pass.balance]),
            between("gradient norm", &figure(metric::NORM), 0.0, &|pass| vec![pass.norm()]),
        ];
        for (layer, (logits, choices)) in exact.logits.iter().zip(&observed.choices).enumerate() {
            let name = format!("routing of layer {layer}");
            verdict.others.push(compare(&name, shortfall(logits, choices), 0.0, &|pass| {
                pass.logits[layer].values.clone()
            }));
        }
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
            list.sort_by(|a, b| b.strain().total_cmp(&a.strain()));
        }
        verdict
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
