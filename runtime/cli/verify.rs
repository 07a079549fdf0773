//! `runtime verify`.

use super::model::describe;
use super::{ModelFlags, PlacementFlags, say};
use crate::Result;
use crate::error::error;
use crate::model::{DataSource, Recipe};
use crate::tools::verify::{TestStep, VerifyReport};
use crate::train::check_recipe;
use clap::Args;

/// Mismatches beyond these are only counted.
const SHOWN: usize = 8;

/// Run one step of a layout, and compare every gradient with the unsharded model in float64
#[derive(Args)]
pub struct VerifyFlags {
    #[command(flatten)]
    common: ModelFlags,
    #[command(flatten)]
    placement: PlacementFlags,
}

impl VerifyFlags {
    pub fn run(self) -> Result<()> {
        let recipe = Recipe { source: DataSource::Host, inspect: true, ..self.common.recipe()? };
        let (data, initial) = self.common.files().open_inputs(&recipe)?;
        let (placement, mut job) = self.placement.choose(recipe.mesh().world())?;
        check_recipe(&recipe, &placement, TestStep::host_bytes(&recipe))?;
        let step = TestStep::new(recipe, data.as_ref(), &initial)?;
        job.agree_on("the data's rows", data.map_or(0, |data| data.rows()));
        if job.is_origin() {
            say(format_args!("running on   {}\n{}", placement.description, describe(&recipe)));
        }
        let Some(observed) = job.run(|rank| step.observe(rank))? else { return Ok(()) };
        print_report(&step.compare(&observed))
    }
}

fn print_report(report: &VerifyReport) -> Result<()> {
    let VerifyReport { gradients, others, .. } = report;
    if let Some(worst) = gradients.first()
        && let Some(other) = others.first()
    {
        say(format_args!("worst        {worst}\nworst other  {other}\n"));
    }
    let mismatches = report.mismatches();
    mismatches.iter().take(SHOWN).for_each(|mismatch| say(format_args!("mismatch     {mismatch}\n")));
    if let Some(first) = mismatches.first() {
        let more =
            if mismatches.len() > 1 { format!(", and {} more", mismatches.len() - 1) } else { String::new() };
        return Err(error!(Failed, "the step differs from the float64 model: {first}{more}"));
    }
    let all = gradients.len();
    let untested = report.unproved();
    if untested > 0 {
        return Err(error!(
            Failed,
            "nothing differs, but {untested} of the {all} gradients vanish or drown in rounding, so they are unproved: try --dtype f32 or fewer --layers"
        ));
    }
    say(format_args!("passed       all {all} gradients agree with the float64 model\n"));
    Ok(())
}
