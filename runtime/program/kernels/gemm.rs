//! GEMMs: a linear layer's forward pass and its two gradients, dense or grouped by expert.

use super::checks::{expect, expect_float, expect_list};
use super::host_gemm::multiply;
use super::{Cost, Epilogue, HostMemory, KernelOp, LaunchList, Quantized};
use crate::Result;
use crate::error::require;
use crate::program::Access::{self, Read};
use crate::program::{DType, Layout, Mat};
use gpu_kernels::fp8::BLOCK;
use gpu_kernels::gemm::schedule::GROUP_ALIGNMENT;

/// The longest side of a GEMM: TMA's coordinates are signed 32-bit numbers, and tiles overhang.
const MAX_SIDE: u64 = (1 << 31) - 1024;

/// One matrix A times one or several matrices B.
#[derive(Clone, Debug, PartialEq)]
pub struct Gemm<M> {
    pub layout: Layout,
    pub a: M,
    /// Each B with its epilogue. An epilogue may read what an earlier one stored.
    pub parts: Vec<(M, Epilogue<M>)>,
    /// If present, this is a grouped GEMM, and these are the groups' row counts on the device. A's rows bound their
    /// total. Each group's rows start at a multiple of 64, with zeros between. The groups' weights, or their gradients,
    /// are stacked one below the other.
    pub counts: Option<M>,
    /// The number of rows of B to skip between one group's weight and the next, as where gate and up weights alternate.
    pub gap: u64,
    /// For FP8 operands, the [`Quantized::scales`] of A and then of each B. Otherwise it is empty.
    pub scales: Vec<M>,
}

impl<M: Copy> Gemm<M> {
    /// A dense (not grouped) GEMM with one B.
    pub fn new(layout: Layout, a: M, b: M, epilogue: Epilogue<M>) -> Self {
        Self::with_parts(layout, a, vec![(b, epilogue)])
    }

    /// A dense GEMM with several B.
    pub fn with_parts(layout: Layout, a: M, parts: Vec<(M, Epilogue<M>)>) -> Self {
        Self { layout, a, parts, counts: None, gap: 0, scales: Vec::new() }
    }

    /// `A B^T` for each B, in FP8.
    pub fn in_fp8(a: Quantized<M>, parts: Vec<(Quantized<M>, Epilogue<M>)>) -> Self {
        let scales = std::iter::once(a.scales).chain(parts.iter().map(|(b, _)| b.scales)).collect();
        let parts = parts.into_iter().map(|(b, epilogue)| (b.values, epilogue)).collect();
        Self { scales, ..Self::with_parts(Layout::Forward, a.values, parts) }
    }

    pub fn is_fp8(&self) -> bool {
        !self.scales.is_empty()
    }

    pub fn map<N>(&self, mut f: impl FnMut(M, Access) -> N) -> Gemm<N> {
        Gemm {
            layout: self.layout,
            gap: self.gap,
            a: f(self.a, Read),
            counts: self.counts.map(|m| f(m, Read)),
            scales: self.scales.iter().map(|&m| f(m, Read)).collect(),
            parts: self.parts.iter().map(|(b, epilogue)| (f(*b, Read), epilogue.map(&mut f))).collect(),
        }
    }
}

impl Gemm<Mat> {
    /// The number of groups, which is 1 for a dense GEMM.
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

    /// The GEMM of `count` rows of A from `first` on. Rows of an FP8 A must not share their scales in blocks.
    pub fn rows(&self, first: u64, count: u64) -> Self {
        let parts = self.parts.iter().map(|(b, epilogue)| (*b, epilogue.rows(first, count))).collect();
        let mut scales = self.scales.clone();
        if let Some(of_a) = scales.first_mut().filter(|of_a| of_a.rows == self.a.rows) {
            *of_a = of_a.slice_rows(first, count);
        }
        Self { a: self.a.slice_rows(first, count), parts, scales, ..*self }
    }

    /// Only the Hopper main loop supports FP8, so the operands must meet its requirements on every device.
    fn validate_fp8(&self) -> Result<()> {
        require!(
            self.layout == Layout::Forward
                && self.counts.is_none()
                && self.scales.len() == 1 + self.parts.len(),
            "an FP8 GEMM is a forward pass with fixed rows, and has scales for each operand"
        );
        let operands = std::iter::once(&self.a).chain(self.parts.iter().map(|(b, _)| b));
        for (index, (values, scales)) in operands.zip(&self.scales).enumerate() {
            let Mat { rows, cols, .. } = *values;
            expect("operand", values, DType::Fp8, rows, cols)?;
            require!(
                cols > 0 && cols.is_multiple_of(8) && (values.address | values.stride).is_multiple_of(16),
                "an FP8 operand is {rows} x {cols}: each row must be a multiple of 8 elements, aligned to 16 bytes"
            );
            let [down, across] = [rows, cols].map(|side| side.div_ceil(BLOCK.into()));
            let rows_fit = [1, down].contains(&scales.rows) || (index == 0 && scales.rows == rows);
            require!(
                scales.dtype == DType::F32 && rows_fit && [1, across].contains(&scales.cols),
                "an FP8 operand of {rows} x {cols} has {} x {} scales of {}, where blocks of {BLOCK} need {down} x \
                 {across} of f32. Only the first operand may have scales for each row",
                scales.rows,
                scales.cols,
                scales.dtype.name()
            );
        }
        require!(
            self.parts.iter().all(|(_, epilogue)| epilogue.suits_wgmma()),
            "an FP8 GEMM's outputs must have rows that are multiples of 8 elements, aligned to 16 bytes. Those of f32 \
             can only be stored or added to"
        );
        Ok(())
    }
}

impl KernelOp for Gemm<Mat> {
    fn name(&self) -> &'static str {
        match self.layout {
            Layout::Forward => "linear",
            Layout::InputGradient => "input gradient",
            Layout::WeightGradient => "weight gradient",
        }
    }

    fn validate(&self) -> Result<()> {
        let (m, k) = self.m_k();
        let groups = self.groups();
        let stacks_outputs = self.layout == Layout::WeightGradient;
        if self.is_fp8() {
            self.validate_fp8()?
        } else {
            expect_float("first operand", &self.a)?
        }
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
                self.a.dtype != DType::F32 || epilogue.out.dtype == DType::F32,
                "an f32 GEMM's output is f32"
            );
        }
        Ok(())
    }

    fn cost(&self, one_pass: Cost) -> Cost {
        let width = |b: &Mat| if self.layout == Layout::Forward { self.first_b(b).rows } else { b.cols };
        let widths: u64 = self.parts.iter().map(|(b, _)| width(b)).sum();
        let flops = 2.0 * (self.a.rows * self.a.cols) as f64 * widths as f64;
        Cost { flops, routed: self.counts.is_some(), ..one_pass }
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let capacity = self.a.rows;
        let counts = self.counts.map_or(vec![capacity], |counts| memory.indices(&counts));
        for (part, (b, epilogue)) in self.parts.iter().enumerate() {
            let scales = [0, 1 + part].map(|operand| self.scales.get(operand).copied());
            let mut first = 0;
            for (group, count) in (0..).zip(&counts) {
                let rows = count.next_multiple_of(GROUP_ALIGNMENT.into()).min(capacity - first);
                let (b, epilogue) = if self.layout == Layout::WeightGradient {
                    (b.slice_rows(first, rows), epilogue.rows(group * self.a.cols, self.a.cols))
                } else {
                    (b.slice_rows(group * self.spacing(b), self.first_b(b).rows), epilogue.rows(first, rows))
                };
                multiply(memory, self.layout, [&self.a.slice_rows(first, rows), &b], scales, &epilogue);
                first += rows;
            }
        }
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        launches.push_gemm(self)
    }
}
