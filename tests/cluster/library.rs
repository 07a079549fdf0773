//! `Ranks::run` and `Communicator::attach`, as a user's program calls them: against the stand-in, and on the GPU.

use crate::processes::{JobEnv, PATIENCE, Process, eventually, rerun_as, role};
use crate::ranks::{NCCL, turn};
use std::cell::Cell;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use warpweave::cudarc::driver::CudaContext;
use warpweave::{
    Bootstrap, Communicator, Error, ErrorKind, Matrix, MatrixMut, Pass, Ranks, Result, Transport, bf16,
};

const USERS_ERROR: &str = "rank 1: a 9 x 1 matrix takes 9 elements, and its buffer has 8";

fn on_stand_in() -> bool {
    std::env::var_os("STAND_IN_FOLDER").is_some()
}

/// Runs `body`, and checks that it leaves the environment alone. The real driver and NCCL need not.
fn keeps_environment<T>(body: impl FnOnce() -> T) -> T {
    let before: Vec<_> = std::env::vars_os().collect();
    let result = body();
    assert!(!on_stand_in() || std::env::vars_os().eq(before), "the environment has changed");
    result
}

/// Checks a sum over two ranks, unless this is the stand-in, which runs no kernel.
fn sum_rank_numbers(rank: &Communicator) -> Result<()> {
    if !on_stand_in() {
        let sum = rank.all_reduce(rank.stream().clone_htod(&[1.0 + rank.rank() as f32; 8])?)?.wait()?;
        assert_eq!(rank.stream().clone_dtoh(&sum)?, [3.0; 8]);
    }
    Ok(())
}

/// A program that prints what `Ranks::run` returned, and exits with 0. Its role is a transport and what rank 1 does.
fn program(role: &str) {
    let (transport, rank_1) = role.split_once(' ').unwrap();
    let transport = if transport == "nccl" { Transport::Nccl } else { Transport::Peer };
    let timeout =
        std::env::var("TIMEOUT").map_or(PATIENCE, |seconds| Duration::from_secs(seconds.parse().unwrap()));
    let body = |rank: &Communicator| {
        let zeros = || rank.stream().alloc_zeros::<f32>(8);
        let buffer = zeros()?;
        sum_rank_numbers(rank)?;
        if rank.rank() == 1 && rank_1 != "succeeds" {
            let _pending =
                (rank_1 == "fails in a collective").then(|| rank.all_reduce(zeros()?)).transpose()?;
            Matrix::new(&buffer, 9, 1)?;
        }
        Ok(40 + rank.rank())
    };
    let outcome = keeps_environment(|| Ranks::new(2).transport(transport).timeout(timeout).run(body));
    // The library sets this variable on the processes that it starts.
    let process = if std::env::var_os("WARPWEAVE_ERROR_FILE").is_some() { "child" } else { "program" };
    match outcome {
        Ok(result) => println!("the {process} got {result:?}"),
        Err(error) => println!("the {process} got {:?}: {error}", error.kind()),
    }
}

/// Makes the command for a role.
type Machine<'a> = &'a dyn Fn(&JobEnv, &str) -> Command;

fn gpu(_env: &JobEnv, role: &str) -> Command {
    rerun_as(role)
}

fn one_stand_in_gpu(env: &JobEnv, role: &str) -> Command {
    env.stand_in(rerun_as(role), "0")
}

fn threads_return_the_result_and_the_error(machine: Machine) {
    let run = |role| Process::start(&mut machine(&JobEnv::new(), role));
    run("peer succeeds").ends(PATIENCE, 0, &["the program got Some(40)"]);
    run("peer fails").ends(PATIENCE, 0, &[&format!("the program got Input: {USERS_ERROR}")]);
}

fn processes_return_the_result_and_the_error(machine: Machine) {
    let run = |rank_1, parts: &[&str]| {
        let env = JobEnv::new();
        Process::start(&mut machine(&env, &format!("nccl {rank_1}"))).ends(PATIENCE, 0, parts);
    };
    run("succeeds", &["the child got Some(40)", "the child got None", "the program got None"]);
    run(
        "fails",
        &[&format!("the child got Input: {USERS_ERROR}"), &format!("the program got Input: {USERS_ERROR}")],
    );
}

/// Two ranks on one GPU, as torchrun would start them.
fn launch(env: &JobEnv, machine: Machine, role: &str) -> [Process; 2] {
    [0, 1].map(|rank| Process::start(env.torchrun(&mut machine(env, role), rank, 2)))
}

fn a_launchers_ranks_return_the_result_and_the_error(machine: Machine) {
    let env = JobEnv::new();
    let [mut first, mut second] = launch(&env, machine, "peer succeeds");
    first.ends(PATIENCE, 0, &["the child got Some(40)", "the program got None"]);
    second.ends(PATIENCE, 0, &["the child got None", "the program got None"]);
    let env = JobEnv::new();
    let [_first, mut second] = launch(&env, machine, "peer fails");
    second.ends(PATIENCE, 0, &[&format!("the program got Input: {USERS_ERROR}")]);
}

/// Declares tests that run [`program`] when they are started again with a role.
macro_rules! with_program {
    ($($(#[$attribute:meta])* fn $name:ident() $body:block)*) => {
        $(#[test] $(#[$attribute])* fn $name() { role().map_or_else(|| $body, |role| program(&role)) })*
    };
}

with_program! {
    fn run_returns_from_threads() {
        threads_return_the_result_and_the_error(&one_stand_in_gpu);
    }

    fn run_returns_from_its_own_processes_over_nccl() {
        processes_return_the_result_and_the_error(&one_stand_in_gpu);
    }

    fn run_returns_from_a_launchers_processes_over_peer_memory() {
        a_launchers_ranks_return_the_result_and_the_error(&one_stand_in_gpu);
    }

    fn a_launchers_process_is_the_rank_itself_where_the_user_has_set_host_ids() {
        let env = JobEnv::new();
        let [mut first, mut second] = [0, 1].map(|rank| {
            let mut command = one_stand_in_gpu(&env, "nccl succeeds");
            Process::start(env.torchrun(&mut command, rank, 2).env("NCCL_HOSTID", format!("mine{rank}")))
        });
        first.ends(PATIENCE, 0, &["the program got Some(40)"]);
        second.ends(PATIENCE, 0, &["the program got None"]);
        assert_eq!(env.variables(1), "NCCL_HOSTID=mine1\n");
    }

    fn a_rank_exits_only_where_nccl_is_stuck_and_says_so() {
        let env = JobEnv::new();
        let machine = |env: &JobEnv, role: &str| {
            let mut command = env.stand_in(rerun_as(role), "0,1");
            command.env("TIMEOUT", "4");
            command
        };
        let [mut first, mut second] = launch(&env, &machine, "nccl fails in a collective");
        const STUCK: &str = "the process exits, because NCCL or the driver is stuck";
        second.ends(PATIENCE, 2, &[&format!("error: {USERS_ERROR}"), STUCK]);
        first.ends(PATIENCE, 1, &["rank 0: meeting the other ranks did not end", "rank 1's process has ended", STUCK]);
    }

    #[ignore = "needs a GPU"]
    fn run_returns_from_threads_on_the_gpu() {
        let _turn = turn(NCCL);
        threads_return_the_result_and_the_error(&gpu);
    }

    #[ignore = "needs a GPU"]
    fn run_returns_from_its_own_processes_over_nccl_on_the_gpu() {
        let _turn = turn(NCCL);
        processes_return_the_result_and_the_error(&gpu);
    }

    #[ignore = "needs a GPU"]
    fn run_returns_from_a_launchers_processes_over_peer_memory_on_the_gpu() {
        let _turn = turn(NCCL);
        a_launchers_ranks_return_the_result_and_the_error(&gpu);
    }
}

/// A bootstrap of two ranks that all-gather through files in a folder.
struct FileBootstrap {
    folder: PathBuf,
    rank: usize,
    round: Cell<u32>,
}

impl Bootstrap for FileBootstrap {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        2
    }

    fn all_gather_bytes(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let round = self.round.replace(self.round.get() + 1);
        let file = |rank: usize| self.folder.join(format!("gather-{round}-{rank}"));
        let partial = file(self.rank).with_extension("partial");
        std::fs::write(&partial, bytes).and_then(|()| std::fs::rename(partial, file(self.rank))).unwrap();
        if !eventually(PATIENCE, || file(1 - self.rank).exists()) {
            return Err(Error::new(ErrorKind::Timeout, "the other rank never came"));
        }
        Ok([0, 1].map(|rank| std::fs::read(file(rank)).unwrap()).into())
    }
}

/// Attaches as a rank of two, uses a collective and a fused operation, and detaches.
fn attach_and_work(folder: PathBuf, me: usize) -> Result<()> {
    let stream = CudaContext::new(0)?.new_stream()?;
    let rank = Communicator::attach(&stream, FileBootstrap { folder, rank: me, round: Cell::new(0) })?;
    assert_eq!(format!("{rank:?}"), format!("rank {me} of 2"));
    assert!(std::sync::Arc::ptr_eq(rank.stream(), &stream));
    sum_rank_numbers(&rank)?;
    if !on_stand_in() {
        let fused = rank.fused(8, 8)?;
        let filled = |length, value: f32| stream.clone_htod(&vec![bf16::from_f32(value); length]);
        let x = filled(128, 1.0 + me as f32)?;
        let w = filled(64, 1.0)?;
        let mut y = filled(64, f32::NAN)?;
        let out = MatrixMut::new(&mut y, 8, 8)?;
        fused.linear_reduce_scatter(
            Pass::Forward,
            &[8, 8],
            Matrix::new(&x, 16, 8)?,
            Matrix::new(&w, 8, 8)?,
            out,
        )?;
        rank.synchronize()?;
        assert_eq!(stream.clone_dtoh(&y)?, [bf16::from_f32(24.0); 64]);
    }
    rank.detach()
}

/// A program that attaches a thread for each rank in its role, and prints how each ended.
fn attaching_program(role: &str) {
    let attach = |rank: &str| {
        let outcome = attach_and_work(std::env::var_os("FOLDER").unwrap().into(), rank.parse().unwrap());
        println!("ended with {:?}", outcome.map_err(|error| error.to_string()));
    };
    keeps_environment(|| {
        std::thread::scope(|scope| role.split(' ').for_each(|rank| drop(scope.spawn(move || attach(rank)))))
    });
}

/// Starts an attaching program, which can find neither NCCL nor another program to start.
fn start_attaching(env: &JobEnv, mut command: Command) -> Process {
    Process::start(command.env("FOLDER", env.0.path()).env("WARPWEAVE_NCCL", "/missing").env("PATH", ""))
}

#[test]
fn attach_needs_no_nccl_and_returns_what_it_cannot_do() {
    if let Some(role) = role() {
        return attaching_program(&role);
    }
    let cases: [(&[(&str, &str)], &str); 4] = [
        (&[("0", "0"), ("1", "0")], "ended with Ok(())"),
        (&[("0", "0"), ("1", "1")], "attached ranks need peer memory, and rank 0 on"),
        (&[("0 1", "0")], "attached ranks must be separate processes"),
        (&[("2", "0")], "the bootstrap's rank is 2, which is no rank of 2"),
    ];
    for (processes, ending) in cases {
        let env = JobEnv::new();
        let start = |&(ranks, gpus)| start_attaching(&env, env.stand_in(rerun_as(ranks), gpus));
        for mut process in Vec::from_iter(processes.iter().map(start)) {
            process.ends(PATIENCE, 0, &[ending]);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn attached_processes_sum_and_fuse_over_peer_memory_with_no_nccl() {
    if let Some(role) = role() {
        return attaching_program(&role);
    }
    let _turn = turn(NCCL);
    let env = JobEnv::new();
    for mut process in ["0", "1"].map(|rank| start_attaching(&env, rerun_as(rank))) {
        process.ends(PATIENCE, 0, &["ended with Ok(())"]);
    }
}
