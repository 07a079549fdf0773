//! Attention over packed documents, and its backward.

use crate::attention_float64::Head;
use crate::float64::relative_error;
use crate::rig::{FLOATS, Placing, Rig};
use warpweave::cuda::launcher::Tuning;
use warpweave::program::kernels::{Attention, AttentionBackward, AttentionTiles, Packing, Rope, Rotation};
use warpweave::program::{DType, Kernel, Mat, View};

on_both!(
    packed_documents_match_float64,
    any_width_group_and_alignment_matches_float64,
    tokens_in_no_document_get_zeros_whatever_they_hold,
    scores_far_below_zero_still_average_their_values,
    query_heads_use_their_own_kv_head,
    a_document_keeps_its_bits_wherever_it_lies,
    positions_and_bounds_describe_the_same_documents,
    gradients_of_any_size_and_outliers_keep_their_accuracy,
    nan_reaches_the_gradients_of_its_own_document_alone,
    the_backward_repeats_to_the_bit,
    angles_turn_the_gradients_back_as_rope_does,
    bounds_that_overlap_or_overshoot_stay_inside_the_matrices,
);

#[derive(Clone, Copy, Debug)]
struct Shape {
    dtype: DType,
    heads: u64,
    kv_heads: u64,
    width: u64,
}

const SHAPE: Shape = Shape { dtype: DType::Bf16, heads: 4, kv_heads: 2, width: 64 };
const NAMES: [&str; 4] = ["out", "dq", "dk", "dv"];

/// Runs `case` on each main loop, at the two widths that have kernels of their own.
fn for_each_kernel(rig: &mut Rig, mut case: impl FnMut(&mut Rig, Shape)) {
    for (dtype, force_mma) in [(DType::Bf16, false), (DType::Bf16, true), (DType::F32, true)] {
        for width in [64, 128].into_iter().filter(|_| rig.device.is_some() || force_mma).collect::<Vec<_>>() {
            rig.clear();
            rig.tune(Tuning { force_mma, ..Tuning::default() });
            case(rig, Shape { dtype, width, ..SHAPE });
        }
    }
}

/// A forward and a backward pass. Q, K and V are columns of one matrix, as a model has them.
struct Problem {
    shape: Shape,
    bounds: Vec<u64>,
    forward: Attention<View>,
    backward: AttentionBackward<View>,
}

impl Problem {
    /// Random inputs, and outputs of NaN.
    fn new(rig: &mut Rig, shape: Shape, tokens: u64, bounds: &[u64]) -> Self {
        let Shape { dtype, heads, kv_heads, width } = shape;
        let [q_cols, kv_cols] = [heads * width, kv_heads * width];
        let split =
            |all: View| [all.cols(0, q_cols), all.cols(q_cols, kv_cols), all.cols(q_cols + kv_cols, kv_cols)];
        let [q, k, v] = split(rig.reals(dtype, [tokens, q_cols + 2 * kv_cols], 2.0));
        let forward = Attention {
            q,
            k,
            v,
            tiles: list_tiles(rig, Packing::Bounds, tokens, bounds),
            out: rig.blank(dtype, [tokens, q_cols]),
            log_sums: rig.dense(DType::F32, [heads, tokens], f32::NAN),
            width,
            scale: (width as f32).powf(-0.5),
            sequence_length: tokens,
        };
        let d_out = rig.reals(dtype, [tokens, q_cols], 1.0);
        let gradients = split(rig.blank(dtype, [tokens, q_cols + 2 * kv_cols]));
        let scratch = rig.dense(DType::F32, [1, AttentionBackward::scratch_length(&q.mat, width)], 1.0);
        Self {
            shape,
            bounds: bounds.to_vec(),
            backward: forward.backward(d_out, gradients, scratch),
            forward,
        }
    }

    /// Documents of these lengths that fill the matrices.
    fn of_lengths(rig: &mut Rig, shape: Shape, lengths: &[u64]) -> Self {
        let bounds: Vec<u64> = (0..=lengths.len()).map(|count| lengths[..count].iter().sum()).collect();
        Self::new(rig, shape, lengths.iter().sum(), &bounds)
    }

    fn inputs(&self) -> [View; 4] {
        [self.forward.q, self.forward.k, self.forward.v, self.backward.d_out]
    }

    fn outputs(&self) -> [View; 4] {
        [self.forward.out, self.backward.dq, self.backward.dk, self.backward.dv]
    }

    /// Runs both passes, and returns the results that [`NAMES`] lists.
    fn run(&self, rig: &mut Rig) -> [Vec<f64>; 4] {
        rig.run(self.forward.into());
        rig.run(self.backward.into());
        self.outputs().map(|view| rig.read(view))
    }

    fn float64(&self, rig: &Rig) -> [Vec<f64>; 4] {
        let Shape { heads, kv_heads, width, .. } = self.shape;
        let mut results = self.outputs().map(|view| vec![0.0; (view.mat.rows * view.mat.cols) as usize]);
        for (&[start, end], head) in
            self.bounds.array_windows().flat_map(|ends| (0..heads).map(move |head| (ends, head)))
        {
            let kv_head = head / (heads / kv_heads);
            let part =
                |view: View, head: u64| rig.read(view.rows(start, end - start).cols(head * width, width));
            let [q, k, v, d_out] = self.inputs();
            let [q, k, v, d_out] = [part(q, head), part(k, kv_head), part(v, kv_head), part(d_out, head)];
            let one = Head {
                q: &q,
                k: &k,
                v: &v,
                d_out: &d_out,
                width: width as usize,
                scale: self.forward.scale.into(),
            };
            for (which, terms) in one.attend(0..(end - start) as usize).into_iter().enumerate() {
                let (head, heads) = if which < 2 { (head, heads) } else { (kv_head, kv_heads) };
                for (index, term) in (0..).zip(terms) {
                    results[which]
                        [(((start + index / width) * heads + head) * width + index % width) as usize] += term;
                }
            }
        }
        results
    }

    /// Runs both passes, and compares each document's results with float64.
    #[track_caller]
    fn check(&self, rig: &mut Rig) {
        let results = self.run(rig);
        let tolerance = if self.shape.dtype == DType::F32 { 2e-6 } else { 6e-3 };
        for (((name, view), actual), expected) in
            NAMES.iter().zip(self.outputs()).zip(results).zip(self.float64(rig))
        {
            // With one key the gradients of q and k are exactly 0, so they get an absolute bound.
            for &[start, end] in self.bounds.array_windows() {
                let rows = (start * view.mat.cols) as usize..(end * view.mat.cols) as usize;
                let what = format!("{name} of tokens {start}..{end}, {:?} {}", self.shape, rig.context());
                if expected[rows.clone()].iter().all(|&value| value == 0.0) {
                    assert!(actual[rows].iter().all(|value| value.abs() < 1e-5), "{what} is not 0");
                } else {
                    let error = relative_error(&actual[rows.clone()], &expected[rows]);
                    assert!(error < tolerance, "{what}: the error is {error:e}");
                }
            }
        }
    }
}

fn list_tiles(rig: &mut Rig, packing: Packing, tokens: u64, numbers: &[u64]) -> View {
    let documents = rig.dense(DType::U32, [numbers.len() as u64, 1], 0.0);
    rig.set(documents, &numbers.iter().map(|&number| number as f32).collect::<Vec<_>>());
    let tiles = rig.dense(DType::U32, AttentionTiles::shape(tokens), 7.0);
    rig.run(AttentionTiles { documents, tiles, packing }.into());
    tiles
}

/// Replaces each element of a view with a function of its row, its column and its value.
fn change(rig: &mut Rig, view: View, new: impl Fn(u64, u64, f32) -> f32) {
    let cols = view.mat.cols;
    let values: Vec<f32> =
        (0..).zip(rig.read(view)).map(|(at, old)| new(at / cols, at % cols, old as f32)).collect();
    rig.set(view, &values);
}

fn packed_documents_match_float64(rig: &mut Rig) {
    for_each_kernel(rig, |rig, shape| {
        Problem::of_lengths(rig, shape, &[0, 1, 130, 0]).check(rig);
        // With three multiprocessors each block takes many tiles, so a tile starts at every stage of its ring buffers.
        rig.budget = 3;
        let long = if rig.device.is_some() { 1100 } else { 300 };
        Problem::of_lengths(rig, shape, &[128, 3, 64, long, 65, 256, 17, 193, 127]).check(rig);
        rig.budget = u32::MAX;
    });
    if rig.device.as_ref().is_some_and(|device| device.partition.gpu.is_hopper()) {
        let all = gpu_kernels::table::ALL.iter().map(|kernel| kernel.name);
        let unused: Vec<_> =
            all.filter(|name| name.starts_with("attention") && !rig.launched.contains(name)).collect();
        assert!(unused.is_empty(), "{unused:?} did not run");
    }
}

fn any_width_group_and_alignment_matches_float64(rig: &mut Rig) {
    for (heads, kv_heads, width) in [(1, 1, 5), (9, 3, 64), (7, 1, 24), (3, 3, 80), (5, 1, 128), (2, 2, 127)]
    {
        for (dtype, placing) in
            FLOATS.into_iter().flat_map(|dtype| [(dtype, Placing::Padded), (dtype, Placing::Unaligned)])
        {
            rig.clear();
            rig.placing = placing;
            Problem::of_lengths(rig, Shape { dtype, heads, kv_heads, width }, &[37, 150]).check(rig);
        }
    }
}

fn tokens_in_no_document_get_zeros_whatever_they_hold(rig: &mut Rig) {
    for_each_kernel(rig, |rig, shape| {
        for (tokens, bounds) in [(16, &[0, 5, 11][..]), (400, &[70, 75, 210]), (3, &[0])] {
            let problem = Problem::new(rig, shape, tokens, bounds);
            let is_spare = |token: u64| token < bounds[0] || token >= bounds[bounds.len() - 1];
            for view in problem.inputs() {
                change(rig, view, |token, _, value| if is_spare(token) { f32::NAN } else { value });
            }
            problem.check(rig);
            for (token, view) in (0..tokens)
                .filter(|&token| is_spare(token))
                .flat_map(|token| problem.outputs().map(|view| (token, view)))
            {
                assert!(
                    rig.read(view.rows(token, 1)).iter().all(|&value| value == 0.0),
                    "token {token}, {}",
                    rig.context()
                );
            }
            assert!(rig.read(problem.forward.log_sums).iter().all(|value| value.is_finite()));
        }
    });
}

fn scores_far_below_zero_still_average_their_values(rig: &mut Rig) {
    for_each_kernel(rig, |rig, shape| {
        let mut problem = Problem::of_lengths(rig, shape, &[4]);
        problem.forward.scale = 1.0;
        let Attention { q, k, v, out, .. } = problem.forward;
        // The first three keys score -300,000, and the last, which the third query must not see, scores 0.
        let first = |col: u64, value: f32| if col.is_multiple_of(shape.width) { value } else { 0.0 };
        change(rig, q, |_, col, _| first(col, 500.0));
        change(rig, k, |token, col, _| first(col, if token < 3 { -600.0 } else { 0.0 }));
        change(rig, v, |token, _, _| [1.0, 2.0, 6.0, 50.0][token as usize]);
        rig.run(problem.forward.into());
        let third = rig.read(out.rows(2, 1));
        assert!(third.iter().all(|value| (value - 3.0).abs() < 1e-6), "{} {}", third[0], rig.context());
    });
}

fn query_heads_use_their_own_kv_head(rig: &mut Rig) {
    for_each_kernel(rig, |rig, shape| {
        let problem = Problem::of_lengths(rig, Shape { heads: 6, ..shape }, &[1]);
        change(rig, problem.forward.v, |_, col, _| if col < shape.width { 10.0 } else { 20.0 });
        let [out, ..] = problem.run(rig);
        let heads: Vec<f64> = out.into_iter().step_by(shape.width as usize).map(f64::round).collect();
        assert_eq!(heads, [10.0, 10.0, 10.0, 20.0, 20.0, 20.0]);
    });
}

fn a_document_keeps_its_bits_wherever_it_lies(rig: &mut Rig) {
    for_each_kernel(rig, |rig, shape| {
        for [before, length] in [[7, 9], [201, 270]] {
            let packed = Problem::of_lengths(rig, shape, &[before, length, 30]);
            let alone = Problem::of_lengths(rig, shape, &[length]);
            for (from, to) in packed.inputs().into_iter().zip(alone.inputs()) {
                let values: Vec<f32> =
                    rig.read(from.rows(before, length)).into_iter().map(|value| value as f32).collect();
                rig.set(to, &values);
                change(rig, from, |token, _, value| if token == 3 { 1000.0 * value } else { value });
            }
            let expected = alone.run(rig);
            packed.run(rig);
            let actual = packed.outputs().map(|view| rig.read(view.rows(before, length)));
            assert!(actual == expected, "{}", rig.context());
        }
    });
}

fn positions_and_bounds_describe_the_same_documents(rig: &mut Rig) {
    let lengths = [[1, 1, 300, 128, 129, 1, 2000].as_slice(), &[1; 1500], &[140_000]].concat();
    let bounds: Vec<u64> = (0..=lengths.len()).map(|count| lengths[..count].iter().sum()).collect();
    let positions: Vec<u64> = lengths.iter().flat_map(|&length| 0..length).collect();
    let tokens = positions.len() as u64;
    let tiles_of = |(start, length): (&u64, &u64)| {
        (1..=length.div_ceil(128)).map(|work| [*start, *length, work]).collect::<Vec<_>>()
    };
    let expected: Vec<[u64; 3]> = bounds.iter().zip(&lengths).flat_map(tiles_of).collect();
    for (packing, numbers) in [(Packing::Positions, &positions), (Packing::Bounds, &bounds)] {
        let list = list_tiles(rig, packing, tokens, numbers);
        assert_eq!(rig.read(list.rows(0, 1))[..3], [expected.len() as f64, 0.0, tokens as f64]);
        let rows = rig.read(list.rows(1, expected.len() as u64));
        let mut tiles: Vec<[u64; 3]> =
            rows.chunks(4).map(|row| [0, 1, 2].map(|col| row[col] as u64)).collect();
        assert!(
            tiles.is_sorted_by_key(|tile| std::cmp::Reverse(tile[2].min(1024))),
            "the longest come first"
        );
        tiles.sort_unstable();
        assert!(tiles == expected, "{packing:?}");
    }

    let documents = rig.dense(DType::U32, [2, 0], 0.0);
    let tiles = rig.dense(DType::U32, AttentionTiles::shape(258), 0.0);
    rig.run(AttentionTiles { documents, tiles, packing: Packing::Even }.into());
    let mut rows =
        Vec::from_iter(rig.read(tiles.rows(0, 5)).chunks(4).map(|row| [0, 1, 2].map(|col| row[col] as u64)));
    rows[1..].sort_unstable();
    assert_eq!(rows, [[4, 0, 258], [0, 129, 1], [0, 129, 2], [129, 129, 1], [129, 129, 2]]);
}

fn gradients_of_any_size_and_outliers_keep_their_accuracy(rig: &mut Rig) {
    for_each_kernel(rig, |rig, shape| {
        // Each document has its own size of gradient, and the last has none.
        let problem = Problem::of_lengths(rig, shape, &[140; 4]);
        change(rig, problem.backward.d_out, |token, _, value| {
            value * [1e-12, 1.0, 1e9, 0.0][token as usize / 140]
        });
        change(rig, problem.forward.k, |_, col, value| if col == 5 { 8.0 * value } else { value });
        change(
            rig,
            problem.forward.v,
            |token, _, value| if token % 140 == 131 { 100.0 * value } else { value },
        );
        problem.check(rig);
    });
}

fn nan_reaches_the_gradients_of_its_own_document_alone(rig: &mut Rig) {
    for_each_kernel(rig, |rig, shape| {
        for input in 0..4 {
            let problem = Problem::of_lengths(rig, shape, &[20, 20, 20]);
            change(
                rig,
                problem.inputs()[input],
                |token, _, value| if token == 25 { f32::NAN } else { value },
            );
            problem.run(rig);
            assert!(
                rig.read(problem.backward.dq.rows(25, 1)).iter().all(|value| value.is_nan()),
                "{}",
                rig.context()
            );
            for view in problem.outputs().into_iter().flat_map(|view| [view.rows(0, 20), view.rows(40, 20)]) {
                assert!(rig.read(view).iter().all(|value| value.is_finite()), "{}", rig.context());
            }
        }
    });
}

fn the_backward_repeats_to_the_bit(rig: &mut Rig) {
    for_each_kernel(rig, |rig, shape| {
        let problem = Problem::of_lengths(rig, Shape { heads: 8, ..shape }, &[1000]);
        let first = problem.run(rig);
        let AttentionBackward { dq, scratch, .. } = problem.backward;
        change(rig, scratch, |_, _, _| 1.0);
        rig.run_repeatedly(problem.backward.into(), 200, &[dq]);
        assert!(problem.outputs().map(|view| rig.read(view)) == first, "{}", rig.context());
    });
}

fn bounds_that_overlap_or_overshoot_stay_inside_the_matrices(rig: &mut Rig) {
    for_each_kernel(rig, |rig, shape| {
        // The rig fails if anything outside the outputs changes.
        let problem = Problem::new(rig, shape, 5, &[0, 5, 0, 5, 0, 4, 1, 3, 0, 5, 0, 900, 2, 4_000_000]);
        problem.run(rig);
        assert_eq!(rig.read(problem.forward.tiles)[0], 5.0);
    });
}

#[test]
fn wrong_shapes_and_settings_are_refused_by_name() {
    let rig = &mut Rig::cpu();
    let Problem { forward, .. } = Problem::of_lengths(rig, Shape { heads: 6, ..SHAPE }, &[8]);
    let refusal = |kernel: Attention<View>| {
        Kernel::from(kernel).map(|view, _| view.mat).validate().unwrap_err().to_string()
    };
    let four_heads = View { mat: Mat { cols: 256, ..forward.k.mat }, ..forward.k };
    for (kernel, cause) in [
        (Attention { width: 192, ..forward }, "the head width is 192"),
        (Attention { width: 48, ..forward }, "the keys have 128 columns"),
        (Attention { k: four_heads, ..forward }, "6 query heads do not divide among 4"),
        (Attention { v: forward.v.rows(0, 7), ..forward }, "matrix of values is 7 x 128"),
        (Attention { scale: f32::NAN, ..forward }, "the scale is NaN"),
        (Attention { tiles: forward.tiles.rows(0, 8), ..forward }, "list of tiles"),
    ] {
        assert!(refusal(kernel).contains(cause), "{}", refusal(kernel));
    }
}

fn angles_turn_the_gradients_back_as_rope_does(rig: &mut Rig) {
    for_each_kernel(rig, |rig, shape| {
        let mut problem = Problem::new(rig, shape, 300, &[3, 140, 290]);
        let table = rig.reals(DType::F32, [300, shape.width], 1.0);
        let unturned = problem.run(rig);
        for out in [problem.backward.dq, problem.backward.dk] {
            rig.run(Rope { input: out, table, out, rotation: Rotation::Backward }.into());
        }
        let separate = problem.outputs().map(|view| rig.read(view));
        problem.backward.angles = Some(table);
        assert!(separate != unturned && problem.run(rig) == separate, "{shape:?} {}", rig.context());
    });
}
