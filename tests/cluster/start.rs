//! How rank processes meet, and fail to, against the stand-in for the driver and NCCL.

use crate::processes::{JobEnv, PATIENCE, Process, STAND_IN, eventually, rerun_as, role, send, state};
use crate::ranks::{job, runtime};
use std::process::Command;
use std::time::Duration;
use warpweave::launch::{Device, Job, Placement, Transport};

const SLACK: Duration = Duration::from_secs(5);

/// A job of two ranks that all-gather some bytes and exit. In the role `kill` or `stop`, rank 1 then sends itself
/// SIGKILL or SIGSTOP.
fn meet(role: &str) {
    let placement = Placement::choose(Device::Cuda, Transport::Nccl, 2).unwrap();
    let timeout = if role == "meet" { PATIENCE } else { Duration::from_secs(3) };
    let mut job = Job { arguments: job(placement.backend, 2).arguments, ..placement.job(timeout) };
    job.agree_on("the data's size", std::env::var("ROWS").unwrap_or("100".into()));
    let outcome = job.run(|rank| {
        println!("process {} ", std::process::id());
        assert_eq!(rank.all_gather_bytes(vec![7; rank.rank() + 1])?, [vec![7], vec![7, 7]]);
        match (role, rank.rank()) {
            ("kill", 1) => send(libc::SIGKILL, std::process::id()),
            ("stop", 1) => send(libc::SIGSTOP, std::process::id()),
            _ => {}
        }
        std::thread::sleep(Duration::from_millis(50));
        rank.barrier()
    });
    match outcome {
        Ok(result) => {
            println!("result {}, meaningful {}", result.is_some(), placement.times_are_meaningful())
        }
        // The message and exit code are those of the `runtime` command.
        Err(error) => {
            eprintln!("error: {error}");
            std::process::exit(if error.kind() == warpweave::ErrorKind::Input { 2 } else { 1 });
        }
    }
}

/// Two ranks as torchrun would start them, each with its GPUs.
fn pair(env: &JobEnv, role: &str, gpus: [&str; 2]) -> [Process; 2] {
    [0, 1].map(|rank| Process::start(env.torchrun(&mut env.stand_in(rerun_as(role), gpus[rank]), rank, 2)))
}

#[test]
fn gpus_are_told_apart_by_uuid_and_nccl_hears_of_sharing_only_where_there_is_some() {
    if let Some(role) = role() {
        return meet(&role);
    }
    for (gpus, shared, hidden) in [
        (["0,1"; 2], false, false),
        (["0", "1"], false, true),
        (["0"; 2], true, false),
        (["0,1", "1,0"], true, false),
    ] {
        let env = JobEnv::new();
        let [mut first, mut second] = pair(&env, "meet", gpus);
        let met = format!("2 ranks met, on {} GPU(s) in 1 host(s)", if shared { 1 } else { 2 });
        let output = first.ends(PATIENCE, 0, &[&met, &format!("result true, meaningful {}", !shared)]);
        assert_eq!(output.matches("ranks met").count(), 1, "{output}");
        second.ends(PATIENCE, 0, &["result false"]);
        let advice = ["rank 0 cannot reach rank 1's GPU", "torchrun --no-python --nproc-per-node 2"];
        assert_eq!(advice.map(|part| output.contains(part)), [hidden; 2], "{output}");
        for (rank, name) in
            [0, 1].into_iter().flat_map(|rank| ["HOSTID", "IFNAME", "IB_DISABLE"].map(|n| (rank, n)))
        {
            assert_eq!(env.variables(rank).contains(name), shared, "{gpus:?}: {}", env.variables(rank));
        }
    }
}

#[test]
fn ranks_on_two_hosts_meet_at_the_first_and_compare_their_data() {
    if let Some(role) = role() {
        return meet(&role);
    }
    for (rows, code, part) in [("100", 0, "result"), ("99", 2, "the data's size is 100 on rank 0")] {
        let env = JobEnv::new();
        let start = |rank: usize| {
            let mut command = env.stand_in(rerun_as("meet"), &rank.to_string());
            Process::start(env.node(&mut command, rank, 2).env("ROWS", ["100", rows][rank]))
        };
        [0, 1].map(start).iter_mut().for_each(|rank| drop(rank.ends(PATIENCE, code, &[part])));
        assert_eq!(env.ids_made(), 1);
    }
}

type SetVariables = for<'a> fn(&JobEnv, &'a mut Command, usize, usize) -> &'a mut Command;

#[test]
fn a_rank_with_other_flags_or_another_nccl_is_named_by_all() {
    let differences: [(&str, &str, &[&str]); 3] = [
        ("train --batch 32", "", &["--batch is 64 on rank 0", "and 32 on rank 2"]),
        ("probe sweep", "", &["the command is `runtime train` on rank 0"]),
        ("train --batch 64", "23000", &["NCCL's version is 2.28.9 on rank 0", "and 2.30.0 on rank 2"]),
    ];
    for (set_variables, (odd, nccl, parts)) in [JobEnv::torchrun as SetVariables, JobEnv::node]
        .into_iter()
        .flat_map(|set_variables| differences.map(|one| (set_variables, one)))
    {
        let env = JobEnv::new();
        let start = |rank| {
            let (arguments, nccl) = if rank == 2 { (odd, nccl) } else { ("train --batch 64", "") };
            let mut command = env.stand_in(runtime(arguments), "0,1,2,3");
            Process::start(set_variables(&env, &mut command, rank, 4).env("STAND_IN_NCCL", nccl))
        };
        [0, 1, 2, 3].map(start).iter_mut().for_each(|rank| drop(rank.ends(PATIENCE, 2, parts)));
    }
}

#[test]
fn a_rank_that_never_starts_ends_the_others_at_the_timeout() {
    let env = JobEnv::new();
    let start =
        |rank| Process::start(env.torchrun(&mut env.stand_in(runtime("train --timeout 2"), "0"), rank, 4));
    for (mut process, rank) in [0, 1, 3].map(|rank| (start(rank), rank)) {
        let message = format!("error: rank {rank}: waited 2s at start for rank 2");
        process.ends(Duration::from_secs(2) + SLACK, 1, &[&message]);
    }
}

#[test]
fn rank_processes_have_a_file_for_nccls_log_where_the_job_keeps_it() {
    if role().is_some() {
        let job = Job {
            keeps_nccl_log: true,
            ..job(Placement::choose(Device::Cuda, Transport::Nccl, 2).unwrap().backend, 2)
        };
        let print_log = |_: &dyn warpweave::backend::Rank| {
            print!("{}", std::fs::read_to_string(std::env::var("NCCL_DEBUG_FILE").unwrap()).unwrap());
            Ok(())
        };
        return job.run(print_log).map(drop).unwrap();
    }
    let logs = ["rank 0: Using network Stand-in", "rank 1: Using network Stand-in"];
    let env = JobEnv::new();
    Process::start(&mut env.stand_in(rerun_as("log"), "0,1")).ends(PATIENCE, 0, &logs);
    let env = JobEnv::new();
    for (mut rank, log) in pair(&env, "log", ["0,1"; 2]).into_iter().zip(logs) {
        rank.ends(PATIENCE, 0, &[log]);
    }
}

#[test]
fn what_a_killed_job_left_does_not_count_as_a_rank() {
    if let Some(role) = role() {
        return meet(&role);
    }
    let env = JobEnv::new();
    let mut old =
        Process::start(env.torchrun(&mut env.stand_in(rerun_as("meet"), "0"), 1, 2).env("ROWS", "1"));
    let own_file = || {
        let files = std::fs::read_dir(format!("/proc/{}/fd", old.id())).unwrap();
        let mut paths = files.filter_map(|file| std::fs::read_link(file.ok()?.path()).ok());
        paths.find(|path| {
            path.to_string_lossy().contains("/warpweave-") && path.metadata().is_ok_and(|m| m.len() > 0)
        })
    };
    assert!(eventually(PATIENCE, || own_file().is_some()));
    let left = own_file().unwrap();
    send(libc::SIGKILL, old.id());
    old.status(PATIENCE);
    pair(&env, "meet", ["0,1"; 2]).iter_mut().for_each(|rank| drop(rank.ends(PATIENCE, 0, &["result"])));
    std::fs::remove_file(left).unwrap();
}

#[test]
fn a_killed_or_stopped_rank_is_named_by_its_neighbour() {
    if let Some(role) = role() {
        return meet(&role);
    }
    for (role, state_of_rank_1) in
        [("kill", "rank 1's process has ended"), ("stop", "rank 1's process is stopped")]
    {
        let env = JobEnv::new();
        let [mut first, second] = pair(&env, role, ["0,1"; 2]);
        second.wait_for_output("process");
        first.ends(
            Duration::from_secs(3) + SLACK,
            1,
            &["rank 0: meeting the other ranks did not end", state_of_rank_1],
        );
    }
}

#[test]
fn a_parent_leaves_no_rank_running_after_one_has_failed() {
    if let Some(role) = role() {
        return meet(&role);
    }
    for (role, cause) in [("kill", "rank 1 ended with signal: 9"), ("stop", "rank 1's process is stopped")] {
        let env = JobEnv::new();
        let output = Process::start(&mut env.stand_in(rerun_as(role), "0,1")).ends(PATIENCE, 1, &[cause]);
        let ranks = output.split("process ").filter_map(|rest| rest.split(' ').next()?.parse().ok());
        assert_eq!(ranks.map(state).collect::<String>(), "ZZ", "{output}");
    }
}

#[test]
fn peer_memory_that_is_asked_for_and_out_of_reach_is_refused_with_a_way_out() {
    let hidden = ("", "srun --ntasks-per-node=2 --gpus-per-node=2 --gpu-bind=none");
    for (no_access, way_out) in [hidden, ("1", "--transport nccl --no-peer-memory")] {
        let env = JobEnv::new();
        let start = |rank: usize| {
            let gpus = if no_access.is_empty() { ["0", "1"][rank] } else { "0,1" };
            let mut command = env.stand_in(runtime("probe sweep --transport peer"), gpus);
            env.node(&mut command, rank, 2).env("SLURM_STEP_TASKS_PER_NODE", "2").env("SLURM_NODEID", "0");
            Process::start(
                command.env("SLURM_LOCALID", rank.to_string()).env("STAND_IN_NO_PEER_ACCESS", no_access),
            )
        };
        let parts = ["rank 0 cannot reach rank 1's GPU", way_out];
        [0, 1].map(start).iter_mut().for_each(|rank| drop(rank.ends(PATIENCE, 2, &parts)));
    }
}

#[test]
fn nccl_is_found_on_the_loaders_path_or_in_a_wheel() {
    for (variable, folder) in [
        ("LD_LIBRARY_PATH", ""),
        ("PYTHONPATH", "nvidia/nccl/lib"),
        ("VIRTUAL_ENV", "lib/python3.12/site-packages/nvidia/nccl/lib"),
    ] {
        let env = JobEnv::new();
        let root = env.0.path();
        let mut doctor = runtime("doctor --device cpu");
        let file = root.join(folder).join("libnccl.so.2");
        std::fs::create_dir_all(root.join(folder)).unwrap();
        std::os::unix::fs::symlink(&*STAND_IN, &file).unwrap();
        doctor
            .env_remove("WARPWEAVE_NCCL")
            .env_remove("LD_LIBRARY_PATH")
            .env_remove("VIRTUAL_ENV")
            .env_remove("CONDA_PREFIX");
        let output = Process::start(doctor.env(variable, root)).ends(PATIENCE, 0, &["ok       NCCL"]);
        let is_stand_in = output.contains(&format!("2.28.9, from {}", file.display()));
        // One that is installed for the whole system comes after the loader's path, and before a wheel's.
        let is_systems = ["from /usr/lib", "from /lib"].iter().any(|place| output.contains(place));
        assert!(is_stand_in || (is_systems && variable != "LD_LIBRARY_PATH"), "{output}");
    }
}
