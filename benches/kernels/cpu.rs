//! The kernels' CPU implementations, for a machine with no GPU.

use crate::support::float64::{HostMatrix, assert_close, gelu, gemm};
use criterion::Criterion;
use std::time::Duration;
use warpweave::program::kernels::HostMemory;
use warpweave::program::kernels::{Pointwise, Sum};
use warpweave::program::{DType, Epilogue, Function, Gemm, Kernel, Layout, Mat, Over};

pub fn time(criterion: &mut Criterion) {
    const SIDE: u64 = 512;
    let [a, b, out] = [0, 1, 2].map(|index| Mat::dense(index * 4 * SIDE * SIDE, DType::F32, SIDE, SIDE));
    let mut memory = HostMemory::new(3 * out.extent()).unwrap();
    for (seed, mat) in (0..).zip([a, b]) {
        memory.write(
            &mat,
            &(0..SIDE * SIDE).map(|index| gpu_kernels::random::normal(seed, 0, index)).collect::<Vec<_>>(),
        );
    }
    let bytes = memory.bytes(0, 2 * out.extent()).to_vec();
    let values = HostMatrix(a, &bytes).values();
    let first_row = out.slice_rows(0, 1);
    let rows = || values.chunks(SIDE as usize);
    let cases = [
        (
            "linear",
            Kernel::Gemm(Gemm::new(Layout::Forward, a, b, Epilogue::store(out))),
            gemm(Layout::Forward, HostMatrix(a, &bytes), HostMatrix(b, &bytes), &[0]),
        ),
        (
            "gelu",
            Kernel::Pointwise(Pointwise { input: a, epilogue: Epilogue::new(Function::Gelu, out, &[]) }),
            rows().take(1).flatten().map(|&x| gelu(x)).collect(),
        ),
        (
            "row sums",
            Kernel::Sum(Sum { input: a, over: Over::EachRow, out: first_row, accumulate: false }),
            rows().map(|row| row.iter().sum()).collect(),
        ),
    ];
    let mut group = criterion.benchmark_group("cpu, f32, 512 x 512");
    group.warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(1));
    for (name, kernel, expected) in cases {
        kernel.run_on_cpu(&mut memory).unwrap();
        assert_close(
            name,
            &memory.read(&first_row).into_iter().map(f64::from).collect::<Vec<_>>(),
            &expected,
            1e-5,
            1e-4,
        );
        group.bench_function(name, |bencher| bencher.iter(|| kernel.run_on_cpu(&mut memory).unwrap()));
    }
}
