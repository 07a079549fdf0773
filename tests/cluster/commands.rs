//! `runtime doctor`, completions and closed pipes, and what a launcher's ranks refuse.

use crate::processes::{JobEnv, PATIENCE, Process};
use crate::ranks::{is_refused, runtime, succeeds};
use std::cell::RefCell;
use warpweave::tools::suite::{CONFIGURATIONS, Suite};

#[test]
fn the_doctor_says_what_to_do_about_each_thing_that_is_missing() {
    let mut doctor = runtime("doctor");
    doctor.env("CUDA_VISIBLE_DEVICES", "").env("WARPWEAVE_NCCL", "/missing/libnccl.so.2");
    let report = succeeds(doctor.env("PATH", "").env_remove("WARPWEAVE_NSYS"));
    for (start, part) in [
        ("missing  driver", "check CUDA_VISIBLE_DEVICES"),
        ("missing  NCCL", "WARPWEAVE_NCCL=/missing"),
        ("missing  nsys", "install Nsight Systems"),
        ("ok       threads", "exact"),
    ] {
        assert!(report.lines().any(|line| line.starts_with(start) && line.contains(part)), "{report}");
    }
    Process::start(doctor.args(["--device", "cuda"])).ends(
        PATIENCE,
        2,
        &["missing  nsys", "a GPU was asked for"],
    );
}

#[test]
fn the_doctor_names_gpus_that_have_no_peer_access() {
    let env = JobEnv::new();
    let mut doctor = env.stand_in(runtime("doctor --device cpu"), "4,5");
    let report = succeeds(&mut doctor);
    assert!(report.contains("1: Stand-in, sm_90") && report.contains("between all 2 GPUs"), "{report}");
    let report = succeeds(doctor.env("STAND_IN_NO_PEER_ACCESS", "1"));
    assert!(report.contains("warning  peer access   none from GPU 0 to 1, 1 to 0"), "{report}");
}

#[test]
fn the_doctor_warns_of_nvls_under_an_older_driver() {
    let env = JobEnv::new();
    for (cuda, gpus, enabled, warns) in [
        ("12060", "0,1,2", "2", true),
        ("12060", "0,1,2", "0", false),
        ("12060", "0,1", "2", false),
        ("12080", "0,1,2", "2", false),
    ] {
        let mut doctor = env.stand_in(runtime("doctor --device cpu"), gpus);
        let report = succeeds(doctor.env("STAND_IN_CUDA", cuda).env("NCCL_NVLS_ENABLE", enabled));
        assert_eq!(report.contains("set NCCL_NVLS_ENABLE=0"), warns, "{report}");
    }
}

#[test]
fn a_launchers_rank_refuses_what_cannot_run_and_says_which_rank_it_is() {
    for (arguments, world, cause) in [
        ("train --device cpu", "4", "torchrun started this process as rank 3 of 4, and --device is cpu"),
        ("train", "4", "rank 3 of 4, and a launcher's ranks need GPUs and NCCL"),
        ("train", "8", "rank 3 of 8, and this run has 4 ranks"),
        ("probe sweep", "6", "rank 3 of 6, and a launcher's"),
        ("fused llama_07B_MHA ag", "4", "rank 3 of 4, and a launcher's"),
        ("suite", "4", "rank 3 of 4, and a launcher's"),
        ("doctor", "4", "rank 3 of 4, and a launcher's"),
        ("train --transport peer --no-peer-memory", "4", "cannot be used with"),
    ] {
        let mut command = runtime(arguments);
        command.env("RANK", "3").env("WORLD_SIZE", world).env("SLURM_PROCID", "0").env("SLURM_NTASKS", "1");
        is_refused(command.env("CUDA_VISIBLE_DEVICES", ""), cause);
    }
}

#[test]
fn a_suites_other_ranks_follow_every_run() {
    let env = JobEnv::new();
    let names = RefCell::new(Vec::new());
    let suite = Suite::open(env.0.path(), "run", 1).unwrap();
    let record = |run: &warpweave::tools::suite::SuiteRun| {
        names.borrow_mut().push(run.configuration.name);
        Ok(())
    };
    suite.follow(record).unwrap();
    let forward = CONFIGURATIONS.map(|configuration| configuration.name);
    let expected = forward.into_iter().chain(forward.into_iter().rev()).chain(["pp_mb1", "pp_mb8"]);
    assert_eq!(names.into_inner(), expected.collect::<Vec<_>>());
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = succeeds(&mut runtime(&format!("completions {shell}")));
        assert!(["doctor", "no-peer-memory", "tp_sp"].iter().all(|word| script.contains(word)), "{shell}");
    }
}

#[test]
fn a_closed_pipe_is_no_panic() {
    for (arguments, code) in [
        ("--help", 0),
        ("completions bash", 0),
        ("doctor --device cpu", 0),
        ("train --device cpu --d-model 16 --hidden 16", 0),
        ("train --batch 0", 2),
        ("train --no-such-flag", 2),
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let status = runtime(arguments).stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
        assert_eq!(status.code(), Some(code), "{arguments}");
    }
}
