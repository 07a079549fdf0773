//! The exact GELU. Next to a product, each direction becomes that product's epilogue.

use super::Layer;
use crate::plan::{Builder, Function, Kernel, Sink, View};

pub struct Gelu;

impl Layer for Gelu {
    fn forward(&self, step: &mut Builder, x: View) -> View {
        let y = step.like(x);
        step.kernel(Kernel::Pointwise { input: x, sink: Sink::new(Function::Gelu, y, &[]) });
        y
    }

    fn input_gradient(&self, step: &mut Builder, x: View, dy: View) -> View {
        let dx = step.like(x);
        step.kernel(Kernel::Pointwise { input: dy, sink: Sink::new(Function::GeluBackward, dx, &[x]) });
        dx
    }
}
