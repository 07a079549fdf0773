//! Every layout computes the gradient of the unsharded float64 model.

use crate::support::{agrees, mismatches, observe, recipe};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use warpweave::launch::Backend;
use warpweave::tools::verify::TestStep;

/// Flags for up to 16 ranks, with sizes that seldom divide evenly.
fn any_run() -> impl Strategy<Value = String> {
    let sizes = || 1..=16usize;
    let meshes: Vec<[usize; 4]> = sizes()
        .flat_map(|tp| {
            sizes().flat_map(move |pp| sizes().flat_map(move |dp| sizes().map(move |ep| [tp, pp, dp, ep])))
        })
        .filter(|&[tp, pp, dp, ep]| tp * pp * dp <= 16 && pp <= 5 && dp % ep == 0)
        .collect();
    let schedules = select(&[("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("interleaved", 3)][..]);
    let layout = (select(meshes), any::<bool>(), schedules, 1..=5usize);
    let model = (select(&["mlp", "swiglu", "moe", "moe"][..]), prop::bool::weighted(0.25), 0..3usize);
    let widths = (4..40usize, 0..40usize, 0..24usize, 1..=3usize, 1..=3usize);
    (layout, model, widths, select(&["sgd", "adamw"][..]), 0..1000u64, any::<bool>()).prop_map(|(layout, model, widths, optimizer, seed, sharded)| {
        let ([tp, pp, dp, ep], sp, (schedule, chunks), microbatches) = layout;
        let (block, bare, more_layers) = model;
        let (d_model, more_hidden, more_tokens, each, top_k) = widths;
        let layers = pp * chunks + more_layers;
        let hidden = tp.max(3) + more_hidden;
        let batch = dp * microbatches * if sp { tp } else { 1 } + more_tokens;
        let mut line = format!(
            "--model {block} --layers {layers} --d-model {d_model} --hidden {hidden} --batch {batch} --tp {tp} \
             --pp {pp} --dp {dp} --schedule {schedule} --chunks {chunks} --microbatches {microbatches} \
             --optimizer {optimizer} --seed {seed} --shard-optimizer={sharded}"
        );
        if block == "moe" {
            let experts = ep * each + usize::from(ep == 1) * more_layers;
            line += &format!(" --ep {ep} --experts {experts} --top-k {} --balance 0.3", top_k.min(experts));
        }
        // A bare gated block about squares its input, so each one doubles the relative error, in any arithmetic.
        let is_bare = bare && (block == "mlp" || layers <= 3);
        line + if sp { " --sp" } else { "" } + if is_bare { " --bare" } else { "" }
    })
}

/// The step agrees with float64, and has the same bits under any recomputation.
fn holds(line: &str) -> Result<(), TestCaseError> {
    let cases = ["none", "selective", "full"]
        .map(|level| TestStep::random(recipe(&format!("{line} --recompute {level}"))));
    let observed = observe(Backend::Cpu, &cases.each_ref());
    for other in &observed[1..] {
        prop_assert!(
            other.gradients == observed[0].gradients && other.metrics == observed[0].metrics,
            "{line}"
        );
    }
    let wrong = mismatches(&cases[0], &observed[0]);
    prop_assert!(wrong.is_empty(), "runtime verify {line}\n{}", wrong[..wrong.len().min(8)].join("\n"));
    Ok(())
}

/// A fixed seed and this many cases, unless `PROPTEST_CASES` sets another number.
fn seeded(cases: u32) -> Config {
    let cases = if std::env::var_os("PROPTEST_CASES").is_some() { Config::default().cases } else { cases };
    Config {
        cases,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    }
}

proptest! {
    #![proptest_config(seeded(200))]
    #[test]
    fn random_layouts_are_within_1e_5_in_f32(line in any_run()) {
        holds(&line)?;
    }
}

proptest! {
    #![proptest_config(seeded(60))]
    #[test]
    fn random_layouts_are_within_rounding_in_bf16(line in any_run()) {
        holds(&format!("{line} --dtype bf16"))?;
    }
}

/// Each layout in f32 at ragged sizes, and in bf16 at sizes that take the aligned kernels.
fn both_types_agree(backend: Backend, layout: &str) {
    let lines =
        ["--d-model 37 --hidden 53 --batch 101", "--d-model 256 --hidden 384 --batch 576 --dtype bf16"]
            .map(|sizes| format!("{layout} {sizes}"));
    let cases = lines.each_ref().map(|line| TestStep::random(recipe(line)));
    let mut report = String::new();
    for ((line, case), observed) in lines.iter().zip(&cases).zip(observe(backend, &cases.each_ref())) {
        let wrong = mismatches(case, &observed);
        if !wrong.is_empty() {
            let first = &wrong[..wrong.len().min(6)];
            let last = &wrong[wrong.len().saturating_sub(6)..];
            report += &format!(
                "{line}: {} mismatches\n{}\n... {}\n",
                wrong.len(),
                first.join("; "),
                last.join("; ")
            );
        }
    }
    assert!(report.is_empty(), "{report}");
}

macro_rules! layouts {
    (everywhere { $($name:ident: $line:literal,)* } not_over_nccl { $($peer:ident: $peer_line:literal,)* }) => {
        mod cpu {
            $(#[test] fn $name() { super::both_types_agree(super::Backend::Cpu, $line) })*
            $(#[test] fn $peer() { super::both_types_agree(super::Backend::Cpu, $peer_line) })*
        }
        layouts!(@gpu peer, crate::ranks::PEER, $($name: $line,)* $($peer: $peer_line,)*);
        layouts!(@gpu nccl, crate::ranks::NCCL, $($name: $line,)*);
    };
    (@gpu $module:ident, $backend:expr, $($name:ident: $line:literal,)*) => {
        mod $module { $(#[test] #[ignore = "needs a GPU"] fn $name() { super::both_types_agree($backend, $line) })* }
    };
}

layouts! {
    everywhere {
        swiglu_sp_pp: "--model swiglu --layers 2 --tp 2 --sp --pp 2 --microbatches 3",
        mlp_interleaved_dp: "--model mlp --layers 5 --pp 2 --schedule interleaved --microbatches 4 --dp 2",
        moe_ep_replicated: "--model moe --layers 2 --experts 4 --dp 4 --ep 2 --balance 0.3",
        moe_sharded_recomputed: "--model moe --layers 2 --experts 4 --dp 4 --ep 2 --shard-optimizer --recompute full",
    }
    not_over_nccl {
        mlp_alone: "--model mlp --layers 2 --optimizer sgd",
        swiglu_alone: "--model swiglu --layers 2 --microbatches 2",
        moe_alone: "--model moe --layers 2 --experts 5 --balance 0.3",
        mlp_sharded_selective: "--model mlp --layers 2 --tp 2 --sp --dp 3 --shard-optimizer --recompute selective",
        mlp_tp3: "--model mlp --layers 2 --tp 3",
        mlp_bare_sp4: "--model mlp --bare --layers 2 --tp 4 --sp",
        swiglu_bare_tp_dp: "--model swiglu --bare --layers 2 --tp 2 --dp 3 --clip 0.1",
        swiglu_gpipe4: "--model swiglu --layers 4 --pp 4 --schedule gpipe --microbatches 3",
        moe_top1_bare_ep3: "--model moe --bare --layers 1 --experts 6 --top-k 1 --dp 3 --ep 3 --balance 0.3",
        moe_top3_tp_ep: "--model moe --layers 2 --experts 4 --top-k 3 --tp 2 --dp 2 --ep 2 --microbatches 2",
        moe_everything8: "--model moe --layers 4 --experts 4 --tp 2 --sp --pp 2 --schedule interleaved \
                          --microbatches 2 --dp 2 --ep 2 --balance 0.3",
        swiglu_everything16: "--model swiglu --layers 2 --tp 2 --sp --pp 2 --microbatches 2 --dp 4",
    }
}

#[test]
fn the_smallest_sizes_agree() {
    for block in ["mlp", "swiglu", "moe --experts 1", "moe --experts 2"] {
        let line = format!("--model {block} --bare --layers 1 --d-model 1 --hidden 1 --batch 1");
        agrees(Backend::Cpu, &line, &TestStep::random(recipe(&line)));
    }
}
