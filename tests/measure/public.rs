//! The asynchronous collectives of the public API.

use crate::ranks::{NCCL, PEER, job, turn};
use std::time::Duration;
use warpweave::backend::Rank;
use warpweave::cudarc::driver::{CudaContext, DeviceRepr};
use warpweave::launch::{Backend, Job};
use warpweave::{Communicator, Element, ErrorKind, Result, bf16, f16};

fn collectives_in<T: Element + DeviceRepr + Copy + Into<f64>>(
    rank: &Communicator,
    from: fn(f32) -> T,
) -> Result<()> {
    let stream = rank.stream();
    let me = rank.rank();
    let counts = [70_001, 0, 130];
    let value = |rank: usize, index: usize| (1 + (5 * rank + index) % 23) as f32;
    let length = counts.iter().sum();
    let owner = |index| if index < counts[0] { 0 } else { 2 };
    let data = || stream.clone_htod(&Vec::from_iter((0..length).map(|index| from(value(me, index)))));
    let a = data()?;
    let b = data()?;
    let c = data()?;
    let dropped = data()?;
    rank.barrier()?;

    let summed = rank.all_reduce(a)?;
    let gathered = rank.all_gather(&counts, b)?;
    let dropped = rank.all_reduce(dropped)?;
    let scattered = rank.reduce_scatter(&counts, c)?;
    drop(dropped);
    let scattered = scattered.wait()?;
    assert!(summed.is_complete()? && gathered.is_complete()?);
    let results = [summed.wait()?, gathered.wait_on(stream)?, scattered];
    rank.barrier()?;

    let sum = |index| (0..3).map(|rank| value(rank, index)).sum();
    let expected: [&dyn Fn(usize) -> f32; 3] = [&sum, &|index| value(owner(index), index), &|index| {
        if owner(index) == me { sum(index) } else { value(me, index) }
    }];
    for (which, (result, expected)) in results.iter().zip(expected).enumerate() {
        let actual = stream.clone_dtoh(result)?;
        let wrong = (0..length).find(|&index| actual[index].into() != f64::from(expected(index)));
        assert_eq!(wrong, None, "collective {which} on {rank:?}");
    }
    Ok(())
}

fn on_three_ranks(backend: Backend) {
    let body = |rank: &Communicator| {
        collectives_in(rank, |value| value)?;
        collectives_in(rank, f16::from_f32)?;
        collectives_in(rank, bf16::from_f32)
    };
    let _turn = turn(backend);
    job(backend, 3).run_on_gpus(|rank| Communicator::run_on(rank, body)).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn uneven_collectives_are_right_in_each_type_over_peer_memory() {
    on_three_ranks(PEER);
}

#[test]
#[ignore = "needs a GPU"]
fn uneven_collectives_are_right_in_each_type_over_nccl() {
    on_three_ranks(NCCL);
}

#[test]
#[ignore = "needs a GPU"]
fn a_wait_holds_only_the_streams_that_need_the_result() {
    let _turn = turn(PEER);
    let outcome = job(PEER, 2).run_on_gpus(|host| {
        Communicator::run_on(host, |rank| {
            let stream = rank.stream();
            let waiting = rank.stream().context().new_stream()?;
            let ones = stream.clone_htod(&[1f32; 64])?;
            let marker = stream.context().new_event(None)?;
            marker.record(&waiting)?;
            rank.barrier()?;
            // Rank 1 starts only when rank 0 has looked, so until then the sum cannot end.
            let sum = if rank.rank() == 0 {
                let pending = rank.all_reduce(ones)?;
                assert!(!pending.is_complete()?);
                let sum = pending.wait_on(&waiting)?;
                marker.record(&waiting)?;
                stream.synchronize()?;
                assert!(!marker.is_complete());
                host.barrier().map(|()| sum)?
            } else {
                host.barrier()?;
                rank.all_reduce(ones)?.wait()?
            };
            marker.synchronize()?;
            assert_eq!(stream.clone_dtoh(&sum)?, [2.0; 64]);
            rank.barrier()
        })
    });
    outcome.unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn at_most_one_collective_is_in_flight() {
    let _turn = turn(PEER);
    let outcome = job(PEER, 2).run_on_gpus(|host| {
        Communicator::run_on(host, |rank| {
            // Rank 1 starts its collectives only once rank 0 has looked at its own.
            let rank_1_waits = || if rank.rank() == 1 { host.barrier() } else { Ok(()) };
            let ones = || rank.stream().clone_htod(&[1f32; 64]);
            let [alone, first, second] = [ones()?, ones()?, ones()?];
            rank.barrier()?;

            // In this gather rank 0 only sends, so on its own it ends without rank 1.
            rank_1_waits()?;
            let _alone = rank.all_gather(&[64, 0], alone)?.wait()?;
            if rank.rank() == 0 {
                host.barrier()?;
            }
            rank.barrier()?;

            // Behind a sum that waits for rank 1, the same gather must not run.
            rank_1_waits()?;
            let sum = rank.all_reduce(first)?;
            let gather = rank.all_gather(&[64, 0], second)?;
            if rank.rank() == 0 {
                std::thread::sleep(Duration::from_millis(100));
                assert!(!sum.is_complete()? && !gather.is_complete()?);
                host.barrier()?;
            }
            let _gathered = gather.wait()?;
            assert!(sum.is_complete()?);
            let sum = sum.wait()?;
            rank.barrier()?;
            assert_eq!(rank.stream().clone_dtoh(&sum)?, [2.0; 64]);
            Ok(())
        })
    });
    outcome.unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn wrong_counts_foreign_buffers_and_an_absent_rank_are_named() {
    let body = |rank: &Communicator| {
        let zeros = || rank.stream().alloc_zeros::<f32>(8);
        let refusals = [
            (rank.all_gather(&[8], zeros()?).err(), "1 counts for 2 ranks"),
            (rank.reduce_scatter(&[9, usize::MAX], zeros()?).err(), "the buffer has 8"),
            (rank.all_reduce(rank.stream().alloc_zeros::<u32>(8)?).err(), "cannot be summed"),
            (
                rank.all_reduce(CudaContext::new(0)?.new_stream()?.alloc_zeros::<f32>(8)?).err(),
                "the context of",
            ),
        ];
        for (refusal, cause) in refusals {
            assert!(
                refusal.is_some_and(
                    |error| error.kind() == ErrorKind::Input && error.to_string().contains(cause)
                ),
                "{cause}"
            );
        }
        let buffer = zeros()?;
        rank.barrier()?;
        if rank.rank() == 0 {
            return rank.all_reduce(buffer)?.wait().map(drop);
        }
        std::thread::sleep(Duration::from_secs(1));
        Ok(())
    };
    let _turn = turn(PEER);
    let job = Job { timeout: Duration::from_secs(2), ..job(PEER, 2) };
    let error = job.run_on_gpus(|rank| Communicator::run_on(rank, body)).unwrap_err();
    assert_eq!(error.to_string(), "rank 0: waited 2s for rank 1");
}
