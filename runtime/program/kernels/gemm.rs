//! GEMMs: a linear layer's forward pass and its two gradients, dense or grouped by expert.

use super::checks::{expect, expect_float, expect_list};
use super::host_gemm::multiply;
use super::{Cost, Epilogue, HostMemory, KernelOp, LaunchList};
use crate::Result;
use crate::error::require;
use crate::program::Access::{self, Read};
use crate::program::{DType, Layout, Mat};
use gpu_kernels::gemm::schedule::GROUP_ALIGNMENT;

/// The longest side of a GEMM: TMA's coordinates are signed 32-bit numbers, and tiles overhang.
const MAX_SIDE: u64 = (1 << 31) - 1024;

/// One matrix times one or several others.
#[derive(Clone, Debug, PartialEq)]
pub struct Gemm<M> {
    pub layout: Layout,
    pub a: M,
    /// Each B, and what becomes of its GEMM. An epilogue may read what an earlier one stored.
    pub parts: Vec<(M, Epilogue<M>)>,
    /// Routed rows: one row of counts on the device, with A's rows as their capacity. Each group's rows start at a
    /// multiple of 64, with zeros between. The groups' weights, or their gradients, are stacked down the rows.
    pub counts: Option<M>,
    /// Rows of something else that lie between one group's weight and the next's.
    pub gap: u64,
}

impl<M: Copy> Gemm<M> {
    /// A GEMM with one B and fixed rows.
    pub fn new(layout: Layout, a: M, b: M, epilogue: Epilogue<M>) -> Self {
        Self { layout, a, parts: vec![(b, epilogue)], counts: None, gap: 0 }
    }

    pub fn map<N>(&self, mut f: impl FnMut(M, Access) -> N) -> Gemm<N> {
        Gemm {
            layout: self.layout,
            gap: self.gap,
            a: f(self.a, Read),
            counts: self.counts.map(|m| f(m, Read)),
            parts: self.parts.iter().map(|(b, epilogue)| (f(*b, Read), epilogue.map(&mut f))).collect(),
        }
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

    fn cost(&self, one_pass: Cost) -> Cost {
        let width = |b: &Mat| if self.layout == Layout::Forward { self.first_b(b).rows } else { b.cols };
        let widths: u64 = self.parts.iter().map(|(b, _)| width(b)).sum();
        let flops = 2.0 * (self.a.rows * self.a.cols) as f64 * widths as f64;
        Cost { flops, routed: self.counts.is_some(), ..one_pass }
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let capacity = self.a.rows;
        let counts = self.counts.map_or(vec![capacity], |counts| memory.indices(&counts));
        for (b, epilogue) in &self.parts {
            let mut first = 0;
            for (group, count) in (0..).zip(&counts) {
                let rows = count.next_multiple_of(GROUP_ALIGNMENT.into()).min(capacity - first);
                let (b, epilogue) = if self.layout == Layout::WeightGradient {
                    (b.slice_rows(first, rows), epilogue.rows(group * self.a.cols, self.a.cols))
                } else {
                    (b.slice_rows(group * self.spacing(b), self.first_b(b).rows), epilogue.rows(first, rows))
                };
                multiply(memory, self.layout, &self.a.slice_rows(first, rows), &b, &epilogue);
                first += rows;
            }
        }
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        launches.push_gemm(self)
    }
}
