//! One real kernel and one real collective, on whatever the ranks are.

use super::{Finding, State};
use crate::Result;
use crate::backend::Rank;
use crate::error::error;
use crate::launch::{Backend, Job};
use crate::program::{Axis, Builder, DType, Epilogue, Gemm, Layout, Mesh, Operation};
use crate::values::{decode, encode};
use std::time::Duration;

const SIDE: u64 = 256;

pub(super) const PASSED: &str = "a bf16 GEMM and an all-reduce of it are exact";

/// Small integers, so that every sum is exact in any order.
fn operand(seed: usize) -> Vec<f32> {
    (0..(SIDE * SIDE) as usize).map(|index| ((index * 7 + index / 61 + seed) % 5) as f32 - 2.0).collect()
}

fn gemm(x: &[f32], w: &[f32]) -> Vec<f32> {
    let xs = x.chunks(SIDE as usize);
    let ws = w.chunks(SIDE as usize);
    xs.flat_map(|x| ws.clone().map(move |w| x.iter().zip(w).map(|(x, w)| x * w).sum())).collect()
}

/// Multiplies a matrix that differs by rank, sums the results over the world, and compares every element.
pub(super) fn run(rank: &dyn Rank, world: usize) -> Result<()> {
    // Inputs repeat every five ranks.
    let me = rank.rank() % 5;
    let mut builder = Builder::new(Mesh::new(world, 1, 1), rank.rank(), 1);
    let [x, w] = [me, 0].map(|seed| {
        builder.initialised(DType::Bf16, SIDE, SIDE, move || encode(DType::Bf16, &operand(seed)))
    });
    let [own, sum] = [(); 2].map(|()| builder.temporary(DType::F32, SIDE, SIDE));
    let [own, sum] = [own, sum].map(|view| builder.keep(view));
    builder.kernel(Gemm::new(Layout::Forward, x, w, Epilogue::store(own)));
    builder.collective(Axis::World, Operation::AllReduce { input: own, out: sum });
    let program = builder.finish();
    let mut executor = rank.load(&program, &[])?;
    executor.run(1, &mut drop)?;

    let mut all = vec![0.0; (SIDE * SIDE) as usize];
    for seed in 0..world.min(5) {
        let ranks = (world - seed).div_ceil(5) as f32;
        all.iter_mut().zip(operand(seed)).for_each(|(sum, value)| *sum += ranks * value);
    }
    for (name, view, input) in [("the GEMM", own, operand(me)), ("the all-reduce", sum, all)] {
        let got = decode(DType::F32, &executor.read(view)?);
        let wanted = gemm(&input, &operand(0));
        if let Some(index) = got.iter().zip(&wanted).position(|(got, wanted)| got != wanted) {
            return Err(error!(Failed, "element {index} of {name} is {}, not {}", got[index], wanted[index]));
        }
    }
    rank.barrier()
}

/// The smoke test on two ranks that are threads.
pub fn on_threads(backend: Backend, timeout: Duration) -> Finding {
    let topic = if backend == Backend::Cpu { "threads" } else { "peer memory" };
    let place = if backend == Backend::Cpu { "the CPU" } else { "GPU 0" };
    match Job::new(backend, 2, timeout).run(|rank| run(rank, 2)) {
        Ok(_) => State::Ok.of(topic, format_args!("2 threads on {place}: {PASSED}")),
        Err(error) => State::Failed.of(topic, format_args!("2 threads on {place}: {error}")),
    }
}
