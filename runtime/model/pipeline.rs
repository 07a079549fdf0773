//! Emits one stage's forward and backward passes in the order of a schedule, and the messages between the stages.

use super::module::{Context, Layer, Microbatch, StageModule};
use super::replicas::sum_gradient_over_replicas;
use super::schedule::{Schedule, Task, TaskKind};
use crate::program::{Axis, DType, Group, Operation, Phase, Role, Tag, Transfer, View};

/// One rank's part of a model.
pub struct PipelineStage {
    /// The modules of each chunk, in order. The model's first chunk starts with its input, and its last chunk ends with
    /// its loss.
    pub chunks: Vec<Vec<StageModule>>,
    /// The type of the activations that pass between stages.
    pub dtype: DType,
    /// The features of each token in those activations.
    pub width: u64,
}

impl PipelineStage {
    /// Emits this stage's tasks. Returns the output of its last chunk for each microbatch.
    pub fn emit(&self, ctx: &mut Context, microbatches: &[Microbatch], schedule: &Schedule) -> Vec<View> {
        let unstarted = |_| microbatches.iter().map(|_| ChunkPass::default()).collect();
        let mut emitter = StageEmitter {
            stage: self,
            microbatches,
            schedule,
            group: ctx.builder.group(Axis::Pp),
            ctx,
            passes: self.chunks.iter().map(unstarted).collect(),
            backward_passes_done: vec![0; self.chunks.len()],
            unsummed_module: None,
            module_passes: 0,
        };
        for tick in schedule.ticks() {
            let task = tick.iter().find(|(stage, _)| *stage == emitter.group.me).map(|&(_, task)| task);
            if let Some(task) = task {
                emitter.begin_task(task);
            }
            emitter.exchange(&tick);
            if let Some(task) = task {
                emitter.end_task(task);
            }
        }
        emitter.sum_finished_gradients();
        emitter.passes.last().into_iter().flatten().map(|pass| pass.activation).collect()
    }
}

/// A microbatch on its way through one chunk and back.
#[derive(Default)]
struct ChunkPass {
    /// One for each of the chunk's modules.
    layers: Vec<Box<dyn Layer>>,
    /// The [`Role::pass`] number of its first module. The later modules have the numbers that follow.
    first_pass: usize,
    /// The chunk's input, and after the forward pass its output.
    activation: View,
    /// The gradient of the chunk's output, and after the backward pass that of its input.
    gradient: View,
}

struct StageEmitter<'a> {
    stage: &'a PipelineStage,
    microbatches: &'a [Microbatch],
    schedule: &'a Schedule,
    /// The pipeline's ranks.
    group: Group,
    ctx: &'a mut Context,
    /// By chunk and microbatch.
    passes: Vec<Vec<ChunkPass>>,
    /// For each chunk, the number of microbatches whose backward pass has been emitted.
    backward_passes_done: Vec<usize>,
    /// A module whose gradients include the last microbatch, but have not yet been summed over the replicas.
    unsummed_module: Option<usize>,
    /// How many forward passes through a module have been emitted. It numbers the next.
    module_passes: usize,
}

impl StageEmitter<'_> {
    /// Emits the part of a task that comes before its tick's messages.
    ///
    /// A backward pass goes block by block, each with both of its gradients. So a block's activations are freed before the
    /// next one's are recomputed, and the sums over the replicas start early.
    fn begin_task(&mut self, Task { kind, chunk, microbatch }: Task) {
        let modules = 0..self.stage.chunks[chunk].len();
        match kind {
            TaskKind::Forward => {
                self.make_layers(chunk, microbatch);
                self.passes[chunk][microbatch].first_pass = self.module_passes;
                self.module_passes += modules.len();
                modules.for_each(|module| self.forward(chunk, microbatch, module));
            }
            TaskKind::BackwardStart | TaskKind::BackwardEnd => {
                // Each module has an input gradient and then a weight gradient. `nth` counts these from the last module
                // back, and each of the two ticks takes half of them.
                let count = modules.len();
                let end = 2 * count - usize::from(self.defers_last_gradient(chunk));
                for nth in if kind == TaskKind::BackwardStart { 0..count } else { count..end } {
                    let module = count - 1 - nth / 2;
                    if nth % 2 == 0 {
                        self.input_gradient(chunk, microbatch, module);
                    } else {
                        self.weight_gradient(chunk, microbatch, module);
                    }
                }
            }
        }
    }

    /// Emits the part of a task that comes after its tick's messages, and so overlaps with them.
    fn end_task(&mut self, Task { kind, chunk, microbatch }: Task) {
        if kind == TaskKind::BackwardEnd {
            if self.defers_last_gradient(chunk) {
                self.weight_gradient(chunk, microbatch, 0);
            }
            self.backward_passes_done[chunk] += 1;
            self.passes[chunk][microbatch].layers = Vec::new();
        }
    }

    /// Whether a chunk's first module leaves its weight gradients until the message to the stage before is on its way.
    fn defers_last_gradient(&self, chunk: usize) -> bool {
        let is_sent = self.group.size > 1 && (chunk > 0 || self.group.me > 0);
        is_sent && self.schedule.sends_gradients_early()
    }

    /// Has each of a chunk's modules make its layer for a microbatch, unless they have done so.
    fn make_layers(&mut self, chunk: usize, microbatch: usize) {
        let layers = &mut self.passes[chunk][microbatch].layers;
        if layers.is_empty() {
            let microbatch = &self.microbatches[microbatch];
            layers.extend(
                self.stage.chunks[chunk].iter().map(|entry| entry.module.layer(self.ctx, microbatch)),
            );
        }
    }

    fn set_tag(&mut self, phase: Phase, chunk: usize, microbatch: usize, module: usize) {
        let layer = self.stage.chunks[chunk][module].layer;
        self.ctx.builder.tag = Tag { phase, layer, microbatch: Some(microbatch) };
    }

    /// Has a module emit one of its passes. A block's ops get the role that `role` makes of the pass's number.
    fn emit_module(
        &mut self,
        chunk: usize,
        microbatch: usize,
        module: usize,
        role: fn(usize) -> Role,
        emit: impl FnOnce(&mut Context, &mut ChunkPass),
    ) {
        let pass = &mut self.passes[chunk][microbatch];
        if self.stage.chunks[chunk][module].layer.is_some() {
            self.ctx.builder.role = role(pass.first_pass + module);
        }
        emit(self.ctx, pass);
        self.ctx.builder.role = Role::Other;
    }

    fn forward(&mut self, chunk: usize, microbatch: usize, module: usize) {
        self.set_tag(Phase::Forward, chunk, microbatch, module);
        self.emit_module(chunk, microbatch, module, Role::Forward, |ctx, pass| {
            pass.activation = pass.layers[module].forward(ctx, pass.activation);
        });
    }

    fn input_gradient(&mut self, chunk: usize, microbatch: usize, module: usize) {
        self.set_tag(Phase::Backward, chunk, microbatch, module);
        self.emit_module(chunk, microbatch, module, Role::InputGradient, |ctx, pass| {
            pass.gradient = pass.layers[module].input_gradient(ctx, pass.gradient);
        });
    }

    fn weight_gradient(&mut self, chunk: usize, microbatch: usize, module: usize) {
        // The sums of the module that finished last are emitted here, so that they run beside the GEMMs that follow.
        self.sum_finished_gradients();
        self.set_tag(Phase::Backward, chunk, microbatch, module);
        self.emit_module(chunk, microbatch, module, Role::WeightGradient, |ctx, pass| {
            pass.layers[module].weight_gradient(ctx);
        });
        if self.backward_passes_done[chunk] + 1 == self.microbatches.len() {
            self.unsummed_module = self.stage.chunks[chunk][module].ordinal;
        }
    }

    fn sum_finished_gradients(&mut self) {
        let Context { builder, params, .. } = &mut *self.ctx;
        for bucket in self.unsummed_module.take().into_iter().flat_map(|module| params.buckets_of(module)) {
            builder.in_role(Role::Background, |builder| sum_gradient_over_replicas(builder, bucket));
        }
    }

    /// Emits one exchange that sends what this stage made in a tick, and receives what its neighbours made for it.
    fn exchange(&mut self, tick: &[(usize, Task)]) {
        let Group { me, size: stages, .. } = self.group;
        let mut sends = Vec::new();
        let mut receives = Vec::new();
        for &(from, Task { kind, chunk, microbatch }) in tick {
            let virtual_stage = chunk * stages + from;
            let (phase, destination) = match kind {
                TaskKind::Forward if virtual_stage + 1 < stages * self.stage.chunks.len() => {
                    (Phase::Forward, virtual_stage + 1)
                }
                TaskKind::BackwardEnd if virtual_stage > 0 => (Phase::Backward, virtual_stage - 1),
                _ => continue,
            };
            let to = destination % stages;
            if from != me && to != me {
                continue;
            }
            let data = if from == me {
                let pass = &self.passes[chunk][microbatch];
                if phase == Phase::Forward { pass.activation } else { pass.gradient }
            } else {
                let tokens = self.microbatches[microbatch].local_count();
                let data = self.ctx.builder.temporary(self.stage.dtype, tokens, self.stage.width);
                receives.push(Transfer::whole(from, data));
                data
            };
            if to != me {
                sends.push(Transfer::whole(to, data));
            } else if phase == Phase::Forward {
                self.accept_activation(destination / stages, microbatch, data);
            } else {
                self.passes[destination / stages][microbatch].gradient = data;
            }
            self.ctx.builder.tag = Tag { phase, layer: None, microbatch: Some(microbatch) };
        }
        if !sends.is_empty() || !receives.is_empty() {
            self.ctx.builder.collective(Axis::Pp, Operation::Exchange { sends, receives });
        }
    }

    /// Takes a chunk's input, and lets its layers do what they can while that is on its way.
    fn accept_activation(&mut self, chunk: usize, microbatch: usize, activation: View) {
        self.passes[chunk][microbatch].activation = activation;
        self.make_layers(chunk, microbatch);
        for module in 0..self.stage.chunks[chunk].len() {
            self.set_tag(Phase::Forward, chunk, microbatch, module);
            self.passes[chunk][microbatch].layers[module].prefetch(self.ctx);
        }
    }
}
