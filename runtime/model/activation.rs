//! The exact GELU. Next to a product, each direction becomes that product's epilogue.

use super::layer::Layer;
use crate::plan::{Builder, Function, Kernel, Sink, View};

#[derive(Default)]
pub struct Gelu {
    x: View,
}

impl Layer for Gelu {
    fn forward(&mut self, step: &mut Builder, x: View) -> View {
        self.x = x;
        let y = step.like(x);
        step.kernel(Kernel::Pointwise { input: x, sink: Sink::new(Function::Gelu, y, &[]) });
        y
    }

    fn input_gradient(&mut self, step: &mut Builder, dy: View) -> View {
        let dx = step.like(dy);
        step.kernel(Kernel::Pointwise { input: dy, sink: Sink::new(Function::GeluBackward, dx, &[self.x]) });
        dx
    }
}
