//! SIGINT and SIGTERM, for a parent and its rank processes.

use crate::processes::{JobEnv, PATIENCE, Process, eventually, rerun_as, role, send, state};
use crate::ranks::{NCCL, job, runtime};
use libc::{SIGINT, SIGKILL, SIGTERM};
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;
use warpweave::launch::signals;

/// Two rank processes that wait to be asked to stop, and then take a second, or for ever, to save.
fn train(role: &str) {
    signals::exit_on_signals();
    if role != "nothing to save" {
        signals::defer_first_signal();
    }
    let body = |rank: &dyn warpweave::backend::Rank| {
        println!("rank {} is process {} ", rank.rank(), std::process::id());
        assert!(eventually(PATIENCE, signals::stop_requested));
        println!("rank {} saves", rank.rank());
        std::thread::sleep(if role == "slow" { PATIENCE } else { Duration::from_secs(1) });
        println!("rank {} has saved", rank.rank());
        Ok(())
    };
    job(NCCL, 2).run(body).unwrap();
}

fn start(env: &JobEnv, role: &str) -> (Process, [u32; 2]) {
    let parent = Process::start(&mut env.stand_in(rerun_as(role), "0"));
    let ranks = [0, 1].map(|rank| {
        let words = format!("rank {rank} is process ");
        parent.wait_for_output(&words);
        parent.output().split_once(&words).unwrap().1.split(' ').next().unwrap().parse().unwrap()
    });
    (parent, ranks)
}

fn have_ended(ranks: [u32; 2]) -> bool {
    eventually(Duration::from_secs(5), || ranks.map(state) == ['Z'; 2])
}

#[test]
fn the_first_signal_reaches_every_rank_and_counts_once() {
    if let Some(role) = role() {
        return train(&role);
    }
    for to_ranks_too in [false, true] {
        let env = JobEnv::new();
        let (mut parent, ranks) = start(&env, "quick");
        send(SIGINT, parent.id());
        parent.wait_for_output("rank 1 saves");
        ranks.into_iter().filter(|_| to_ranks_too).for_each(|rank| send(SIGINT, rank));
        parent.ends(PATIENCE, 0, &["rank 0 has saved", "rank 1 has saved"]);
    }
}

#[test]
fn the_second_signal_ends_all_at_once() {
    if let Some(role) = role() {
        return train(&role);
    }
    let env = JobEnv::new();
    let (mut parent, ranks) = start(&env, "slow");
    send(SIGTERM, parent.id());
    parent.wait_for_output("rank 1 saves");
    std::thread::sleep(Duration::from_millis(100));
    send(SIGTERM, parent.id());
    assert_eq!(parent.status(Duration::from_secs(5)).signal(), Some(SIGTERM));
    assert!(have_ended(ranks) && !parent.output().contains("has saved"));
}

#[test]
fn a_run_with_nothing_to_save_ends_at_the_first_and_leaves_no_rank() {
    if let Some(role) = role() {
        return train(&role);
    }
    for signal in [SIGINT, SIGTERM, SIGKILL] {
        let env = JobEnv::new();
        let (mut parent, ranks) = start(&env, "nothing to save");
        send(signal, parent.id());
        assert_eq!(parent.status(Duration::from_secs(5)).signal(), Some(signal));
        assert!(have_ended(ranks));
    }
}

#[test]
fn a_suite_that_is_stopped_takes_its_run_with_it() {
    let env = JobEnv::new();
    let mut suite = Process::start(runtime("suite --device cpu --cycles 1000 --root").arg(env.0.path()));
    let is_its_child = |process: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
        status.contains(&format!("PPid:\t{}\n", suite.id()))
    };
    let child = || {
        let all = std::fs::read_dir("/proc").unwrap();
        all.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).find(is_its_child)
    };
    assert!(eventually(PATIENCE, || child().is_some()));
    let run = child().unwrap();
    send(SIGTERM, suite.id());
    assert_eq!(suite.status(Duration::from_secs(5)).signal(), Some(SIGTERM));
    assert!(have_ended([run; 2]));
}
