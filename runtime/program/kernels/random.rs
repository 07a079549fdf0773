//! Normal random numbers, drawn on the device.

use super::checks::{expect, expect_float};
use super::launch::{flat, sweep};
use super::{HostMemory, KernelOp, LaunchList};
use crate::Result;
use crate::program::{DType, Draw};
use gpu_kernels::random::{NormalArgs, normal};
use gpu_kernels::{operands, table};

operands! {
    /// Fills `out` with the numbers of the step whose number `step` holds.
    Normal
    reads { step, }
    writes { out, }
    with { draw: Draw, }
}

impl KernelOp for Normal {
    fn name(&self) -> &'static str {
        "random input"
    }

    fn validate(&self) -> Result<()> {
        expect_float("output", &self.out)?;
        expect("step number", &self.step, DType::U32, 1, 2)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let Self { step, out, draw } = self;
        let tensor = draw.at(memory.counter(step));
        let element = |index| normal(draw.seed, tensor, draw.first + index);
        memory.write(out, &(0..out.rows * out.cols).map(element).collect::<Vec<_>>());
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let [out] = flat([self.out]);
        let sweep = sweep(&[out], 1)?;
        let args = NormalArgs { out, step: self.step.address, draw: self.draw, sweep };
        launches.push(table::normal, sweep.patches.into(), args)
    }
}
