//! What the training loop asks of a backend, and what a backend needs in order to find its other ranks.

mod bootstrap;
mod mailbox;

pub use bootstrap::{Bootstrap, DEFAULT_TIMEOUT};
pub use mailbox::Mailbox;

use crate::Result;
use crate::program::{Program, RoutineId, View};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::ops::ControlFlow;

/// One of the ranks of a run. All of them make the same calls in the same order.
pub trait Rank {
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Gives every rank all ranks' bytes, in rank order.
    fn all_gather_bytes(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>>;

    /// Gives rank 0 all ranks' bytes, in rank order, and the other ranks none.
    fn gather_bytes(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let all = self.all_gather_bytes(bytes)?;
        Ok(if self.rank() == 0 { all } else { Vec::new() })
    }

    /// Returns once every rank has called it. It runs no kernel.
    fn barrier(&self) -> Result<()>;

    /// Checks a program's bounds and loads it. `timed` lists indices of the main routine's ops in rising order, and
    /// each step reports when those ops ended.
    fn load<'a>(&'a self, program: &'a Program, timed: &[usize]) -> Result<Box<dyn Executor + 'a>>;
}

/// A loaded program.
pub trait Executor {
    /// Replaces a dense view of a persistent buffer.
    fn write(&mut self, view: View, bytes: &[u8]) -> Result<()>;

    /// Sets every byte of a dense view of a persistent buffer to 0.
    fn fill_with_zeros(&mut self, view: View) -> Result<()>;

    /// Copies a dense view of a persistent buffer to `bytes`, which must have the view's size.
    fn read_into(&mut self, view: View, bytes: &mut [u8]) -> Result<()>;

    /// The bytes of a dense view of a persistent buffer.
    fn read(&mut self, view: View) -> Result<Vec<u8>> {
        let mut bytes = vec![0; view.mat.extent() as usize];
        self.read_into(view, &mut bytes).map(|()| bytes)
    }

    /// Runs `steps` steps of a routine back to back, continuing from its step counter, and returns when the last has
    /// ended. Every rank drives the same routine.
    fn drive(&mut self, routine: RoutineId, steps: u64, driver: &mut dyn Driver) -> Result<()>;

    /// [`Self::drive`] for a main routine that takes nothing from the host.
    fn run(&mut self, steps: u64, report: &mut dyn FnMut(Step)) -> Result<()> {
        self.drive(RoutineId::MAIN, steps, &mut Reporter(report))
    }

    /// Runs one step of the main routine op by op, between the CUDA profiler's start and stop where there is one.
    fn profile(&mut self, driver: &mut dyn Driver) -> Result<()> {
        self.drive(RoutineId::MAIN, 1, driver)
    }
}

/// The host's side of a run of steps. An executor may feed a few steps ahead of those that it reports.
pub trait Driver {
    /// Fills in what the routine's feed will hold in a step, counted from 0.
    fn feed(&mut self, step: u64, bytes: &mut [u8]) -> Result<()>;

    /// Whether to set the routine's stop flag before the step that is being queued.
    fn wants_stop(&mut self) -> bool;

    /// Takes each step in turn. All ranks must break at the same one. A few more steps may then run, unreported.
    fn report(&mut self, step: Step) -> ControlFlow<()>;
}

/// A driver that passes each step's report to a callback. It feeds no data and never asks to stop.
pub struct Reporter<'a>(pub &'a mut dyn FnMut(Step));

impl Driver for Reporter<'_> {
    fn feed(&mut self, _step: u64, _bytes: &mut [u8]) -> Result<()> {
        Err(crate::error::error!(Input, "the program reads data from the host, and was given none"))
    }

    fn wants_stop(&mut self) -> bool {
        false
    }

    fn report(&mut self, step: Step) -> ControlFlow<()> {
        self.0(step);
        ControlFlow::Continue(())
    }
}

/// What one step reports.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    /// When it began, on a clock that the ranks of one device share.
    pub began_ns: u64,
    /// The time since the previous step ended, or since the run started, on the device's clock.
    pub device_us: f64,
    /// The same interval on the host's clock.
    pub host_us: f64,
    /// When each timed op ended, from the step's start.
    pub op_ends_us: Vec<f64>,
    /// The program's metrics.
    pub metrics: Vec<f32>,
}

impl dyn Rank + '_ {
    /// [`Rank::all_gather_bytes`] for any value.
    pub fn all_gather_value<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        exchange_value(value, |bytes| self.all_gather_bytes(bytes))
    }

    /// [`Rank::gather_bytes`] for any value.
    pub fn gather_value<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        exchange_value(value, |bytes| self.gather_bytes(bytes))
    }
}

fn exchange_value<T: Serialize + DeserializeOwned>(
    value: &T,
    exchange: impl FnOnce(Vec<u8>) -> Result<Vec<Vec<u8>>>,
) -> Result<Vec<T>> {
    let failed = |cause| crate::error::error!(Failed, "the ranks do not understand each other: {cause}");
    let all = exchange(postcard::to_stdvec(value).map_err(failed)?)?;
    all.iter().map(|bytes| postcard::from_bytes(bytes).map_err(failed)).collect()
}
