//! What a layer is, and layers one after another.

use crate::plan::{Builder, Tag, View};

/// A function of a matrix of rows, with its backward written beside it.
///
/// One value serves one microbatch, and keeps the views that its later passes need. Its methods are called once
/// each, in this order. It may emit ops whose results go unused: they are dropped.
pub trait Layer {
    /// Emits `y = f(x)` and returns `y`.
    fn forward(&mut self, step: &mut Builder, x: View) -> View;

    /// Emits the loss's gradient with respect to `x`, given that with respect to `y`, and returns it.
    fn input_gradient(&mut self, step: &mut Builder, dy: View) -> View;

    /// Emits the gradients of its parameters, added to those of earlier microbatches if it is to `accumulate`.
    fn weight_gradient(&self, _step: &mut Builder, _accumulate: bool) {}
}

/// Layers in order.
#[derive(Default)]
pub struct Sequence {
    layers: Vec<Box<dyn Layer>>,
    /// Whether each layer's place is its number in tags.
    numbered: bool,
}

impl Sequence {
    pub fn numbered() -> Self {
        Self { numbered: true, ..Self::default() }
    }

    pub fn then(mut self, layer: impl Layer + 'static) -> Self {
        self.layers.push(Box::new(layer));
        self
    }

    /// For each layer, the tag that it starts with.
    fn tags(&self, step: &Builder) -> impl Fn(usize) -> Tag + use<> {
        let tag = step.tag;
        let numbered = self.numbered;
        move |index| if numbered { Tag { layer: Some(index), ..tag } } else { tag }
    }
}

impl Layer for Sequence {
    fn forward(&mut self, step: &mut Builder, x: View) -> View {
        let tag = self.tags(step);
        let layers = self.layers.iter_mut().enumerate();
        layers.fold(x, |x, (index, layer)| step.tagged(tag(index), |step| layer.forward(step, x)))
    }

    fn input_gradient(&mut self, step: &mut Builder, dy: View) -> View {
        let tag = self.tags(step);
        let layers = self.layers.iter_mut().enumerate();
        layers.rfold(dy, |dy, (index, layer)| step.tagged(tag(index), |step| layer.input_gradient(step, dy)))
    }

    fn weight_gradient(&self, step: &mut Builder, accumulate: bool) {
        let tag = self.tags(step);
        for (index, layer) in self.layers.iter().enumerate() {
            step.tagged(tag(index), |step| layer.weight_gradient(step, accumulate));
        }
    }
}
