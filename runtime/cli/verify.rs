//! `runtime verify`.

use super::model::describe;
use super::{ModelFlags, PlacementFlags, say};
use crate::Result;
use crate::error::error;
use crate::model::{Recipe, Source};
use crate::tools::verify::{Case, Verdict};
use crate::train::check_recipe;
use clap::Args;

/// Mismatches beyond these are only counted.
const SHOWN: usize = 8;

/// Run one step of a layout, and compare every gradient with the unsharded model in float64
#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    common: ModelFlags,
    #[command(flatten)]
    placement: PlacementFlags,
}

impl Flags {
    pub fn run(self) -> Result<()> {
        let recipe = Recipe { source: Source::Host, inspect: true, ..self.common.recipe()? };
        let (data, start) = self.common.files().inputs(&recipe)?;
        let (placement, mut job) = self.placement.choose(recipe.mesh().world())?;
        check_recipe(&recipe, &placement, Case::host_bytes(&recipe))?;
        let case = Case::new(recipe, data.as_ref(), &start)?;
        job.agree_on("the data's rows", data.map_or(0, |data| data.rows()));
        if job.is_origin() {
            say(format_args!("running on   {}\n{}", placement.description, describe(&recipe)));
        }
        let Some(observed) = job.run(|rank| case.observe(rank))? else { return Ok(()) };
        report(&case.judge(&observed))
    }
}

fn report(verdict: &Verdict) -> Result<()> {
    let Verdict { gradients, others, .. } = verdict;
    if let ([worst, ..], [other, ..]) = (&gradients[..], &others[..]) {
        say(format_args!("worst        {worst}\nworst other  {other}\n"));
    }
    let mismatches = verdict.mismatches();
    mismatches.iter().take(SHOWN).for_each(|mismatch| say(format_args!("mismatch     {mismatch}\n")));
    if let Some(first) = mismatches.first() {
        let more =
            if mismatches.len() > 1 { format!(", and {} more", mismatches.len() - 1) } else { String::new() };
        return Err(error!(Failed, "the step differs from the float64 model: {first}{more}"));
    }
    let all = gradients.len();
    let untested = verdict.unproved();
    if untested > 0 {
        return Err(error!(
            Failed,
            "nothing differs, but {untested} of the {all} gradients vanish or drown in rounding, so they are unproved: try --dtype f32 or fewer --layers"
        ));
    }
    say(format_args!("passed       all {all} gradients agree with the float64 model\n"));
    Ok(())
}
