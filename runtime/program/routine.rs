//! One rank's program: buffers, and the routines whose ops read and write them.

use super::{Buffer, Mesh, Op, View};
use crate::Result;
use crate::error::{error, require};

/// A list of ops that the host runs a step at a time, such as training or evaluation. Its result is defined as that of
/// running the ops in order, but an executor may overlap those that are independent.
#[derive(Clone, Default)]
pub struct Routine {
    pub ops: Vec<Op>,
    /// The number of steps that this routine has run, as two `u32` with the low one first. The executor increments it.
    pub step: View,
    /// A row of f32 that the executor reports after each step. It starts as zeros.
    pub metrics: View,
    /// A persistent buffer that the host fills before each step.
    pub feed: Option<View>,
    /// A persistent f32 that starts as 0. The host sets it to 1 between two steps, to ask for the run's end.
    pub stop: Option<View>,
}

/// An index into [`Program::routines`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoutineId(pub usize);

impl RoutineId {
    /// The first routine. In a model's program it is the training step.
    pub const MAIN: Self = Self(0);
}

/// What one rank runs. Its routines run one at a time, and share the persistent buffers, such as the weights.
#[derive(Clone)]
pub struct Program {
    pub mesh: Mesh,
    pub rank: usize,
    pub buffers: Vec<Buffer>,
    /// At least one. A temporary buffer belongs to one of them.
    pub routines: Vec<Routine>,
}

impl Program {
    /// The routine [`RoutineId::MAIN`].
    pub fn main(&self) -> &Routine {
        &self.routines[RoutineId::MAIN.0]
    }

    pub fn main_mut(&mut self) -> &mut Routine {
        &mut self.routines[RoutineId::MAIN.0]
    }

    /// The ops of all routines.
    pub fn all_ops(&self) -> impl Iterator<Item = &Op> {
        self.routines.iter().flat_map(|routine| &routine.ops)
    }

    /// For each buffer, the last of a routine's ops that touches it.
    pub fn last_uses(&self, routine: &Routine) -> Vec<Option<usize>> {
        let mut last = vec![None; self.buffers.len()];
        for (index, op) in routine.ops.iter().enumerate() {
            op.accesses().iter().for_each(|(view, _)| last[view.buffer] = Some(index));
        }
        last
    }

    /// Checks that every view lies inside its buffer. Device code trusts its addresses, so loading always calls this.
    pub fn check_bounds(&self) -> Result<()> {
        for Routine { ops, step, metrics, feed, stop } in &self.routines {
            [step, metrics]
                .into_iter()
                .chain(feed)
                .chain(stop)
                .try_for_each(|&view| self.check_view(view))?;
            for op in ops {
                let mut views = op.accesses().into_iter();
                views.try_for_each(|(view, _)| self.check_view(view)).map_err(|error| error.within(op))?;
            }
        }
        Ok(())
    }

    /// Checks that one view lies inside its buffer.
    pub fn check_view(&self, View { buffer, mat }: View) -> Result<()> {
        let buffer = self.buffers.get(buffer).ok_or_else(|| error!(Input, "there is no buffer {buffer}"))?;
        if mat.is_empty() {
            return Ok(());
        }
        let elements = u128::from(mat.rows - 1) * u128::from(mat.stride) + u128::from(mat.cols);
        let end = elements.saturating_mul(mat.dtype.bytes().into()).saturating_add(mat.address.into());
        require!(end <= buffer.bytes.into(), "a view reaches past the end of a buffer");
        Ok(())
    }
}
