//! Programs: the checker, the order between streams, the arena, fusion, and loading.

use crate::ranks::{job, on_ranks, settings};
use clap::Parser;
use proptest::prelude::*;
use warpweave::backend::Reporter;
use warpweave::cli::ModelFlags;
use warpweave::launch::Backend;
use warpweave::program::kernels::Pointwise;
use warpweave::program::*;
use warpweave::tools::presets::{Mode, Preset, Settings, Training};

everywhere!(loading_refuses_a_view_outside_its_buffer, two_routines_share_weights_and_count_their_own_steps);

/// A preset's program with nothing fused.
fn as_written(preset: Preset, rank: usize) -> Program {
    preset.as_written(rank, Backend::Cpu).program.without_dead_ops()
}

/// What the checker says about a preset's programs after `damage` has changed them.
fn checker_error(mode: Mode, damage: impl Fn(&mut Vec<Program>)) -> String {
    let mut programs: Vec<Program> =
        (0..4).map(|rank| as_written(settings(mode, 8, 2).preset, rank)).collect();
    check(&programs.iter().collect::<Vec<_>>()).unwrap();
    damage(&mut programs);
    check(&programs.iter().collect::<Vec<_>>()).unwrap_err().to_string()
}

fn collectives(program: &Program) -> Vec<usize> {
    (0..program.main().ops.len()).filter(|&op| program.main().ops[op].collective().is_some()).collect()
}

#[test]
fn the_checker_rejects_a_missing_receive() {
    let message = checker_error(Mode::Pp, |programs| {
        let receive = collectives(&programs[1])[1];
        let program = &mut programs[1];
        program.buffers.iter_mut().for_each(|buffer| buffer.persistent = true);
        program.main_mut().ops.remove(receive);
    });
    assert!(
        message.contains("deadlock: rank 0 waits for rank 1 at Send in pp0 (forward, microbatch 1)"),
        "{message}"
    );
}

#[test]
fn the_checker_rejects_swapped_collectives() {
    let message = checker_error(Mode::TpSp, |programs| {
        let at = collectives(&programs[2]);
        let program = &mut programs[2];
        program.buffers.iter_mut().for_each(|buffer| buffer.persistent = true);
        program.main_mut().ops.swap(at[0], at[1]);
    });
    assert!(
        message.contains("while rank 2 is at AllGather in tp1") || message.contains("at AllReduce in dp0"),
        "{message}"
    );
}

#[test]
fn the_checker_rejects_unequal_sizes() {
    let message =
        checker_error(Mode::TpAr, |programs| programs[1] = as_written(settings(Mode::TpAr, 9, 1).preset, 1));
    assert!(message.contains("with 16384 bytes of f32, where rank 1 has 18432"), "{message}");
}

#[test]
fn the_checker_rejects_a_cycle_of_sends_and_accepts_it_as_one_exchange() {
    enum Ring {
        OneExchange,
        SendFirst,
    }
    let ring = |kind: Ring| {
        let program = |rank: usize| {
            let mut builder = Builder::new(Mesh::new(3, 1, 1), rank, 1);
            let mut sends = vec![Transfer::whole((rank + 1) % 3, builder.metric(0))];
            let receives = vec![Transfer::whole((rank + 2) % 3, builder.temporary(DType::F32, 1, 1))];
            if matches!(kind, Ring::SendFirst) {
                builder.collective(
                    Axis::Tp,
                    Operation::Exchange { sends: std::mem::take(&mut sends), receives: Vec::new() },
                );
            }
            builder.collective(Axis::Tp, Operation::Exchange { sends, receives });
            builder.finish()
        };
        check(&[0, 1, 2].map(program).each_ref())
    };
    ring(Ring::OneExchange).unwrap();
    assert!(ring(Ring::SendFirst).unwrap_err().to_string().contains("rank 0 waits for rank 1 at Send"));
}

#[test]
fn a_check_of_some_ranks_sees_the_faults_between_them() {
    let check = |batches: [u64; 2]| {
        let chain = |(rank, batch)| {
            Chain::new(&as_written(settings(Mode::TpAr, batch, 1).preset, rank), &[2, 3]).unwrap()
        };
        check_chains([2, 3].into_iter().zip(batches).map(chain).collect())
    };
    check([8, 8]).unwrap();
    assert!(check([8, 9]).unwrap_err().to_string().contains("rank 2 waits for rank 3 at AllReduce in tp1"));
}

#[test]
fn the_checker_rejects_reading_what_nothing_wrote() {
    assert!(
        checker_error(Mode::TpAr, |programs| drop(programs[0].main_mut().ops.remove(0)))
            .contains("nothing has written")
    );
}

#[test]
fn fusing_saves_kernels_and_keeps_the_bits() {
    let base = settings(Mode::TpAr, 9, 1);
    let settings =
        Settings { preset: Preset { d_model: 24, hidden: 40, dtype: DType::Bf16, ..base.preset }, ..base };
    let mut training = Training::new(settings, Backend::Cpu).unwrap();
    let weights =
        |training: &Training| job(Backend::Cpu, 4).run(|rank| training.run(rank)).unwrap().unwrap().weights;
    let fused = weights(&training);
    let kernels = training.ranks[0].program.main().ops.len();
    for (rank, lowered) in training.ranks.iter_mut().enumerate() {
        lowered.program = as_written(settings.preset, rank);
    }
    assert_eq!(training.ranks[0].program.main().ops.len(), kernels + 2);
    assert!(weights(&training) == fused);
}

#[test]
fn a_chain_of_temporaries_needs_room_for_only_two() {
    let mut builder = Builder::new(Mesh::new(1, 1, 1), 0, 1);
    let mut input = builder.temporary(DType::F32, 256, 256);
    for _ in 0..20 {
        let out = builder.like(input);
        builder
            .kernel(Pointwise { input: std::mem::replace(&mut input, out), epilogue: Epilogue::store(out) });
    }
    let program = builder.finish();
    assert_eq!(Arena::new(&program, &StreamOrder::of_each(&program)).bytes >> 18, 2);
}

fn loading_refuses_a_view_outside_its_buffer(backend: Backend) {
    on_ranks(backend, 2, |rank| {
        type Damage = fn(&mut View);
        let cases: [(Damage, &str); 4] = [
            (|view| view.mat.rows += 1, "past the end of a buffer"),
            (|view| view.mat.address += 4, "past the end of a buffer"),
            (|view| view.mat.stride = u64::MAX, "past the end of a buffer"),
            (|view| view.buffer = 99, "there is no buffer 99"),
        ];
        // The view is in the second routine, and the checker is never called.
        let program = |damage: Damage| {
            let mut builder = Builder::new(Mesh::new(2, 1, 1), rank.rank(), 1);
            let input = builder.initialised(DType::F32, 4, 8, || vec![0; 4 * 8 * 4]);
            let copy = builder.like(input);
            builder.kernel(Pointwise { input, epilogue: Epilogue::store(copy) });
            builder.begin_routine(1);
            let mut out = builder.like(input);
            damage(&mut out);
            builder.kernel(Pointwise { input, epilogue: Epilogue::store(out) });
            builder.finish()
        };
        for (damage, cause) in cases {
            let error = rank.load(&program(damage), &[]).err().expect(cause);
            assert!(
                error.kind() == warpweave::ErrorKind::Input && error.to_string().contains(cause),
                "{error}"
            );
        }
        rank.load(&program(|_| {}), &[]).map(drop)
    });
}

fn two_routines_share_weights_and_count_their_own_steps(backend: Backend) {
    const WIDTH: u64 = 8;
    on_ranks(backend, 2, |rank| {
        let mut builder = Builder::new(Mesh::new(2, 1, 1), rank.rank(), 1);
        let mut filled = |value: f32| {
            builder.initialised(DType::F32, 1, WIDTH, move || value.to_le_bytes().repeat(WIDTH as usize))
        };
        let weight = filled(0.0);
        let increment = filled(1.0 + rank.rank() as f32);

        // The main routine adds the sum of both ranks' increments, which is 3, to the weight.
        let update = builder.like(weight);
        builder.collective(Axis::Tp, Operation::AllReduce { input: increment, out: update });
        builder.kernel(Pointwise { input: update, epilogue: Epilogue::accumulate(weight) });

        // The second routine reports the sum of both ranks' weights.
        let evaluate = builder.begin_routine(WIDTH);
        let total = builder.like(weight);
        builder.collective(Axis::Tp, Operation::AllReduce { input: weight, out: total });
        builder.kernel(Pointwise { input: total, epilogue: Epilogue::store(builder.metrics()) });
        let program = builder.finish();

        let arena = Arena::new(&program, &StreamOrder::of_each(&program));
        assert_eq!(arena.offset(update.buffer), arena.offset(total.buffer));

        let mut executor = rank.load(&program, &[])?;
        let mut reported = Vec::new();
        for (training_steps, evaluation_steps) in [(2, 1), (5, 2)] {
            executor.run(training_steps, &mut drop)?;
            executor.drive(
                evaluate,
                evaluation_steps,
                &mut Reporter(&mut |step| reported.push(step.metrics)),
            )?;
        }
        assert_eq!(reported, [12.0, 42.0, 42.0].map(|total| vec![total; WIDTH as usize]));
        assert_eq!(executor.read(program.main().step)?, 7u64.to_le_bytes());
        assert_eq!(executor.read(program.routines[evaluate.0].step)?, 3u64.to_le_bytes());
        Ok(())
    });
}

/// Panics unless each op that waits for a peer starts after the previous such op has ended. Returns how often the
/// two are on different streams, where only a wait can order them.
fn assert_one_collective_in_flight(program: &Program) -> usize {
    let mut crossings = 0;
    for routine in &program.routines {
        let waits = StreamOrder::new(program, routine).waits;
        // For each op, the latest collective that is certain to have ended when that op has.
        let mut ended: Vec<Option<usize>> = Vec::new();
        let mut last_on_stream = [None; 2];
        let mut last_collective = None;
        for (index, op) in routine.ops.iter().enumerate() {
            let predecessors = [last_on_stream[op.stream() as usize].replace(index), waits[index]];
            let ended_before = predecessors.into_iter().flatten().filter_map(|earlier| ended[earlier]).max();
            if op.collective().is_none() {
                ended.push(ended_before);
                continue;
            }
            assert_eq!(ended_before, last_collective, "op {index}, {op}, may run beside another collective");
            let previous = last_collective.replace(index);
            crossings +=
                usize::from(previous.is_some_and(|previous| routine.ops[previous].stream() != op.stream()));
            ended.push(Some(index));
        }
    }
    crossings
}

/// Runs [`assert_one_collective_in_flight`] on a program as it was lowered, and after each rewrite that moves
/// collectives to the compute stream.
fn assert_one_in_flight_on_every_transport(program: Program) -> usize {
    let policies = [CollectivePolicy::AsWritten, CollectivePolicy::Unfused, CollectivePolicy::Fused];
    let variants = policies.map(|policy| program.clone().with_collective_policy(policy));
    variants.iter().map(assert_one_collective_in_flight).sum()
}

#[test]
fn presets_have_at_most_one_collective_in_flight() {
    let mut crossings = 0;
    for (mode, microbatches) in
        [(Mode::TpAr, 1), (Mode::TpSp, 1), (Mode::Pp, 8), (Mode::EpBalanced, 1), (Mode::EpSkewed, 1)]
    {
        // At these sizes the activations' collectives are small enough for the compute stream, and the weights' are not.
        let preset = Preset {
            d_model: 2048,
            hidden: 4096,
            dtype: DType::Bf16,
            ..settings(mode, 128, microbatches).preset
        };
        for rank in 0..4 {
            crossings += assert_one_in_flight_on_every_transport(as_written(preset, rank));
        }
    }
    assert!(crossings > 0);
}

#[test]
fn models_have_at_most_one_collective_in_flight() {
    #[derive(Parser)]
    struct CommandLine {
        #[command(flatten)]
        flags: ModelFlags,
    }
    for layout in [
        "--model mlp --tp 2 --dp 2",
        "--model swiglu --tp 2 --sp --dp 2",
        "--model swiglu --tp 2 --sp --pp 2 --dp 2 --microbatches 4",
        "--model mlp --pp 4 --dp 2 --microbatches 8",
        "--model moe --dp 4 --ep 2",
    ] {
        let line = format!("runtime {layout} --d-model 2048 --hidden 4096 --batch 128 --dtype bf16");
        let recipe = CommandLine::try_parse_from(line.split(' ')).unwrap().flags.recipe().unwrap();
        let programs = (0..recipe.mesh().world()).map(|rank| recipe.lower(rank).program);
        assert!(programs.map(assert_one_in_flight_on_every_transport).sum::<usize>() > 0, "{layout}");
    }
}

/// What an op of a random program is.
#[derive(Clone, Copy, Debug)]
enum OpKind {
    Kernel,
    Collective(StreamKind),
}

/// The rows of eight buffers, and ops that each copy a row from one of them to another.
fn random_ops() -> impl Strategy<Value = (Vec<u64>, Vec<RowCopy>)> {
    let kind = prop_oneof![
        2 => Just(OpKind::Kernel),
        2 => Just(OpKind::Collective(StreamKind::Communication)),
        1 => Just(OpKind::Collective(StreamKind::Compute)),
    ];
    let copy = (0..8usize, 0..8usize, 0..2u64, kind).prop_map(|(from, to, row, kind)| RowCopy {
        from,
        to,
        row,
        kind,
    });
    (prop::collection::vec(2..9u64, 8), prop::collection::vec(copy, 1..30))
}

#[derive(Clone, Copy, Debug)]
struct RowCopy {
    from: usize,
    to: usize,
    row: u64,
    kind: OpKind,
}

fn program_of(buffer_rows: &[u64], copies: &[RowCopy]) -> Program {
    let mut builder = Builder::new(Mesh::new(1, 1, 1), 0, 1);
    let views: Vec<View> = buffer_rows.iter().map(|&rows| builder.temporary(DType::F32, rows, 64)).collect();
    for copy in copies {
        let input = views[copy.from].rows(copy.row, 1);
        let out = views[copy.to].rows(copy.row, 1);
        match copy.kind {
            OpKind::Kernel => builder.kernel(Pointwise { input, epilogue: Epilogue::store(out) }),
            OpKind::Collective(_) => builder.collective(Axis::Tp, Operation::AllReduce { input, out }),
        }
    }
    let mut program = builder.finish();
    for (op, copy) in program.main_mut().ops.iter_mut().zip(copies) {
        op.on_compute_stream = matches!(copy.kind, OpKind::Collective(StreamKind::Compute));
    }
    program
}

proptest! {
    #[test]
    fn random_programs_have_at_most_one_collective_in_flight((buffer_rows, copies) in random_ops()) {
        assert_one_collective_in_flight(&program_of(&buffer_rows, &copies));
    }

    #[test]
    fn ops_that_may_run_together_never_touch_the_same_memory((buffer_rows, copies) in random_ops()) {
        let program = program_of(&buffer_rows, &copies);
        let order = StreamOrder::new(&program, program.main());
        let last_uses = program.last_uses(program.main());
        let arena = Arena::new(&program, std::slice::from_ref(&order));

        // Which ops each one follows, from the streams' order and the waits alone.
        let mut follows: Vec<u64> = Vec::new();
        for (later, op) in program.main().ops.iter().enumerate() {
            let previous = (0..later).rfind(|&earlier| program.main().ops[earlier].stream() == op.stream());
            follows.push([previous, order.waits[later]].into_iter().flatten().fold(0, |set, op| set | follows[op] | 1 << op));
            for earlier in 0..later {
                for ((a, a_access), (b, b_access)) in program.main().ops[earlier].accesses().into_iter().flat_map(|a| op.accesses().into_iter().map(move |b| (a, b))) {
                    if arena.resolve(0, a).address == arena.resolve(0, b).address {
                        let harmless = a.buffer == b.buffer && (a_access, b_access) == (Access::Read, Access::Read);
                        prop_assert!(harmless || follows[later] >> earlier & 1 == 1);
                        prop_assert!(a.buffer == b.buffer || last_uses[a.buffer] < Some(later));
                    }
                }
            }
        }
    }
}
