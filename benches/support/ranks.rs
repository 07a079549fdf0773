//! Ranks that run on threads of their own, and do what the benchmark's thread asks.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;
use warpweave::Result;
use warpweave::backend::{Executor, Rank};
use warpweave::cuda::CudaRank;
use warpweave::launch::{Backend, Job};

/// What to time, and how many times.
type Request = (usize, u64);

/// Runs `steps` timed steps, and returns their mean microseconds. It panics if a loss is not finite.
pub fn step_microseconds(executor: &mut dyn Executor, steps: u64) -> Result<f64> {
    let mut times = Vec::new();
    executor
        .run(steps + 1, &mut |step| times.extend(step.metrics[0].is_finite().then_some(step.device_us)))?;
    assert_eq!(times.len() as u64, steps + 1, "a loss is not finite");
    // The first step is left out, because its time includes the skew between the ranks' starts.
    Ok(times[1..].iter().sum::<f64>() / steps as f64)
}

/// The ranks' end of the channels to the benchmark's thread.
pub struct RankServer {
    requests: Mutex<Receiver<Request>>,
    answers: Sender<f64>,
}

impl RankServer {
    /// Answers each request with the slowest rank's time, until the [`RankThreads`] is dropped.
    pub fn serve(&self, rank: &dyn Rank, mut time: impl FnMut(usize, u64) -> Result<f64>) -> Result<()> {
        let mut answer = 0.0;
        loop {
            let slowest = rank.all_gather_value(&answer)?.into_iter().fold(0.0, f64::max);
            if rank.rank() == 0 {
                let _ = self.answers.send(slowest);
            }
            let Some((what, times)) = self.next(rank)? else { return Ok(()) };
            answer = time(what, times)?;
        }
    }

    /// Waits for rank 0 to get a request. The ranks all-gather every second meanwhile, because one long wait could pass
    /// their timeout: PyTorch compiles for a minute.
    fn next(&self, rank: &dyn Rank) -> Result<Option<Request>> {
        loop {
            let received_by_rank_0 = (rank.rank() == 0).then(|| {
                match self.requests.lock().unwrap().recv_timeout(Duration::from_secs(1)) {
                    Err(RecvTimeoutError::Timeout) => None,
                    received => Some(received.into_iter().collect::<Vec<Request>>()),
                }
            });
            if let Some(requests) = &rank.all_gather_value(&received_by_rank_0.flatten())?[0] {
                return Ok(requests.first().copied());
            }
        }
    }
}

/// The benchmark's end of the channels to the ranks. Dropping it stops the ranks.
pub struct RankThreads {
    requests: Option<Sender<Request>>,
    answers: Receiver<f64>,
    thread: Option<JoinHandle<()>>,
}

impl RankThreads {
    /// Starts ranks that share the GPU, and returns once they are serving.
    pub fn start(
        world: usize,
        body: impl Fn(&CudaRank, &RankServer) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (ask, requests) = channel();
        let (answers, answered) = channel();
        let job = Job::new(Backend::SharedGpu, world, Duration::from_secs(20));
        let server = RankServer { requests: requests.into(), answers };
        let thread =
            std::thread::spawn(move || job.run_on_gpus(|rank| body(rank, &server)).map(drop).unwrap());
        answered.recv().expect("the ranks have failed");
        Self { requests: Some(ask), answers: answered, thread: Some(thread) }
    }

    pub fn time(&self, what: usize, times: u64) -> f64 {
        self.requests.as_ref().unwrap().send((what, times)).unwrap();
        self.answers.recv().expect("the ranks have failed")
    }
}

impl Drop for RankThreads {
    fn drop(&mut self) {
        self.requests = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
