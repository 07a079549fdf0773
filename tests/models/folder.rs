//! A run's output folder: no mistaken command may lose the work in it.

use crate::checkpoints::{are_the_same, fails, running};
use crate::fixtures::{WorkDir, load, metadata, npy, random};
use crate::ranks::{is_refused, succeeds};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Stdio};
use std::time::Duration;
use warpweave::launch::{Device, Placement, Transport};
use warpweave::train::{InitialState, RunFiles, TrainingRun};

pub const MODEL: &str = "--model swiglu --layers 1 --d-model 8 --hidden 16 --batch 8";
const DATA: &str = "--data x.npy --targets y.npy";
const CHECKPOINT: &str = "d/checkpoint.safetensors";

fn with_data() -> WorkDir {
    let dir = WorkDir::new();
    dir.put_data(50, 8);
    dir
}

fn signal(child: &Child, signal: i32) {
    // SAFETY: the child has not been waited for, so its id is still its own.
    unsafe { libc::kill(child.id() as libc::pid_t, signal) };
}

#[test]
fn a_resume_without_its_data_is_refused_and_one_without_a_model_takes_all_from_the_checkpoint() {
    let dir = with_data();
    let run = format!("{MODEL} {DATA} --lr 0.02 --clip 0.5 --dtype bf16 --tp 2 --seed 18446744073709551615");
    dir.train(&format!("{run} --steps 9 --save straight"));
    dir.train(&format!("{run} --steps 4 --save d"));
    let before = dir.read(CHECKPOINT);
    is_refused(
        &mut dir.command(&format!("train {MODEL} --save d --resume d")),
        "would go on with random rows",
    );
    assert!(dir.read(CHECKPOINT) == before);
    assert!(!dir.train("--resume d --steps 9").contains("changed"));
    are_the_same(&dir, ["straight", "d"]);
}

#[test]
fn a_checkpoint_of_the_first_release_resumes_without_a_model() {
    let dir = WorkDir::new();
    dir.put_data(7, 4);
    dir.put(CHECKPOINT, include_bytes!("../data/checkpoint-1.safetensors"));
    is_refused(&mut dir.command("train --resume d"), "give --data and --targets");
    let printed = dir.train(&format!("--resume d {DATA} --steps 5"));
    assert!(printed.contains("top 1 of 2 experts") && !printed.contains("changed"), "{printed}");
    assert_eq!(dir.column("d", "step"), [4.0, 5.0]);
}

#[test]
fn moved_data_is_recognised_and_other_data_of_the_same_length_is_named() {
    let dir = with_data();
    dir.train(&format!("{MODEL} {DATA} --steps 2 --save d"));
    std::fs::rename(dir.path("x.npy"), dir.path("moved.npy")).unwrap();
    assert!(!dir.train("--resume d --steps 3 --data moved.npy").contains("changed"));
    dir.put("y.npy", npy("<f4", &[50, 8], bytemuck::cast_slice(&random(9, 400))));
    let printed = dir.train("--resume d --steps 4");
    assert!(
        printed.contains("y.npy is not the data that") && !printed.contains("moved.npy is not"),
        "{printed}"
    );
}

#[test]
fn a_folder_given_as_a_model_gives_its_newest_weights_and_their_step() {
    let dir = WorkDir::new();
    dir.train(&format!("{MODEL} --steps 5 --save d"));
    let stale = dir.read("d/model.safetensors");
    assert!(dir.train("--model swiglu --init d --steps 0").contains("d/model.safetensors at step 5"));
    dir.train("--resume d --steps 20");
    let newest = load(&dir.path("d/model.safetensors"));
    // A kill between the checkpoint and the export leaves this.
    dir.put("d/model.safetensors", stale);
    let printed = dir.train("--model swiglu --init d --steps 0 --save copy");
    assert!(printed.contains("d/checkpoint.safetensors at step 20"), "{printed}");
    assert!(load(&dir.path("copy/model.safetensors")) == newest);
}

#[test]
fn a_preset_replaces_no_models_export_and_sets_its_own_aside() {
    let dir = WorkDir::new();
    dir.train(&format!("{MODEL} --steps 2 --save out"));
    std::fs::remove_file(dir.path("out/checkpoint.safetensors")).unwrap();
    let trained = dir.read("out/model.safetensors");
    is_refused(&mut dir.command("train --save out"), "With no --model, a preset would run");
    assert!(dir.read("out/model.safetensors") == trained);

    dir.put("notes.txt", "mine");
    let preset = "--d-model 8 --hidden 8 --save preset --output-dir rows";
    dir.train(&format!("{preset} --cycles 1 --trace notes.txt"));
    let first = ["preset/model.safetensors", "rows/iterations_rank0.csv"].map(|name| dir.read(name));
    dir.train(&format!("{preset} --cycles 2"));
    let kept = ["preset/earlier-1/model.safetensors", "rows/earlier-1/iterations_rank0.csv"]
        .map(|name| dir.read(name));
    assert!(kept == first && dir.read("earlier-1/notes.txt") == b"mine");
}

#[test]
fn no_row_of_the_metrics_is_lost() {
    let dir = with_data();
    dir.train(&format!("{MODEL} {DATA} --steps 30 --save d"));
    let losses = dir.column("d", "loss");
    let as_a_spreadsheet_saves_it =
        format!("\u{feff}{}", dir.text("d/metrics.csv").trim_end().replace('\n', "\r\n"));
    dir.put("d/metrics.csv", as_a_spreadsheet_saves_it);
    dir.train("--resume d --steps 31");
    assert!(dir.column("d", "loss")[..30] == losses && dir.column("d", "step")[30..] == [31.0]);

    let history = dir.text("d/metrics.csv");
    let evaluation = format!("train {MODEL} {DATA} --init d --steps 1 --lr 0 --output-dir d");
    let notes = dir.notes(&evaluation);
    assert!(notes.contains("d/metrics.csv is now in d/earlier-2"), "{notes}");
    assert_eq!(dir.text("d/earlier-2/metrics.csv"), history);
    // The evaluation's row is not taken for the run's first.
    dir.train("--resume d --steps 32");
    assert!(dir.column("d", "step") == [32.0] && dir.column("d/earlier-3", "step") == [1.0]);

    let with_semicolons = dir.text("d/metrics.csv").replace(',', ";");
    dir.put("d/metrics.csv", &with_semicolons);
    dir.train("--resume d --steps 33");
    assert_eq!(dir.text("d/earlier-4/metrics.csv"), with_semicolons);
}

#[test]
fn a_branch_from_an_earlier_checkpoint_keeps_the_later_rows() {
    let dir = WorkDir::new();
    dir.train(&format!("{MODEL} --steps 6 --save d --save-every 3 --keep 2"));
    dir.train(&format!("{MODEL} --steps 4 --resume d/checkpoint-00000003.safetensors --output-dir d"));
    assert!(dir.column("d", "step").len() == 4 && dir.column("d/earlier-1", "step").len() == 6);
}

#[test]
fn a_run_that_starts_slowly_does_not_replace_the_checkpoint_of_one_that_overtook_it() {
    let dir = WorkDir::new();
    let files = RunFiles { save: Some(dir.path("d")), ..RunFiles::default() };
    let slow = TrainingRun::new(crate::support::recipe(MODEL), 1, files, None, InitialState::Fresh).unwrap();
    dir.train(&format!("{MODEL} --steps 7 --save d"));
    let placement = Placement::choose(Device::Cpu, Transport::Auto, 1).unwrap();
    let error =
        placement.job(Duration::from_secs(9)).run(|rank| slow.train(rank, &placement, &|_| {})).unwrap_err();
    assert!(error.to_string().contains("already has a checkpoint"), "{error}");
    assert_eq!(metadata(&dir.path(CHECKPOINT), "step"), "7");
}

#[test]
fn a_replaced_file_keeps_its_permissions() {
    let dir = WorkDir::new();
    dir.train(&format!("{MODEL} --steps 1 --save d"));
    let files = ["checkpoint.safetensors", "model.safetensors", "metrics.csv", "run.toml", "report.html"];
    let paths = files.map(|name| dir.path("d").join(name));
    paths.iter().for_each(|path| std::fs::set_permissions(path, PermissionsExt::from_mode(0o640)).unwrap());
    dir.train("--resume d --steps 2 --tp 2");
    assert_eq!(paths.map(|path| path.metadata().unwrap().permissions().mode() & 0o777), [0o640; 5]);
}

#[test]
fn a_hang_up_saves_the_run() {
    let dir = WorkDir::new();
    let mut command = dir.command(&format!("train {MODEL} --steps 100000000 --save d"));
    // SAFETY: the call is safe between fork and exec. The tests themselves may be under `nohup`.
    let heed_hang_ups = || {
        unsafe { libc::signal(libc::SIGHUP, libc::SIG_DFL) };
        Ok(())
    };
    unsafe { std::os::unix::process::CommandExt::pre_exec(&mut command, heed_hang_ups) };
    let mut child = running(command);
    signal(&child, libc::SIGHUP);
    assert!(child.wait().unwrap().success());
    assert_eq!(metadata(&dir.path(CHECKPOINT), "step"), dir.column("d", "step").len().to_string());
}

#[test]
fn a_data_file_that_is_shortened_during_a_run_is_named() {
    let dir = with_data();
    let mut command = dir.command(&format!("train {MODEL} {DATA} --steps 100000000"));
    command.stderr(Stdio::piped());
    let mut child = running(command);
    std::fs::File::create(dir.path("y.npy")).unwrap();
    let mut message = String::new();
    child.stderr.take().unwrap().read_to_string(&mut message).unwrap();
    assert!(child.wait().unwrap().code() == Some(1) && message.contains("y.npy was shortened"), "{message}");
}

#[test]
fn targets_whose_dimensions_are_in_another_order_are_refused() {
    let dir = WorkDir::new();
    for (name, shape) in [("x.npy", &[4, 6, 8][..]), ("y.npy", &[6, 4, 8]), ("flat.npy", &[24, 8])] {
        dir.put(name, npy("<f4", shape, bytemuck::cast_slice(&random(1, 192))));
    }
    is_refused(&mut dir.command(&format!("train {MODEL} {DATA}")), "would be paired wrongly");
    dir.train(&format!("{MODEL} --data x.npy --targets flat.npy --steps 1"));
}

#[test]
fn a_full_standard_output_fails_the_command_and_a_formula_stays_text() {
    let dir = WorkDir::new();
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    fails(dir.command(&format!("plan {MODEL} --json")).stdout(full), "standard output cannot be written");
    succeeds(&mut dir.command("train --d-model 8 --hidden 8 --cycles 1 --config =1+1 --output-dir out"));
    for table in ["out/iterations_rank0.csv", "out/operations_rank0.csv"] {
        assert!(dir.text(table).contains(",'=1+1,") && !dir.text(table).contains(",=1+1"), "{table}");
    }
}

#[test]
fn a_hundred_kills_at_random_moments_end_in_the_bits_of_an_unbroken_run() {
    let dir = with_data();
    let run = format!(
        "--model moe --experts 4 --layers 2 --d-model 8 --hidden 16 --batch 12 --tp 2 --dp 2 --ep 2 --dtype bf16 {DATA} \
         --lr-warmup 9 --lr-decay-steps 100000 --clip 0.1"
    );
    dir.train(&format!("{run} --steps 0 --save d --save-every 1 --keep 2"));
    let mut during_a_save = 0;
    for (kill, normal) in random(7, 100).into_iter().enumerate() {
        let mut command = dir.command("train --resume d --steps 1000000");
        command.stdout(Stdio::null()).stderr(Stdio::null());
        // One kill in four falls into the start, and the others into the steps.
        let mut child = if kill % 4 == 0 { command.spawn().unwrap() } else { running(command) };
        std::thread::sleep(Duration::from_secs_f32(0.02 * normal.abs()));
        assert!(child.try_wait().unwrap().is_none(), "the run ended before kill {kill}");
        child.kill().and_then(|()| child.wait()).unwrap();
        during_a_save += usize::from(dir.path("d/checkpoint.safetensors.partial").exists());
    }
    let reached: u64 = metadata(&dir.path(CHECKPOINT), "step").parse().unwrap();
    println!("{during_a_save} kills left a save unfinished, and the run reached step {reached}");
    assert!(during_a_save > 10 && reached > 5);
    dir.train(&format!("--resume d --steps {}", reached + 2));
    dir.train(&format!("{run} --steps {} --save straight", reached + 2));
    are_the_same(&dir, ["straight", "d"]);
}
