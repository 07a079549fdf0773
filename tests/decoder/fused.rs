//! A model with experts trains to the same bits whether its GEMMs and collectives are fused or not.

use crate::layouts::aligned_models;
use crate::lowering::name;
use crate::memory::{aligned_run, outcomes};
use crate::support::recomputing;
use warpweave::launch::Backend;
use warpweave::model::{Recipe, Recompute};
use warpweave::program::{Op, Program, Work};

/// Replaces each fused op by its unfused form.
pub fn unfuse(program: &mut Program) {
    let apart = |op: Op| match &op.work {
        Work::Fused(fused) => fused.apart().into_iter().map(|work| Op { work, ..op.clone() }).collect(),
        Work::Kernel(_) | Work::Collective(_) => vec![op],
    };
    for routine in &mut program.routines {
        routine.ops = std::mem::take(&mut routine.ops).into_iter().flat_map(apart).collect();
    }
}

/// A run of a model whose second layer has experts.
fn expert_run(words: &str) -> Recipe {
    let [.., with_experts] = aligned_models();
    aligned_run(with_experts, words, Some(1.0))
}

#[test]
fn every_all_to_all_is_fused_and_so_are_attentions_collectives() {
    for (level, recomputed) in [(Recompute::None, 0), (Recompute::Full, 1)] {
        let program = recomputing(expert_run("tp=2 sp dp=2 ep=2"), level).lower(0).program;
        let of_layer = program.main().ops.iter().filter(|op| op.tag.layer == Some(1));
        let fused = Vec::from_iter(of_layer.clone().filter(|op| matches!(op.work, Work::Fused(_))).map(name));
        let count = |wanted| fused.iter().filter(|&&name| name == wanted).count();
        for wanted in ["dispatch + linear", "linear + combine", "all-gather + linear"] {
            assert_eq!(count(wanted), 2 + recomputed, "{wanted} in {fused:?}");
        }
        // No backward pass reads attention's output, so its reduce-scatter is not recomputed. The router's backward
        // does read the experts' output, so their combine is.
        assert_eq!(count("linear + reduce-scatter"), 2);
        assert!(
            !of_layer.into_iter().any(|op| matches!(&op.work, Work::Collective(apart) if apart.is_routed()))
        );
    }
}

fn steps_have_the_unfused_bits(backend: Backend) {
    let recipes = ["dp=4 ep=4", "dp=4 ep=2", "pp=2 dp=2 ep=2 microbatches=2"].map(expert_run);
    assert!(outcomes(backend, &recipes, unfuse) == outcomes(backend, &recipes, |_| {}));
}

#[test]
fn steps_have_the_unfused_bits_on_the_cpu() {
    steps_have_the_unfused_bits(Backend::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn steps_have_the_unfused_bits_over_peer_memory() {
    steps_have_the_unfused_bits(crate::ranks::PEER);
}
