//! Whole jobs on the GPU over real NCCL: under launchers, with ranks that fail, and for a long time.

use crate::processes::{JobEnv, PATIENCE, Process, rerun_as, role, send};
use crate::ranks::{NCCL, PEER, job, runtime, settings, turn};
use std::process::Command;
use std::time::{Duration, Instant};
use warpweave::launch::Job;
use warpweave::program::{Axis, Builder, DType, Mesh, Operation};
use warpweave::tools::presets::Mode;
use warpweave::tools::presets::Training;
use warpweave::tools::row::Row;

/// Long enough for NCCL to start.
const TIMEOUT: Duration = Duration::from_secs(6);
const SLACK: Duration = Duration::from_secs(5);

fn gives_pytorchs_losses(launcher: &mut Command, name: &str, flags: &str) {
    let _turn = turn(NCCL);
    let env = JobEnv::new();
    let train = runtime(&format!("train {flags} --cycles 6 --timeout 20 --output-dir"));
    launcher.arg(train.get_program()).args(train.get_args()).arg(env.0.path());
    let output = Process::start(launcher).ends(2 * PATIENCE, 0, &["4 processes that", "4 ranks met"]);
    assert_eq!(output.matches("running on").count(), 1, "{output}");

    let recorded: serde_json::Value = serde_json::from_str(include_str!("../data/pytorch.json")).unwrap();
    for rank in 0..4 {
        let file = std::fs::File::open(env.0.path().join(format!("iterations_rank{rank}.csv"))).unwrap();
        let ours: Vec<f64> = Row::from_csv(file).unwrap().iter().map(|row| row.number("loss")).collect();
        let theirs: Vec<f64> = serde_json::from_value(recorded[name][rank]["losses"].clone()).unwrap();
        let agree = ours.iter().zip(&theirs).all(|(ours, theirs)| (ours - theirs).abs() <= 1e-5 * theirs);
        assert!(agree && ours.len() == 6, "rank {rank}: {ours:?} against {theirs:?}");
    }
}

#[test]
#[ignore = "needs a GPU and torchrun"]
fn a_preset_gives_pytorchs_losses_under_torchrun() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut torchrun = Command::new("python3");
    torchrun
        .args("-m torch.distributed.run --no-python --nproc-per-node 4 --master-addr 127.0.0.1".split(' '));
    // Running torchrun inside a Slurm step of one task must change nothing.
    torchrun.env("SLURM_PROCID", "0").env("SLURM_NTASKS", "1").env("SLURM_STEP_ID", "0");
    torchrun.arg(format!("--master-port={port}")).env("OMP_NUM_THREADS", "1");
    gives_pytorchs_losses(&mut torchrun, "tp_sp_b128", "--mode tp_sp --batch 128");
}

#[test]
#[ignore = "needs a GPU and mpirun"]
fn a_preset_gives_pytorchs_losses_under_mpirun() {
    let mut mpirun = Command::new("mpirun");
    mpirun.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    mpirun.env("OMPI_MCA_rmaps_base_oversubscribe", "1").env("OMPI_MCA_plm_rsh_agent", "");
    gives_pytorchs_losses(mpirun.args(["--bind-to", "none", "-np", "4"]), "pp_mb8", "--pp-microbatches 8");
}

#[test]
#[ignore = "needs a GPU"]
fn one_ranks_signal_saves_all_and_fusing_over_nccl_has_the_bits_of_peer_memory() {
    let _turn = turn(NCCL);
    let env = JobEnv::new();
    let train = |rank, flags: &str| {
        let model = "--model swiglu --layers 2 --d-model 64 --hidden 128 --batch 64 --tp 2 --sp --dtype bf16";
        let mut command = runtime(&format!("train {model} --timeout 15 {flags}"));
        Process::start(env.torchrun(&mut command, rank, 2).current_dir(env.0.path()))
    };
    let [mut first, mut second] = [0, 1].map(|rank| train(rank, "--steps 1000000 --save peer"));
    first.wait_for_output("step 1/");
    send(libc::SIGTERM, second.id());
    let output = first.ends(PATIENCE, 0, &["checkpoint.safetensors"]);
    second.ends(SLACK, 0, &[]);
    let step = output.split_once("stopped      at step ").and_then(|(_, rest)| rest.split_once(','));
    let flags = format!("--steps {} --save nccl --no-peer-memory", step.expect(&output).0);
    [0, 1].map(|rank| train(rank, &flags)).iter_mut().for_each(|rank| drop(rank.ends(PATIENCE, 0, &[])));
    let weights = |folder: &str| std::fs::read(env.0.path().join(folder).join("model.safetensors")).unwrap();
    assert!(weights("peer") == weights("nccl"), "the weights differ after {flags}");
}

fn the_gpu_runs_the_next_job() {
    Process::start(&mut runtime("train --device cuda --cycles 2 --timeout 10")).ends(
        PATIENCE,
        0,
        &["passed"],
    );
}

/// Trains a pipeline, whose rank 1 sends itself a signal at step 3.
fn train_until(signal: i32) {
    let training = Training::new(settings(Mode::Pp, 64, 2), NCCL).unwrap();
    let body = |rank: &dyn warpweave::backend::Rank| {
        let mut steps = 0;
        training.load(rank)?.run(1000, &mut |_| {
            steps += 1;
            if (rank.rank(), steps) == (1, 3) {
                println!("step 3 is done");
                send(signal, std::process::id());
            }
        })
    };
    // Like the `runtime` command, it prints the error and exits with 1.
    if let Err(error) = (Job { timeout: TIMEOUT, ..job(NCCL, 4) }).run(body) {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}

/// Rank 1 sends itself `signal`. There is no launcher to end the other ranks, so each must exit by itself.
fn the_others_exit_after(signal: i32, parts: &[&str], some_rank_says: &str) {
    if role().is_some() {
        return train_until(signal);
    }
    let _turn = turn(NCCL);
    let env = JobEnv::new();
    let mut ranks =
        Vec::from([0, 1, 2, 3].map(|rank| Process::start(env.torchrun(&mut rerun_as("rank"), rank, 4))));
    let victim = ranks.remove(1);
    victim.wait_for_output("step 3 is done");
    let deadline = Instant::now() + TIMEOUT + SLACK;
    let outputs: Vec<String> = ranks
        .iter_mut()
        .map(|rank| {
            rank.ends(deadline.saturating_duration_since(Instant::now()), 1, &["NCCL's last message"])
        })
        .collect();
    for (output, rank) in outputs.iter().zip([0, 2, 3]) {
        assert!(
            output.contains(&format!("error: rank {rank}: step ")) && output.contains(" in "),
            "{output}"
        );
    }
    assert!(parts.iter().all(|part| outputs[0].contains(part)), "no {parts:?} in: {}", outputs[0]);
    assert!(outputs.iter().any(|output| output.contains(some_rank_says)), "{outputs:?}");
    drop(victim);
    the_gpu_runs_the_next_job();
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_killed_at_step_3_ends_the_others() {
    the_others_exit_after(libc::SIGKILL, &["for rank 1"], "rank 1's process has ended");
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_stopped_at_step_3_ends_the_others() {
    // Whichever rank's time runs out first, its exit ends the others' waits.
    let parts = ["in pp0 (", "microbatch", "for rank 1", "rank 1's process is stopped"];
    the_others_exit_after(libc::SIGSTOP, &parts, "waited 6s for rank");
}

/// Two processes replay a captured all-reduce. In the role `fails`, rank 1 then meets an error while rank 0 goes on.
fn replay_and_leave(role: &str) {
    let body = |rank: &dyn warpweave::backend::Rank| {
        let mut builder = Builder::new(Mesh::new(2, 1, 1), rank.rank(), 1);
        let data = builder.initialised(DType::F32, 1, 64, || vec![0; 256]);
        builder.collective(Axis::World, Operation::AllReduce { input: data, out: data });
        let program = builder.finish();
        let mut executor = rank.load(&program, &[])?;
        executor.run(3, &mut drop)?;
        println!("replayed");
        match (role, rank.rank()) {
            ("fails", 0) => executor.run(3, &mut drop),
            ("fails", _) => executor.write(data, &[]),
            _ => Ok(()),
        }
    };
    job(NCCL, 2).run(body).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn after_a_captured_step_a_normal_exit_and_an_error_exit_are_prompt() {
    if let Some(role) = role() {
        return replay_and_leave(&role);
    }
    let _turn = turn(NCCL);
    for (role, code, part) in [("ends", 0, "replayed"), ("fails", 101, "rank 1: 0 bytes do not fill")] {
        let mut parent = Process::start(&mut rerun_as(role));
        parent.wait_for_output("replayed");
        parent.ends(SLACK, code, &[part]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_that_never_starts_or_has_other_flags_ends_the_others() {
    let _turn = turn(NCCL);
    let absent = JobEnv::new();
    let other = JobEnv::new();
    let start = |env: &JobEnv, rank, flags| Process::start(env.torchrun(&mut runtime(flags), rank, 4));
    let mut ranks = [0, 1, 3].map(|rank| start(&absent, rank, "train --timeout 2"));
    let deadline = Instant::now() + Duration::from_secs(2) + SLACK;
    for rank in &mut ranks {
        rank.ends(deadline.saturating_duration_since(Instant::now()), 1, &["at start for rank 2"]);
    }
    let mut ranks = [0, 1, 2, 3]
        .map(|rank| start(&other, rank, if rank == 2 { "train --batch 32" } else { "train --batch 64" }));
    ranks.iter_mut().for_each(|rank| drop(rank.ends(SLACK, 2, &["--batch is 64 on rank 0", "32 on rank 2"])));
    the_gpu_runs_the_next_job();
}

#[test]
#[ignore = "needs a GPU"]
fn the_doctor_runs_every_transport_and_checks_peer_memory_against_nccl() {
    let _turn = turn(NCCL);
    let mut doctor = Process::start(&mut runtime("doctor --device cuda --timeout 15"));
    let status = doctor.status(2 * PATIENCE);
    let report = doctor.output();
    let findings = report.replace(" | ", "\n");
    let last: Vec<&str> = findings.lines().rev().take(8).collect();
    for part in [
        "2 threads on GPU 0: a bf16",
        "processes: a bf16",
        "ok       network",
        "memlock",
        "GB/s",
        "NCCL's results",
    ] {
        assert!(
            status.success() && report.contains(part),
            "{status}, {part:?}; last first:\n{}",
            last.join("\n")
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn memory_is_flat_over_100_000_steps_on_peer_memory() {
    let _turn = turn(PEER);
    let mut settings = settings(Mode::TpSp, 16, 1);
    settings.preset.d_model = 64;
    settings.preset.hidden = 128;
    settings.preset.dtype = DType::Bf16;
    let training = Training::new(settings, PEER).unwrap();
    let used = || {
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
        let (free, total) = warpweave::cudarc::driver::result::mem_get_info().unwrap();
        [4096 * pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap(), total - free]
    };
    let body = |rank: &dyn warpweave::backend::Rank| {
        let mut executor = training.load(rank)?;
        let mut finite = 0;
        let mut samples = Vec::new();
        for steps in [2000, 49_000, 49_000] {
            executor
                .run(steps, &mut |step| finite += u32::from(step.metrics.iter().all(|m| m.is_finite())))?;
            rank.barrier()?;
            samples.push(used());
            rank.barrier()?;
        }
        assert_eq!(finite, 100_000);
        Ok(samples)
    };
    let samples = job(PEER, 4).run(body).unwrap().unwrap();
    let [host, device] = samples[0];
    // A leak of one small allocation a step on each rank would be over 10 MiB.
    let is_flat = |now: &[usize; 2]| now[0] <= host + (2 << 20) && now[1] <= device;
    assert!(samples.iter().all(is_flat), "bytes on the host and the device: {samples:?}");
    println!("bytes on the host and the device: {samples:?}");
}
