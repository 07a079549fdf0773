//! Lowers one stage of a model under a schedule: its passes, and the messages between them.

use super::layer::Layer;
use super::schedule::{Pass, Schedule, Task};
use crate::program::{Axis, Builder, Mat, Operation, Phase, Tag, Transfer, View};

/// A model's blocks, each with its number for tags.
pub type Blocks = Vec<(Option<usize>, Box<dyn Layer>)>;

/// One rank's part of a model, and what lies beyond the model's two ends.
pub trait Stage {
    /// The blocks of one chunk, for one microbatch.
    fn blocks(&mut self, builder: &mut Builder, chunk: usize, microbatch: usize) -> Blocks;

    /// The type and shape of a microbatch as it arrives from the stage before.
    fn arriving(&self, microbatch: usize) -> Mat;

    /// Emits the model's input.
    fn input(&mut self, builder: &mut Builder, microbatch: usize) -> View;

    /// Emits the targets, unless they are zeros.
    fn targets(&mut self, builder: &mut Builder, microbatch: usize) -> Option<View>;

    /// Emits the loss, and returns its gradient.
    fn loss(&mut self, builder: &mut Builder, microbatch: usize, output: View, targets: Option<View>)
    -> View;

    /// Is given the gradient of the model's input.
    fn input_gradient(&mut self, _builder: &mut Builder, _gradient: View, _accumulate: bool) {}

    /// Is told that a block's gradients hold every microbatch, at a point where GEMMs follow that a collective
    /// could run beside, if there are any left.
    fn gradients_ready(&mut self, _builder: &mut Builder, _block: usize) {}
}

/// A microbatch on its way through one chunk and back.
#[derive(Default)]
struct Flight {
    blocks: Blocks,
    /// The chunk's input, and after the forward pass its output.
    activation: Option<View>,
    /// The gradient of the chunk's output, and after the backward pass that of its input.
    gradient: View,
    targets: Option<View>,
}

pub struct Pipeline<'a, S> {
    stage: &'a mut S,
    builder: &'a mut Builder,
    /// By chunk and microbatch.
    flights: Vec<Vec<Flight>>,
    /// For each chunk, how many microbatches its weights' gradients hold.
    summed: Vec<usize>,
    /// A block whose gradients are complete, and not yet announced.
    ready: Option<usize>,
}

impl<'a, S: Stage> Pipeline<'a, S> {
    /// Emits the whole schedule. Returns the last chunk's output for the first microbatch.
    pub fn lower(stage: &'a mut S, builder: &'a mut Builder, schedule: Schedule) -> Option<View> {
        let (chunks, microbatches) = schedule.size();
        let flights = (0..chunks).map(|_| (0..microbatches).map(|_| Flight::default()).collect()).collect();
        let mut this = Self { stage, builder, flights, summed: vec![0; chunks], ready: None };
        let pipeline = this.builder.group(Axis::Pp);
        for tasks in schedule {
            // Other stages wait for the input's gradient, and none for the weights'. A lone stage takes both block by
            // block, which frees activations sooner and lets the replicas' sums start.
            match tasks[pipeline.me] {
                Some(task) if task.pass == Pass::Forward => this.forward(task),
                Some(task) if task.pass == Pass::InputGradient => {
                    this.backward(task, true, pipeline.size == 1)
                }
                Some(task) if pipeline.size > 1 => this.backward(task, false, true),
                _ => {}
            }
            this.hand_over(&tasks);
        }
        this.announce();
        this.flights[chunks - 1][0].activation
    }

    fn tag(&mut self, phase: Phase, microbatch: usize) {
        self.builder.tag = Tag { phase, layer: None, microbatch: Some(microbatch) };
    }

    /// Whether a chunk is the model's first part, and whether it is its last.
    fn ends(&self, chunk: usize) -> (bool, bool) {
        let pipeline = self.builder.group(Axis::Pp);
        (chunk == 0 && pipeline.me == 0, chunk + 1 == self.flights.len() && pipeline.me + 1 == pipeline.size)
    }

    fn forward(&mut self, Task { chunk, microbatch, .. }: Task) {
        self.tag(Phase::Forward, microbatch);
        let (_, is_last) = self.ends(chunk);
        let tag = self.builder.tag;
        let stage = &mut *self.stage;
        let builder = &mut *self.builder;
        let flight = &mut self.flights[chunk][microbatch];
        let input = flight.activation.unwrap_or_else(|| stage.input(builder, microbatch));
        flight.blocks = stage.blocks(builder, chunk, microbatch);
        let output = (flight.blocks.iter_mut()).fold(input, |x, (layer, block)| {
            builder.tagged(Tag { layer: *layer, ..tag }, |builder| block.forward(builder, x))
        });
        flight.activation = Some(output);
        if is_last {
            let targets = flight.targets.or_else(|| stage.targets(builder, microbatch));
            flight.gradient = stage.loss(builder, microbatch, output, targets);
        }
    }

    fn backward(&mut self, Task { chunk, microbatch, .. }: Task, inputs: bool, weights: bool) {
        self.tag(Phase::Backward, microbatch);
        let mut flight = std::mem::take(&mut self.flights[chunk][microbatch]);
        let tag = self.builder.tag;
        let accumulate = self.summed[chunk] > 0;
        let completes = self.summed[chunk] + 1 == self.flights[chunk].len();
        for (layer, block) in flight.blocks.iter_mut().rev() {
            let tag = Tag { layer: *layer, ..tag };
            let dy = flight.gradient;
            if inputs {
                flight.gradient = self.builder.tagged(tag, |builder| block.input_gradient(builder, dy));
            }
            if weights {
                self.announce();
                self.builder.tagged(tag, |builder| block.weight_gradient(builder, accumulate));
                self.ready = layer.filter(|_| completes);
            }
        }
        if weights && self.ends(chunk).0 {
            self.stage.input_gradient(self.builder, flight.gradient, accumulate);
        }
        self.summed[chunk] += usize::from(weights);
        self.flights[chunk][microbatch] = flight;
    }

    fn announce(&mut self) {
        if let Some(block) = self.ready.take() {
            let tag = Tag { phase: Phase::DpGradient, layer: Some(block), microbatch: None };
            self.builder.tagged(tag, |builder| self.stage.gradients_ready(builder, block));
        }
    }

    /// Sends what this stage made in a tick, and receives what its neighbours made for it.
    fn hand_over(&mut self, tasks: &[Option<Task>]) {
        let me = self.builder.group(Axis::Pp).me;
        let stages = tasks.len();
        let mut sends = vec![];
        let mut receives = vec![];
        for (from, task) in tasks.iter().enumerate() {
            let Some(Task { pass, chunk, microbatch }) = *task else { continue };
            let part = chunk * stages + from;
            let (phase, next) = match pass {
                Pass::Forward if part + 1 < stages * self.flights.len() => (Phase::Forward, part + 1),
                Pass::InputGradient if part > 0 => (Phase::Backward, part - 1),
                _ => continue,
            };
            let to = next % stages;
            let forward = phase == Phase::Forward;
            if from != me && to != me {
                continue;
            }
            self.tag(phase, microbatch);
            let ours = &self.flights[chunk][microbatch];
            let theirs = &self.flights[next / stages][microbatch];
            let data = match (from == me, forward) {
                (true, true) => ours.activation.unwrap_or_default(),
                (true, false) => ours.gradient,
                (false, true) => self.builder.like(View { buffer: 0, mat: self.stage.arriving(microbatch) }),
                (false, false) => self.builder.like(theirs.activation.unwrap_or_default()),
            };
            if to != me {
                sends.push(Transfer::whole(to, data));
                continue;
            }
            receives.extend((from != me).then(|| Transfer::whole(from, data)));
            let is_last = self.ends(next / stages).1;
            let flight = &mut self.flights[next / stages][microbatch];
            if forward {
                flight.activation = Some(data);
                // They are made while the stage would only be waiting.
                flight.targets = is_last.then(|| self.stage.targets(self.builder, microbatch)).flatten();
            } else {
                flight.gradient = data;
            }
        }
        if !sends.is_empty() || !receives.is_empty() {
            self.builder.collective(Axis::Pp, Operation::Exchange { sends, receives });
        }
    }
}
