//! What is worked out from a program: the checker, the streams, the arena and fusion.

use crate::ranks::{job, settings};
use proptest::prelude::*;
use warpweave::launch::Backend;
use warpweave::program::kernels::Pointwise;
use warpweave::program::*;
use warpweave::tools::presets::{Mode, Preset};
use warpweave::tools::presets::{Settings, Training};

fn verdict(mode: Mode, damage: impl Fn(&mut Vec<Program>)) -> String {
    let mut programs: Vec<Program> =
        (0..4).map(|rank| settings(mode, 8, 2).preset.training(rank, true).program).collect();
    check(&programs.iter().collect::<Vec<_>>()).unwrap();
    damage(&mut programs);
    check(&programs.iter().collect::<Vec<_>>()).unwrap_err().to_string()
}

fn collectives(program: &Program) -> Vec<usize> {
    (0..program.main().ops.len()).filter(|&op| program.main().ops[op].collective().is_some()).collect()
}

#[test]
fn the_checker_rejects_a_missing_receive() {
    let message = verdict(Mode::Pp, |programs| {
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
    let message = verdict(Mode::TpSp, |programs| {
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
    let message = verdict(Mode::TpAr, |programs| {
        programs[1] = settings(Mode::TpAr, 9, 1).preset.training(1, true).program
    });
    assert!(message.contains("with 16384 bytes of f32, where rank 1 has 18432"), "{message}");
}

#[test]
fn the_checker_rejects_a_cycle_of_sends_and_accepts_it_as_one_exchange() {
    let ring = |together: bool| {
        let program = |rank: usize| {
            let mut builder = Builder::new(Mesh::new(3, 1, 1), rank, 1);
            let mut sends = vec![Transfer::whole((rank + 1) % 3, builder.metric(0))];
            let receives = vec![Transfer::whole((rank + 2) % 3, builder.temporary(DType::F32, 1, 1))];
            if !together {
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
    ring(true).unwrap();
    assert!(ring(false).unwrap_err().to_string().contains("rank 0 waits for rank 1 at Send"));
}

#[test]
fn a_check_of_some_ranks_sees_the_faults_between_them() {
    let check = |batches: [u64; 2]| {
        let chain = |(rank, batch)| {
            Chain::new(&settings(Mode::TpAr, batch, 1).preset.training(rank, true).program, &[2, 3]).unwrap()
        };
        check_chains([2, 3].into_iter().zip(batches).map(chain).collect())
    };
    check([8, 8]).unwrap();
    assert!(check([8, 9]).unwrap_err().to_string().contains("rank 2 waits for rank 3 at AllReduce in tp1"));
}

#[test]
fn the_checker_rejects_reading_what_nothing_wrote() {
    assert!(
        verdict(Mode::TpAr, |programs| drop(programs[0].main_mut().ops.remove(0)))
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
    let kernels = training.steps[0].program.main().ops.len();
    training.steps = (0..4).map(|rank| settings.preset.training(rank, true)).collect();
    assert_eq!(training.steps[0].program.main().ops.len(), kernels + 2);
    assert!(weights(&training) == fused);
}

#[test]
fn a_chain_of_temporaries_takes_two_places() {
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

proptest! {
    /// Each op copies rows of one buffer to another, on either stream.
    #[test]
    fn ops_that_may_run_together_never_touch_the_same_memory(
        sizes in prop::collection::vec(2..9u64, 8),
        copies in prop::collection::vec((0..8usize, 0..8usize, 0..2u64, any::<bool>()), 1..30),
    ) {
        let mut builder = Builder::new(Mesh::new(1, 1, 1), 0, 1);
        let views: Vec<View> = sizes.iter().map(|&rows| builder.temporary(DType::F32, rows, 64)).collect();
        for (from, to, row, communicates) in copies {
            let input = views[from].rows(row, 1);
            let out = views[to].rows(row, 1);
            if communicates {
                builder.collective(Axis::Tp, Operation::AllReduce { input, out });
            } else {
                builder.kernel(Pointwise { input, epilogue: Epilogue::store(out) });
            }
        }
        let program = builder.finish();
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
