//! Each launcher's variables.

use crate::processes::{PATIENCE, Process, rerun_as, role, under};
use std::os::unix::process::CommandExt;
use warpweave::launch::{LauncherKind, RankEnv};

const SLURM: &str = "SLURM_JOB_ID=4711 SLURM_STEP_ID=2 SLURM_PROCID=17 SLURM_NTASKS=64 SLURM_STEP_NUM_TASKS=20 \
                     SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=8(x2),4 SLURM_STEP_NODELIST=gpu[03-04,11]";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 \
                        OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=17";
const TORCHRUN: &str =
    "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=29500";

/// Reads a rank's environment from `NAME=value` pairs. If a name repeats, its last value counts.
fn find(variables: &str) -> warpweave::Result<Option<RankEnv>> {
    let value =
        |name: &str| variables.rsplit(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    RankEnv::from_variables(&|name| value(name).map(String::from))
}

fn rank_env(variables: &str) -> RankEnv {
    find(variables).unwrap().unwrap()
}

fn place(variables: &str) -> (LauncherKind, [usize; 4]) {
    let RankEnv { launcher, rank, world, local_rank, local_size, .. } = rank_env(variables);
    (launcher, [rank, world, local_rank, local_size])
}

fn address(variables: &str) -> (String, u16) {
    let address = rank_env(variables).address.unwrap().unwrap();
    let (host, port) = address.rsplit_once(':').unwrap();
    (host.into(), port.parse().unwrap())
}

#[test]
fn all_values_come_from_the_innermost_launcher() {
    let inherited =
        rank_env("RANK=3 WORLD_SIZE=4 SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_STEP_ID=0 SLURM_LOCALID=0");
    assert_eq!((inherited.rank, inherited.world, inherited.local_rank), (3, 4, 3));
    assert_eq!(place(SLURM), (LauncherKind::Srun, [17, 20, 1, 4]));
    assert_eq!(place(&format!("{SLURM} {OPEN_MPI}")), (LauncherKind::OpenMpi, [5, 8, 1, 4]));
    assert_eq!(place(&format!("{SLURM} {OPEN_MPI} {TORCHRUN}")), (LauncherKind::Torchrun, [3, 4, 1, 2]));
    let ours = format!("{SLURM} {TORCHRUN} WARPWEAVE_RANK=1 WARPWEAVE_WORLD_SIZE=3");
    assert_eq!(place(&ours), (LauncherKind::Runtime, [1, 3, 1, 3]));
    let mpich = "PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=4";
    assert_eq!(place(mpich), (LauncherKind::Mpich, [2, 4, 2, 4]));
    assert_eq!(place(&format!("{SLURM} PMI_RANK=17 PMI_SIZE=20")).0, LauncherKind::Srun);
}

#[test]
fn a_batch_script_a_shell_and_a_lone_task_are_no_ranks() {
    for variables in [
        "",
        "RANK=1",
        "SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_NTASKS=8",
        &format!("{SLURM} SLURM_STEP_ID=4294967290"),
        "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=1",
        &format!("{SLURM} RANK=0 WORLD_SIZE=1"),
    ] {
        assert!(find(variables).unwrap().is_none(), "{variables}");
    }
}

#[test]
fn copies_of_slurms_variables_as_in_a_pyxis_container_leave_slurm_to_place_the_ranks() {
    // Pyxis takes WORLD_SIZE from SLURM_NTASKS, and sets MASTER_ADDR only where it finds `scontrol`.
    for world in [20, 64] {
        let copies = format!("{SLURM} RANK=17 WORLD_SIZE={world} LOCAL_RANK=1 MASTER_PORT=61175");
        assert_eq!(place(&copies), (LauncherKind::Srun, [17, 20, 1, 4]));
        assert_eq!(address(&copies), address(SLURM));
        assert_eq!(address(&format!("{copies} MASTER_ADDR=head")).0, "head");
        assert_eq!(place(&format!("{copies} {OPEN_MPI}")).0, LauncherKind::OpenMpi);
        assert_eq!(place(&format!("{copies} LOCAL_WORLD_SIZE=2")).0, LauncherKind::Torchrun);
        assert_eq!(place(&format!("{copies} RANK=3")).0, LauncherKind::Torchrun);
    }
}

#[test]
fn a_command_in_the_shell_of_srun_pty_is_no_rank() {
    if role().is_some() {
        return println!("found {:?}", RankEnv::find().unwrap().map(|rank_env| rank_env.launcher));
    }
    let pyxis = "RANK=17 WORLD_SIZE=20";
    // `set -m` turns on job control, as an interactive shell does.
    for (has_terminal, options, more, found) in [
        (true, "-m", "", "None"),
        (true, "-m", pyxis, "None"),
        (true, "-m", TORCHRUN, "Some(Torchrun)"),
        (true, "+m", "", "Some(Srun)"),
        (false, "+m", "", "Some(Srun)"),
    ] {
        let mut shell =
            under(&["sh", "-c", &format!("set {options}; \"$@\"; exit"), "sh"], &rerun_as("command"));
        let variables = format!("{SLURM} SLURM_PTY_PORT=40000 {more}");
        shell.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
        // SAFETY: these calls are safe between fork and exec. The shell keeps both ends of its terminal open.
        unsafe {
            shell.pre_exec(move || {
                libc::setsid();
                if has_terminal {
                    let master = libc::posix_openpt(libc::O_RDWR | libc::O_NOCTTY);
                    libc::unlockpt(master);
                    libc::ioctl(libc::ioctl(master, libc::TIOCGPTPEER, libc::O_RDWR), libc::TIOCSCTTY, 0);
                }
                Ok(())
            });
        }
        Process::start(&mut shell).ends(PATIENCE, 0, &[&format!("found {found}")]);
    }
}

#[test]
fn slurm_gives_its_first_host_and_a_port_of_the_steps_own() {
    for (list, first) in [
        ("gpu[03-04,11]", "gpu03"),
        ("a,b[1-2]", "a"),
        ("r[2,4]-n[007-9].ib,z", "r2-n007.ib"),
        ("one", "one"),
    ] {
        assert_eq!(address(&format!("{SLURM} SLURM_STEP_NODELIST={list}")).0, first);
    }
    let steps = (0..100).flat_map(|job| (0..20).map(move |step| (9_000_000 + job, step)));
    let ports =
        steps.map(|(job, step)| address(&format!("{SLURM} SLURM_JOB_ID={job} SLURM_STEP_ID={step}")).1);
    let ports: std::collections::BTreeSet<u16> = ports.collect();
    assert!(ports.len() == 2000 && ports.iter().all(|port| (1024..32768).contains(port)));
    let first_task = format!("{SLURM} SLURM_PROCID=0 SLURM_NODEID=0 SLURM_LOCALID=0");
    assert_eq!((address(&first_task), rank_env(&first_task).local_size), (address(SLURM), 8));
}

#[test]
fn torchruns_own_port_is_left_to_it() {
    for held in [1, 10_000, 19_500, 28_999, 29_500, 65_535] {
        let (host, port) = address(&format!("{TORCHRUN} MASTER_PORT={held}"));
        assert!(host == "head" && port != held && port >= 1024);
    }
    assert_ne!(address(&format!("{TORCHRUN} MASTER_PORT=29501")), address(TORCHRUN));
    assert_eq!(address(&format!("{TORCHRUN} MASTER_ADDR=fd00::1")).0, "[fd00::1]");
}

#[test]
fn one_host_needs_no_address_and_a_given_one_stands() {
    for variables in [
        format!("{TORCHRUN} LOCAL_WORLD_SIZE=4"),
        format!("{TORCHRUN} MASTER_ADDR=localhost"),
        format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=8"),
        format!("{SLURM} SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=20"),
    ] {
        let rank_env = rank_env(&variables);
        assert!(rank_env.address.is_none() && rank_env.local_size == rank_env.world, "{variables}");
    }
    for launcher in [TORCHRUN, OPEN_MPI, SLURM] {
        assert_eq!(address(&format!("{launcher} NCCL_COMM_ID=ib0:4000")), ("ib0".into(), 4000));
    }
    assert_eq!(address(&format!("{OPEN_MPI} MASTER_ADDR=head MASTER_PORT=4000")), ("head".into(), 4000));
}

#[test]
fn a_jobs_id_is_the_same_on_every_host_and_a_restarted_rank_keeps_its_place() {
    for (launcher, other_host, other_job) in [
        (TORCHRUN, "GROUP_RANK=1 MASTER_ADDR=head.cluster", "TORCHELASTIC_RUN_ID=other"),
        (OPEN_MPI, "OMPI_COMM_WORLD_RANK=0", "PMIX_NAMESPACE=18"),
        (SLURM, "SLURM_NODEID=0", "SLURM_STEP_ID=3"),
    ] {
        let with = |more: &str| rank_env(&format!("{launcher} {more}"));
        assert_eq!(with("").job_id, with(other_host).job_id);
        assert_ne!(with("").job_id, with(other_job).job_id);
        let child = with("WARPWEAVE_RESTARTED=key");
        assert!(child.host_key == "key" && child.rank == with("").rank && !child.is_launched());
    }
}

#[test]
fn a_variable_that_is_wrong_or_missing_is_named() {
    for (variables, cause) in [
        ("RANK=4 WORLD_SIZE=4".into(), "RANK is 4, which is no rank of WORLD_SIZE=4"),
        ("RANK=-1 WORLD_SIZE=4".into(), "RANK is \"-1\""),
        ("RANK=0 WORLD_SIZE=99999999999".into(), "WORLD_SIZE is"),
        ("RANK=0 WORLD_SIZE=2".into(), "MASTER_ADDR is not set"),
        (format!("{TORCHRUN} MASTER_PORT=70000"), "MASTER_PORT"),
        (format!("{TORCHRUN} LOCAL_WORLD_SIZE=5"), "5 of 4 ranks"),
        (OPEN_MPI.into(), "-x MASTER_ADDR"),
        ("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2".into(), "-genv MASTER_ADDR"),
        (format!("{SLURM} SLURM_NODEID=3"), "SLURM_STEP_TASKS_PER_NODE"),
        (format!("{SLURM} SLURM_STEP_NODELIST=gpu[1"), "SLURM_STEP_NODELIST"),
    ] {
        let error = find(&variables).and_then(|rank_env| rank_env.unwrap().address.unwrap()).unwrap_err();
        assert!(error.kind() == warpweave::ErrorKind::Input && error.to_string().contains(cause), "{error}");
    }
}
