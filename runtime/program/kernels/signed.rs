//! Kernels for labels and counts that are signed integers, as in PyTorch. [`gpu_kernels::signed`] describes their
//! layout.

use super::checks::{expect, expect_column};
use super::{ExpertCounts, HostMemory, KernelOp, LaunchList, ScaledLoss, Targets};
use crate::Result;
use crate::program::{DType, Mat};
use gpu_kernels::table;

fn expect_signed(name: &str, column: &Mat) -> Result<()> {
    expect(name, column, DType::U32, column.rows, column.cols.clamp(1, 2))
}

impl KernelOp for Targets {
    fn name(&self) -> &'static str {
        "targets"
    }

    fn validate(&self) -> Result<()> {
        expect_signed("column of labels", &self.labels)?;
        expect_column("column of targets", &self.targets, DType::U32, self.labels.rows)?;
        expect("scale", &self.scale, DType::F32, 1, 1)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let count = (0..self.labels.rows).filter(|&token| self.convert(memory, token)).count();
        self.set_scale(memory, count as f32);
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        launches.push(table::targets, 1, *self)
    }
}

impl KernelOp for ScaledLoss {
    fn name(&self) -> &'static str {
        "scaled loss"
    }

    fn validate(&self) -> Result<()> {
        let operands = [("sum", &self.sum), ("scale", &self.scale), ("loss", &self.loss)];
        operands.into_iter().try_for_each(|(name, mat)| expect(name, mat, DType::F32, 1, 1))
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        memory.run_per_thread(self);
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        launches.push_per_thread(table::scaled_loss, *self)
    }
}

impl KernelOp for ExpertCounts {
    fn name(&self) -> &'static str {
        "expert counts"
    }

    fn validate(&self) -> Result<()> {
        expect_signed("column of counts", &self.given)?;
        expect("row of counts", &self.counts, DType::U32, 1, self.given.rows)?;
        expect_column("list of rows", &self.row_of_token, DType::U32, self.row_of_token.rows)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        memory.run_per_thread(self);
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        launches.push_per_thread(table::expert_counts, *self)
    }
}
