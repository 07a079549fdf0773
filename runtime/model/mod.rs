//! Layers, schedules, recipes and the preset models. They lower to a [`crate::plan::Program`] and know no backend.

mod activation;
mod block;
mod bucket;
mod dispatch;
mod experts;
mod layer;
mod linear;
mod parallel;
mod parameter;
mod pipeline;
mod preset;
mod preset_step;
mod residual;
mod schedule;
mod spec;
mod teacher;
mod training;

pub use gpu_kernels::control::{State, metric};
pub use parameter::{Fill, Parameter, Weight};
pub use preset::{Mode, Preset, WORLD};
pub use preset_step::{INPUT_GRADIENT_SUM, LOSS, Lowered};
pub use schedule::{Pass, Schedule, Task};
pub use spec::{Block, Model, Optimizer, OptimizerKind, Parallelism, Recipe, ScheduleKind, Source};
pub use training::{Feed, Rows, Training};
