//! Gathering rows by an index, and the weighted sum that puts them back.

use super::checks::{expect, expect_float, expect_like, expect_list};
use super::launch::sweep;
use super::{Cost, HostMemory, KernelOp, LaunchList};
use crate::Result;
use crate::program::{DType, Mat};
use crate::values::round;
use gpu_kernels::permute::{DEPTH, PermuteArgs};
use gpu_kernels::{operands, table};

operands! {
    /// `out[r] = input[index[r]]`, or zeros where the index is past the last row. If `limit` is given, it holds the
    /// number of rows of `out` to write.
    Pack
    reads { input, index, }
    may_read { limit, }
    writes { out, }
}

impl KernelOp for Pack {
    fn name(&self) -> &'static str {
        "pack"
    }

    fn validate(&self) -> Result<()> {
        let Self { input, index, limit, out } = self;
        expect_like("limit", limit, &Mat::dense(0, DType::U32, 1, 1))?;
        expect_float("input", input)?;
        expect_list("index", index, DType::U32, out.rows)?;
        expect("output", out, input.dtype, out.rows, input.cols)
    }

    fn cost(&self, one_pass: Cost) -> Cost {
        Cost { routed: self.limit.is_some(), ..one_pass }
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let Self { input, index, limit, out } = self;
        let limit = limit.map_or(u64::MAX, |limit| memory.counter(&limit));
        for (row, source) in (0..limit).zip(memory.indices(index)) {
            match (source < input.rows).then(|| memory.row(input, source).to_vec()) {
                Some(bytes) => memory.row_mut(out, row).copy_from_slice(&bytes),
                None => memory.row_mut(out, row).fill(0),
            }
        }
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let Self { input, index, limit, out } = *self;
        let sweep = sweep(&[out, input], DEPTH)?;
        let args = PermuteArgs {
            input,
            index: Mat { stride: 1, ..index },
            weights: Mat::default(),
            addend: Mat::default(),
            out,
            limit: limit.unwrap_or_default().address,
            sweep,
        };
        launches.push(table::pack, sweep.patches.into(), args)
    }
}

operands! {
    /// `out[r] = addend[r] + sum over j of weights[r, j] * input[index[r, j]]`. Absent weights are 1, and an index
    /// past the last row adds nothing.
    Unpack
    reads { input, index, }
    may_read { weights, addend, }
    writes { out, }
}

impl KernelOp for Unpack {
    fn name(&self) -> &'static str {
        "unpack"
    }

    fn validate(&self) -> Result<()> {
        let Self { input, index, weights, addend, out } = self;
        expect_like("addend", addend, out)?;
        expect_float("input", input)?;
        expect("index", index, DType::U32, out.rows, index.cols)?;
        expect_like("matrix of weights", weights, &Mat { dtype: DType::F32, ..*index })?;
        expect("output", out, input.dtype, out.rows, input.cols)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let Self { input, index, weights, addend, out } = self;
        let sources = memory.indices(index);
        let weights = weights.map(|weights| memory.read(&weights));
        for row in 0..out.rows {
            let mut sums = vec![0.0; out.cols as usize];
            for choice in (row * index.cols..(row + 1) * index.cols).map(|choice| choice as usize) {
                if sources[choice] < input.rows {
                    let weight = weights.as_ref().map_or(1.0, |weights| weights[choice]);
                    let values = memory.read(&input.slice_rows(sources[choice], 1));
                    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum = weight.mul_add(value, *sum));
                }
            }
            let added = addend.map_or(Vec::new(), |addend| memory.read(&addend.slice_rows(row, 1)));
            sums.iter_mut().zip(added).for_each(|(sum, value)| *sum = round(out.dtype, *sum) + value);
            memory.write(&out.slice_rows(row, 1), &sums);
        }
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let Self { input, index, out, .. } = *self;
        let weights = self.weights.unwrap_or_default();
        let addend = self.addend.unwrap_or_default();
        let sweep = sweep(&[out, input, addend], DEPTH)?;
        let args = PermuteArgs { input, index, weights, addend, out, limit: 0, sweep };
        launches.push(table::unpack, sweep.patches.into(), args)
    }
}
