//! Compares the fused operations, bit for bit, with the collective and the GEMM run one after the other.

use crate::ranks::{IPC, PEER, job, on_ranks, turn};
use clap::ValueEnum;
use std::time::Duration;
use warpweave::backend::Rank;
use warpweave::cudarc::driver::sys;
use warpweave::launch::{Backend, Job};
use warpweave::program::kernels::{Normal, SquaredError, SumRanks};
use warpweave::program::*;
use warpweave::tools::fused::{Benchmark, ExpertShape, FusedCase, FusedStep, SetUp};
use warpweave::{Communicator, ErrorKind, Matrix, MatrixMut, Pass, Result, bf16};

everywhere!(uneven_rows_have_the_unfused_bits_in_both_layouts);

/// A step that draws new data, runs fused ops and their unfused forms, and reports how far they are apart.
pub struct Comparison {
    pub builder: Builder,
    seed: u64,
    pub fused_ops: usize,
}

/// The matrices of the fused or the unfused form, with the all-gather and the GEMM that follow its reduce-scatter.
struct Operands {
    /// This rank's GEMM result, before the sum over the ranks.
    partial: View,
    /// This rank's rows of the sum.
    shard: View,
    gather: Operation<View>,
    gemm: Gemm<View>,
    results: [View; 3],
}

impl Comparison {
    pub fn new(mesh: Mesh, rank: &dyn Rank) -> Self {
        Self { builder: Builder::new(mesh, rank.rank(), 2), seed: 1000 * rank.rank() as u64, fused_ops: 0 }
    }

    pub fn temporary(&mut self, rows: u64, cols: u64) -> View {
        self.builder.temporary(DType::Bf16, rows, cols)
    }

    pub fn random(&mut self, rows: u64, cols: u64) -> View {
        let out = self.temporary(rows, cols);
        let step = self.builder.step();
        self.seed += 1;
        self.builder.kernel(Normal { out, step, draw: Draw::each_step(self.seed) });
        out
    }

    fn weight(&mut self, layout: Layout, n: u64, k: u64) -> View {
        if layout == Layout::Forward { self.random(n, k) } else { self.random(k, n) }
    }

    pub fn compare(&mut self, fused: View, unfused: View) {
        for (metric, target) in [(0, Some(unfused)), (1, None)] {
            let loss = self.builder.metric(metric);
            self.builder.kernel(SquaredError {
                input: fused,
                target,
                scale: 1.0,
                loss,
                accumulate: true,
                gradient: None,
            });
        }
    }

    /// A reduce-scatter, and then an all-gather of its result through the same workspace.
    pub fn scatter_then_gather(&mut self, axis: Axis, counts: &[u64], layout: Layout, cols: u64) {
        let me = self.builder.group(axis).me;
        let total = counts.iter().sum();
        let x = self.random(total, 72);
        let w = self.weight(layout, cols, 72);
        let weights = [(self.weight(layout, 328, cols), 328), (self.weight(layout, 24, cols), 24)];
        let [fused, unfused] = [(); 2].map(|()| {
            let partial = self.temporary(total, cols);
            let shard = self.temporary(counts[me], cols);
            let all = self.temporary(total, cols);
            let [(w1, gelu), (w2, plain)] = weights.map(|(w, n)| (w, self.temporary(total, n)));
            let parts = vec![(w1, Epilogue::new(Function::Gelu, gelu, &[])), (w2, Epilogue::store(plain))];
            let gather = Operation::AllGather { input: shard, out: all, counts: counts.into() };
            let gemm = Gemm::with_parts(layout, all, parts);
            Operands { partial, shard, gather, gemm, results: [all, gelu, plain] }
        });

        self.builder.kernel(Gemm::new(layout, x, w, Epilogue::store(fused.partial)));
        self.builder.collective(
            axis,
            Operation::ReduceScatter { input: fused.partial, out: fused.shard, counts: counts.into() },
        );
        self.builder.collective(axis, fused.gather);
        self.builder.kernel(fused.gemm);
        self.fused_ops += 2;

        // The sum is our own kernel's, since NCCL's rounds after every addition.
        let stack = self.temporary(counts.len() as u64 * counts[me], cols);
        let sends = (0..counts.len()).map(|peer| {
            Transfer::whole(peer, unfused.partial.rows(counts[..peer].iter().sum(), counts[peer]))
        });
        let receives = (0..counts.len())
            .map(|peer| Transfer::whole(peer, stack.rows(peer as u64 * counts[me], counts[me])));
        self.builder.kernel(Gemm::new(layout, x, w, Epilogue::store(unfused.partial)));
        self.builder
            .collective(axis, Operation::Exchange { sends: sends.collect(), receives: receives.collect() });
        self.builder.kernel(SumRanks { input: stack, out: unfused.shard });
        self.builder.collective(axis, unfused.gather);
        self.compare(fused.shard, unfused.shard);
        self.builder.kernel(unfused.gemm);
        fused
            .results
            .into_iter()
            .zip(unfused.results)
            .for_each(|(fused, unfused)| self.compare(fused, unfused));
    }

    /// Runs each batch of steps. Rank 1 is late for its set-up and for every batch.
    pub fn run(self, rank: &dyn Rank, batches: &[u64]) -> Result<()> {
        let be_late = |milliseconds| {
            std::thread::sleep(Duration::from_millis(if rank.rank() == 1 { milliseconds } else { 0 }))
        };
        let program = self.builder.finish().with_collective_policy(CollectivePolicy::Fused);
        assert_eq!(
            program.main().ops.iter().filter(|op| matches!(op.work, Work::Fused(_))).count(),
            self.fused_ops
        );
        be_late(200);
        let mut executor = rank.load(&program, &[])?;
        let mut metrics = Vec::new();
        for &steps in batches {
            be_late(50);
            executor.run(steps, &mut |step| metrics = step.metrics)?;
        }
        // The first metric adds up every step's squared differences, and the second shows that there was data.
        assert!(metrics[0] == 0.0 && metrics[1] > 0.0, "rank {}: {metrics:?}", rank.rank());
        Ok(())
    }
}

fn uneven_rows(rank: &dyn Rank, batches: &[u64]) -> Result<()> {
    let mut comparison = Comparison::new(Mesh::new(3, 1, 1), rank);
    // The widest rows cross in several slices, each of several pieces.
    let cases = [
        ([1; 3], 264),
        ([63; 3], 264),
        ([129, 0, 300], 264),
        ([4096; 3], 200),
        ([1; 3], 200),
        ([0, 7, 0], 200),
        ([257, 520, 300], 2312),
    ];
    for (index, (counts, cols)) in cases.iter().enumerate() {
        comparison.scatter_then_gather(
            Axis::Tp,
            counts,
            [Layout::Forward, Layout::InputGradient][index % 2],
            *cols,
        );
    }
    comparison.run(rank, batches)
}

fn uneven_rows_have_the_unfused_bits_in_both_layouts(backend: Backend) {
    on_ranks(backend, 3, |rank| uneven_rows(rank, if backend == PEER { &[1, 1, 20] } else { &[1, 1] }));
}

#[test]
#[ignore = "needs a GPU"]
fn one_kernel_has_the_unfused_bits_between_processes_from_their_first_launch() {
    on_ranks(IPC, 3, |rank| uneven_rows(rank, &[1, 1]));
}

#[test]
#[ignore = "needs a GPU"]
fn ten_thousand_rounds_in_overlapping_groups_cross_a_wrap_of_the_counters() {
    let _turn = turn(PEER);
    for initial_counter in [(1 << 31) - 2, u32::MAX - 1] {
        let body = |rank: &dyn Rank| {
            // Ranks 0 and 2 run a collective in the small group while rank 1 is late for the large one.
            let mut comparison = Comparison::new(Mesh::new(2, 1, 2), rank);
            comparison.scatter_then_gather(Axis::Dp, &[130, 5], Layout::Forward, 136);
            comparison.scatter_then_gather(Axis::World, &[9, 140, 3, 1], Layout::InputGradient, 136);
            comparison.run(rank, &[1, 1, 5000])
        };
        Job { initial_counter, ..job(PEER, 4) }.run(body).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn any_budget_of_sms_gives_the_unfused_bits() {
    let _turn = turn(PEER);
    for (set_up, budgets) in [(SetUp::Modelled, [78, 16]), (SetUp::Pcie, [78, 1]), (SetUp::Ranks, [16, 1])] {
        let with_budgets = |&step: &FusedStep| budgets.map(|budget| (budget, step));
        for (budget, step) in FusedStep::value_variants().iter().flat_map(with_budgets) {
            let experts = step.is_of_experts().then_some(ExpertShape { experts: 8, top_k: 2, skewed: true });
            let case =
                FusedCase { step, set_up, world: 4, rows: 1024, weights: 1, n: 2048, k: 1024, experts };
            let with_allclose = true;
            job(PEER, case.running())
                .run_on_gpus(|rank| Benchmark::new(rank, case, budget)?.check(with_allclose))
                .unwrap();
        }
    }
}

pub fn with_two_ranks(timeout_seconds: u64, body: impl Fn(&Communicator) -> Result<()> + Sync) -> Result<()> {
    let _turn = turn(PEER);
    Job { timeout: Duration::from_secs(timeout_seconds), ..job(PEER, 2) }
        .run_on_gpus(|rank| Communicator::run_on(rank, &body))
        .map(drop)
}

#[test]
#[ignore = "needs a GPU"]
fn each_replay_of_a_captured_call_sees_its_own_input() {
    let outcome = with_two_ranks(40, |rank| {
        let fused = rank.fused(8, 8)?;
        let stream = rank.stream();
        let me = rank.rank();
        // SAFETY: everything runs on one stream, and a capture must not wait for events from outside it.
        unsafe { stream.context().disable_event_tracking() };
        let filled = |length, value: f32| stream.clone_htod(&vec![bf16::from_f32(value); length]);
        let mut x = filled(64, 0.0)?;
        let w = filled(64, 1.0)?;
        let mut gathered = filled(128, 0.0)?;
        let mut h = filled(128, 0.0)?;
        let mut y = filled(64, 0.0)?;
        rank.barrier()?;
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let weight = Matrix::new(&w, 8, 8)?;
        let all = MatrixMut::new(&mut gathered, 16, 8)?;
        fused.all_gather_linear(
            Pass::Forward,
            &[8, 8],
            Matrix::new(&x, 8, 8)?,
            all,
            [(weight, MatrixMut::new(&mut h, 16, 8)?.into())],
        )?;
        fused.linear_reduce_scatter(
            Pass::Backward,
            &[8, 8],
            Matrix::new(&h, 16, 8)?,
            weight,
            MatrixMut::new(&mut y, 8, 8)?,
        )?;
        let graph = stream
            .end_capture(sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?
            .unwrap();
        graph.upload()?;
        rank.barrier()?;
        for round in 1..6 {
            std::thread::sleep(Duration::from_millis(30 * me as u64));
            stream.memcpy_htod(&[bf16::from_f32((round + 10 * me) as f32); 64], &mut x)?;
            graph.launch()?;
            rank.synchronize()?;
            assert_eq!(stream.clone_dtoh(&y)?, [bf16::from_f32((128 * (round + 10 * me)) as f32); 64]);
            assert_eq!(stream.clone_dtoh(&gathered)?[64 * (1 - me)].to_f32(), (round + 10 * (1 - me)) as f32);
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn disagreement_wrong_shapes_and_an_absent_rank_are_named() {
    let outcome = with_two_ranks(2, |rank| {
        let refusal = rank.fused(8, 8 + 8 * rank.rank()).unwrap_err();
        assert!(
            refusal.kind() == ErrorKind::Input && refusal.to_string().contains("rank 1 for [8, 16]"),
            "{refusal}"
        );
        let fused = rank.fused(8, 8)?;
        let zeros = || rank.stream().alloc_zeros::<bf16>(256);
        let x = zeros()?;
        let mut y = zeros()?;
        let mut call = |rows: &[usize], k| {
            let input = Matrix::new(&x, rows.iter().sum(), k)?;
            let w = Matrix::new(&x, 8, k)?;
            fused.linear_reduce_scatter(Pass::Forward, rows, input, w, MatrixMut::new(&mut y, rows[0], 8)?)
        };
        for (rows, k, cause) in [
            (&[9, 9][..], 8, "the workspace is for 8 x 8"),
            (&[8, 8], 4, "multiple of 8"),
            (&[8], 8, "1 row counts for 2"),
        ] {
            assert!(call(rows, k).unwrap_err().to_string().contains(cause), "{cause}");
        }
        if rank.rank() == 0 {
            call(&[8, 8], 8)?;
            return rank.synchronize();
        }
        std::thread::sleep(Duration::from_secs(1));
        Ok(())
    });
    let error = outcome.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Timeout && error.to_string() == "rank 0: waited 2s for rank 1",
        "{error}"
    );
}
