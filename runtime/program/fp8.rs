//! The rewrite that turns bf16 GEMMs into FP8 ones, so that layers need not know about FP8.
//!
//! FP8's tensor cores take only operands whose `k` runs along their rows. So every GEMM becomes a forward one, and the
//! gradients' GEMMs get transposed copies. An activation is read once, to make both of its copies. A weight is rounded
//! anew for each use, so its copies are never stale and take no memory between steps.

use super::kernels::{Fp8Scaling, Fp8Shape, Quantize, Quantized, QuantizingGemm};
use super::{Access, Buffer, Collective, Gemm, Kernel, Layout, Op, Operation, Program, View, Work};
use std::collections::HashMap;

impl Program {
    /// Rewrites the GEMMs that [`Op::wants_fp8`].
    pub(super) fn with_fp8_gemms(mut self) -> Self {
        for routine in self.routines.iter_mut().filter(|routine| routine.ops.iter().any(|op| op.wants_fp8)) {
            let written = std::mem::take(&mut routine.ops);
            let needs_bf16 = needs_bf16(&written, &self.buffers);
            let mut rewriter =
                Rewriter { buffers: &mut self.buffers, ops: Vec::new(), sources: HashMap::new() };
            for op in written {
                rewriter.add(op, &needs_bf16);
            }
            routine.ops = rewriter.ops;
        }
        self
    }
}

/// If `next` quantizes the result of the GEMM in `op`, tries to move that into the GEMM's epilogue. Returns whether it
/// did.
pub(super) fn quantize_in_epilogue(op: &mut Op, next: &Op, needed_later: &dyn Fn(usize) -> bool) -> bool {
    let (
        Work::Kernel(Kernel::Gemm(gemm)),
        &Work::Kernel(Kernel::Quantize(Quantize { input, out, transposed, .. })),
    ) = (&op.work, &next.work)
    else {
        return false;
    };
    let fits = gemm.map(|view, _| view.mat).roundable_result() == Some(input.mat)
        && gemm.parts.last().is_some_and(|(_, epilogue)| epilogue.out.buffer == input.buffer)
        && !needed_later(input.buffer);
    if fits {
        op.work = Work::Kernel(QuantizingGemm { gemm: gemm.clone(), out, transposed }.into());
    }
    fits
}

/// For each buffer, whether it must exist in bf16. It need not if it is only an all-gather's result and an operand of
/// FP8 GEMMs.
fn needs_bf16(ops: &[Op], buffers: &[Buffer]) -> Vec<bool> {
    let mut needed = Vec::from_iter(buffers.iter().map(|buffer| buffer.persistent));
    for op in ops {
        let mut need = |view: View, _| needed[view.buffer] = true;
        match &op.work {
            Work::Kernel(Kernel::Gemm(gemm)) if op.wants_fp8 => {
                for (_, epilogue) in &gemm.parts {
                    epilogue.map(&mut need);
                }
            }
            Work::Collective(Collective { operation: Operation::AllGather { input, .. }, .. }) => {
                need(*input, Access::Read)
            }
            other => drop(other.map(need)),
        }
    }
    needed
}

/// How a GEMM needs an operand.
#[derive(Clone, Copy)]
enum Form {
    Untransposed(Fp8Scaling),
    Transposed,
}

/// Where the FP8 copies of the activation in a buffer come from.
#[derive(Clone, Copy)]
enum Source {
    /// The [`Quantize`] op with this index.
    Op(usize),
    /// It was gathered in FP8, and does not exist in bf16.
    Gathered(Quantized<View>),
}

struct Rewriter<'a> {
    buffers: &'a mut Vec<Buffer>,
    ops: Vec<Op>,
    /// The source of each buffer's FP8 copies. A write to the buffer removes its entry.
    sources: HashMap<usize, Source>,
}

impl Rewriter<'_> {
    fn add(&mut self, mut op: Op, needs_bf16: &[bool]) {
        let accesses = op.accesses();
        let mut gathered = None;
        match op.work.clone() {
            Work::Kernel(Kernel::Gemm(gemm)) if op.wants_fp8 => {
                op.work = Work::Kernel(self.gemm(&op, gemm).into())
            }
            Work::Collective(Collective {
                group,
                operation: Operation::AllGather { input, out, counts },
            }) if !needs_bf16[out.buffer] => {
                let own = self.quantize(&op, input, Form::Untransposed(Fp8Scaling::Rows));
                let all = self.allocate(shape(out, Form::Untransposed(Fp8Scaling::Rows)));
                let operation = Operation::AllGather { input: storage(own), out: storage(all), counts };
                op.work = Work::Collective(Collective { group, operation });
                gathered = Some((out.buffer, Source::Gathered(all)));
            }
            _ => {}
        }
        for (view, _) in accesses.iter().filter(|(_, access)| *access == Access::Write) {
            self.sources.remove(&view.buffer);
        }
        self.sources.extend(gathered);
        self.ops.push(Op { wants_fp8: false, ..op });
    }

    /// The FP8 form of the GEMM in `op`, once the ops that make its operands have been added.
    fn gemm(&mut self, op: &Op, Gemm { layout, a, parts, .. }: Gemm<View>) -> Gemm<View> {
        let form =
            |transposed, scaling| if transposed { Form::Transposed } else { Form::Untransposed(scaling) };
        let a = self.activation(op, a, form(layout.a_transposed(), Fp8Scaling::Rows));
        // A gather stays next to its GEMM, so that the two can be fused.
        let gather = self.ops.pop_if(|last| {
            matches!(&last.work, Work::Collective(Collective { operation: Operation::AllGather { out, .. }, .. })
                if out.buffer == a.values.buffer)
        });
        let b_form = form(layout.b_transposed(), Fp8Scaling::Blocks);
        let parts = Vec::from_iter(parts.into_iter().map(|(b, epilogue)| match layout {
            Layout::WeightGradient => (self.activation(op, b, b_form), epilogue),
            Layout::Forward | Layout::InputGradient => (self.quantize(op, b, b_form), epilogue),
        }));
        self.ops.extend(gather);
        Gemm::in_fp8(a, parts)
    }

    /// An FP8 copy of an activation, from the op that already reads it if there is one.
    fn activation(&mut self, user: &Op, input: View, form: Form) -> Quantized<View> {
        match (self.sources.get(&input.buffer).copied(), form) {
            (Some(Source::Gathered(rows)), Form::Untransposed(_)) => return rows,
            // The transpose is made only where it is used, so that recomputation can gather the rows again rather than
            // keep them.
            (Some(Source::Gathered(rows)), Form::Transposed) => {
                let out = self.allocate(shape(input, form));
                let input_scales = Some(rows.scales);
                self.push(
                    user,
                    Quantize { input: rows.values, input_scales, out: None, transposed: Some(out) },
                );
                return out;
            }
            (Some(Source::Op(place)), Form::Transposed) => {
                let out = self.allocate(shape(input, form));
                let earlier = &mut self.ops[place];
                if let Work::Kernel(Kernel::Quantize(quantize)) = &mut earlier.work
                    && quantize.input == input
                    && earlier.role.pass() == user.role.pass()
                {
                    return *quantize.transposed.get_or_insert(out);
                }
            }
            (Some(Source::Op(_)) | None, _) => {}
        }
        self.sources.insert(input.buffer, Source::Op(self.ops.len()));
        self.quantize(user, input, form)
    }

    /// Adds an op that makes an FP8 copy of a bf16 matrix.
    fn quantize(&mut self, user: &Op, input: View, form: Form) -> Quantized<View> {
        let copy = self.allocate(shape(input, form));
        let (out, transposed) = match form {
            Form::Untransposed(_) => (Some(copy), None),
            Form::Transposed => (None, Some(copy)),
        };
        self.push(user, Quantize { input, input_scales: None, out, transposed });
        copy
    }

    fn push(&mut self, user: &Op, quantize: Quantize<View>) {
        self.ops.push(Op { role: user.role, ..Op::new(Work::Kernel(quantize.into()), user.tag) });
    }

    fn allocate(&mut self, shape: Fp8Shape) -> Quantized<View> {
        let buffer = self.buffers.len();
        self.buffers.push(Buffer { bytes: shape.storage(0).extent(), persistent: false, initial: None });
        let Quantized { values, scales } = shape.at(0);
        Quantized { values: View { buffer, mat: values }, scales: View { buffer, mat: scales } }
    }
}

fn shape(View { mat, .. }: View, form: Form) -> Fp8Shape {
    match form {
        Form::Untransposed(scaling) => Fp8Shape { rows: mat.rows, cols: mat.cols, scaling },
        Form::Transposed => Fp8Shape::of_transpose(mat.rows, mat.cols),
    }
}

/// The storage of a matrix that has a buffer to itself, and scales for each row.
fn storage(Quantized { values, .. }: Quantized<View>) -> View {
    View { mat: shape(values, Form::Untransposed(Fp8Scaling::Rows)).storage(0), ..values }
}
