//! How rank 0 hands NCCL's id to ranks on other hosts. Every host here is the loopback interface.

use crate::processes::{JobEnv, PATIENCE, Process, eventually, rerun_as, role};
use crate::ranks::runtime;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;
use warpweave::launch::{Device, Placement, Transport};

const SHORT: Duration = Duration::from_secs(7);

/// One of three ranks. It says that they have met, and stays until the test ends it.
fn meet_and_stay() {
    let job = Placement::choose(Device::Cuda, Transport::Nccl, 3).unwrap().job(PATIENCE);
    let body = |rank: &dyn warpweave::backend::Rank| {
        println!("gathered {:?}", rank.all_gather_bytes(vec![rank.rank() as u8])?);
        std::thread::sleep(PATIENCE);
        Ok(())
    };
    job.run(body).unwrap();
}

const MET: &str = "gathered [[0], [1], [2]]";

fn on_node(env: &JobEnv, command: Command, rank: usize, world: usize) -> Command {
    let mut command = env.stand_in(command, &rank.to_string());
    env.node(&mut command, rank, world);
    command
}

#[test]
fn ranks_that_start_first_wait_for_rank_0_whose_listener_then_closes() {
    if role().is_some() {
        return meet_and_stay();
    }
    let env = JobEnv::new();
    let start = |rank| Process::start(&mut on_node(&env, rerun_as("rank"), rank, 3));
    let early = [1, 2].map(start);
    std::thread::sleep(Duration::from_millis(700));
    let first = start(0);
    early.iter().chain([&first]).for_each(|rank| rank.wait_for_output(MET));
    assert!(TcpListener::bind(env.address()).is_ok(), "rank 0 still listens");
    assert_eq!(env.ids_made(), 1);
    assert!((0..3).all(|rank| !env.variables(rank).contains("NCCL_")), "{}", env.variables(0));
}

#[test]
fn the_listener_ignores_whatever_is_not_this_jobs() {
    if role().is_some() {
        return meet_and_stay();
    }
    let env = JobEnv::new();
    let start = |rank| Process::start(&mut on_node(&env, rerun_as("rank"), rank, 3));
    let first = start(0);
    assert!(eventually(PATIENCE, || TcpStream::connect(env.address()).is_ok()));
    let connect = |bytes: &[u8]| {
        let mut stream = TcpStream::connect(env.address()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).and_then(|()| stream.write_all(bytes)).unwrap();
        stream
    };
    let _silent = [connect(b""), connect(b"wweave?1")];
    let mut answer = Vec::new();
    let _ = connect(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").read_to_end(&mut answer);
    assert!(answer.is_empty(), "it answered {answer:?}");

    // Another job whose id gives the same port, and a job of the same id and another size.
    let stranger = |world| on_node(&env, runtime("probe sweep --timeout 1"), 1, world);
    let mut strangers =
        [Process::start(stranger(3).env("SLURM_JOB_ID", "19000")), Process::start(&mut stranger(2))];
    for stranger in &mut strangers {
        stranger.ends(SHORT, 1, &["waited 1s at start for rank 0", "did not answer as this job's rank 0"]);
    }
    [1, 2].map(start).iter().chain([&first]).for_each(|rank| rank.wait_for_output(MET));
}

#[test]
fn the_deadline_names_the_ranks_that_are_missing() {
    let start = |env: &JobEnv, rank| Process::start(&mut on_node(env, runtime("train --timeout 2"), rank, 4));
    let env = JobEnv::new();
    let [mut first, mut second] = [0, 1].map(|rank| start(&env, rank));
    let without_rank_0 = JobEnv::new();
    let mut alone = start(&without_rank_0, 3);

    first.ends(SHORT, 1, &["error: rank 0: waited 2s at start for rank 2, rank 3;"]);
    let stuck = format!("error: rank 1: meeting the other ranks at {} did not end within 2s", env.address());
    second.ends(SHORT, 1, &[&stuck, "last message: the stand-in is waiting"]);
    alone.ends(
        SHORT,
        1,
        &[&format!("error: rank 3: waited 2s at start for rank 0 at {}", without_rank_0.address())],
    );
}

#[test]
fn a_port_that_is_taken_is_named_and_nccl_comm_id_leaves_the_port_to_nccl() {
    if role().is_some() {
        return meet_and_stay();
    }
    let env = JobEnv::new();
    // A process that another test is just starting may still hold the socket with which `JobEnv::new` tried the port.
    std::thread::sleep(Duration::from_millis(200));
    let taken = TcpListener::bind(env.address()).unwrap();
    Process::start(&mut on_node(&env, runtime("train"), 0, 4)).ends(SHORT, 1, &[&env.address(), "in use"]);

    let start = |rank| {
        let mut command = env.stand_in(rerun_as("rank"), "0,1,2");
        Process::start(env.torchrun(&mut command, rank, 3).env("NCCL_COMM_ID", env.address()))
    };
    [0, 1, 2].map(start).iter().for_each(|rank| rank.wait_for_output(MET));
    assert_eq!(env.ids_made(), 3);
    taken.set_nonblocking(true).unwrap();
    assert!(taken.accept().is_err(), "a rank connected to NCCL's address");
}
