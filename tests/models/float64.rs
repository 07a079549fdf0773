//! The float64 model against finite differences, and the comparison against faults made on purpose.

#[path = "../support/slopes.rs"]
mod slopes;

use crate::support::{observe, recipe};
use slopes::assert_gradients_are_slopes;
use warpweave::launch::Backend;
use warpweave::model::metric;
use warpweave::tools::verify::{ObservedStep, TestStep};

const SMALL: &str = "--layers 2 --d-model 5 --hidden 4 --batch 6";

#[test]
fn every_gradient_is_the_slope_of_the_loss() {
    let routed = [1, 2, 3].map(|k| format!("moe --experts 3 --top-k {k} --balance 0.5"));
    for block in ["mlp", "swiglu"].into_iter().chain(routed.iter().map(String::as_str)) {
        for bare in ["", "--bare"] {
            let case = TestStep::random(recipe(&format!("--model {block} {bare} {SMALL} --norm-eps 0.1")));
            assert_gradients_are_slopes(&format!("{block} {bare}"), &case);
        }
    }
}

/// The results of a step that equals the float64 reference.
fn faultless(case: &TestStep) -> ObservedStep {
    let reference = case.reference().step(&case.inputs, &case.targets);
    let mut metrics = vec![0.0; metric::STATE + 1];
    for (place, value) in [
        (metric::LOSS, reference.loss),
        (metric::BALANCE, reference.balance),
        (metric::NORM, reference.norm()),
    ] {
        metrics[place] = value as f32;
    }
    let expert_load = reference.expert_load.to_f32();
    let disagreements = Vec::new();
    ObservedStep {
        gradients: reference.gradients,
        output: reference.output,
        choices: reference.choices,
        expert_load,
        metrics,
        disagreements,
    }
}

fn router(observed: &mut ObservedStep) -> &mut Vec<f64> {
    &mut observed.gradients.get_mut("layers.1.router.weight").unwrap().values
}

#[test]
fn each_kind_of_fault_is_named() {
    type Damage = fn(&mut ObservedStep);
    let faults: [(Damage, &str); 10] = [
        (|run| router(run).iter_mut().for_each(|value| *value *= 1.5), "layers.1.router.weight"),
        (|run| router(run)[3] = f64::NAN, "layers.1.router.weight"),
        (|run| router(run).clear(), "layers.1.router.weight"),
        (|run| run.output.values[7] += 1.0, "output"),
        (|run| run.metrics[metric::LOSS] *= 2.0, "loss"),
        (|run| run.metrics[metric::NORM] *= 2.0, "gradient norm"),
        (|run| run.expert_load[0] += 0.01, "expert load"),
        (|run| run.choices[0].iter_mut().for_each(|chosen| chosen.reverse()), "routing of layer 0"),
        (|run| run.choices[1][4] = vec![2, 2], "layer 1 sends token 4"),
        (|run| run.choices[1][4] = vec![0, 4], "layer 1 sends token 4"),
    ];
    for dtype in ["f32", "bf16"] {
        let case = TestStep::random(recipe(&format!("--model moe --experts 4 {SMALL} --dtype {dtype}")));
        assert_eq!(case.compare(&faultless(&case)).mismatches(), [""; 0]);
        for (fault, name) in faults {
            let mut observed = faultless(&case);
            fault(&mut observed);
            let found = case.compare(&observed).mismatches();
            assert!(found.len() == 1 && found[0].starts_with(name), "{dtype}, {name}: {found:?}");
        }
    }
}

#[test]
fn f32_is_held_to_1e_5_and_a_zero_gradient_to_an_absolute_bound() {
    let case = TestStep::random(recipe(&format!("--model moe --experts 4 {SMALL}")));
    for (factor, holds) in [(1.0 + 0.9e-5, true), (1.0 + 1.1e-5, false)] {
        let mut observed = faultless(&case);
        router(&mut observed).iter_mut().for_each(|value| *value *= factor);
        assert_eq!(case.compare(&observed).mismatches().is_empty(), holds);
    }
    // With one expert the router has no effect.
    let case = TestStep::random(recipe(&format!("--model moe --experts 1 {SMALL}")));
    for (value, holds) in [(1e-10, true), (1e-5, false)] {
        let mut observed = faultless(&case);
        router(&mut observed)[0] = value;
        let worst = case.compare(&observed).gradients.remove(0);
        assert!(worst.absolute && worst.holds() == holds, "{worst}");
    }
}

#[test]
fn a_deep_narrow_stack_passes_and_a_wrong_factor_in_it_does_not() {
    for (line, factor) in [
        ("swiglu --layers 12 --d-model 9 --hidden 3", 1.0001),
        ("moe --layers 8 --d-model 31 --hidden 8 --experts 3 --dtype bf16", 1.5),
    ] {
        let case = TestStep::random(recipe(&format!("--model {line} --batch 20")));
        let mut observed = observe(Backend::Cpu, &[&case]).remove(0);
        assert_eq!(case.compare(&observed).mismatches(), [""; 0], "{line}");
        for gradient in observed.gradients.values_mut() {
            gradient.values.iter_mut().for_each(|value| *value *= factor);
        }
        let comparison = case.compare(&observed);
        let missed = comparison.gradients.iter().find(|gradient| gradient.holds() && !gradient.absolute);
        assert!(missed.is_none(), "{line}: {missed:?}");
    }
}

/// Taken as `p * (1 - p)`, the slope of a probability near 1 would be a difference of nearly equal numbers.
#[test]
fn a_saturated_router_keeps_the_digits_of_its_gradient() {
    let line = "--model moe --bare --layers 2 --d-model 5 --hidden 30 --batch 17 --experts 2 --top-k 1";
    let cases: Vec<_> =
        (0..100).map(|seed| TestStep::random(recipe(&format!("{line} --seed {seed}")))).collect();
    for (case, mut observed) in cases.iter().zip(observe(Backend::Cpu, &cases.iter().collect::<Vec<_>>())) {
        assert_eq!(case.compare(&observed).mismatches(), [""; 0], "seed {}", case.recipe.seed);
        router(&mut observed).iter_mut().for_each(|value| *value *= 1.01);
        assert_eq!(case.compare(&observed).mismatches().len(), 1, "seed {}", case.recipe.seed);
    }
}

#[test]
fn gradients_whose_squares_underflow_are_no_fault() {
    let case = TestStep::random(recipe(
        "--model swiglu --bare --layers 6 --d-model 6 --hidden 4 --batch 12 --seed 556",
    ));
    let observed = observe(Backend::Cpu, &[&case]).remove(0);
    assert_eq!(observed.metrics[metric::NORM], 0.0);
    assert_eq!(case.compare(&observed).mismatches(), [""; 0]);
}

#[test]
fn a_run_that_leaves_out_the_balance_loss_has_wrong_router_gradients() {
    let [meant, run] = ["0.01", "0"].map(|balance| {
        TestStep::random(recipe(&format!(
            "--model moe --experts 4 {SMALL} --dp 2 --ep 2 --balance {balance}"
        )))
    });
    let worst = meant.compare(&observe(Backend::Cpu, &[&run])[0]).gradients.remove(0);
    assert!(!worst.holds() && worst.name.ends_with("router.weight"), "{worst}");
}

#[test]
fn a_tie_that_goes_to_the_higher_expert_is_a_fault() {
    let mut case =
        TestStep::random(recipe("--model moe --experts 3 --layers 1 --d-model 4 --hidden 4 --batch 2"));
    case.weights.get_mut("layers.0.router.weight").unwrap().values.fill(0.0);
    let mut observed = faultless(&case);
    assert_eq!(observed.choices, [[[0, 1], [0, 1]]]);
    assert!(case.compare(&observed).mismatches().is_empty());
    observed.choices[0][1].reverse();
    assert!(case.compare(&observed).mismatches()[0].starts_with("routing of layer 0"));
}
