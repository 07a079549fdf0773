//! A stack's sharded optimiser and its recomputation.

use crate::fixtures::{WorkDir, load};
use crate::hazards::zero_mlp;
use crate::ranks::{is_refused, succeeds};
use crate::support::{agrees, recipe};
use warpweave::launch::Backend;
use warpweave::tools::verify::TestStep;

everywhere!(a_replica_whose_part_is_empty_still_takes_part);

/// The weights have only 5, 5, 5 and 1 elements, so all of them fall in the first replica's shard.
fn a_replica_whose_part_is_empty_still_takes_part(backend: Backend) {
    let line =
        "--model mlp --bare --layers 1 --d-model 1 --hidden 5 --batch 8 --dp 4 --shard-optimizer --clip 0.1";
    let run = recipe(line);
    assert!(run.lower(3).parameters.is_empty());
    agrees(backend, line, &TestStep::random(run));
}

#[test]
fn microbatches_with_gradients_of_1_2_and_4_add_up_to_7_in_every_shard() {
    let mut case =
        zero_mlp("--layers 1 --d-model 128 --hidden 3 --batch 6 --dp 2 --microbatches 3 --shard-optimizer");
    case.targets = case.targets.like(|row, _| -192.0 * [1.0, 2.0, 4.0][row % 3]);
    let gradients = agrees(Backend::Cpu, "three microbatches", &case).unwrap().gradients;
    assert_eq!(gradients["layers.0.down_proj.bias"].values, [7.0; 128]);
}

const RUN: &str = "--model swiglu --layers 2 --d-model 18 --hidden 23 --batch 12 --dtype bf16 --lr 0.01";

#[test]
fn a_checkpoint_does_not_depend_on_sharding_or_recomputation() {
    let dir = WorkDir::new();
    let tensors = |folder: &str| load(&dir.path(&format!("{folder}/checkpoint.safetensors")));
    let run = format!("{RUN} --tp 2 --dp 3");
    dir.train(&format!("{run} --steps 4 --save plain"));
    dir.train(&format!("{run} --steps 1 --save mixed --shard-optimizer"));
    dir.train("--resume mixed --steps 2 --shard-optimizer=false --recompute full");
    dir.train("--resume mixed --steps 3 --shard-optimizer --recompute selective");
    let said = dir.train("--resume mixed --steps 4");
    assert!(said.contains("sharded optimiser, selective recomputation"), "{said}");
    assert!(tensors("mixed") == tensors("plain"));
    assert_eq!(dir.read("mixed/model.safetensors"), dir.read("plain/model.safetensors"));
}

#[test]
fn the_flags_work_in_a_file_and_are_refused_or_named_where_they_cannot_apply() {
    let dir = WorkDir::new();
    for (value, is_sharded) in [("true", true), ("false", false)] {
        dir.put("run.toml", format!("shard-optimizer = {value}\nrecompute = \"full\"\n"));
        let said = succeeds(&mut dir.command(&format!("verify run.toml {RUN} --dp 2")));
        assert!(said.contains("full recomputation") && said.contains("sharded") == is_sharded, "{said}");
    }
    assert!(dir.notes(&format!("train {RUN} --steps 1 --shard-optimizer")).contains("no effect: --dp is 1"));
    is_refused(&mut dir.command(&format!("train {RUN} --recompute some")), "selective");
    is_refused(&mut dir.command(&format!("train {RUN} --shard-optimizer=2")), "true, false");
    is_refused(&mut dir.command("train --mode pp --recompute full"), "--recompute");
    is_refused(&mut dir.command("train --shard-optimizer"), "--model");
}
