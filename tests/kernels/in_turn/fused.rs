//! The fused kernels of three ranks, run one after another on one stream.

use super::{Allocations, RANKS, added, collective, pattern, rows_of_rank};
use std::time::Duration;
use warpweave::cuda::fused::{FusedWindows, Omit};
use warpweave::cuda::launcher::Launcher;
use warpweave::program::DType::{Bf16, U32};
use warpweave::program::{
    Axis, Direction, Epilogue, ExpertRoutes, Fused, Gemm, Layout, Mat, Mesh, Operation, View,
};

const N: u64 = 264;
const K: u64 = 72;

fn gemm(layout: Layout, a: &[f32], b: &[f32]) -> Vec<f32> {
    let at = |n: u64, k: u64| b[if layout == Layout::Forward { n * K + k } else { k * N + n } as usize];
    let row =
        |row: &[f32]| (0..N).map(|n| (0..).zip(row).map(|(k, a)| a * at(n, k)).sum()).collect::<Vec<f32>>();
    a.chunks(K as usize).flat_map(row).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum FusedOp {
    AllGather,
    AllGatherInPlace,
    ReduceScatter,
    Dispatch,
    Combine,
}

const DENSE: [FusedOp; 3] = [FusedOp::AllGather, FusedOp::AllGatherInPlace, FusedOp::ReduceScatter];
const OF_EXPERTS: [FusedOp; 2] = [FusedOp::Dispatch, FusedOp::Combine];

/// A rank's operation, its result, and the values that the result should have.
type Part = (Fused<Mat>, Mat, Vec<f32>);

/// Runs each rank's kernel three times, with its waits left out. The first round tells the other ranks where the rows
/// are, the second moves them, and the third finds all its operands in place.
fn three_rounds(gpu: &mut Allocations, op: FusedOp, parts: [Part; 3]) {
    let windows = fused_windows(gpu, op, &parts[0].0);
    let launcher = &gpu.device.launcher;
    for (windows, (fused, ..)) in windows.iter().zip(&parts).cycle().take(9) {
        fused.validate().unwrap();
        assert_eq!(gpu.run(launcher, &[windows.launch(launcher, fused, 0, 4, Omit::Waits).unwrap()]), None);
    }
    parts.iter().for_each(|(_, result, expected)| gpu.assert_holds(*result, expected));
}

fn dense_parts(gpu: &mut Allocations, op: FusedOp, layout: Layout, counts: [u64; 3]) -> [Part; 3] {
    let gathers = op != FusedOp::ReduceScatter;
    gpu.memories.clear();
    let rows: u64 = counts.iter().sum();
    let input = |rank| pattern(if gathers { 0 } else { rank }, rows * K);
    let gemms = RANKS.map(|rank| gemm(layout, &input(rank), &pattern(10 + rank, N * K)));
    RANKS.map(|rank| {
        let b = gpu.given(Bf16, if layout == Layout::Forward { K } else { N }, &pattern(10 + rank, N * K));
        let out = gpu.blank(Bf16, rows, N);
        let each = counts.into();
        let (a, operation, result, expected) = if gathers {
            let own = gpu.given(Bf16, K, &rows_of_rank(&input(rank), counts, K, rank));
            let all = gpu.blank(Bf16, rows, K);
            (all, Operation::AllGather { input: own, out: all, counts: each }, out, gemms[rank].clone())
        } else {
            let a = gpu.given(Bf16, K, &input(rank));
            let own = gpu.blank(Bf16, counts[rank], N);
            let sums = rows_of_rank(&added(gemms.clone()), counts, N, rank);
            (a, Operation::ReduceScatter { input: out, out: own, counts: each }, own, sums)
        };
        let gemm = Gemm::new(layout, a, b, Epilogue::store(out));
        (Fused::new(collective(rank, operation), gemm), result, expected)
    })
}

/// How many tokens each rank routes to each expert. A rank has two experts.
type RoutedRows = [[usize; 6]; 3];

fn expert_parts(gpu: &mut Allocations, op: FusedOp, layout: Layout, table: RoutedRows) -> [Part; 3] {
    gpu.memories.clear();
    let rows_for =
        |sender: usize, expert: usize| pattern(100 + 6 * sender + expert, table[sender][expert] as u64 * K);
    let weight = |expert| pattern(10 + expert, N * K);
    let expert_gemm = |expert, rows: &[f32]| gemm(layout, rows, &weight(expert));
    let view = |mat| View { buffer: 0, mat };
    let most_arrivals = table.as_flattened().iter().sum::<usize>() as u64;
    RANKS.map(|rank| {
        let group = Mesh::new(3, 1, 1).group(Axis::Tp, rank);
        let mut routes =
            ExpertRoutes::new(group, 6, most_arrivals, |rows, cols| view(gpu.blank(U32, rows, cols)));
        let counts = Vec::from_iter(table.as_flattened().iter().map(|&count| count as f32));
        routes.regroup.all_counts = view(gpu.given(U32, 6, &counts));
        gpu.device.run(&routes.regroup.map(|view, _| view.mat).into(), 4);

        // An expert's rows start with those of its own rank, go round the ring, and are padded to a multiple of 64.
        let grouped = |expert| {
            let mut rows = RANKS.map(|distance| rows_for((rank + distance) % 3, expert)).concat();
            rows.resize(rows.len().next_multiple_of(64 * K as usize), 0.0);
            rows
        };
        let held = [2 * rank, 2 * rank + 1];
        let weights =
            gpu.given(Bf16, if layout == Layout::Forward { K } else { N }, &held.map(weight).concat());
        let out = gpu.blank(Bf16, routes.padded_rows(), N);
        let (direction, routed, a, result, expected) = if op == FusedOp::Dispatch {
            let routed =
                gpu.given(Bf16, K, &Vec::from_iter((0..6).flat_map(|expert| rows_for(rank, expert))));
            let a = gpu.blank(Bf16, out.rows, K);
            let expected = held.map(|expert| expert_gemm(expert, &grouped(expert))).concat();
            (Direction::ToExperts, routed, a, out.slice_rows(0, expected.len() as u64 / N), expected)
        } else {
            let mut rows = held.map(grouped).concat();
            rows.resize((out.rows * K) as usize, f32::NAN);
            let expected =
                Vec::from_iter((0..6).flat_map(|expert| expert_gemm(expert, &rows_for(rank, expert))));
            let routed = gpu.blank(Bf16, expected.len() as u64 / N, N);
            (Direction::ToTokens, routed, gpu.given(Bf16, K, &rows), routed, expected)
        };
        let arrivals = gpu.blank(Bf16, routes.arrivals(), routed.cols);
        let gemm = Gemm::new(layout, view(a), view(weights), Epilogue::store(view(out)));
        let fused = routes.fused(direction, view(routed), view(arrivals), gemm);
        (fused.map(|view, _| view.mat), result, expected)
    })
}

fn fused_windows(gpu: &mut Allocations, op: FusedOp, fused: &Fused<Mat>) -> [FusedWindows; 3] {
    let plan = FusedWindows::plan(3, fused.workspace_size()).unwrap();
    let addresses = RANKS.map(|_| gpu.filled(plan.slot(3), 0));
    RANKS.map(|rank| {
        let mut windows = FusedWindows::new(&gpu.device.partition, plan, addresses.into(), rank).unwrap();
        // In one address space, any address serves as the start of a rank's memory.
        windows.memories =
            (![FusedOp::AllGather, FusedOp::ReduceScatter].contains(&op)).then(|| addresses.into());
        windows
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_whose_wait_has_run_out_tells_no_peer_that_its_rows_are_ready() {
    let mut gpu = Allocations::open();
    for op in DENSE.into_iter().chain(OF_EXPERTS) {
        for has_failed in [false, true] {
            let parts = if DENSE.contains(&op) {
                dense_parts(&mut gpu, op, Layout::Forward, [100; 3])
            } else {
                expert_parts(&mut gpu, op, Layout::Forward, [[50; 6]; 3])
            };
            let [(fused, ..), ..] = parts;
            let [windows, ..] = fused_windows(&mut gpu, op, &fused);
            let partition = &gpu.device.partition;
            let launcher =
                Launcher::new(&partition.gpu, &partition.streams[0], 4, Duration::from_secs(5)).unwrap();
            if has_failed {
                launcher.cancel().unwrap();
            }
            let expired =
                gpu.run(&launcher, &[windows.launch(&launcher, &fused, 0, 4, Omit::Waits).unwrap()]);
            assert_eq!(expired.is_some(), has_failed);
            for &peer in &windows.addresses[1..] {
                let flag = windows.plan.ready(0, 0);
                let round: u32 = bytemuck::pod_read_unaligned(&gpu.bytes(peer, flag + 4)[flag as usize..]);
                assert_eq!(round, u32::from(!has_failed));
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn fused_kernels_are_exact_on_uneven_rows() {
    let mut gpu = Allocations::open();
    for op in DENSE {
        for counts in [[129, 0, 300], [1, 63, 7], [257, 520, 300]] {
            for layout in [Layout::Forward, Layout::InputGradient] {
                for width in [128, 256] {
                    gpu.device.launcher.tuning.width = Some(width);
                    let parts = dense_parts(&mut gpu, op, layout, counts);
                    three_rounds(&mut gpu, op, parts);
                }
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_experts_kernels_are_exact_for_any_routing() {
    let mut gpu = Allocations::open();
    let uneven = [[129, 0, 5, 64, 1, 30], [0, 0, 63, 0, 2, 200], [7, 0, 0, 64, 0, 31]];
    let all_to_one_rank = [[0, 0, 70, 1, 0, 0], [0; 6], [0, 0, 0, 300, 0, 0]];
    for op in OF_EXPERTS {
        for table in [uneven, all_to_one_rank] {
            for layout in [Layout::Forward, Layout::InputGradient] {
                let parts = expert_parts(&mut gpu, op, layout, table);
                three_rounds(&mut gpu, op, parts);
            }
        }
    }
}
