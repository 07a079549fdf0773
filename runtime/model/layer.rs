//! What a layer is, and layers one after another.

use crate::program::{Builder, Tag, View};

/// A function of a matrix of rows, with its backward written beside it.
///
/// One value serves one microbatch, and keeps the views that its later passes need. Its methods are called once
/// each, in this order. It may emit ops whose results go unused: they are dropped.
pub trait Layer {
    /// Emits `y = f(x)` and returns `y`.
    fn forward(&mut self, builder: &mut Builder, x: View) -> View;

    /// Emits the loss's gradient with respect to `x`, given that with respect to `y`, and returns it.
    fn input_gradient(&mut self, builder: &mut Builder, dy: View) -> View;

    /// Emits the gradients of its parameters, added to those of earlier microbatches if it is to `accumulate`.
    fn weight_gradient(&self, _builder: &mut Builder, _accumulate: bool) {}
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
    fn tags(&self, builder: &Builder) -> impl Fn(usize) -> Tag + use<> {
        let tag = builder.tag;
        let numbered = self.numbered;
        move |index| if numbered { Tag { layer: Some(index), ..tag } } else { tag }
    }
}

impl Layer for Sequence {
    fn forward(&mut self, builder: &mut Builder, x: View) -> View {
        let tag = self.tags(builder);
        let layers = self.layers.iter_mut().enumerate();
        layers.fold(x, |x, (index, layer)| builder.tagged(tag(index), |builder| layer.forward(builder, x)))
    }

    fn input_gradient(&mut self, builder: &mut Builder, dy: View) -> View {
        let tag = self.tags(builder);
        let layers = self.layers.iter_mut().enumerate();
        layers.rfold(dy, |dy, (index, layer)| {
            builder.tagged(tag(index), |builder| layer.input_gradient(builder, dy))
        })
    }

    fn weight_gradient(&self, builder: &mut Builder, accumulate: bool) {
        let tag = self.tags(builder);
        for (index, layer) in self.layers.iter().enumerate() {
            builder.tagged(tag(index), |builder| layer.weight_gradient(builder, accumulate));
        }
    }
}
