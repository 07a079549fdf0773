//! Training with the blocks' dense GEMMs in FP8.

use crate::fused::unfuse;
use crate::layouts::aligned_models;
use crate::memory::{aligned_run, most_runs, outcomes, stack_run};
use crate::support::{observe, recomputing};
use serde_json::Value;
use warpweave::launch::Backend;
use warpweave::model::{Purpose, Recipe, Recompute};
use warpweave::program::{Axis, Gemm, Kernel, Op, View, Work};
use warpweave::tools::verify::TestStep;

everywhere!(steps_agree_with_float64, recomputation_and_evaluation_change_no_bit);

fn fp8_run(model: Value, words: &str) -> Recipe {
    // The ranks of a sequence-parallel group get unequal numbers of tokens, and the weight gradients' K is odd.
    Recipe { fp8: true, batch: 5 * 67, seq_len: 67, ..aligned_run(model, words, Some(1.0)) }
}

/// The second model's MLP width is a multiple of the scales' 128, so its SwiGLU gradients too are quantised in an
/// epilogue.
fn models() -> [Value; 3] {
    let mut models = aligned_models();
    models[1]["intermediate_size"] = 256.into();
    models
}

/// Each of the three models under its layout, and a stack under the first.
fn runs(backend: Backend, layouts: [&str; 3]) -> Vec<Recipe> {
    let models = models().into_iter().zip(layouts).map(|(model, words)| fp8_run(model, words));
    models.chain([Recipe { fp8: true, ..stack_run(layouts[0]) }]).take(most_runs(backend)).collect()
}

const FOUR_RANKS: [&str; 3] = ["tp=2 sp dp=2 sharded", "tp=2 pp=2 microbatches=2", "tp=2 sp dp=2 ep=2"];

/// Scales down each block's output projection. If a block's output is as large as its input, the blocks amplify each
/// other's rounding errors until some gradients' bounds are too loose to prove anything.
fn with_small_blocks(run: Recipe) -> TestStep {
    let mut case = TestStep::random(Recipe { purpose: Purpose::Train, ..run });
    let ends_a_block = |name: &str| name.contains("o_proj") || name.contains("down_proj");
    for (_, weight) in case.weights.iter_mut().filter(|(name, _)| ends_a_block(name)) {
        weight.values.iter_mut().for_each(|value| *value /= 8.0);
    }
    case
}

fn steps_agree_with_float64(backend: Backend) {
    let layouts = [FOUR_RANKS, ["", "microbatches=2", ""]];
    for layouts in layouts.into_iter().take(most_runs(backend)) {
        let cases = Vec::from_iter(runs(backend, layouts).into_iter().map(with_small_blocks));
        for (case, observed) in cases.iter().zip(observe(backend, &cases)) {
            let report = case.compare(&observed);
            assert_eq!(report.mismatches(), [""; 0], "{:?}", case.recipe);
            assert_eq!(report.unproved(), 0, "{:?}", case.recipe);
        }
    }
}

#[test]
fn the_comparison_finds_a_gradient_that_is_counted_twice() {
    let case = TestStep::random(Recipe { purpose: Purpose::Train, ..runs(Backend::Cpu, [""; 3])[0] });
    let mut observed = observe(Backend::Cpu, std::slice::from_ref(&case)).remove(0);
    observed.gradients.values_mut().flat_map(|gradient| &mut gradient.values).for_each(|value| *value *= 2.0);
    let report = case.compare(&observed);
    assert_eq!(report.mismatches().len(), report.gradients.len());
}

/// This would fail if an FP8 copy of a weight went stale after an update or an evaluation.
fn recomputation_and_evaluation_change_no_bit(backend: Backend) {
    let variants = |run: Recipe| {
        let [none, selective, full] = Recompute::ALL.map(|level| recomputing(run, level));
        [none, selective, full, Recipe { purpose: Purpose::Train, ..run }]
    };
    let recipes = Vec::from_iter(runs(backend, FOUR_RANKS).into_iter().flat_map(variants));
    for (index, of_run) in outcomes(backend, &recipes, |_| {}).chunks(4).enumerate() {
        assert!(of_run[1] == of_run[0] && of_run[2] == of_run[0], "run {index}");
        assert!(of_run[3].weights == of_run[0].weights, "run {index}");
    }
}

fn fused_operations_have_the_unfused_bits(backend: Backend) {
    let recipes = &runs(backend, ["tp=3 sp"; 3])[..2];
    assert!(outcomes(backend, recipes, unfuse) == outcomes(backend, recipes, |_| {}));
}

#[test]
fn fused_operations_have_the_unfused_bits_on_the_cpu() {
    fused_operations_have_the_unfused_bits(Backend::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn fused_operations_have_the_unfused_bits_over_peer_memory() {
    fused_operations_have_the_unfused_bits(crate::ranks::PEER);
}

fn gemm_of(op: &Op) -> Option<&Gemm<View>> {
    match &op.work {
        Work::Kernel(kernel) => kernel.gemm(),
        Work::Fused(fused) => Some(&fused.gemm),
        Work::Collective(_) => None,
    }
}

#[test]
fn only_dense_gemms_of_blocks_take_fp8_and_each_activation_is_read_once() {
    let [_, _, with_experts] = aligned_models();
    let program = fp8_run(with_experts, "").lower(0).program;
    let count = |layer, is_counted: fn(&Op) -> bool| {
        program.main().ops.iter().filter(|op| op.tag.layer == layer && is_counted(op)).count()
    };
    let in_fp8 = |op: &Op| gemm_of(op).is_some_and(Gemm::is_fp8);
    let in_bf16 = |op: &Op| gemm_of(op).is_some_and(|gemm| !gemm.is_fp8());
    let quantizes = |op: &Op| matches!(op.work, Work::Kernel(Kernel::Quantize(_)));
    // Layer 0 has four linear layers. Layer 1 has attention's two, the router, and the experts' two.
    assert_eq!([Some(0), Some(1), None].map(|layer| count(layer, in_fp8)), [3 * 4, 3 * 2, 0]);
    assert_eq!([Some(0), Some(1)].map(|layer| count(layer, in_bf16)), [0, 3 * 3]);
    // A linear layer rounds its input, its output's gradient, and its weight for each of two GEMMs.
    assert_eq!(count(Some(1), quantizes), 4 * 2);
}

#[test]
fn swiglu_is_rounded_in_its_gemms_epilogues_where_it_can_be() {
    let in_each_layer = |model: &Value, level| {
        let program = recomputing(fp8_run(model.clone(), ""), level).lower(0).program;
        let rounds = |op: &&Op| matches!(op.work, Work::Kernel(Kernel::QuantizingGemm(_)));
        program.main().ops.iter().filter(|op| op.tag.layer == Some(0)).filter(rounds).count()
    };
    let [with_biases, whole_blocks, ragged] = &models();
    assert_eq!(Recompute::ALL.map(|level| in_each_layer(whole_blocks, level)), [2; 3]);
    assert_eq!([with_biases, ragged].map(|model| in_each_layer(model, Recompute::None)), [0, 1]);
}

#[test]
fn sequence_parallel_blocks_gather_half_the_bytes_and_stay_fused() {
    let wide =
        serde_json::json!({"hidden_size": 4096, "intermediate_size": 64, "head_dim": 8, "vocab_size": 32});
    let [(in_bf16, fused), in_fp8] = [false, true].map(|fp8| {
        let program = Recipe { fp8, ..fp8_run(wide.clone(), "tp=2 sp") }.lower(0).program;
        let ops = Vec::from_iter(program.main().ops.iter().filter(|op| op.tag.layer.is_some()));
        let collectives = ops.iter().filter_map(|op| op.collective());
        let gathers = collectives.filter(|it| it.group.axis == Axis::Tp && it.name() == "AllGather");
        let fused = ops.iter().filter(|op| matches!(op.work, Work::Fused(_))).count();
        (Vec::from_iter(gathers.map(|gather| gather.payload_bytes())), fused)
    });
    assert!(fused > 0 && !in_bf16.is_empty());
    // A row of 4,096 values has 32 scales.
    let halved = Vec::from_iter(in_bf16.iter().map(|bytes| bytes / 8192 * (4096 + 4 * 32)));
    assert_eq!(in_fp8, (halved, fused));
}
