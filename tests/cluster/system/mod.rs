//! Start-up across a real network and under real launchers, against the stand-in for the driver and NCCL. These tests
//! need programs besides Rust, and the right to make namespaces: `cargo test --test cluster -- --ignored system::`.

mod hosts;
mod slurm;

use crate::processes::{JobEnv, PATIENCE, Process, rerun_as, role, under};
use crate::ranks::job;
use hosts::{ADDRESSES, Hosts, INSIDE, NAMES, ROUTER};
use slurm::Slurm;
use std::process::Command;
use std::time::Duration;
use warpweave::launch::{Device, Job, Placement, RankEnv, Transport};

/// Runs `test`, which needs these programs, with two hosts. A process that it starts as [`rank`] comes here too.
fn with_hosts(programs: &[&str], test: impl FnOnce(&Hosts)) {
    match role().as_deref() {
        None => hosts::run_inside(programs),
        Some(INSIDE) => test(&Hosts::new()),
        Some(world) => gather_numbers(world.parse().unwrap()),
    }
}

/// A program for `world` ranks, on hosts that have eight GPUs.
fn rank(env: &JobEnv, world: usize) -> Command {
    env.stand_in(rerun_as(&world.to_string()), "0,1,2,3,4,5,6,7")
}

fn gather_numbers(world: usize) {
    let timeout =
        std::env::var("TIMEOUT").map_or(PATIENCE, |seconds| Duration::from_secs(seconds.parse().unwrap()));
    let backend = Placement::choose(Device::Cuda, Transport::Nccl, world).unwrap().backend;
    let outcome = Job { timeout, peer_memory: true, ..job(backend, world) }
        .run(|rank| rank.all_gather_bytes(vec![rank.rank() as u8]));
    match outcome {
        Ok(None) => {}
        Ok(Some(all)) => {
            assert_eq!(all.concat(), Vec::from_iter(0..world as u8));
            let RankEnv { launcher, local_size, .. } = RankEnv::find().unwrap().unwrap();
            println!("{launcher} started {world} ranks, {local_size} a host");
        }
        Err(error) => {
            eprintln!("error: {error}");
            std::process::exit(1);
        }
    }
}

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

#[test]
#[ignore = "needs iproute2 and namespaces"]
fn ranks_start_across_two_routed_subnets() {
    with_hosts(&[], |hosts| {
        let start = |env: &JobEnv, number: usize, variables: &[(&str, &str)]| {
            let mut command = hosts.on(number / 2, &rank(env, 4));
            env.torchrun(&mut command, number, 4).env("MASTER_ADDR", NAMES[0]).env("LOCAL_WORLD_SIZE", "2");
            Process::start(
                command.env("LOCAL_RANK", (number % 2).to_string()).envs(variables.iter().copied()),
            )
        };
        for variables in [&[][..], &[("NCCL_SOCKET_IFNAME", "eth")]] {
            let env = JobEnv::new();
            let [mut first, others @ ..] = [0, 1, 2, 3].map(|number| start(&env, number, variables));
            first.ends(
                PATIENCE,
                0,
                &["4 ranks met, on 4 GPU(s) in 2 host(s)", "torchrun started 4 ranks, 2 a host"],
            );
            others.into_iter().for_each(|mut rank| drop(rank.ends(PATIENCE, 0, &[])));
        }

        // With NCCL_COMM_ID, NCCL needs an interface in rank 0's subnet, which is why our rendezvous does not use it.
        let env = JobEnv::new();
        let root = format!("{}:20000", ADDRESSES[0]);
        for mut rank in [2, 3]
            .map(|number| start(&env, number, &[("NCCL_COMM_ID", &root), ("NCCL_SOCKET_IFNAME", "eth")]))
        {
            rank.ends(PATIENCE, 1, &["No usable listening interface found"]);
        }

        // Without the router the ranks cannot meet, which shows that the runs above crossed it.
        hosts.set_ip_forwarding(false);
        let env = JobEnv::new();
        let [mut first, _second, mut third, _fourth] =
            [0, 1, 2, 3].map(|number| start(&env, number, &[("TIMEOUT", "4")]));
        first.ends(PATIENCE, 1, &["waited 4s at start for rank 2, rank 3"]);
        third.ends(PATIENCE, 1, &["waited 4s at start for rank 0 at gpu1:"]);
    });
}

#[test]
#[ignore = "needs MPICH, iproute2 and namespaces"]
fn ranks_start_under_mpich_on_one_host_and_on_two() {
    with_hosts(&["mpiexec.hydra"], |hosts| {
        // A wrapper that stays, as a profiler does, gives each rank a different parent.
        let wrapper = hosts.script("wrapper", "\"$@\"; exit");
        for (launcher, gpus, met) in [
            ("mpiexec.hydra -np 4".into(), "0,1,2,3", "on 4 GPU(s) in 1 host(s)"),
            ("mpiexec.hydra -np 4".into(), "0", "on 1 GPU(s) in 1 host(s)"),
            (format!("mpiexec.hydra -np 4 {wrapper}"), "0,1,2,3", "on 4 GPU(s) in 1 host(s)"),
        ] {
            let env = JobEnv::new();
            let mut command = hosts.on(0, &under(&words(&launcher), &rank(&env, 4)));
            Process::start(command.env("CUDA_VISIBLE_DEVICES", gpus)).ends(
                PATIENCE,
                0,
                &[met, "mpirun started 4 ranks, 4 a host"],
            );
        }

        let [first, second] = hosts.keepers.each_ref().map(Process::id);
        let remote_shell = hosts.script(
            "remote-shell",
            &format!(
                "[ $1 = gpu1 ] && to={first} || to={second}; shift; exec nsenter -t $to -n -u -m sh -c \"$*\""
            ),
        );
        let launcher = format!(
            "mpiexec.hydra -launcher rsh -launcher-exec {remote_shell} -localhost {ROUTER} -hosts gpu1,gpu2 -np 4 -ppn 2"
        );
        let run = |launcher: &str, code, parts: &[&str]| {
            let env = JobEnv::new();
            Process::start(&mut under(&words(launcher), &rank(&env, 4))).ends(PATIENCE, code, parts);
        };
        run(&launcher, 1, &["use `mpirun -genv MASTER_ADDR THAT_HOST"]);
        run(
            &format!("{launcher} -genv MASTER_ADDR gpu1"),
            0,
            &["on 4 GPU(s) in 2 host(s)", "mpirun started 4 ranks, 2 a host"],
        );
    });
}

#[test]
#[ignore = "needs Slurm, iproute2 and namespaces"]
fn ranks_start_under_slurm_on_one_node() {
    with_hosts(&slurm::PROGRAMS, |hosts| {
        let slurm = Slurm::start(hosts, 1);
        let run = |launcher: &[&str], parts: &[&str]| {
            let env = JobEnv::new();
            slurm.run(under(launcher, &rank(&env, 4))).ends(PATIENCE, 0, parts);
        };
        const TASKS: &str = "srun started 4 ranks, 4 a host";
        run(&words("srun --ntasks=4 --gpus-per-node=4"), &[TASKS, "on 4 GPU(s) in 1 host(s)"]);
        run(
            &words("srun --ntasks=4 --gpus-per-task=1"),
            &[TASKS, "srun --ntasks-per-node=4 --gpus-per-node=4"],
        );
        run(&words("srun --ntasks=1 --gpus-per-node=4"), &["runtime started 4 ranks"]);

        // `script` gives srun a terminal. Only task 0 gets one from srun, so the other tasks' shells end at once.
        let terminal = hosts.script("terminal", "exec script --quiet --return --command \"$*\" /dev/null");
        let typed = hosts.script("typed", "[ -t 0 ] || exit 0; exec bash --norc -i -c \"$*; exit\"");
        let pty = format!("{terminal} srun --ntasks=4 --gpus-per-node=4 --pty");
        run(&words(&pty), &[TASKS]);
        run(&words(&format!("{pty} {typed}")), &["runtime started 4 ranks"]);
        run(&words(&format!("{pty} {typed} srun --overlap")), &[TASKS]);
    });
}

#[test]
#[ignore = "needs Slurm, iproute2 and namespaces"]
fn the_example_job_starts_under_slurm_on_two_subnets_and_resumes() {
    with_hosts(&slurm::PROGRAMS, |hosts| {
        let slurm = Slurm::start(hosts, 2);
        let folder = hosts.folder.path();
        let submit = || {
            // The stand-in runs no kernel, so this `runtime` prints its arguments, and its ranks only meet.
            let env = JobEnv::new();
            let rank = rank(&env, 16);
            let test = rank.get_args().map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
            let text = format!(
                "echo \"runtime $*\"; export STAND_IN_FOLDER=$STAND_IN_FOLDER/$SLURM_STEP_ID; mkdir -p $STAND_IN_FOLDER
                 exec {} {test}",
                rank.get_program().display()
            );
            hosts.script("runtime", &text);
            let mut sbatch = Command::new("sbatch");
            sbatch.args([
                "--wait",
                "--output=log",
                concat!(env!("CARGO_MANIFEST_DIR"), "/examples/train.sbatch"),
            ]);
            sbatch.envs(rank.get_envs().filter_map(|(name, value)| Some((name, value?)))).current_dir(folder);
            sbatch.env("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()));
            let status = slurm.run(sbatch).status(4 * PATIENCE);
            let log = std::fs::read_to_string(folder.join("log")).unwrap();
            assert!(
                status.success() && log.matches("16 ranks met, on 16 GPU(s) in 2 host(s)").count() == 2,
                "{log}"
            );
            assert!(!log.contains("cannot reach"), "{log}");
            log.lines().find(|line| line.starts_with("runtime train")).unwrap().to_owned()
        };
        let first = submit();
        assert!(first.contains("--dp 16") && !first.contains("--resume"), "{first}");
        std::fs::create_dir(folder.join("run"))
            .and_then(|()| std::fs::write(folder.join("run/checkpoint.safetensors"), []))
            .unwrap();
        assert_eq!(submit(), format!("{first} --resume run"));
    });
}
