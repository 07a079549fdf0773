//! From a router's scores to sorted rows, and back.

use crate::rig::{FLOATS, Placing, Rig, assert_near, assert_rounded, for_each_shape};
use gpu_kernels::routing::choose::{ExpertWeighting, Route};
use gpu_kernels::routing::{
    NONE,
    regroup::{Origin, Regroup},
    sort::Sort,
    spread::{PackChoices, UnpackBackward},
};
use warpweave::program::{DType, Kernel, View, padded_rows};

on_both!(
    ties_and_scores_that_are_no_numbers_give_distinct_experts,
    routing_and_its_backward_match_float64,
    the_sort_is_stable_and_pads_each_expert,
    arrivals_are_regrouped_by_expert,
    packing_choices_and_the_backward_of_unpack_are_exact,
);

/// The initial value of index outputs. They cannot start as NaN, whose bits would mean [`NONE`].
const STALE: f32 = 999_999.0;

fn route(rig: &mut Rig, scores: View, k: u64, weighting: ExpertWeighting) -> Route<View> {
    let tokens = scores.mat.rows;
    let experts = scores.mat.cols;
    let kernel = Route {
        scores,
        expert_load: rig.reals(DType::F32, [1, experts], 1.0),
        choices: rig.blank(DType::U32, [tokens, k]),
        weights: rig.blank(DType::F32, [tokens, k]),
        balance: rig.dense(DType::F32, [tokens, 1], f32::NAN),
        coefficient: 0.75,
        weighting,
    };
    rig.run(Kernel::Route(kernel));
    kernel
}

fn ties_and_scores_that_are_no_numbers_give_distinct_experts(rig: &mut Rig) {
    let rows = [[f32::NAN; 4], [f32::NEG_INFINITY; 4], [1.0; 4], [f32::NAN, 0.0, 2.0, 0.0]];
    let scores = rig.given(DType::F32, [4, 4], rows.as_flattened());
    let choices = route(rig, scores, 2, ExpertWeighting::Renormalized).choices;
    assert_eq!(rig.read(choices), [0.0, 1.0, 0.0, 1.0, 0.0, 1.0, 2.0, 1.0]);
}

/// A token's routing weights, followed by its load-balancing loss.
fn routed(scores: &[f64], expert_load: &[f64], chosen: &[usize], weighting: ExpertWeighting) -> Vec<f64> {
    let all: f64 = scores.iter().map(|score| score.exp()).sum();
    let total = match weighting {
        ExpertWeighting::Probabilities => all,
        ExpertWeighting::Renormalized => chosen.iter().map(|&e| scores[e].exp()).sum(),
    };
    let balance: f64 =
        scores.iter().zip(expert_load).map(|(score, load)| 0.75 * load * score.exp() / all).sum();
    chosen.iter().map(|&e| scores[e].exp() / total).chain([balance]).collect()
}

fn routing_and_its_backward_match_float64(rig: &mut Rig) {
    rig.placing = Placing::Unaligned;
    let sizes = [[1, 1, 1], [300, 5, 1], [300, 8, 2], [37, 3, 3], [9, 100, 40], [3, 256, 16], [0, 4, 2]];
    let weightings = [ExpertWeighting::Probabilities, ExpertWeighting::Renormalized];
    for ([tokens, experts, k], weighting) in
        sizes.into_iter().flat_map(|size| weightings.map(|weighting| (size, weighting)))
    {
        let scores = rig.reals(DType::F32, [tokens, experts], 3.0);
        let forward @ Route { expert_load, choices, weights, balance, .. } = route(rig, scores, k, weighting);
        let gradient = rig.reals(DType::F32, [tokens, k], 1.0);
        let [all_scores, all_loads, slopes] = [scores, expert_load, gradient].map(|view| rig.read(view));

        let mut expected = Vec::new();
        for ((scores, slopes), token) in
            all_scores.chunks(experts as usize).zip(slopes.chunks(k as usize)).zip(0..)
        {
            let mut chosen: Vec<usize> = (0..scores.len()).collect();
            chosen.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            chosen.truncate(k as usize);
            let results = routed(scores, &all_loads, &chosen, weighting);
            assert_rounded(rig, choices.rows(token, 1), chosen.iter().map(|&expert| expert as f64));
            assert_near(rig, weights.rows(token, 1), results[..chosen.len()].to_vec());
            assert_near(rig, balance.rows(token, 1), [results[chosen.len()]]);

            let loss = |expert: usize, shift: f64| -> f64 {
                let mut scores = scores.to_vec();
                scores[expert] += shift;
                routed(&scores, &all_loads, &chosen, weighting)
                    .iter()
                    .zip(slopes.iter().chain(&[1.0]))
                    .map(|(y, dy)| y * dy)
                    .sum()
            };
            expected
                .extend((0..scores.len()).map(|expert| (loss(expert, 1e-5) - loss(expert, -1e-5)) / 2e-5));
        }
        for dtype in FLOATS {
            let out = rig.blank(dtype, [tokens, experts]);
            rig.run(forward.backward(gradient, out).into());
            assert_near(rig, out, expected.clone());
        }
    }
}

/// The indices of `experts`, stably sorted by expert. Each expert's are padded with [`NONE`] to `alignment`.
fn sorted(experts: &[u32], count: u64, alignment: u32) -> Vec<u32> {
    let mut rows = Vec::new();
    for expert in 0..count as u32 {
        rows.extend((0..).zip(experts).filter(|&(_, &other)| other == expert).map(|(place, _)| place));
        rows.resize(rows.len().next_multiple_of(alignment as usize), NONE);
    }
    rows
}

/// The inverse of [`sorted`]: the row to which each index went.
fn inverse(rows: &[u32]) -> Vec<f64> {
    let mut taken: Vec<usize> = (0..rows.len()).filter(|&row| rows[row] != NONE).collect();
    taken.sort_by_key(|&row| rows[row]);
    taken.into_iter().map(|row| row as f64).collect()
}

fn the_sort_is_stable_and_pads_each_expert(rig: &mut Rig) {
    // Only the first `used` experts are ever chosen.
    for [tokens, k, experts, used] in
        [[1, 1, 1, 1], [37, 2, 5, 5], [2501, 3, 8, 1], [5000, 2, 256, 200], [17_001, 8, 33, 33], [0, 2, 4, 4]]
    {
        for (alignment, accumulate) in [(1, 0), (64, 1)] {
            let chosen: Vec<u32> = (0..tokens * k).map(|_| rig.below(used as u32)).collect();
            let capacity = padded_rows(tokens * k, experts, alignment);
            let [choices, row_of_choice, counts, choice_of_row] =
                [[tokens, k], [tokens, k], [1, experts], [capacity, 1]]
                    .map(|shape| rig.dense(DType::U32, shape, STALE));
            rig.set(choices, &chosen.iter().map(|&expert| expert as f32).collect::<Vec<_>>());
            let totals = rig.dense(DType::F32, [1, experts], 5.0);
            rig.run(Kernel::Sort(Sort {
                choices,
                counts,
                totals,
                row_of_choice,
                choice_of_row,
                alignment,
                accumulate,
            }));

            let mut rows = sorted(&chosen, experts, alignment);
            rows.resize(capacity as usize, NONE);
            let each =
                || (0..experts as u32).map(|expert| chosen.iter().filter(|&&e| e == expert).count() as f64);
            assert_rounded(rig, counts, each());
            assert_rounded(rig, totals, each().map(|count| count + f64::from(5 * accumulate)));
            assert_rounded(rig, row_of_choice, inverse(&rows));
            assert_rounded(rig, choice_of_row, rows.iter().map(|&choice| choice.into()));
        }
    }
}

fn arrivals_are_regrouped_by_expert(rig: &mut Rig) {
    // Three members with two experts each. The second sends nothing, and the third receives nothing.
    let table = [[300, 0, 5, 64, 0, 0], [0; 6], [1, 0, 700, 0, 0, 0]];
    let listed = table.map(|row| row.map(|count: usize| count as f32));
    let all_counts = rig.given(DType::U32, [3, 6], listed.as_flattened());
    for me in 0..3 {
        let most_rows = padded_rows(800, 2, 64);
        let [extents, counts, lengths, row_of_arrival, arrival_of_row, origins] =
            [[6, 2], [1, 2], [1, 2], [800, 1], [most_rows, 1], [most_rows, 2]]
                .map(|shape| rig.dense(DType::U32, shape, STALE));
        rig.run(Kernel::Regroup(Regroup {
            all_counts,
            extents,
            counts,
            lengths,
            row_of_arrival,
            arrival_of_row,
            origins,
            me: me as u32,
        }));

        let mut arrivals = Vec::new();
        for (member, expert) in (0..3).flat_map(|member| [(member, 0), (member, 1)]) {
            let first: usize = table[member][..2 * me + expert].iter().sum();
            let sent = first..first + table[member][2 * me + expert];
            arrivals.extend(sent.map(|row| Origin {
                member: member as u32,
                expert: expert as u32,
                row: row as u32,
            }));
        }
        let mut rows = sorted(&Vec::from_iter(arrivals.iter().map(|origin| origin.expert)), 2, 64);
        // Each expert's rows start with this member's own, and go round the ring.
        let origin = |arrival: u32| arrivals.get(arrival as usize);
        let expert = |arrival| origin(arrival).map(|origin| origin.expert);
        for of_expert in rows.chunk_by_mut(|&a, &b| expert(a) == expert(b)) {
            of_expert
                .sort_by_key(|&arrival| origin(arrival).map(|origin| (origin.member + 3 - me as u32) % 3));
        }
        let words =
            rows.iter().flat_map(|&arrival| origin(arrival).map_or([NONE; 2], |origin| origin.words()));
        assert_rounded(rig, origins.rows(0, rows.len() as u64), words.map(f64::from));
        assert_rounded(
            rig,
            counts,
            [0, 1].map(|expert| listed.iter().map(|row| f64::from(row[2 * me + expert])).sum()),
        );
        assert_rounded(rig, lengths, [arrivals.len() as f64, rows.len() as f64]);
        assert_rounded(rig, row_of_arrival.rows(0, arrivals.len() as u64), inverse(&rows));
        assert_rounded(
            rig,
            arrival_of_row.rows(0, rows.len() as u64),
            rows.iter().map(|&arrival| arrival.into()),
        );
        let between = |from: usize, to: usize| f64::from(listed[from][2 * to] + listed[from][2 * to + 1]);
        let runs = |[a, b, c]: [f64; 3]| [0.0, a, a, b, a + b, c];
        let sent = [0, 1, 2].map(|to| between(me, to));
        let received = [0, 1, 2].map(|from| between(from, me));
        assert_rounded(rig, extents, [runs(sent), runs(received)].concat());
    }
}

fn packing_choices_and_the_backward_of_unpack_are_exact(rig: &mut Rig) {
    for_each_shape(rig, |rig, dtype, [tokens, cols]| {
        let chosen: Vec<u32> = (0..2 * tokens).map(|_| rig.below(3)).collect();
        let order = sorted(&chosen, 3, 8);
        let n = cols as usize;
        let shape = [order.len() as u64, cols];
        let choice_of_row = rig.dense(DType::U32, [order.len() as u64, 1], 0.0);
        rig.set(choice_of_row, &order.iter().map(|&choice| choice as f32).collect::<Vec<_>>());
        let [weights, weight_gradient] = [(); 2].map(|()| rig.dense(DType::F32, [tokens, 2], f32::NAN));
        let factors: Vec<f32> = chosen.iter().map(|_| rig.below(9) as f32 / 8.0).collect();
        rig.set(weights, &factors);
        let rows = rig.integers(dtype, shape);
        let gradient = rig.integers(dtype, [tokens, cols]);
        let out = rig.blank(dtype, shape);
        let row_of_choice = rig.dense(DType::U32, [tokens, 2], 0.0);
        rig.set(row_of_choice, &inverse(&order).iter().map(|&row| row as f32).collect::<Vec<_>>());
        rig.run(
            UnpackBackward { rows, row_of_choice, choice_of_row, weights, gradient, out, weight_gradient }
                .into(),
        );
        let packed = rig.blank(dtype, shape);
        rig.run(PackChoices { input: gradient, row_of_choice, choice_of_row, out: packed }.into());

        let y = rig.read(rows);
        let dy = rig.read(gradient);
        let spread = |choice: usize, col| {
            factors.get(choice).map_or(0.0, |&w| f64::from(w) * dy[choice / 2 * n + col])
        };
        assert_rounded(rig, out, (0..y.len()).map(|i| spread(order[i / n] as usize, i % n)));
        let copied = |choice: usize, col| if choice < factors.len() { dy[choice / 2 * n + col] } else { 0.0 };
        assert_rounded(rig, packed, (0..y.len()).map(|i| copied(order[i / n] as usize, i % n)));
        let dot = |(choice, row): (usize, f64)| {
            (0..n).map(|col| dy[choice / 2 * n + col] * y[row as usize * n + col]).sum()
        };
        assert_rounded(rig, weight_gradient, inverse(&order).into_iter().enumerate().map(dot));
    });
}
