//! The exact GELU. Next to a GEMM, each direction becomes that GEMM's epilogue.

use crate::model::module::{Context, Layer};
use crate::program::kernels::Pointwise;
use crate::program::{Epilogue, Function, View};

#[derive(Clone, Default)]
pub struct Gelu {
    x: View,
}

impl Layer for Gelu {
    fn forward(&mut self, ctx: &mut Context, x: View) -> View {
        self.x = x;
        let y = ctx.builder.like(x);
        ctx.builder.kernel(Pointwise { input: x, epilogue: Epilogue::new(Function::Gelu, y, &[]) });
        y
    }

    fn input_gradient(&mut self, ctx: &mut Context, dy: View) -> View {
        let dx = ctx.builder.like(dy);
        let epilogue = Epilogue::new(Function::GeluBackward, dx, &[self.x]);
        ctx.builder.kernel(Pointwise { input: dy, epilogue });
        dx
    }
}
