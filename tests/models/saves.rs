//! Saves in the background, by ranks that each write their own pieces.

use crate::fixtures::{WorkDir, load, metadata, safetensors};
use crate::ranks::{PEER, job, turn};
use crate::support::flags;
use safetensors::tensor::Dtype;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::sync::Mutex;
use std::time::Duration;
use warpweave::Result;
use warpweave::launch::{Backend, Device, Placement, Transport};
use warpweave::train::{Ending, RunEvent, RunFiles, TrainingData, TrainingRun};

const RUN: &str = "--model moe --experts 4 --layers 2 --d-model 16 --hidden 24 --batch 20 --lr 0.01";

/// A run of a stack on `x.npy` and `y.npy` that saves to a folder.
fn run(dir: &WorkDir, line: &str, steps: u64, folder: &str) -> TrainingRun {
    let [x, y, folder] = ["x.npy", "y.npy", folder].map(|name| dir.path(name).display().to_string());
    let flags = flags(&format!("{line} --data {x} --targets {y} --save {folder}"));
    let recipe = flags.recipe().unwrap();
    let files = RunFiles { metrics: None, ..flags.files() };
    let data = files.open_data(&recipe).unwrap();
    let initial = files.initial_state(&recipe, None).unwrap();
    let data = data.map(|data| std::sync::Arc::new(data) as std::sync::Arc<dyn TrainingData>);
    TrainingRun::new(recipe, steps, files, data, initial).unwrap()
}

/// Gives each rank its own `TrainingRun`, as separate processes would have, and returns how each ended.
fn train(backend: Backend, runs: &[TrainingRun], listener: impl Fn(RunEvent) + Sync) -> Vec<Result<Ending>> {
    let device = if backend == Backend::Cpu { Device::Cpu } else { Device::Cuda };
    let placement = Placement::choose(device, Transport::Auto, runs.len()).unwrap();
    let endings = Mutex::new(Vec::new());
    let on_rank = |rank: &dyn warpweave::backend::Rank| {
        let ending = runs[rank.rank()].train(rank, &placement, &listener);
        endings.lock().unwrap().push(ending);
        Ok(())
    };
    job(backend, runs.len()).run(on_rank).unwrap();
    endings.into_inner().unwrap()
}

fn trains(backend: Backend, runs: &[TrainingRun], listener: impl Fn(RunEvent) + Sync) {
    train(backend, runs, listener).into_iter().for_each(|ending| _ = ending.unwrap());
}

fn slow_background_saves_have_the_bytes_of_blocking_ones(backend: Backend, line: &str, d_model: usize) {
    let _turn = turn(backend);
    let dir = WorkDir::new();
    dir.put_data(47, d_model);
    let on_4_ranks = |flags: &str, steps, folder, writer_delay| {
        [(); 4].map(|()| TrainingRun { writer_delay, ..run(&dir, &format!("{line} {flags}"), steps, folder) })
    };
    let events = Mutex::new(Vec::new());
    let runs = on_4_ranks("--save-every 2 --keep 3", 6, "out", Duration::from_millis(500));
    trains(backend, &runs, |event| match event {
        RunEvent::Step(record) => events.lock().unwrap().push(format!("step {}", record.step)),
        RunEvent::Saved { step, .. } => events.lock().unwrap().push(format!("saved {step}")),
        _ => {}
    });
    let events = events.into_inner().unwrap().join(", ");
    assert!(events.contains("step 3, step 4, saved 2, step 5, step 6, saved 4"), "{events}");
    for (steps, folder) in [(2, "two"), (4, "four")] {
        trains(backend, &on_4_ranks("", steps, folder, Duration::ZERO), |_| {});
        let blocking = dir.read(&format!("{folder}/checkpoint.safetensors"));
        assert!(dir.read(&format!("out/checkpoint-0000000{steps}.safetensors")) == blocking, "{steps}");
    }
}

#[test]
fn background_saves_that_are_slower_than_two_steps_have_the_bytes_of_blocking_ones() {
    let line = format!("{RUN} --tp 2 --dp 2 --ep 2");
    slow_background_saves_have_the_bytes_of_blocking_ones(Backend::Cpu, &line, 16);
}

#[test]
#[ignore = "needs a GPU"]
fn background_saves_have_the_bytes_of_blocking_ones_on_the_gpu() {
    // A shard goes to the device in two pieces.
    let line = "--model mlp --layers 1 --d-model 1024 --hidden 8448 --batch 256 --dtype bf16 --tp 2 --dp 2";
    slow_background_saves_have_the_bytes_of_blocking_ones(PEER, line, 1024);
}

#[test]
fn numbered_gate_and_up_weights_and_their_moments_keep_their_places_from_tp_2_x_dp_3_to_dp_4() {
    let dir = WorkDir::new();
    let model = "--model swiglu --bare --layers 1 --d-model 13 --hidden 15 --batch 12";
    dir.train(&format!("{model} --steps 1 --save shapes"));
    let mut numbered = load(&dir.path("shapes/checkpoint.safetensors"));
    let values = numbered.values_mut().flat_map(|(_, values)| values);
    values.zip(1u16..).for_each(|(value, number)| *value = number.into());
    let views = numbered.iter().map(|(name, (shape, values))| {
        (
            name,
            safetensors::tensor::TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values))
                .unwrap(),
        )
    });
    let (_, header) =
        safetensors::SafeTensors::read_metadata(&dir.read("shapes/checkpoint.safetensors")).unwrap();
    let mut keys = header.metadata().clone().unwrap();
    keys.retain(|key, _| !key.contains("checksum"));
    dir.put("numbered", safetensors::serialize(views, Some(keys)).unwrap());
    for sharded in [false, true] {
        let run = format!("{model} --steps 1 --shard-optimizer={sharded}");
        dir.train(&format!("{run} --resume numbered --save six-{sharded} --tp 2 --dp 3"));
        dir.train(&format!("{run} --resume six-{sharded} --save four-{sharded} --dp 4"));
        for folder in ["six", "four"] {
            let saved = load(&dir.path(&format!("{folder}-{sharded}/checkpoint.safetensors")));
            assert!(numbered.len() == 9 && saved == numbered, "{folder}, {sharded}");
        }
    }
}

#[test]
fn a_save_and_an_export_right_after_an_update_have_the_updated_weights_of_every_shard() {
    ["", "--shard-optimizer"].into_iter().for_each(a_save_has_the_updated_weights);
}

fn a_save_has_the_updated_weights(flags: &str) {
    let dir = WorkDir::new();
    let model = format!(
        "--model swiglu --layers 2 --d-model 6 --hidden 7 --batch 12 --tp 2 --pp 2 --dp 3 --dtype bf16 {flags}"
    );
    dir.train(&format!("{model} --steps 0 --save before"));
    dir.train(&format!("{model} --steps 1 --save after"));
    let checkpoint = load(&dir.path("after/checkpoint.safetensors"));
    let before = load(&dir.path("before/model.safetensors"));
    for (name, exported) in load(&dir.path("after/model.safetensors")) {
        assert!(exported == checkpoint[&name], "{name}");
        assert!(exported.1.iter().zip(&before[&name].1).all(|(new, old)| new != old), "{name}");
    }
}

#[test]
fn nothing_is_published_or_deleted_until_every_rank_has_synced() {
    let dir = WorkDir::new();
    dir.put_data(47, 16);
    let line = format!("{RUN} --tp 2 --save-every 2 --keep 1");
    let slow = TrainingRun { writer_delay: Duration::from_millis(800), ..run(&dir, &line, 5, "out") };
    trains(Backend::Cpu, &[run(&dir, &line, 5, "out"), slow], |event| {
        // The save of step 4 has begun. A copy of the folder is what a kill would leave.
        if matches!(event, RunEvent::Step(record) if record.step == 5) {
            std::thread::sleep(Duration::from_millis(200));
            let copied = std::process::Command::new("cp")
                .arg("-r")
                .args(["out", "killed"].map(|name| dir.path(name)))
                .status();
            assert!(copied.unwrap().success());
        }
    });
    let staged: Vec<_> = dir.path("killed/checkpoint.safetensors.partial").read_dir().unwrap().collect();
    let [Ok(half_written)] = &staged[..] else { panic!("{staged:?}") };
    assert!(std::fs::read(half_written.path()).unwrap().iter().any(|&byte| byte != 0));
    assert_eq!(metadata(&dir.path("killed/checkpoint.safetensors"), "step"), "2");
    dir.train(&format!("{line} --data x.npy --targets y.npy --steps 5 --resume killed --save killed"));
    assert!(
        load(&dir.path("killed/checkpoint.safetensors")) == load(&dir.path("out/checkpoint.safetensors"))
    );
}

#[test]
fn a_disk_that_fails_on_rank_1_alone_fails_every_rank_and_leaves_the_last_checkpoint() {
    let dir = WorkDir::new();
    dir.put_data(47, 16);
    std::fs::create_dir(dir.path("out")).unwrap();
    symlink(dir.path("out"), dir.path("mount")).unwrap();
    let line = format!("{RUN} --dp 3 --save-every 1");
    let runs = ["out", "mount", "out"].map(|folder| run(&dir, &line, 1000, folder));
    let endings = train(Backend::Cpu, &runs, |event| {
        if matches!(event, RunEvent::Saved { step: 3, .. }) {
            std::fs::remove_file(dir.path("mount")).unwrap();
        }
    });
    for ending in endings {
        let message = ending.unwrap_err().to_string();
        assert!(message.contains("mount/checkpoint.safetensors cannot be written"), "{message}");
    }
    assert_eq!(metadata(&dir.path("out/checkpoint.safetensors"), "step"), "3");
    assert_eq!(dir.path("out").read_dir().unwrap().count(), 1);
}

#[test]
fn rank_0_writes_all_where_the_ranks_do_not_share_the_folder() {
    let dir = WorkDir::new();
    dir.put_data(47, 16);
    let line = format!("{RUN} --tp 2 --dp 2 --ep 2 --save-every 2");
    for folders in [["shared"; 4], ["first", "first", "second", "second"]] {
        trains(Backend::Cpu, &folders.map(|folder| run(&dir, &line, 3, folder)), |_| {});
    }
    for file in ["checkpoint.safetensors", "model.safetensors"] {
        assert!(dir.read(&format!("first/{file}")) == dir.read(&format!("shared/{file}")), "{file}");
    }
    assert_eq!(dir.path("second").read_dir().unwrap().count(), 0);
}

#[test]
fn a_save_is_streamed_where_memory_has_no_room_for_a_snapshot() {
    let dir = WorkDir::new();
    // With `ulimit -v`, the host has room for the ranks, and not for twice the checkpoint of 302 MB.
    let run = "train --model swiglu --layers 32 --d-model 512 --hidden 512 --batch 1 --steps 2 --save-every 1 --keep 2";
    let mut command = dir.command(&format!("{run} --save out"));
    let limit = libc::rlimit { rlim_cur: 600_000_000, rlim_max: 600_000_000 };
    // SAFETY: the call is safe between fork and exec, and only reads the struct.
    let cap = move || {
        unsafe { libc::setrlimit(libc::RLIMIT_AS, &raw const limit) };
        Ok(())
    };
    unsafe { command.pre_exec(cap) };
    let output = command.env("MALLOC_ARENA_MAX", "1").env("RAYON_NUM_THREADS", "2").output().unwrap();
    let notes = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && notes.contains("no room for a snapshot"), "{notes}");
    dir.train("--resume out/checkpoint-00000001.safetensors --steps 1");
}

#[test]
fn keep_leaves_the_newest_checkpoints_and_a_users_own_copy() {
    let dir = WorkDir::new();
    let names = || {
        let names = dir
            .path("out")
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names = Vec::from_iter(
            names.filter_map(|name| Some(name.strip_prefix("checkpoint-")?.replace(".safetensors", ""))),
        );
        names.sort();
        names
    };
    dir.put("out/checkpoint-1.safetensors", safetensors([]));
    dir.train(&format!("{RUN} --steps 7 --save out --save-every 2 --keep 3"));
    assert_eq!(names(), ["00000004", "00000006", "1"]);
    dir.train(&format!("{RUN} --steps 7 --save out --resume out --keep 3"));
    dir.train(&format!("{RUN} --steps 8 --save out --resume out"));
    assert_eq!(names(), ["00000004", "00000006", "1"]);
    dir.train(&format!("{RUN} --steps 8 --save again --resume out/checkpoint-00000004.safetensors"));
    assert!(load(&dir.path("again/checkpoint.safetensors")) == load(&dir.path("out/checkpoint.safetensors")));
    dir.train(&format!("{RUN} --steps 9 --save out --resume out --keep 2"));
    assert_eq!(names(), ["00000008", "1"]);
}

#[test]
fn one_changed_bit_or_page_is_refused_by_the_tensors_name() {
    let dir = WorkDir::new();
    let run = "--model swiglu --layers 1 --d-model 64 --hidden 64 --batch 8 --save out";
    dir.train(&format!("{run} --steps 3"));
    let sound = dir.read("out/checkpoint.safetensors");
    let (length, header) = safetensors::SafeTensors::read_metadata(&sound).unwrap();
    let start = |name: &str| 8 + length + header.info(name).unwrap().data_offsets.0;
    let step = sound.windows(10).position(|bytes| bytes == b"\"step\":\"3\"").unwrap() + 8;
    type Damage<'a> = &'a dyn Fn(&mut [u8]);
    let changes: [(Damage, &str); 3] = [
        (&|file| file[start("layers.0.up_proj.weight") + 400] ^= 1, ":layers.0.up_proj.weight is damaged"),
        (
            &|file| file[start("layers.0.down_proj.weight.exp_avg")..][..4096].fill(0),
            "down_proj.weight.exp_avg is damaged",
        ),
        (&|file| file[step] ^= 1, "its header does not match its checksum"),
    ];
    for (change, cause) in changes {
        let mut damaged = sound.clone();
        change(&mut damaged);
        dir.put("out/checkpoint.safetensors", &damaged);
        let output = dir.command(&format!("train {run} --steps 5 --resume out --tp 2")).output().unwrap();
        assert!(
            output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
        assert!(dir.read("out/checkpoint.safetensors") == damaged && dir.column("out", "step").len() == 3);
    }
}
