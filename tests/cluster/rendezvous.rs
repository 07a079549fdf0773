//! How rank 0 hands NCCL's id to ranks on other hosts. Every host here is the loopback interface.

use crate::processes::{PATIENCE, Process, Site, actor, eventually, role};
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

fn on_node(site: &Site, command: Command, rank: usize, world: usize) -> Command {
    let mut command = site.stand_in(command, &rank.to_string());
    site.node(&mut command, rank, world);
    command
}

#[test]
fn ranks_that_start_first_wait_for_rank_0_whose_listener_then_closes() {
    if role().is_some() {
        return meet_and_stay();
    }
    let site = Site::new();
    let start = |rank| Process::start(&mut on_node(&site, actor("rank"), rank, 3));
    let early = [1, 2].map(start);
    std::thread::sleep(Duration::from_millis(700));
    let first = start(0);
    early.iter().chain([&first]).for_each(|rank| rank.says(MET));
    assert!(TcpListener::bind(site.address()).is_ok(), "rank 0 still listens");
    assert_eq!(site.ids_made(), 1);
    assert!((0..3).all(|rank| !site.variables(rank).contains("NCCL_")), "{}", site.variables(0));
}

#[test]
fn the_listener_ignores_whatever_is_not_this_jobs() {
    if role().is_some() {
        return meet_and_stay();
    }
    let site = Site::new();
    let start = |rank| Process::start(&mut on_node(&site, actor("rank"), rank, 3));
    let first = start(0);
    assert!(eventually(PATIENCE, || TcpStream::connect(site.address()).is_ok()));
    let connect = |bytes: &[u8]| {
        let mut stream = TcpStream::connect(site.address()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).and_then(|()| stream.write_all(bytes)).unwrap();
        stream
    };
    let _silent = [connect(b""), connect(b"wweave?1")];
    let mut answer = Vec::new();
    let _ = connect(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").read_to_end(&mut answer);
    assert!(answer.is_empty(), "it answered {answer:?}");

    // Another job whose id gives the same port, and a job of the same id and another size.
    let stranger = |world| on_node(&site, runtime("probe sweep --timeout 1"), 1, world);
    let mut strangers =
        [Process::start(stranger(3).env("SLURM_JOB_ID", "19000")), Process::start(&mut stranger(2))];
    for stranger in &mut strangers {
        stranger.ends(SHORT, 1, &["waited 1s at start for rank 0", "did not answer as this job's rank 0"]);
    }
    [1, 2].map(start).iter().chain([&first]).for_each(|rank| rank.says(MET));
}

#[test]
fn the_deadline_names_the_ranks_that_are_missing() {
    let start = |site: &Site, rank| Process::start(&mut on_node(site, runtime("train --timeout 2"), rank, 4));
    let site = Site::new();
    let [mut first, mut second] = [0, 1].map(|rank| start(&site, rank));
    let without_rank_0 = Site::new();
    let mut alone = start(&without_rank_0, 3);

    first.ends(SHORT, 1, &["error: rank 0: waited 2s at start for rank 2, rank 3;"]);
    let stuck = format!("error: rank 1: meeting the other ranks at {} did not end within 2s", site.address());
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
    let site = Site::new();
    // A process that another test is just starting may still hold the socket with which the site tried the port.
    std::thread::sleep(Duration::from_millis(200));
    let taken = TcpListener::bind(site.address()).unwrap();
    Process::start(&mut on_node(&site, runtime("train"), 0, 4)).ends(SHORT, 1, &[&site.address(), "in use"]);

    let start = |rank| {
        let mut command = site.stand_in(actor("rank"), "0,1,2");
        Process::start(site.torchrun(&mut command, rank, 3).env("NCCL_COMM_ID", site.address()))
    };
    [0, 1, 2].map(start).iter().for_each(|rank| rank.says(MET));
    assert_eq!(site.ids_made(), 3);
    taken.set_nonblocking(true).unwrap();
    assert!(taken.accept().is_err(), "a rank connected to NCCL's address");
}
