//! Layers, schedules, recipes and the preset models. They lower to a [`crate::program::Program`] and know no backend.

pub(crate) mod activation;
mod block;
pub(crate) mod bucket;
pub(crate) mod dispatch;
mod experts;
pub(crate) mod layer;
pub(crate) mod linear;
pub(crate) mod parallel;
pub(crate) mod parameter;
pub(crate) mod pipeline;
mod residual;
pub(crate) mod schedule;
mod spec;
mod teacher;
mod training;

pub use gpu_kernels::control::{StepState, metric};
pub use parameter::{Fill, Parameter, Weight};
pub use schedule::{Pass, Schedule, Task};
pub use spec::{Block, Model, Optimizer, OptimizerKind, Parallelism, Recipe, ScheduleKind, Source};
pub use training::{Feed, Rows, Training};
