//! Measures a step's errors against the float64 model, and works out how large they may be.

use super::{Choices, MatrixF64, ObservedStep, ReferenceModel, ReferenceStep, TestStep};
use crate::model::arch::decoder::EMBEDDING;
use crate::model::{Model, metric};
use crate::program::DType;
use crate::values::{round, worse};
use std::fmt;

/// An error may be this many times what rounding the activations does to the float64 model.
const NOISE_FACTOR: f64 = 8.0;
/// Replaces [`NOISE_FACTOR`] in FP8, whose rounding is so coarse that a larger factor would pass real faults.
const FP8_NOISE_FACTOR: f64 = 3.0;
const ROUNDED_STEPS: u32 = 6;
/// An error above this could be a wrong factor, whatever rounding may explain.
const MAX_USEFUL_ERROR: f64 = 0.25;

/// Takes one tensor from a step.
type TensorOfStep<'a> = Box<dyn Fn(&ReferenceStep) -> Vec<f64> + 'a>;

/// One tensor or figure.
#[derive(Clone, Debug)]
pub struct TensorComparison {
    pub name: String,
    /// The largest error of an element, over the largest magnitude in the float64 tensor. For an embedding's gradient,
    /// the magnitude is that of the element's own row, except in FP8.
    pub error: f64,
    pub bound: f64,
    /// Whether that tensor is zero, so that the error and the bound are absolute.
    pub absolute: bool,
}

impl TensorComparison {
    /// Whether the error is within the bound. NaN is not.
    pub fn holds(&self) -> bool {
        self.error <= self.bound
    }

    /// The error as a fraction of its bound.
    fn error_ratio(&self) -> f64 {
        if self.error.is_nan() { f64::INFINITY } else { self.error / self.bound }
    }
}

impl fmt::Display for TensorComparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.absolute { "absolute" } else { "relative" };
        write!(f, "{}: {kind} error {:.2e}, bound {:.2e}", self.name, self.error, self.bound)
    }
}

/// The comparisons, each list with its worst first.
#[derive(Clone, Debug, Default)]
pub struct VerifyReport {
    pub gradients: Vec<TensorComparison>,
    /// The output, the losses, the gradients' norm, the routing and the expert load.
    pub others: Vec<TensorComparison>,
    /// Faults that have no error to measure, such as ranks that disagree.
    pub faults: Vec<String>,
}

impl VerifyReport {
    /// How many gradients show nothing by being within their bounds: rounding swamps them, or all are zero.
    pub fn unproved(&self) -> usize {
        let sized = self.gradients.iter().filter(|gradient| !gradient.absolute);
        if sized.clone().count() == 0 {
            self.gradients.len()
        } else {
            sized.filter(|gradient| gradient.error > MAX_USEFUL_ERROR).count()
        }
    }

    /// Everything that is wrong, the worst gradient first.
    pub fn mismatches(&self) -> Vec<String> {
        let beyond = self.gradients.iter().chain(&self.others).filter(|comparison| !comparison.holds());
        beyond.map(TensorComparison::to_string).chain(self.faults.iter().cloned()).collect()
    }
}

impl TestStep {
    /// The relative error that is always allowed.
    pub fn tolerance(&self) -> f64 {
        if self.recipe.dtype == DType::F32 { 1e-5 * self.sum_growth() } else { 1.0 / 32.0 }
    }

    /// The float64 model rounds only what is stored. In f32 a GEMM's sum is also rounded after each term, which adds
    /// up as the root of its length, and shows at a real language model's width and depth. Both bounds
    /// grow by this factor.
    fn sum_growth(&self) -> f64 {
        match self.recipe.model {
            Model::Decoder(decoder) if self.recipe.dtype == DType::F32 => {
                (decoder.d_model as f64 / 64.0).sqrt().max(1.0)
            }
            Model::Decoder(_) | Model::Stack(_) => 1.0,
        }
    }

    /// Compares a step with the float64 model. That model takes the run's routing, and its own logits show whether that
    /// was a top-k.
    pub fn compare(&self, observed: &ObservedStep) -> VerifyReport {
        let mut report = VerifyReport { faults: observed.disagreements.clone(), ..VerifyReport::default() };
        if let Some(fault) = self.misrouted(&observed.choices) {
            report.faults.push(fault);
            return report;
        }
        let reference = ReferenceModel { choices: Some(&observed.choices), ..self.reference() };
        let exact = reference.step(&self.inputs, &self.targets);
        let mut comparisons = self.comparisons(observed, &exact);
        let noise_factor = if self.recipe.fp8 { FP8_NOISE_FACTOR } else { NOISE_FACTOR };
        // A small tensor may round well by chance, so each further run rounds at other places.
        for shift in (0..ROUNDED_STEPS).map(|step| 1.0 + f64::from(step) / 7.0) {
            if comparisons.iter().all(|(comparison, _)| comparison.holds() || !comparison.error.is_finite()) {
                break;
            }
            let store = |value: f64| f64::from(round(self.recipe.dtype, (value * shift) as f32)) / shift;
            let to_fp8 = |value: f64| round_as_scaled_fp8(value * shift) / shift;
            let gemm_operand = self.recipe.fp8.then_some(&to_fp8 as _);
            let rounded =
                ReferenceModel { store: &store, gemm_operand, ..reference }.step(&self.inputs, &self.targets);
            for (comparison, tensor_of) in
                comparisons.iter_mut().filter(|(comparison, _)| !comparison.holds())
            {
                let expected = tensor_of(&exact);
                let scale = if comparison.absolute { 1.0 } else { largest(&expected) };
                let allowed =
                    noise_factor * self.sum_growth() * distance(&tensor_of(&rounded), &expected) / scale;
                comparison.bound = comparison.bound.max(if allowed.is_finite() { allowed } else { 0.0 });
            }
        }
        report.gradients = comparisons.into_iter().map(|(comparison, _)| comparison).collect();
        report.others = report.gradients.split_off(exact.gradients.len());
        if !observed.choices.is_empty() {
            let error =
                distance(&MatrixF64::from_f32(1, &observed.expert_load).values, &exact.expert_load.values);
            report.others.push(TensorComparison {
                name: "expert load".into(),
                error,
                bound: 1e-6,
                absolute: true,
            });
        }
        for list in [&mut report.gradients, &mut report.others] {
            list.sort_by(|a, b| b.error_ratio().total_cmp(&a.error_ratio()));
        }
        report
    }

    /// Each comparison under its plain bound, the gradients first.
    fn comparisons<'a>(
        &self,
        observed: &ObservedStep,
        exact: &'a ReferenceStep,
    ) -> Vec<(TensorComparison, TensorOfStep<'a>)> {
        // A tensor counts as zero if it is negligible beside the magnitude `context`.
        let relative_to = |name: &str, error: f64, context: f64, tensor_of: TensorOfStep<'a>| {
            let size = largest(&tensor_of(exact));
            let absolute = size <= 1e-12 * context;
            let scale = if absolute { 1.0 } else { size };
            let bound = if absolute { f64::from(f32::EPSILON) * context } else { self.tolerance() };
            // A GPU may flush subnormal values to zero.
            let bound = bound.max(f64::from(f32::MIN_POSITIVE) / scale);
            (TensorComparison { name: name.into(), error: error / scale, bound, absolute }, tensor_of)
        };
        let between = |name: &str, actual: &[f64], context, tensor_of: TensorOfStep<'a>| {
            relative_to(name, distance(actual, &tensor_of(exact)), context, tensor_of)
        };

        let largest_gradient =
            exact.gradients.values().map(|gradient| largest(&gradient.values)).fold(0.0, f64::max);
        let mut comparisons = Vec::new();
        for name in exact.gradients.keys() {
            let actual = observed.gradients.get(name).map_or(&[][..], |gradient| &gradient.values);
            // A rare token's row sums too few terms to average out FP8's rounding.
            let scales = if name == EMBEDDING && !self.recipe.fp8 {
                row_scales(&exact.gradients[name])
            } else {
                vec![1.0]
            };
            let actual = scaled_rows(actual, &scales);
            let tensor_of =
                Box::new(move |step: &ReferenceStep| scaled_rows(&step.gradients[name].values, &scales));
            comparisons.push(between(name, &actual, largest_gradient, tensor_of));
        }
        let figure = |place: usize| [f64::from(observed.metrics[place])];
        let (mut norm, norm_of) =
            between("gradient norm", &figure(metric::NORM), 0.0, Box::new(|step| vec![step.norm()]));
        // The norm is a sum of squares in f32, and those of tiny gradients underflow.
        let count: usize = exact.gradients.values().map(|gradient| gradient.values.len()).sum();
        let lost = (count as f64 * f64::from(f32::MIN_POSITIVE)).sqrt();
        norm.bound = norm.bound.max(if norm.absolute { lost } else { lost / exact.norm() });
        comparisons.extend([
            between("output", &observed.output.values, 0.0, Box::new(|step| step.output.values.clone())),
            between("loss", &figure(metric::LOSS), 0.0, Box::new(|step| vec![step.loss])),
            between("balance loss", &figure(metric::BALANCE), 0.0, Box::new(|step| vec![step.balance])),
            (norm, norm_of),
        ]);
        for (layer, (logits, choices)) in exact.logits.iter().zip(&observed.choices).enumerate() {
            let tensor_of = Box::new(move |step: &ReferenceStep| step.logits[layer].values.clone());
            comparisons.push(relative_to(
                &format!("routing of layer {layer}"),
                top_k_violation(logits, choices),
                0.0,
                tensor_of,
            ));
        }
        comparisons
    }

    /// The first token whose experts are not distinct and in range.
    fn misrouted(&self, layers: &[Choices]) -> Option<String> {
        let is_bad = |chosen: &Vec<usize>| {
            (0..chosen.len()).any(|at| {
                chosen[at] >= self.recipe.architecture().sizes().experts || chosen[..at].contains(&chosen[at])
            })
        };
        layers.iter().enumerate().find_map(|(layer, choices)| {
            let token = choices.iter().position(is_bad)?;
            Some(format!("layer {layer} sends token {token} to the experts {:?}", choices[token]))
        })
    }
}

/// Keeps the four significant bits of E4M3. Under its scale, only a negligible element has fewer.
fn round_as_scaled_fp8(value: f64) -> f64 {
    let (fraction, exponent) = libm::frexp(value);
    libm::ldexp((16.0 * fraction).round_ties_even(), exponent - 4)
}

/// The largest margin by which an expert that was not chosen has a higher logit than one that was. A tie must go to the
/// lower index, and the result is infinite if it did not.
fn top_k_violation(logits: &MatrixF64, choices: &Choices) -> f64 {
    let mut most = 0.0;
    for (token, chosen) in choices.iter().enumerate() {
        for (place, &taken) in chosen.iter().enumerate() {
            for other in (0..logits.cols).filter(|other| !chosen[..=place].contains(other)) {
                let lead = logits.at(token, other) - logits.at(token, taken);
                most = worse(most, if lead == 0.0 && other < taken { f64::INFINITY } else { lead });
            }
        }
    }
    most
}

/// The factors that make each row of a gradient as large as the largest. A rare token's row of an embedding is small
/// beside a common one's, and a fault in it would pass in a comparison of the whole. Rows that are zero, or nearly,
/// get a fixed large factor.
fn row_scales(gradient: &MatrixF64) -> Vec<f64> {
    const MAX_SCALE: f64 = 1e6;
    let whole = largest(&gradient.values);
    (0..gradient.rows).map(|row| (whole / largest(gradient.row(row))).min(MAX_SCALE)).collect()
}

/// Cuts values into as many rows as there are scales, and multiplies each by its own.
fn scaled_rows(values: &[f64], scales: &[f64]) -> Vec<f64> {
    let rows = values.chunks(values.len().div_ceil(scales.len()).max(1)).zip(scales);
    rows.flat_map(|(row, scale)| row.iter().map(move |value| value * scale)).collect()
}

fn largest(values: &[f64]) -> f64 {
    values.iter().map(|value| value.abs()).fold(0.0, worse)
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    if a.len() == b.len() { a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, worse) } else { f64::NAN }
}
