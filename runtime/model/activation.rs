//! The exact GELU. Next to a GEMM, each direction becomes that GEMM's epilogue.

use super::layer::Layer;
use crate::program::kernels::Pointwise;
use crate::program::{Builder, Epilogue, Function, View};

#[derive(Default)]
pub struct Gelu {
    x: View,
}

impl Layer for Gelu {
    fn forward(&mut self, builder: &mut Builder, x: View) -> View {
        self.x = x;
        let y = builder.like(x);
        builder.kernel(Pointwise { input: x, epilogue: Epilogue::new(Function::Gelu, y, &[]) });
        y
    }

    fn input_gradient(&mut self, builder: &mut Builder, dy: View) -> View {
        let dx = builder.like(dy);
        builder
            .kernel(Pointwise { input: dy, epilogue: Epilogue::new(Function::GeluBackward, dx, &[self.x]) });
        dx
    }
}
