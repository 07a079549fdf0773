//! Turns a pointwise op into the epilogue of the product just before it. The results keep their bits.

use super::{Function, Kernel, Op, Program, Work};

impl Program {
    /// The same step in fewer kernels.
    pub fn fused(mut self) -> Self {
        let last_uses = self.last_uses();
        let mut ops: Vec<Op> = Vec::new();
        for (index, op) in std::mem::take(&mut self.ops).into_iter().enumerate() {
            let needed_later =
                |buffer: usize| self.buffers[buffer].persistent || last_uses[buffer] != Some(index);
            if !ops.last_mut().is_some_and(|previous| absorb(previous, &op, needed_later)) {
                ops.push(op);
            }
        }
        Self { ops, ..self }
    }
}

/// Makes `next` part of `product` if it can, and says whether it did.
fn absorb(product: &mut Op, next: &Op, needed_later: impl Fn(usize) -> bool) -> bool {
    let touched = product.accesses();
    let (Work::Kernel(Kernel::Gemm(gemm)), Work::Kernel(Kernel::Pointwise { input, sink })) =
        (&mut product.work, &next.work)
    else {
        return false;
    };
    let [(_, plain)] = &mut gemm.parts[..] else { return false };
    // These functions can pass their argument on as a second result.
    let passes_on = matches!(sink.function, Function::Gelu | Function::SwiGlu) && sink.second.is_none();
    let keep = needed_later(input.buffer);
    let fits = plain.function == Function::Store
        && (plain.out, plain.second, sink.bias) == (*input, None, None)
        && sink.out.mat.dtype == input.mat.dtype
        && gemm.counts.is_none()
        && (passes_on || !keep)
        && sink.inputs.iter().flatten().all(|other| other.buffer != input.buffer)
        && [Some(sink.out), sink.second]
            .iter()
            .flatten()
            .all(|out| touched.iter().all(|(v, _)| v.buffer != out.buffer));
    if fits {
        let second = if keep { Some(*input) } else { sink.second };
        *plain = super::Sink { bias: plain.bias, second, ..sink.clone() };
    }
    fits
}
