//! Recomputation changes no bit, and a sharded optimiser makes the unsharded one's update.

use crate::layouts::aligned_models;
use crate::ranks::{job, turn};
use crate::support::{Text, agree, assert_same_bits, check, decoder, observe, recipe, recomputing};
use serde_json::{Value, json};
use warpweave::Result;
use warpweave::backend::Rank;
use warpweave::launch::Backend;
use warpweave::model::arch::decoder::EMBEDDING;
use warpweave::model::{
    Block, DataSource, LoweredModel, Model, Optimizer, OptimizerKind, Purpose, Recipe, Recompute, Stack,
    metric,
};
use warpweave::program::{
    Axis, DType, Kernel, Op, Phase, Program, Role, RoutineId, StreamKind, StreamOrder, Work,
};
use warpweave::tools::verify::TestStep;
use warpweave::train::{InitialState, RankMemory, TensorKind, gather_whole};
use warpweave::values::decode;

everywhere!(
    gradients_in_freed_memory_change_no_bit,
    recomputation_changes_no_bit_on_four_ranks,
    sharded_steps_are_the_unsharded_ones
);

/// The results of three training steps.
#[derive(Debug, PartialEq)]
pub struct Outcome {
    /// The metrics of each step, and of any evaluation after it.
    pub metrics: Vec<Vec<f32>>,
    /// Each whole weight, on rank 0.
    pub weights: Vec<Vec<f32>>,
    expert_load: Vec<u8>,
}

/// Three steps of a rank's program from the seed's weights.
fn three_steps(rank: &dyn Rank, recipe: &Recipe, lowered: &LoweredModel) -> Result<Outcome> {
    let text = |shift: u32| {
        let tokens = Vec::from_iter((0..recipe.batch as u32).map(|at| (at * at + shift) % 19));
        Text::of(tokens.chunks(recipe.seq_len as usize))
    };
    let mut executor = rank.load(&lowered.program, &[])?;
    let executor = &mut *executor;
    InitialState::Fresh.upload(executor, lowered)?;
    rank.barrier()?;
    let mut metrics = Vec::new();
    for step in 0..3 {
        metrics.push(text(step).step(executor, RoutineId::MAIN, &lowered.feeds)?);
        if let Some(evaluation) = &lowered.evaluation {
            metrics.push(text(10 + step).step(executor, evaluation.routine, &evaluation.feeds)?);
        }
    }
    let weights = gather_whole(rank, executor, &lowered.parameters, &recipe.weights(), TensorKind::Master)?;
    let expert_load = lowered.expert_load.map(|view| executor.read(view)).transpose()?.unwrap_or_default();
    rank.barrier()?;
    Ok(Outcome { metrics, weights, expert_load })
}

/// Runs the recipes in one job, after applying `change` to each rank's program. The list is empty in every process but
/// rank 0's.
pub fn outcomes(backend: Backend, recipes: &[Recipe], change: fn(&mut Program)) -> Vec<Outcome> {
    let _turn = turn(backend);
    recipes.iter().for_each(check);
    let on_rank = |rank: &dyn Rank| {
        let of_recipe = |recipe: &Recipe| {
            let mut lowered = recipe.lower(rank.rank());
            change(&mut lowered.program);
            three_steps(rank, recipe, &lowered)
        };
        recipes.iter().map(of_recipe).collect()
    };
    job(backend, recipes[0].mesh().world()).run(on_rank).unwrap().unwrap_or_default()
}

/// AdamW in bf16 at sizes that take the Hopper kernels, with an evaluation after each step.
pub fn aligned_run(model: Value, words: &str, clip: Option<f32>) -> Recipe {
    let optimizer = Optimizer { clip, ..Optimizer::new(OptimizerKind::Adamw, 1e-3) };
    let purpose = Purpose::TrainAndEvaluate;
    Recipe { dtype: DType::Bf16, optimizer, purpose, ..recipe(decoder(model), words, 4, 72) }
}

/// Unlike a small language model's, a stack's blocks have buckets of their own, whose collectives run beside GEMMs.
pub fn stack_run(words: &str) -> Recipe {
    let model = Model::Stack(Stack {
        block: Block::Mlp,
        layers: 3,
        d_model: 128,
        hidden: 256,
        experts: 1,
        top_k: 1,
        bare: false,
        balance: 0.0,
        epsilon: 1e-5,
    });
    let run = aligned_run(json!({}), words, Some(0.1));
    Recipe { model, purpose: Purpose::Train, seq_len: 1, source: DataSource::Teacher, ..run }
}

/// Processes that take turns on one GPU are slow, so over NCCL a test takes only its first run.
pub fn most_runs(backend: Backend) -> usize {
    if backend.over_nccl() { 1 } else { usize::MAX }
}

/// With `inspect`, gradients get memory of their own. Without it, they may reuse that of freed activations.
fn gradients_in_freed_memory_change_no_bit(backend: Backend) {
    let layouts = ["dp=4 sharded", "tp=2 sp pp=2", "tp=2 dp=2 ep=2 sharded"];
    let runs =
        aligned_models().into_iter().zip(layouts).map(|(model, words)| aligned_run(model, words, Some(1.0)));
    let runs = runs.chain([stack_run(layouts[0])]).take(most_runs(backend));
    let recipes = Vec::from_iter(runs.flat_map(|run| [false, true].map(|inspect| Recipe { inspect, ..run })));
    for (index, pair) in outcomes(backend, &recipes, |_| {}).chunks(2).enumerate() {
        assert!(pair[0] == pair[1], "run {index}");
    }
}

#[test]
fn a_single_microbatchs_gradients_take_the_memory_of_its_activations() {
    let model =
        json!({"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 16384, "head_dim": 64});
    let [one, two] = [1, 2].map(|microbatches| {
        let run = aligned_run(model.clone(), &format!("microbatches={microbatches}"), Some(1.0));
        let program = Recipe { batch: microbatches * 8192, seq_len: 1024, ..run }.lower(0).program;
        RankMemory::of(&program, &StreamOrder::of_each(&program)).unwrap()
    });
    // Both count the gradients as state: they are 4 of its 18 bytes a weight.
    assert!(one.state_bytes.abs_diff(two.state_bytes) < 1 << 20);
    assert!(one.peak_bytes + one.state_bytes / 18 * 3 < two.peak_bytes, "{one:?} {two:?}");
}

/// The layouts are those of the three [`aligned_models`], and the first is also a stack's.
fn recomputation_changes_no_bit(backend: Backend, layouts: [&str; 3]) {
    let runs =
        aligned_models().into_iter().zip(layouts).map(|(model, words)| aligned_run(model, words, Some(1.0)));
    let runs = runs.chain([stack_run(layouts[0])]).take(most_runs(backend));
    let recipes = Vec::from_iter(runs.flat_map(|run| Recompute::ALL.map(|level| recomputing(run, level))));
    for (of_levels, words) in outcomes(backend, &recipes, |_| {}).chunks(3).zip(layouts.iter().cycle()) {
        assert!(of_levels[1] == of_levels[0], "selective, {words}");
        assert!(of_levels[2] == of_levels[0], "full, {words}");
    }
}

fn recomputation_changes_no_bit_on_four_ranks(backend: Backend) {
    let layouts =
        ["tp=2 sp dp=2 sharded", "tp=2 sp pp=2 microbatches=2", "tp=2 dp=2 ep=2 sharded microbatches=2"];
    recomputation_changes_no_bit(backend, layouts);
}

#[test]
fn recomputation_changes_no_bit_on_one_rank() {
    recomputation_changes_no_bit(Backend::Cpu, ["", "microbatches=2", ""]);
}

#[test]
#[ignore = "needs a GPU"]
fn recomputation_changes_no_bit_on_one_rank_on_the_gpu() {
    recomputation_changes_no_bit(crate::ranks::PEER, ["", "microbatches=2", ""]);
}

/// A GEMM's split-K, and so its rounding, depends on how many SMs it may take.
#[test]
fn a_recomputed_kernel_gets_the_sms_of_its_original_and_no_other_kernels_change() {
    let budgets = |level| {
        let program = smollm2_run("dp=2 sharded microbatches=2", level).lower(0).program;
        let order = StreamOrder::new(&program, program.main());
        let is_gemm = |(op, _): &(&Op, bool)| matches!(op.work, Work::Kernel(Kernel::Gemm(_)));
        let gemms = program.main().ops.iter().zip(order.overlapped).filter(is_gemm);
        let shaped = gemms.map(|(op, overlapped)| (op.tag, op.work.map(|view, _| view.mat), overlapped));
        shaped.partition::<Vec<_>, _>(|(tag, ..)| tag.phase == Phase::Recompute)
    };
    let (_, plain) = budgets(Recompute::None);
    let (copies, others) = budgets(Recompute::Full);
    assert!(others == plain && copies.iter().any(|copy| copy.2) && copies.iter().any(|copy| !copy.2));
    for (mut tag, work, overlapped) in copies {
        tag.phase = Phase::Forward;
        assert!(plain.contains(&(tag, work, overlapped)), "{tag}");
    }
}

/// With two replicas a sum has one order, and with no clipping the norm changes no update. So the bits are the same.
fn sharded_steps_are_the_unsharded_ones(backend: Backend) {
    let layouts = ["pp=2 dp=2 microbatches=2", "tp=2 sp dp=2", "tp=2 dp=2 microbatches=2"];
    let both = |(model, words): (Value, &str)| {
        ["", "sharded"].map(|sharded| aligned_run(model.clone(), &format!("{words} {sharded}"), None))
    };
    let runs = aligned_models().into_iter().zip(layouts).take(most_runs(backend));
    let recipes = Vec::from_iter(runs.flat_map(both));
    for (pair, words) in outcomes(backend, &recipes, |_| {}).chunks(2).zip(layouts) {
        assert!(pair[0].weights == pair[1].weights, "{words}");
        for (whole, sharded) in pair[0].metrics.iter().zip(&pair[1].metrics) {
            assert_eq!(whole[metric::LOSS], sharded[metric::LOSS], "{words}");
            assert!(
                (whole[metric::NORM] - sharded[metric::NORM]).abs() <= 1e-5 * whole[metric::NORM],
                "{words}"
            );
        }
    }
}

/// Moves each op of the communication stream as late as the waits between the streams allow.
fn delay_collectives(program: &mut Program) {
    let orders = StreamOrder::of_each(program);
    for (routine, order) in program.routines.iter_mut().zip(orders) {
        let mut pending = std::collections::VecDeque::new();
        for (index, op) in std::mem::take(&mut routine.ops).into_iter().enumerate() {
            if op.stream() == StreamKind::Communication {
                pending.push_back((index, op));
                continue;
            }
            let finished = order.finished_before[index][StreamKind::Communication as usize];
            while let Some((_, collective)) = pending.pop_front_if(|(index, _)| *index < finished) {
                routine.ops.push(collective);
            }
            routine.ops.push(op);
        }
        routine.ops.extend(pending.into_iter().map(|(_, op)| op));
    }
}

/// Moves each op of the communication stream as early as the waits between the streams allow.
fn hasten_collectives(program: &mut Program) {
    let orders = StreamOrder::of_each(program);
    for (routine, order) in program.routines.iter_mut().zip(orders) {
        let place = |(index, op): &(usize, Op)| match op.stream() {
            StreamKind::Compute => 2 * index + 1,
            StreamKind::Communication => 2 * order.finished_before[*index][StreamKind::Compute as usize],
        };
        let mut ops = Vec::from_iter(std::mem::take(&mut routine.ops).into_iter().enumerate());
        ops.sort_by_key(place);
        routine.ops = ops.into_iter().map(|(_, op)| op).collect();
    }
}

/// The buckets are stored in another order than they are used in: a block's norm is declared after its matrices.
#[test]
fn gathers_and_sums_that_are_late_or_early_change_no_bit() {
    for words in ["dp=3 sharded", "tp=2 sp dp=2 sharded microbatches=2"] {
        let run = [recomputing(stack_run(words), Recompute::Selective)];
        let in_order = outcomes(Backend::Cpu, &run, |_| {});
        for change in [delay_collectives, hasten_collectives] {
            let mut program = run[0].lower(0).program;
            change(&mut program);
            assert!(program.main().ops != run[0].lower(0).program.main().ops, "{words}");
            assert!(outcomes(Backend::Cpu, &run, change) == in_order, "{words}");
        }
    }
}

#[test]
fn a_tied_embedding_and_a_copied_kv_head_stay_one_weight_in_different_replicas_shards() {
    let model =
        decoder(json!({"tie_word_embeddings": true, "num_key_value_heads": 1, "initializer_range": 0.3}));
    let alone = outcomes(Backend::Cpu, &[recipe(model, "", 6, 5)], |_| {}).remove(0);
    for words in ["pp=2 dp=2 sharded microbatches=2", "tp=3 pp=2 dp=3 sharded"] {
        let run = recipe(model, words, 6, 5);
        let spread = outcomes(Backend::Cpu, &[run], |_| {}).remove(0);
        for (ours, theirs) in spread.weights.iter().flatten().zip(alone.weights.iter().flatten()) {
            assert!((ours - theirs).abs() < 1e-5, "{words}");
        }
        // `verify` compares the bits of the copies, which it finds by their regions.
        let regions = |stage: usize| {
            let parameters = run.lower((run.mesh().pp + stage) * run.mesh().tp).parameters;
            Vec::from_iter(parameters.iter().filter(|own| own.weight.name == EMBEDDING).map(|own| own.region))
        };
        assert!(!regions(0).is_empty() && regions(0) == regions(1), "{words}");
        agree(Backend::Cpu, &[TestStep::random(run)]);
    }
}

#[test]
fn twelve_tokens_at_top_2_count_24_choices_under_any_recomputation() {
    let model =
        decoder(json!({"model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.5}));
    for level in Recompute::ALL {
        let run = recomputing(recipe(model, "microbatches=2", 2, 6), level);
        let counted = |rank: &dyn Rank| {
            crate::support::with_program(rank, &run, &InitialState::Fresh, |executor, lowered| {
                Text::of([&[1, 2, 3, 4, 5, 6][..]; 2]).step(executor, RoutineId::MAIN, &lowered.feeds)?;
                let totals = lowered.program.main().ops.iter().find_map(|op| match &op.work {
                    Work::Kernel(Kernel::Sort(sort)) => Some(sort.totals),
                    _ => None,
                });
                Ok(decode(DType::F32, &executor.read(totals.unwrap())?).iter().sum::<f32>())
            })
        };
        assert_eq!(job(Backend::Cpu, 1).run(counted).unwrap(), Some(24.0), "{level:?}");
    }
}

#[test]
fn routers_one_bit_apart_route_the_second_pass_as_the_first() {
    let model =
        decoder(json!({"model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.5}));
    let cases = Recompute::ALL.map(|level| {
        let mut case = TestStep::random(recomputing(recipe(model, "dp=2 ep=2", 4, 6), level));
        for (_, router) in case.weights.iter_mut().filter(|(name, _)| name.ends_with(".gate.weight")) {
            let nudged = |value: f64, bits: usize| f32::from_bits((value as f32).to_bits() + bits as u32);
            *router = router.like(|expert, col| nudged(router.at(0, col), (expert + col) % 2).into());
        }
        case
    });
    let observed = observe(Backend::Cpu, &cases);
    assert!(observed[0].choices[0].iter().any(|chosen| *chosen != observed[0].choices[0][0]));
    observed[1..].iter().for_each(|other| assert_same_bits(other, &observed[0]));
}

fn smollm2_run(words: &str, level: Recompute) -> Recipe {
    let run = aligned_run(crate::lowering::smollm2(), words, Some(1.0));
    recomputing(Recipe { batch: 16 * 2048, seq_len: 2048, ..run }, level)
}

#[test]
fn selective_recomputation_repeats_no_gemm_and_full_all_but_each_blocks_last() {
    let replays = |words, level| {
        let program = smollm2_run(words, level).lower(0).program;
        let is_replay = |op: &&Op| op.tag.phase == Phase::Recompute && op.tag.layer == Some(1);
        let ops = program.main().ops.iter().filter(is_replay);
        Vec::from_iter(ops.map(crate::lowering::name)).join(", ")
    };
    assert_eq!(replays("", Recompute::None), "");
    assert_eq!(replays("", Recompute::Selective), "norm, pointwise, norm");
    assert_eq!(replays("", Recompute::Full), "norm, linear, norm, linear, RoPE, attention");
    assert_eq!(replays("tp=3 sp", Recompute::None), "AllGather, AllGather");
    assert_eq!(replays("tp=3 sp", Recompute::Selective), "norm, AllGather, pointwise, norm, AllGather");
}

#[test]
fn no_gradient_sum_or_gather_of_weights_is_on_the_compute_stream_and_gemms_run_beside_them() {
    for words in
        ["dp=2", "dp=2 sharded", "tp=3 dp=2 sharded", "tp=3 sp dp=4 sharded", "tp=9 sp pp=2 dp=2 sharded"]
    {
        let program = smollm2_run(words, Recompute::None).lower(0).program;
        let order = StreamOrder::new(&program, program.main());
        let ops = &program.main().ops;
        let mut beside = Vec::new();
        for (index, op) in ops.iter().enumerate() {
            let Some(collective) = op.collective() else { continue };
            if matches!(op.tag.phase, Phase::DpGradient | Phase::WeightGather) {
                assert!(op.role == Role::Background && op.stream() == StreamKind::Communication, "{op}");
            }
            if op.tag.phase == Phase::DpGradient
                && collective.group.axis == Axis::Dp
                && op.tag.layer > Some(0)
            {
                let is_gemm = |&later: &usize| matches!(ops[later].work, Work::Kernel(Kernel::Gemm(_)));
                let gemm = (index..ops.len()).find(is_gemm).unwrap();
                beside.push(order.finished_before[gemm][StreamKind::Communication as usize] <= index);
            }
        }
        assert!(!beside.is_empty() && !beside.contains(&false), "{words}: {beside:?}");
    }
}
