//! What a rank asks of NCCL and of the driver, as the stand-in for them sees it.

use crate::processes::{JobEnv, PATIENCE, Process, rerun_as, role};
use crate::ranks::{job, runtime, succeeds};
use warpweave::ErrorKind;
use warpweave::backend::Rank;
use warpweave::cuda::CudaRank;
use warpweave::cuda::window::Window;
use warpweave::launch::{Device, Job, Placement, Transport};
use warpweave::program::{Builder, Mesh};

/// Runs two ranks. An error ends the process with the exit code that the `runtime` command would have.
fn on_two_ranks(transport: Transport, body: impl Fn(&CudaRank) -> warpweave::Result<()> + Sync) {
    let backend = Placement::choose(Device::Cuda, transport, 2).unwrap().backend;
    if let Err(error) = (Job { timeout: PATIENCE, ..job(backend, 2) }).run_on_gpus(body) {
        eprintln!("error: {error}");
        std::process::exit(if error.kind() == ErrorKind::Input { 2 } else { 1 });
    }
}

fn print_sms_of_a_gemm() {
    on_two_ranks(Transport::Nccl, |rank| {
        println!("a GEMM gets {} SMs", rank.sms_beside_collective());
        Ok(())
    });
}

#[test]
fn nccl_is_kept_to_the_sms_that_a_gemm_leaves_it() {
    if role().is_some() {
        return print_sms_of_a_gemm();
    }
    // An H100 and an L4. NCCL itself lets the user's variables override the cap.
    for (sms, variable, cap, gemm) in [
        ("132", None, "16", 116),
        ("58", None, "8", 50),
        ("132", Some(("NCCL_MAX_CTAS", "8")), "16", 124),
        ("132", Some(("NCCL_MIN_NCHANNELS", "32")), "16", 100),
        ("58", Some(("NCCL_MAX_CTAS", "64")), "8", 29),
    ] {
        let env = JobEnv::new();
        let mut command = env.stand_in(rerun_as("rank"), "0,1");
        Process::start(command.env("STAND_IN_SMS", sms).envs(variable)).ends(
            PATIENCE,
            0,
            &[&format!("a GEMM gets {gemm} SMs")],
        );
        assert_eq!(std::fs::read_to_string(env.0.path().join("max-ctas-1")).unwrap(), cap);
    }

    let env = JobEnv::new();
    let start = |rank: usize| {
        let mut command = env.stand_in(rerun_as("rank"), "0,1");
        Process::start(env.torchrun(&mut command, rank, 2).env("NCCL_MAX_CTAS", ["2", "4"][rank]))
    };
    for mut rank in [0, 1].map(start) {
        rank.ends(PATIENCE, 2, &["(see NCCL_MAX_CTAS) is 2 on rank 0"]);
    }
}

#[test]
fn nccl_blocks_and_registers_no_graph_buffers_wherever_variables_may_be_set() {
    if role().is_some() {
        return print_sms_of_a_gemm();
    }
    let has = |env: &JobEnv, register: &str| {
        let variables = env.variables(1);
        let wanted = ["NCCL_COMM_BLOCKING=1\n".into(), format!("NCCL_GRAPH_REGISTER={register}\n")];
        assert!(wanted.iter().all(|line| variables.contains(line)), "{variables}");
    };
    for (chosen, register) in [(None, "0"), (Some(("NCCL_GRAPH_REGISTER", "1")), "1")] {
        // The processes that the library starts.
        let env = JobEnv::new();
        succeeds(env.stand_in(rerun_as("rank"), "0,1").env("NCCL_COMM_BLOCKING", "0").envs(chosen));
        has(&env, register);

        // The command under a launcher. Its ranks differ, which ends them once they have joined NCCL.
        let env = JobEnv::new();
        let start = |rank: usize| {
            let mut command =
                env.stand_in(runtime(&format!("train --batch {}", 64 << (rank / 3))), &rank.to_string());
            Process::start(env.node(&mut command, rank, 4).env("NCCL_COMM_BLOCKING", "0").envs(chosen))
        };
        [0, 1, 2, 3]
            .map(start)
            .iter_mut()
            .for_each(|rank| drop(rank.ends(PATIENCE, 2, &["the ranks differ"])));
        has(&env, register);
    }

    // Under a launcher the library may not change the environment, so it says what to set.
    let env = JobEnv::new();
    let start = |rank| {
        let mut command = env.stand_in(rerun_as("rank"), "0,1");
        Process::start(env.torchrun(&mut command, rank, 2).env("NCCL_COMM_BLOCKING", "0"))
    };
    for mut rank in [0, 1].map(start) {
        rank.ends(PATIENCE, 2, &["start this program with NCCL_COMM_BLOCKING=1"]);
    }
}

#[test]
fn the_wheel_that_is_advised_is_one_that_the_driver_can_run() {
    let env = JobEnv::new();
    for (cuda, wheel) in [("12080", "nvidia-nccl-cu12"), ("13000", "nvidia-nccl-cu13")] {
        let mut doctor = env.stand_in(runtime("doctor --device cpu"), "0");
        for name in ["WARPWEAVE_NCCL", "VIRTUAL_ENV", "CONDA_PREFIX"] {
            doctor.env_remove(name);
        }
        let report = succeeds(doctor.env("STAND_IN_CUDA", cuda).env("PATH", ""));
        // No variable hides an NCCL that is installed for the whole system.
        let of_system = ["from /usr/", "from /lib"].iter().any(|place| report.contains(place));
        assert!(report.contains(&format!("pip install {wheel}")) || of_system, "{report}");
    }
}

fn load_an_empty_program(rank: &CudaRank) -> warpweave::Result<()> {
    rank.load(&Builder::new(Mesh::new(2, 1, 1), rank.rank(), 1).finish(), &[]).map(drop)
}

/// Opens a window that the next load frees, and one that lasts until the ranks end.
fn open_windows_and_load() {
    on_two_ranks(Transport::Peer, |rank| {
        rank.transport(rank.world())?;
        drop(rank.keep_alive(Window::open(rank, rank.world(), 64, 0)?));
        load_an_empty_program(rank)?;
        println!("loaded");
        Ok(())
    });
}

#[test]
fn a_window_is_freed_only_once_a_slow_peer_has_unmapped_it() {
    if role().is_some() {
        return open_windows_and_load();
    }
    let env = JobEnv::new();
    let start = |rank: usize| {
        // On one GPU peer memory is not checked against NCCL, which the stand-in could not pass.
        let mut command = env.stand_in(rerun_as("rank"), "0");
        Process::start(env.torchrun(&mut command, rank, 2).env("STAND_IN_UNMAP_MS", ["0", "300"][rank]))
    };
    for mut rank in [0, 1].map(start) {
        let output = rank.ends(PATIENCE, 0, &["loaded"]);
        let (before, after) = output.split_once("loaded").unwrap();
        assert!(
            [before, after].iter().all(|part| part.contains("freed a window with 0 mappings")),
            "{output}"
        );
    }
}

#[test]
fn a_graph_keeps_its_streams_priorities() {
    if role().is_some() {
        return on_two_ranks(Transport::Nccl, load_an_empty_program);
    }
    // 8 is CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY.
    let env = JobEnv::new();
    Process::start(&mut env.stand_in(rerun_as("rank"), "0,1")).ends(PATIENCE, 0, &["a graph with flags 8"]);
}
