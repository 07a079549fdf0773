//! Lowers one stage of a model, under a schedule, to a program.

use super::schedule::{Schedule, Task};
use super::{Layer, Parameter};
use crate::plan::{Axis, Builder, DType, Draw, Kernel, Operation, Over, Phase, Program, Tag, Transfer, View};

/// The metric that holds the step's loss. It stays 0 on stages before the last.
pub const LOSS: usize = 0;
/// The metric that holds the sum of the input's gradient, where the model computes one.
pub const INPUT_GRADIENT_SUM: usize = 1;
pub(super) const METRICS: u64 = 2;

/// One rank's part of a model.
pub(super) struct Stage {
    pub layers: Vec<Box<dyn Layer>>,
    pub dtype: DType,
    /// The shape of a microbatch as it enters the stage.
    pub rows: u64,
    pub cols: u64,
    /// The generator of the first stage's inputs.
    pub input_seed: u64,
    /// That of the last stage's targets. Without it the targets are zeros.
    pub target_seed: Option<u64>,
    /// The width of the last stage's output.
    pub target_cols: u64,
    /// Whether the first stage computes its input's gradient, as if layers came before it.
    pub input_gradient: bool,
}

/// A program, and the views in it that the host cares about.
#[derive(Clone)]
pub struct Lowered {
    pub program: Program,
    pub parameters: Vec<Parameter>,
    /// What an evaluation leaves: the stage's output. What training leaves: the input's gradient, if it has one.
    pub result: Option<View>,
}

impl Stage {
    /// A forward pass of one microbatch.
    pub fn evaluate(&self, step: Builder) -> Lowered {
        let stages = step.group(Axis::Pp).size;
        let mut lowering = Lowering::new(self, step, 1, false);
        lowering.follow(&Schedule::forward_only(stages, 1));
        let output = lowering.flights[0].activations.last().copied();
        lowering.finish(output)
    }

    /// A step of SGD on the mean squared error.
    pub fn train(&self, mut step: Builder, microbatches: usize, rate: f32) -> Lowered {
        let stages = step.group(Axis::Pp).size;
        let rate = step.initialised(DType::F32, 1, 1, move || rate.to_le_bytes().into());
        let mut lowering = Lowering::new(self, step, microbatches, true);
        lowering.follow(&Schedule::gpipe(stages, microbatches));
        for (index, layer) in self.layers.iter().enumerate() {
            lowering.step.tag = Tag { phase: Phase::Update, layer: Some(index), microbatch: None };
            layer.parameters().iter().for_each(|parameter| parameter.update(&mut lowering.step, rate));
        }
        let input_gradient = lowering.flights[0].gradient.filter(|_| self.input_gradient);
        lowering.finish(input_gradient)
    }
}

/// A microbatch between its forward and backward passes.
#[derive(Clone, Default)]
struct Flight {
    /// Each layer's input, then the stage's output.
    activations: Vec<View>,
    /// The gradient of the stage's output, and after the backward pass that of its input.
    gradient: Option<View>,
    target: Option<View>,
    /// That of each layer's output.
    output_gradients: Vec<View>,
}

struct Lowering<'a> {
    stage: &'a Stage,
    step: Builder,
    flights: Vec<Flight>,
    training: bool,
    backward_passes: usize,
}

impl<'a> Lowering<'a> {
    fn new(stage: &'a Stage, step: Builder, microbatches: usize, training: bool) -> Self {
        Self { stage, step, flights: vec![Flight::default(); microbatches], training, backward_passes: 0 }
    }

    fn finish(mut self, result: Option<View>) -> Lowered {
        let result = result.map(|view| self.step.keep(view));
        let parameters = self.stage.layers.iter().flat_map(|layer| layer.parameters()).cloned().collect();
        Lowered { program: self.step.finish(), parameters, result }
    }

    fn follow(&mut self, schedule: &Schedule) {
        let me = self.step.group(Axis::Pp).me;
        for tasks in &schedule.0 {
            match tasks[me] {
                Some(Task::Forward(microbatch)) => self.forward(microbatch),
                Some(Task::Backward(microbatch)) => self.input_gradients(microbatch),
                None => {}
            }
            // Other ranks wait for the input's gradient, and none for the weights'.
            self.hand_over(tasks, me);
            if let Some(Task::Backward(microbatch)) = tasks[me] {
                self.weight_gradients(microbatch);
            }
        }
    }

    fn tag(&mut self, phase: Phase, layer: Option<usize>, microbatch: usize) -> &mut Builder {
        self.step.tag = Tag { phase, layer, microbatch: Some(microbatch) };
        &mut self.step
    }

    fn random(&mut self, seed: u64, microbatch: usize, cols: u64) -> View {
        let out = self.step.temporary(self.stage.dtype, self.stage.rows, cols);
        let draw = Draw { seed, per_step: self.flights.len() as u64, index: microbatch as u64 };
        self.step.kernel(Kernel::Normal { out, step: self.step.step(), draw });
        out
    }

    /// A microbatch's targets, on the stage that has them.
    fn target(&mut self, microbatch: usize) -> Option<View> {
        let pipeline = self.tag(Phase::Forward, None, microbatch).group(Axis::Pp);
        let seed = self.stage.target_seed.filter(|_| self.training && pipeline.me + 1 == pipeline.size)?;
        Some(self.random(seed, microbatch, self.stage.target_cols))
    }

    fn forward(&mut self, microbatch: usize) {
        let (stage, pipeline) = (self.stage, self.tag(Phase::Forward, None, microbatch).group(Axis::Pp));
        let received = self.flights[microbatch].activations.first().copied();
        let mut activations =
            vec![received.unwrap_or_else(|| self.random(stage.input_seed, microbatch, stage.cols))];
        for (index, layer) in stage.layers.iter().enumerate() {
            activations
                .push(layer.forward(self.tag(Phase::Forward, Some(index), microbatch), activations[index]));
        }

        let output = activations[stage.layers.len()];
        self.flights[microbatch].activations = activations;
        if self.training && pipeline.me + 1 == pipeline.size {
            let (loss, accumulate) =
                (self.tag(Phase::Forward, None, microbatch).metric(LOSS), microbatch > 0);
            let target = self.flights[microbatch].target.or_else(|| self.target(microbatch));
            let scale = (1.0 / (output.mat.rows * output.mat.cols * self.flights.len() as u64) as f64) as f32;
            let gradient = Some(self.step.like(output));
            self.step.kernel(Kernel::SquaredError {
                input: output,
                target,
                scale,
                loss,
                accumulate,
                gradient,
            });
            self.flights[microbatch].gradient = gradient;
        }
    }

    fn input_gradients(&mut self, microbatch: usize) {
        let (stage, is_first) = (self.stage, self.step.group(Axis::Pp).me == 0);
        let mut flight = std::mem::take(&mut self.flights[microbatch]);
        for (index, layer) in stage.layers.iter().enumerate().rev() {
            let Some(dy) = flight.gradient else { break };
            flight.output_gradients.insert(0, dy);
            let wanted = index > 0 || !is_first || stage.input_gradient;
            let step = self.tag(Phase::Backward, Some(index), microbatch);
            flight.gradient = wanted.then(|| layer.input_gradient(step, flight.activations[index], dy));
        }
        self.flights[microbatch] = flight;
    }

    fn weight_gradients(&mut self, microbatch: usize) {
        let (flight, accumulate) = (self.flights[microbatch].clone(), self.backward_passes > 0);
        for (index, (layer, dy)) in self.stage.layers.iter().zip(flight.output_gradients).enumerate() {
            layer.weight_gradient(
                self.tag(Phase::Backward, Some(index), microbatch),
                flight.activations[index],
                dy,
                accumulate,
            );
        }
        if let Some(input) = flight.gradient.filter(|_| self.step.group(Axis::Pp).me == 0) {
            let out = self.tag(Phase::Backward, None, microbatch).metric(INPUT_GRADIENT_SUM);
            self.step.kernel(Kernel::Sum { input, over: Over::All, out, accumulate });
        }
        self.backward_passes += 1;
    }

    /// Sends what this stage made in a tick, and receives what its neighbours made for it.
    fn hand_over(&mut self, tasks: &[Option<Task>], me: usize) {
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for (from, task) in tasks.iter().enumerate() {
            let (phase, microbatch, to) = match *task {
                Some(Task::Forward(microbatch)) if from + 1 < tasks.len() => {
                    (Phase::Forward, microbatch, from + 1)
                }
                Some(Task::Backward(microbatch)) if from > 0 => (Phase::Backward, microbatch, from - 1),
                _ => continue,
            };
            let flight = &mut self.flights[microbatch];
            let output = flight.activations.last().copied();
            if from == me {
                let made = if phase == Phase::Forward { output } else { flight.gradient };
                sends.extend(made.map(|data| Transfer::whole(to, data)));
            } else if to == me && phase == Phase::Forward {
                flight.activations =
                    vec![self.step.temporary(self.stage.dtype, self.stage.rows, self.stage.cols)];
                receives.push(Transfer::whole(from, flight.activations[0]));
                // They are drawn while the stage would only be waiting.
                self.flights[microbatch].target = self.target(microbatch);
            } else if to == me {
                flight.gradient = output.map(|output| self.step.like(output));
                receives.extend(flight.gradient.map(|data| Transfer::whole(from, data)));
            } else {
                continue;
            }
            self.tag(phase, None, microbatch);
        }
        if !sends.is_empty() || !receives.is_empty() {
            self.step.collective(Axis::Pp, Operation::Exchange { sends, receives });
        }
    }
}
