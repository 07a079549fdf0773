//! The token embedding and its gradient.

use crate::rig::{FLOATS, Placing, Rig, assert_near, assert_rounded};
use gpu_kernels::embedding::{MergeRuns, SortRuns};
use warpweave::program::kernels::{Embedding, EmbeddingGradient, HostMemory, embedding_workspace};
use warpweave::program::{DType, Mat, View};

on_both!(
    a_shard_looks_up_its_own_tokens_and_sums_their_gradients,
    a_token_that_fills_the_batch_always_gets_the_same_bits
);

fn gradient_kernel(
    rig: &mut Rig,
    gradient: View,
    tokens: View,
    out: View,
    first_token: u32,
) -> EmbeddingGradient<View> {
    let workspace =
        rig.dense(DType::F32, [1, embedding_workspace(gradient.mat.rows, gradient.mat.cols)], f32::NAN);
    EmbeddingGradient { gradient, tokens, out, workspace, first_token, accumulate: false }
}

fn exact_gradient(rig: &Rig, kernel: &EmbeddingGradient<View>) -> Vec<f64> {
    let Mat { rows, cols, .. } = kernel.out.mat;
    let mut sums = vec![0.0; (rows * cols) as usize];
    for (token, terms) in
        rig.read(kernel.tokens).into_iter().zip(rig.read(kernel.gradient).chunks(cols as usize))
    {
        let row = token - f64::from(kernel.first_token);
        if (0.0..rows as f64).contains(&row) {
            sums[row as usize * cols as usize..].iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
    }
    sums
}

fn a_shard_looks_up_its_own_tokens_and_sums_their_gradients(rig: &mut Rig) {
    for placing in [Placing::Dense, Placing::Padded, Placing::Unaligned] {
        for (count, width, vocabulary, shard) in [
            (1, 1, 1, 0..1),
            (70, 576, 301, 0..301),
            (1300, 24, 9, 2..7),
            (1025, 7, 3000, 1000..2001),
            (192, 8, 1, 0..1),
            (5, 1100, 4, 0..4),
            (9, 8, 5, 5..5),
            (0, 8, 5, 0..5),
        ] {
            for dtype in FLOATS {
                rig.placing = placing;
                rig.clear();
                let ids: Vec<u32> = (0..count).map(|_| rig.below(vocabulary)).collect();
                let tokens =
                    rig.given(DType::U32, [count, 1], &ids.iter().map(|&id| id as f32).collect::<Vec<_>>());
                let first_token = shard.start;
                let weight = rig.reals(dtype, [shard.len() as u64, width], 2.0);
                let out = rig.blank(dtype, [count, width]);
                rig.run(Embedding { weight, tokens, out, first_token }.into());
                let row_of = |id: &u32| match shard.contains(id) {
                    true => rig.read(weight.rows((id - first_token).into(), 1)),
                    false => vec![0.0; width as usize],
                };
                assert_rounded(rig, out, ids.iter().flat_map(row_of));

                // Sums of small whole numbers are exact, so one missing row shows.
                let gradient = rig.integers(dtype, [count, width]);
                let out = rig.blank(DType::F32, [shard.len() as u64, width]);
                let kernel = gradient_kernel(rig, gradient, tokens, out, first_token);
                let exact = exact_gradient(rig, &kernel);
                rig.run(kernel.into());
                assert_rounded(rig, out, exact.clone());
                rig.run(EmbeddingGradient { accumulate: true, ..kernel }.into());
                assert_rounded(rig, out, exact.iter().map(|sum| 2.0 * sum));
            }
        }
    }
}

fn a_token_that_fills_the_batch_always_gets_the_same_bits(rig: &mut Rig) {
    let ids: Vec<f32> =
        (0..9001).map(|_| if rig.below(4) > 0 { 17.0 } else { rig.below(200) as f32 }).collect();
    let tokens = rig.given(DType::U32, [9001, 1], &ids);
    let gradient = rig.reals(DType::Bf16, [9001, 64], 1.0);
    let out = rig.blank(DType::F32, [200, 64]);
    let kernel = gradient_kernel(rig, gradient, tokens, out, 0);
    rig.run_repeatedly(kernel.into(), 20, &[out]);
    assert_near(rig, out, exact_gradient(rig, &kernel));
}

/// The CPU implementation needs no sort, so this runs the GPU kernels' threads one after another on the host.
#[test]
fn the_gpus_sort_orders_tokens_and_then_places() {
    for count in [1, 512, 513, 2000] {
        let mut memory = HostMemory::new(20 * count).unwrap();
        let tokens = Mat::dense(0, DType::U32, count, 1);
        let [runs, sorted] = [4, 12].map(|start| Mat::dense(start * count, DType::U32, count, 2));
        let mut entries: Vec<[u64; 2]> = (0..count).map(|place| [place * place % 97, place]).collect();
        memory.write(&tokens, &entries.iter().map(|entry| entry[0] as f32).collect::<Vec<_>>());
        memory.run_per_thread(&SortRuns { tokens, runs });
        memory.run_per_thread(&MergeRuns { runs, sorted });
        entries.sort_unstable();
        assert_eq!(memory.indices(&sorted), entries.into_flattened());
    }
}
