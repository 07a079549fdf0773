//! Collectives on every transport, and what happens when a rank is late or gone.

use crate::ranks::{IPC, PEER, job, on_ranks, turn};
use std::time::Duration;
use warpweave::backend::Rank;
use warpweave::cuda::CudaRank;
use warpweave::cuda::action::{Action, PrepareOptions};
use warpweave::cuda::memory::DeviceMemory;
use warpweave::launch::{Backend, Job};
use warpweave::program::kernels::{Normal, Sgd};
use warpweave::program::{
    Axis, Builder, Collective, DType, Draw, Epilogue, Gemm, Layout, Mat, Mesh, Operation, Transfer, View,
    Work,
};
use warpweave::values::{decode, encode};
use warpweave::{ErrorKind, Result};

everywhere!(every_collective_is_exact_at_ragged_sizes);

const THREE: Mesh = Mesh::new(3, 1, 1);

/// Small whole numbers that differ by rank and place.
fn pattern(rank: usize, count: u64) -> Vec<f32> {
    (0..count).map(|index| ((index * 7 + index / 251 + rank as u64 * 13) % 31) as f32 - 15.0).collect()
}

/// A program being built, and the values that some of its matrices must have after it has run.
struct CheckedProgram {
    builder: Builder,
    expected: Vec<(View, Vec<f32>)>,
}

impl CheckedProgram {
    fn new(mesh: Mesh, rank: &dyn Rank) -> Self {
        Self { builder: Builder::new(mesh, rank.rank(), 1), expected: Vec::new() }
    }

    fn input(&mut self, dtype: DType, cols: u64, values: Vec<f32>) -> View {
        self.builder.initialised(dtype, values.len() as u64 / cols, cols, move || encode(dtype, &values))
    }

    fn output(&mut self, dtype: DType, cols: u64, expected: Vec<f32>) -> View {
        let view = self.builder.temporary(dtype, expected.len() as u64 / cols, cols);
        self.expected.push((view, expected));
        self.builder.keep(view)
    }

    fn check(self, rank: &dyn Rank, steps: u64) -> Result<()> {
        let program = self.builder.finish();
        let mut executor = rank.load(&program, &[])?;
        executor.run(steps, &mut drop)?;
        for (view, expected) in self.expected {
            let actual = decode(view.mat.dtype, &executor.read(view)?);
            let wrong = actual.iter().zip(&expected).position(|(actual, expected)| actual != expected);
            assert_eq!(wrong, None, "rank {}, {view:?}", rank.rank());
        }
        Ok(())
    }
}

fn every_collective(rank: &dyn Rank, backend: Backend) -> Result<()> {
    // NCCL cannot pick rows by an index.
    let picks_rows = !backend.over_nccl();
    let mut case = CheckedProgram::new(THREE, rank);
    let me = rank.rank();
    let shapes = [
        (DType::F32, 1, [1, 1, 1]),
        (DType::Bf16, 165, [3, 0, 4]),
        (DType::F16, 8, [5, 5, 5]),
        (DType::F32, 1024, [700, 1, 900]),
    ];
    for (dtype, cols, counts) in shapes {
        let total = counts.iter().sum::<u64>() * cols;
        let first = counts[..me].iter().sum::<u64>() * cols;
        let patterns = [0, 1, 2].map(|rank| pattern(rank, total));
        let sums: Vec<f32> =
            (0..total as usize).map(|index| patterns.iter().map(|values| values[index]).sum()).collect();
        let own = sums[first as usize..][..(counts[me] * cols) as usize].to_vec();
        let input = case.input(dtype, cols, pattern(me, total));
        let reduced = case.output(dtype, cols, sums.clone());
        let scattered = case.output(dtype, cols, own);
        let gathered = case.output(dtype, cols, sums);
        case.builder.collective(Axis::Tp, Operation::AllReduce { input, out: reduced });
        case.builder
            .collective(Axis::Tp, Operation::ReduceScatter { input, out: scattered, counts: counts.into() });
        case.builder.collective(
            Axis::Tp,
            Operation::AllGather { input: scattered, out: gathered, counts: counts.into() },
        );
    }

    // An all-to-all in which rank 1 has nothing to send or receive, and then an all-reduce.
    let rows = |from: usize, to: usize| [[2, 0, 5], [0, 0, 0], [1, 0, 3]][from][to] * 33;
    let mut sends = Vec::new();
    let mut receives = Vec::new();
    for peer in 0..3 {
        sends
            .push(Transfer::whole(peer, case.input(DType::Bf16, 33, pattern(3 * me + peer, rows(me, peer)))));
        receives.push(Transfer::whole(
            peer,
            case.output(DType::Bf16, 33, pattern(3 * peer + me, rows(peer, me))),
        ));
    }
    case.builder.collective(Axis::Tp, Operation::Exchange { sends, receives });
    // Rounding at each addition, as NCCL does, could give 256.
    let terms = if picks_rows { [256.0, 1.0, 1.0] } else { [254.0, 2.0, 2.0] };
    let input = case.input(DType::Bf16, 1, vec![terms[me]]);
    let out = case.output(DType::Bf16, 1, vec![258.0]);
    case.builder.collective(Axis::Tp, Operation::AllReduce { input, out });

    // Round a ring: rows 2, 0 and 1 of the sender become rows 1, 0 and 2 of the receiver.
    for cols in [5, 4096].into_iter().filter(|_| picks_rows) {
        let next = (me + 1) % 3;
        let previous = (me + 2) % 3;
        let theirs = pattern(previous, 3 * cols);
        let arrived = [0, 2, 1].map(|row| &theirs[row * cols as usize..][..cols as usize]).concat();
        let [picked, placed] =
            [[2., 0., 1.], [1., 0., 2.]].map(|index| Some(case.input(DType::U32, 1, index.into())));
        let sends = vec![Transfer {
            extent: None,
            member: next,
            data: case.input(DType::F32, cols, pattern(me, 3 * cols)),
            rows: picked,
        }];
        let receives = vec![Transfer {
            member: previous,
            data: case.output(DType::F32, cols, arrived),
            rows: placed,
            extent: None,
        }];
        case.builder.collective(Axis::Tp, Operation::Exchange { sends, receives });
    }
    case.check(rank, 2)
}

fn every_collective_is_exact_at_ragged_sizes(backend: Backend) {
    on_ranks(backend, 3, |rank| every_collective(rank, backend));
}

#[test]
#[ignore = "needs a GPU"]
fn every_collective_is_exact_through_cuda_ipc() {
    on_ranks(IPC, 3, |rank| every_collective(rank, IPC));
}

/// Keeps both streams busy: each step all-reduces fresh random matrices in several groups, with a GEMM beside each
/// all-reduce. The host computes the last step's sums to check them.
fn busy_streams(rank: &dyn Rank, steps: u64) -> Result<()> {
    let mesh = Mesh::new(4, 1, 2);
    let me = rank.rank();
    let mut case = CheckedProgram::new(mesh, rank);
    let identity = case.input(DType::F32, 64, (0..64 * 64).map(|index| f32::from(index % 65 == 0)).collect());
    for (index, axis) in (0..4).zip([Axis::Tp, Axis::Dp, Axis::World, Axis::Tp]) {
        let group = mesh.group(axis, me);
        let draw = |rank: usize| Draw { seed: rank as u64, per_step: 4, index, first: 0 };
        let value =
            |rank: usize, at| gpu_kernels::random::normal(draw(rank).seed, draw(rank).at(steps - 1), at);
        let sums = (0..256 * 64)
            .map(|at| (0..group.size).fold(0.0, |sum, member| sum + value(group.rank(member), at)));
        let input = case.builder.temporary(DType::F32, 256, 64);
        let out = case.output(DType::F32, 64, sums.collect());
        case.builder.kernel(Normal { out: input, step: case.builder.step(), draw: draw(me) });
        case.builder.collective(axis, Operation::AllReduce { input, out });
        let gemm = case.builder.like(input);
        case.builder.kernel(Gemm::new(Layout::Forward, input, identity, Epilogue::store(gemm)));
    }
    case.check(rank, steps)
}

#[test]
fn eight_ranks_sum_in_rank_order_on_the_cpu() {
    on_ranks(Backend::Cpu, 8, |rank| busy_streams(rank, 3));
}

#[test]
#[ignore = "needs a GPU"]
fn eight_ranks_with_both_streams_busy_finish_1000_steps_across_a_wrap_of_the_counters() {
    let _turn = turn(PEER);
    for initial_counter in [0, (1 << 31) - 2, u32::MAX - 1] {
        Job { initial_counter, ..job(PEER, 8) }.run(|rank| busy_streams(rank, 1000)).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_streams_first_launch_is_not_held_behind_a_rank_that_waits_for_it() {
    let _turn = turn(PEER);
    let body = |rank: &CudaRank| {
        let group = Mesh::new(8, 1, 1).group(Axis::World, rank.rank());
        let stream = &rank.partition.streams[1];
        let memory =
            rank.keep_alive(DeviceMemory::filled(&rank.partition.gpu, rank.stream(), 32, 1f32.to_bits())?);
        let [one, other] = [0, 16].map(|offset| Mat::dense(memory.address + offset, DType::F32, 1, 1));
        rank.transport(group)?;
        let mut actions = Vec::new();
        for (input, out) in [(one, other), (other, one)] {
            let collective = Collective { group, operation: Operation::AllReduce { input, out } };
            actions.push(rank.prepare(&Work::Collective(collective), PrepareOptions::default())?);
        }
        rank.barrier()?;
        // SAFETY: the rank keeps the memory until its work has ended.
        unsafe { rank.enqueue("the sums", &Action::from_iter(actions).without_pdl(), stream)? };
        rank.poll("the sums", || stream.is_idle())?;
        rank.check_waits(group)?;
        assert_eq!(decode(DType::F32, &memory.read(stream, one.address, 4)?), [64.0]);
        Ok(())
    };
    for _ in 0..40 {
        Job { timeout: Duration::from_secs(5), ..job(PEER, 8) }.run_on_gpus(body).unwrap();
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Absence {
    Silent,
    WithError,
}

/// Rank 1 never runs its step.
fn absent_rank(backend: Backend, timeout: Duration, absence: Absence) -> warpweave::Error {
    let _turn = turn(backend);
    let body = |rank: &dyn Rank| {
        let mut case = CheckedProgram::new(THREE, rank);
        let weight = case.input(DType::F32, 1, vec![5.0]);
        let learning_rate = case.input(DType::F32, 1, vec![1.0]);
        let sum = case.builder.like(weight);
        case.builder.collective(Axis::Tp, Operation::AllReduce { input: weight, out: sum });
        case.builder.kernel(Sgd { master: weight, gradient: sum, rounded: None, learning_rate, scale: 1.0 });
        let program = case.builder.finish();
        let mut executor = rank.load(&program, &[])?;
        if rank.rank() == 1 {
            std::thread::sleep(Duration::from_millis(100));
            return if absence == Absence::WithError { executor.write(weight, &[]) } else { Ok(()) };
        }
        let result = executor.run(10, &mut drop);
        assert_eq!(decode(DType::F32, &executor.read(weight)?), [5.0], "the update is skipped");
        result
    };
    Job { timeout, ..job(backend, 3) }.run(body).unwrap_err()
}

fn a_missing_rank_is_named_and_a_failed_one_stops_the_rest(backend: Backend) {
    let error = absent_rank(backend, Duration::from_secs(2), Absence::Silent);
    let message = error.to_string();
    assert!(
        error.kind() == ErrorKind::Timeout
            && message.contains("AllReduce in tp0")
            && message.contains("for rank 1"),
        "{error}"
    );
    // Were the others not cancelled, this would take an hour.
    let error = absent_rank(backend, Duration::from_secs(3600), Absence::WithError);
    assert!(error.to_string().starts_with("rank 1: 0 bytes do not fill"), "{error}");
}

#[test]
fn failures_on_the_cpu() {
    a_missing_rank_is_named_and_a_failed_one_stops_the_rest(Backend::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn failures_over_peer_memory() {
    a_missing_rank_is_named_and_a_failed_one_stops_the_rest(PEER);
}
