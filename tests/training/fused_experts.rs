//! Compares the experts' fused operations, bit for bit, with the all-to-all and the grouped GEMM run apart.

use crate::fused::{Comparison, with_two_ranks};
use crate::ranks::{IPC, PEER, job, on_ranks, turn};
use warpweave::backend::Rank;
use warpweave::launch::{Backend, Job};
use warpweave::program::*;
use warpweave::{Matrix, MatrixMut, Pass, Result, bf16};

everywhere!(any_routing_has_the_unfused_bits_in_both_layouts);

/// How many tokens each of three ranks routes to each expert. A rank has two experts.
type RoutedRows = [[u32; 6]; 3];

/// The second expert gets no token.
const UNEVEN: RoutedRows = [[129, 0, 5, 64, 1, 30], [0, 0, 63, 0, 2, 200], [7, 0, 0, 64, 0, 31]];
/// The second rank gets every token, and routes none.
const ALL_TO_ONE_RANK: RoutedRows = [[0, 0, 70, 1, 0, 0], [0; 6], [0, 0, 0, 300, 0, 0]];
const ALL_STAY: RoutedRows = [[1, 65, 0, 0, 0, 0], [0, 0, 64, 0, 0, 0], [0, 0, 0, 0, 3, 3]];
const MANY_TILES: RoutedRows = [[1500; 6]; 3];

/// Sends rows of width `cols` through a block of experts and back, both fused and apart.
fn dispatch_then_combine(comparison: &mut Comparison, table: RoutedRows, layout: Layout, cols: u64) {
    const HIDDEN: u64 = 328;
    let builder = &mut comparison.builder;
    let group = builder.group(Axis::Tp);
    let own = table[group.me];
    let own_counts = builder.initialised(DType::U32, 1, 6, move || bytemuck::cast_slice(&own).to_vec());
    let all_rows: u32 = table.as_flattened().iter().sum();
    let routes =
        ExpertRoutes::new(group, 6, all_rows.into(), |rows, cols| builder.temporary(DType::U32, rows, cols));
    builder.collective(Axis::Tp, routes.gather_counts(own_counts).operation);
    builder.kernel(routes.regroup);

    let padded = |expert: usize| table.iter().map(|counts| counts[expert]).sum::<u32>().next_multiple_of(64);
    let rows_in_use = u64::from(padded(2 * group.me) + padded(2 * group.me + 1));
    let x = comparison.random(own.iter().sum::<u32>().into(), cols);
    let [w_gate, w_up, w_down] =
        [[HIDDEN, cols], [HIDDEN, cols], [cols, HIDDEN]].map(|[n, k]| match layout {
            Layout::Forward => comparison.random(2 * n, k),
            _ => comparison.random(2 * k, n),
        });
    let [fused, apart] = [true, false].map(|fuses| {
        let [arrived, gate, hidden, results] =
            [cols, HIDDEN, HIDDEN, cols].map(|cols| comparison.temporary(routes.padded_rows(), cols));
        let y = comparison.temporary(x.mat.rows, cols);
        let gated =
            vec![(w_gate, Epilogue::store(gate)), (w_up, Epilogue::new(Function::SwiGlu, hidden, &[gate]))];
        let halves = [
            (Direction::ToExperts, x, Gemm::with_parts(layout, arrived, gated)),
            (Direction::ToTokens, y, Gemm::new(layout, hidden, w_down, Epilogue::store(results))),
        ];
        for (direction, routed, gemm) in halves {
            let arrivals = comparison.temporary(routes.arrivals(), cols);
            if !fuses {
                // Keeping the arrivals prevents fusion, because a fused op would not write them.
                comparison.builder.keep(arrivals);
            }
            for work in routes.fused(direction, routed, arrivals, gemm).apart() {
                match work {
                    Work::Kernel(kernel) => comparison.builder.kernel(kernel),
                    Work::Collective(collective) => {
                        comparison.builder.collective(Axis::Tp, collective.operation)
                    }
                    Work::Fused(_) => unreachable!(),
                }
            }
        }
        [arrived.rows(0, rows_in_use), gate.rows(0, rows_in_use), hidden.rows(0, rows_in_use), y]
    });
    comparison.fused_ops += 2;
    fused.into_iter().zip(apart).for_each(|(fused, apart)| comparison.compare(fused, apart));
}

fn any_routing(rank: &dyn Rank, batches: &[u64]) -> Result<()> {
    let mut comparison = Comparison::new(Mesh::new(3, 1, 1), rank);
    for layout in [Layout::Forward, Layout::InputGradient] {
        for (table, cols) in [(UNEVEN, 264), (ALL_TO_ONE_RANK, 72), (ALL_STAY, 8)] {
            dispatch_then_combine(&mut comparison, table, layout, cols);
        }
        // The dense operations take turns with them in one workspace.
        comparison.scatter_then_gather(Axis::Tp, &[129, 0, 300], layout, 200);
    }
    dispatch_then_combine(&mut comparison, MANY_TILES, Layout::Forward, 136);
    comparison.run(rank, batches)
}

fn any_routing_has_the_unfused_bits_in_both_layouts(backend: Backend) {
    on_ranks(backend, 3, |rank| any_routing(rank, if backend == PEER { &[1, 1, 20] } else { &[1, 1] }));
}

#[test]
#[ignore = "needs a GPU"]
fn one_kernel_has_the_unfused_bits_between_processes_from_their_first_launch() {
    on_ranks(IPC, 3, |rank| any_routing(rank, &[1, 1]));
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_that_need_nothing_of_each_other_cross_a_wrap_of_the_counters() {
    let _turn = turn(PEER);
    for initial_counter in [(1 << 31) - 2, u32::MAX - 1] {
        let body = |rank: &dyn Rank| {
            let mut comparison = Comparison::new(Mesh::new(3, 1, 1), rank);
            dispatch_then_combine(&mut comparison, ALL_STAY, Layout::Forward, 72);
            dispatch_then_combine(&mut comparison, ALL_TO_ONE_RANK, Layout::InputGradient, 72);
            comparison.run(rank, &[1, 1, 1000])
        };
        Job { initial_counter, ..job(PEER, 3) }.run(body).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_library_brings_each_row_back_through_its_own_expert() {
    let outcome = with_two_ranks(40, |rank| {
        let refusal = rank.fused_experts(3, 70, 8).unwrap_err();
        assert!(refusal.to_string().contains("divide among 2 ranks"), "{refusal}");
        let experts = rank.fused_experts(4, 70, 8)?;
        let rows = experts.expert_rows();
        let me = rank.rank();
        let stream = rank.stream();
        // A matrix of width 8, with one value in each row.
        let of_rows = |values: &[usize]| {
            Vec::from_iter(values.iter().flat_map(|&value| [bf16::from_f32(value as f32); 8]))
        };
        let inputs = Vec::from_iter((0..70).map(|row| 1 + (row + me) % 5));
        let x = stream.clone_htod(&of_rows(&inputs))?;
        let w = stream.clone_htod(&of_rows(&[[2 * me + 1; 8], [2 * me + 2; 8]].concat()))?;
        let mut arrived = stream.alloc_zeros::<bf16>(rows * 8)?;
        let mut h = stream.alloc_zeros::<bf16>(rows * 8)?;
        let mut y = stream.alloc_zeros::<bf16>(70 * 8)?;
        let w = Matrix::new(&w, 16, 8)?;
        let mut routing = experts.routing()?;

        for table in [[[3, 0, 66, 1], [20, 0, 10, 40]], [[0, 70, 0, 0], [69, 1, 0, 0]]] {
            let counts = stream.clone_htod(&table[me].map(|count| count as u32))?;
            rank.barrier()?;
            experts.route(Matrix::new(&counts, 1, 4)?, &mut routing)?;
            let weights = [(w, MatrixMut::new(&mut h, rows, 8)?.into())];
            let arrived = MatrixMut::new(&mut arrived, rows, 8)?;
            experts.dispatch_linear(Pass::Forward, &routing, Matrix::new(&x, 70, 8)?, arrived, weights)?;
            let mut combine = |rows| {
                let y = MatrixMut::new(&mut y, 70, 8)?;
                experts.linear_combine(Pass::Backward, &routing, Matrix::new(&h, rows, 8)?, w, y)
            };
            assert!(combine(rows - 1).unwrap_err().to_string().contains("`expert_rows` is"));
            combine(rows)?;
            rank.synchronize()?;
            // Each GEMM multiplies a row by 8 times its expert's number, counted from 1.
            let factors =
                (1..=4).zip(table[me]).flat_map(|(expert, count)| vec![64 * expert * expert; count]);
            let expected = Vec::from_iter(factors.zip(&inputs).map(|(factor, input)| factor * input));
            assert_eq!(stream.clone_dtoh(&y)?, of_rows(&expected));
            rank.barrier()?;
        }
        Ok(())
    });
    outcome.unwrap();
}
