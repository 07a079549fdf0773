//! What a recipe would cost, worked out from its programs with nothing run.
//!
//! The ranks of a stage differ only in their shards of the weights and their tokens, and the first has the most of
//! both. So only that rank is costed.

mod advice;
mod fit;
mod hardware;
mod report;
mod search;
mod time;
mod traffic;

pub use fit::{MemoryBudget, OpenChoices, fewest_that_fit};
pub use hardware::Hardware;
pub use search::{Ranking, rank_layouts};
pub use traffic::{CollectiveTraffic, traffic};

use crate::Result;
use crate::model::{Model, Parallelism, Recipe};
use crate::program::{Mesh, RoutineId, StreamOrder};
use crate::train::RankMemory;
use serde::Serialize;
use std::collections::BTreeSet;
use std::ops::Range;
use time::Timeline;

/// The costs of one stage's first rank.
#[derive(Clone, Debug, Serialize)]
pub struct StagePlan {
    pub stage: usize,
    pub rank: usize,
    pub layers: usize,
    pub memory: RankMemory,
    pub traffic: Vec<CollectiveTraffic>,
}

/// A layout's costs.
#[derive(Clone, Debug, Serialize)]
pub struct LayoutPlan {
    pub layout: Parallelism,
    pub world: usize,
    pub fits: bool,
    /// The memory of the rank that needs most.
    pub peak_bytes: u64,
    /// The step's time, with the experts equally loaded if there are any.
    pub modelled_step_seconds: f64,
    /// For a language model, the batch over that time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modelled_tokens_per_second: Option<f64>,
    /// With experts, the step's time if every token chose those of one rank.
    pub modelled_worst_step_seconds: Option<f64>,
    /// The fraction of the step that its busiest stage would save if it never waited for another. It is the sum of the
    /// next two.
    pub modelled_bubble: f64,
    /// The part of the bubble that would remain if the messages between stages took no time.
    pub modelled_schedule_bubble: f64,
    /// The part of the bubble that those messages add.
    pub modelled_exposed_messages: f64,
    pub hardware: Hardware,
    #[serde(rename = "kinds")]
    pub stages: Vec<StagePlan>,
}

impl LayoutPlan {
    pub fn new(recipe: &Recipe, hardware: &Hardware) -> Result<Self> {
        recipe.validate()?;
        let mesh = recipe.mesh();
        let fill = balanced_fill(recipe);
        let chunk_layers = recipe.architecture().chunk_layers(recipe);
        let mut stages = Vec::new();
        let mut balanced = Vec::new();
        let mut worst = Vec::new();
        for stage in 0..mesh.pp {
            let program = recipe.lower(stage * mesh.tp).program;
            let orders = StreamOrder::of_each(&program);
            stages.push(StagePlan {
                stage,
                rank: program.rank,
                layers: chunk_layers.iter().skip(stage).step_by(mesh.pp).map(Range::len).sum(),
                memory: RankMemory::of(&program, &orders)?,
                traffic: traffic(&program, fill),
            });
            balanced.push(Timeline::new(&program, &orders[RoutineId::MAIN.0], hardware, fill));
            if recipe.architecture().expert_load_shape().is_some() {
                worst.push(Timeline::new(&program, &orders[RoutineId::MAIN.0], hardware, 1.0));
            }
        }
        let peak_bytes = stages.iter().map(|stage| stage.memory.peak_bytes).max().unwrap_or(0);
        let step = time::step_seconds(&balanced)?;
        let busiest = balanced.iter().map(Timeline::seconds_alone).fold(0.0, f64::max);
        balanced.iter_mut().for_each(Timeline::make_messages_free);
        let with_free_messages = time::step_seconds(&balanced)?;
        Ok(Self {
            layout: recipe.parallelism,
            world: mesh.world(),
            fits: peak_bytes <= hardware.memory_bytes,
            peak_bytes,
            modelled_step_seconds: step,
            modelled_tokens_per_second: matches!(recipe.model, Model::Decoder(_))
                .then(|| recipe.batch as f64 / step),
            modelled_worst_step_seconds: (!worst.is_empty())
                .then(|| time::step_seconds(&worst))
                .transpose()?,
            modelled_bubble: 1.0 - busiest / step,
            modelled_schedule_bubble: (with_free_messages - busiest) / step,
            modelled_exposed_messages: 1.0 - with_free_messages / step,
            hardware: *hardware,
            stages,
        })
    }
}

/// Checks some of each stage's ranks against each other, and returns how many that was in all.
pub fn check_sample(recipe: &Recipe) -> Result<usize> {
    recipe.validate()?;
    let Mesh { tp, pp, dp, ep } = recipe.mesh();
    // The first rank, and the far end of each group that it is in.
    let corners = [0, tp - 1, (ep - 1) * tp * pp, (dp - 1) * tp * pp];
    let ranks = (0..pp).flat_map(|stage| corners.map(|corner| corner + stage * tp));
    let ranks = Vec::from_iter(BTreeSet::from_iter(ranks));
    recipe.check(&ranks).map(|()| ranks.len())
}

/// The fraction of a rank's buffers for routed tokens that a balanced expert load fills. The buffers are sized for the
/// worst case.
fn balanced_fill(recipe: &Recipe) -> f64 {
    let model = recipe.architecture().sizes();
    let ep = recipe.parallelism.ep;
    model.top_k as f64 / (ep * model.top_k.min(model.experts / ep)) as f64
}
