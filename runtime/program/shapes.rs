//! Whether a kernel's operands fit each other. Every launcher, on the CPU or the GPU, asks this first.

use super::{DType, Epilogue, Function, Gemm, Kernel, Layout, Mat, Over, training_shapes};
use crate::Result;
use crate::error::require;

/// The longest side of a GEMM: TMA's coordinates are signed 32-bit numbers, and tiles overhang.
const MAX_SIDE: u64 = (1 << 31) - 1024;

pub(super) fn expect(name: &str, mat: &Mat, dtype: DType, rows: u64, cols: u64) -> Result<()> {
    require!(
        (mat.rows, mat.cols) == (rows, cols),
        "the {name} is {} x {}, but must be {rows} x {cols}",
        mat.rows,
        mat.cols
    );
    require!(mat.dtype == dtype, "the {name} is {}, but must be {}", mat.dtype.name(), dtype.name());
    Ok(())
}

fn expect_like(name: &str, mat: Option<&Mat>, like: &Mat) -> Result<()> {
    mat.map_or(Ok(()), |mat| expect(name, mat, like.dtype, like.rows, like.cols))
}

pub(super) fn expect_float(name: &str, mat: &Mat) -> Result<()> {
    require!(
        matches!(mat.dtype, DType::F32 | DType::Bf16),
        "the {name} is {}, not f32 or bf16",
        mat.dtype.name()
    );
    Ok(())
}

/// Any dense matrix of `count` elements will do.
pub(super) fn expect_list(name: &str, mat: &Mat, dtype: DType, count: u64) -> Result<()> {
    require!(mat.is_dense(), "the {name} must have no gaps between its rows");
    expect(name, &mat.flattened(), dtype, 1, count)
}

impl Epilogue<Mat> {
    fn validate(&self, rows: u64, cols: u64) -> Result<()> {
        let function = self.function;
        expect_float("output", &self.out)?;
        expect("output", &self.out, self.out.dtype, rows, cols)?;
        expect_like("second output", self.second.as_ref(), &self.out)?;
        expect_like("bias", self.bias.as_ref(), &Mat { rows: 1, ..self.out })?;
        for (index, input) in self.inputs.iter().enumerate() {
            require!(
                input.is_some() == (index < function.inputs()),
                "{function:?} takes {} inputs",
                function.inputs()
            );
            expect_like("epilogue's input", input.as_ref(), &self.out)?;
        }
        require!(
            function != Function::SwiGluBackward || self.second.is_some(),
            "{function:?} has two outputs"
        );
        Ok(())
    }
}

impl Gemm<Mat> {
    /// The number of groups, 1 where rows are fixed.
    pub fn groups(&self) -> u64 {
        self.counts.map_or(1, |counts| counts.rows * counts.cols)
    }

    /// A's `m` and `k`.
    pub fn m_k(&self) -> (u64, u64) {
        if self.layout.a_transposed() { (self.a.cols, self.a.rows) } else { (self.a.rows, self.a.cols) }
    }

    /// The B of the first group.
    pub fn first_b(&self, b: &Mat) -> Mat {
        if self.layout == Layout::WeightGradient { *b } else { b.slice_rows(0, self.spacing(b) - self.gap) }
    }

    /// Rows from one group's B to the next's.
    pub fn spacing(&self, b: &Mat) -> u64 {
        (b.rows + self.gap) / self.groups()
    }

    pub(super) fn validate(&self) -> Result<()> {
        let (m, k) = self.m_k();
        let groups = self.groups();
        let stacks_outputs = self.layout == Layout::WeightGradient;
        expect_float("first operand", &self.a)?;
        require!(!self.parts.is_empty(), "there is no weight");
        require!(
            (1..=MAX_SIDE).contains(&groups),
            "there are {groups} counts, but there must be 1 to {MAX_SIDE}"
        );
        if let Some(counts) = &self.counts {
            expect_list("list of counts", counts, DType::U32, groups)?;
        }
        for (b, epilogue) in &self.parts {
            require!(
                stacks_outputs || ((b.rows + self.gap).is_multiple_of(groups) && self.spacing(b) >= self.gap),
                "{} rows are not {groups} equal weights",
                b.rows
            );
            let b = self.first_b(b);
            let (n, depth) = if self.layout.b_transposed() { (b.cols, b.rows) } else { (b.rows, b.cols) };
            require!(
                depth == k,
                "the operands are {} x {} and {} x {}, so the sums would have both {k} and {depth} terms",
                self.a.rows,
                self.a.cols,
                b.rows,
                b.cols
            );
            expect("second operand", &b, self.a.dtype, b.rows, b.cols)?;
            let rows = if stacks_outputs { m.saturating_mul(groups) } else { m };
            require!(rows.max(n).max(k) <= MAX_SIDE, "{rows} x {n} x {k} has a side over {MAX_SIDE}");
            epilogue.validate(rows, n)?;
            require!(
                self.a.dtype == DType::Bf16 || epilogue.out.dtype == DType::F32,
                "an f32 GEMM's output is f32"
            );
        }
        Ok(())
    }
}

impl Kernel<Mat> {
    /// Checks shapes and types, and names the first that is wrong.
    pub fn validate(&self) -> Result<()> {
        self.validate_operands().map_err(|error| error.within(self.name()))
    }

    fn validate_operands(&self) -> Result<()> {
        match self {
            Self::Gemm(gemm) => gemm.validate(),
            Self::Pointwise { input, epilogue } => {
                expect_float("input", input)?;
                epilogue.validate(input.rows, input.cols)
            }
            Self::Sum { input, over, out, .. } => {
                expect_float("input", input)?;
                let count = match over {
                    Over::All => 1,
                    Over::EachRow => input.rows,
                    Over::EachColumn => input.cols,
                };
                expect_list("output", out, DType::F32, count)
            }
            Self::SumRanks { input, out } => {
                expect_float("output", out)?;
                let ranks = input.rows.checked_div(out.rows).unwrap_or(1).clamp(1, u32::MAX.into());
                expect("stack of inputs", input, out.dtype, ranks * out.rows, out.cols)
            }
            Self::SquaredError { input, target, loss, gradient, .. } => {
                expect_float("input", input)?;
                expect_like("target", target.as_ref(), input)?;
                expect_like("gradient", gradient.as_ref(), input)?;
                expect("loss", loss, DType::F32, 1, 1)
            }
            Self::Pack { input, index, limit, out } => {
                expect_like("limit", limit.as_ref(), &Mat::dense(0, DType::U32, 1, 1))?;
                expect_float("input", input)?;
                expect_list("index", index, DType::U32, out.rows)?;
                expect("output", out, input.dtype, out.rows, input.cols)
            }
            Self::Unpack { input, index, weights, addend, out } => {
                expect_like("addend", addend.as_ref(), out)?;
                expect_float("input", input)?;
                expect("index", index, DType::U32, out.rows, index.cols)?;
                expect_like("matrix of weights", weights.as_ref(), &Mat { dtype: DType::F32, ..*index })?;
                expect("output", out, input.dtype, out.rows, input.cols)
            }
            Self::Sgd { master, gradient, rounded, rate, .. } => {
                expect("weight", master, DType::F32, master.rows, master.cols)?;
                expect_like("gradient", Some(gradient), master)?;
                expect_like("rounded copy", rounded.as_ref(), &Mat { dtype: DType::Bf16, ..*master })?;
                expect("learning rate", rate, DType::F32, 1, 1)
            }
            Self::Normal { out, step, .. } => {
                expect_float("output", out)?;
                expect("step number", step, DType::U32, 1, 2)
            }
            Self::Norm(kernel) => training_shapes::norm(kernel),
            Self::NormInputGradient(kernel) => training_shapes::norm_input_gradient(kernel),
            Self::NormWeightGradient(kernel) => training_shapes::norm_weight_gradient(kernel),
            Self::Route(kernel) => training_shapes::route(kernel),
            Self::RouteBackward(kernel) => training_shapes::route_backward(kernel),
            Self::Sort(kernel) => training_shapes::sort(kernel),
            Self::Regroup(kernel) => training_shapes::regroup(kernel),
            Self::Spread(kernel) => training_shapes::spread(kernel),
            Self::Decide(kernel) => training_shapes::decide(kernel),
            Self::Shares(kernel) => training_shapes::shares(kernel),
            Self::AdamW { operands, rounded, squares } => {
                training_shapes::adamw(operands, rounded.as_ref(), squares.as_ref())
            }
        }
    }
}
