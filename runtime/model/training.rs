//! A recipe's step on one rank, and the views in it that the host reads and writes.

use super::{Parameter, Recipe};
use crate::plan::{Program, View};

/// The places of a step's metrics. Every rank reports the same values.
pub mod metric {
    /// The mean squared error over the whole batch.
    pub const LOSS: usize = 0;
    /// The layers' load-balancing losses, added up.
    pub const BALANCE: usize = 1;
    /// The norm of all gradients, before clipping.
    pub const NORM: usize = 2;
    /// The learning rate.
    pub const RATE: usize = 3;
    /// A [`super::State`].
    pub const STATE: usize = 4;
}

/// What became of a step. After any but `Running`, steps change nothing but the step number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    /// The update was made, and some rank had asked to stop.
    Stopped,
    /// The loss or a gradient was not finite, and no update was made.
    NonFinite,
    /// An earlier step ended the run.
    Halted,
}

impl State {
    /// From a step's metrics.
    pub fn of(metrics: &[f32]) -> Self {
        match metrics[metric::STATE] as u32 {
            0 => Self::Running,
            1 => Self::Stopped,
            2 => Self::NonFinite,
            _ => Self::Halted,
        }
    }
}

/// Consecutive rows of the batch, in a dense view of a persistent buffer.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// Counted from the start of the step's whole batch.
    pub first: u64,
    pub view: View,
}

/// Rows that the host supplies, in the recipe's type. The view's address is its offset in [`Program::feed`].
#[derive(Clone, Copy, Debug)]
pub enum Feed {
    Data(Rows),
    Targets(Rows),
}

/// A program, and the views in it that the host cares about.
#[derive(Clone)]
pub struct Training {
    pub program: Program,
    /// Each view of each is dense and persistent.
    pub parameters: Vec<Parameter>,
    pub feeds: Vec<Feed>,
    /// With experts: a row of f32 for each layer of the whole model, with its experts' shares. Every rank has the
    /// same. They start uniform.
    pub shares: Option<View>,
    /// When inspecting: the model's output. Ranks' rows may overlap, and then agree.
    pub outputs: Vec<Rows>,
    /// When inspecting: a layer, and its tokens' experts as u32, the best first. Likewise.
    pub choices: Vec<(usize, Rows)>,
}

impl Recipe {
    /// A rank's step, before [`Program::fused`] and its like.
    pub fn lower(&self, _rank: usize) -> Training {
        unimplemented!("recipes do not lower yet")
    }
}
