//! Recipes from command lines, and one step of them compared with float64.

use crate::ranks::{job, turn};
use clap::Parser;
use warpweave::cli::ModelFlags;
use warpweave::launch::Backend;
use warpweave::model::Recipe;
use warpweave::program::{DType, check};
use warpweave::tools::verify::{ObservedStep, TestStep};

#[derive(Parser)]
struct FlagsLine {
    #[command(flatten)]
    flags: ModelFlags,
}

pub fn flags(line: &str) -> ModelFlags {
    FlagsLine::try_parse_from(["runtime"].into_iter().chain(line.split_whitespace())).unwrap().flags
}

pub fn recipe(line: &str) -> Recipe {
    flags(line).recipe().unwrap_or_else(|error| panic!("{line}: {error}"))
}

/// Runs each case's step in one job, so the cases must have equally many ranks. The list is empty in every process but
/// rank 0's.
pub fn observe(backend: Backend, cases: &[&TestStep]) -> Vec<ObservedStep> {
    let _turn = turn(backend);
    let world = cases[0].recipe.mesh().world();
    for case in cases {
        let programs: Vec<_> = (0..world).map(|rank| case.recipe.lower(rank).program).collect();
        check(&programs.iter().collect::<Vec<_>>())
            .unwrap_or_else(|error| panic!("{error}\n{:?}", case.recipe));
    }
    let observed = job(backend, world).run(|rank| cases.iter().map(|case| case.observe(rank)).collect());
    observed.unwrap_or_else(|error| panic!("{error}\n{:?}", cases[0].recipe)).unwrap_or_default()
}

/// What `verify` would report, and in f32 also any gradient that needs more than the plain tolerance.
pub fn mismatches(case: &TestStep, observed: &ObservedStep) -> Vec<String> {
    let report = case.compare(observed);
    let is_strict = case.recipe.dtype == DType::F32;
    let loose = report.gradients.iter().filter(|gradient| {
        gradient.holds() && !gradient.absolute && is_strict && gradient.error > case.tolerance()
    });
    report
        .mismatches()
        .into_iter()
        .chain(loose.map(|gradient| format!("{gradient}, but over 1e-5")))
        .chain((report.unproved() > 0).then(|| format!("{} gradients are unproved", report.unproved())))
        .collect()
}

/// Panics unless a case's step agrees with float64.
#[track_caller]
pub fn agrees(backend: Backend, name: &str, case: &TestStep) -> Option<ObservedStep> {
    let observed = observe(backend, &[case]).pop()?;
    let wrong = mismatches(case, &observed);
    assert!(wrong.is_empty(), "{name}: {} mismatches\n{}", wrong.len(), wrong.join("\n"));
    Some(observed)
}
