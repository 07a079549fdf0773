//! The float64 model's gradients against finite differences of its loss.

use warpweave::tools::verify::{NamedMatrices, ReferenceModel, TestStep};

const STEP: f64 = 1e-5;

/// Checks each element of each gradient against a central difference. The routing is held fixed, since the loss jumps
/// where a token's choice of experts changes.
pub fn assert_gradients_are_slopes(what: &str, case: &TestStep) {
    let reference = case.reference().step(&case.inputs, &case.targets);
    assert!(reference.gradients.keys().eq(case.weights.keys()), "{what}");
    let loss = |weights: &NamedMatrices| {
        let model = ReferenceModel { weights, choices: Some(&reference.choices), ..case.reference() };
        let step = model.step(&case.inputs, &case.targets);
        step.loss + step.balance
    };
    for (name, gradient) in &reference.gradients {
        for (index, gradient) in gradient.values.iter().enumerate() {
            let [above, below] = [STEP, -STEP].map(|step| {
                let mut weights = case.weights.clone();
                weights.get_mut(name).unwrap().values[index] += step;
                loss(&weights)
            });
            let slope = (above - below) / (2.0 * STEP);
            let is_close = (slope - gradient).abs() < 1e-9 + 1e-7 * slope.abs();
            assert!(is_close, "{what}: {name}[{index}] is {gradient}, and the slope is {slope}");
        }
    }
}
