//! Our kernels against cuBLAS, PyTorch and a device copy. Each result is checked before it is timed.
//!
//! With `WARPWEAVE_SWEEP=1` every other tiling of a GEMM races too, which is how the choice of tiles is fitted.

mod cpu;
mod gemm;
mod streaming;
#[path = "../support/mod.rs"]
mod support;

use support::gpu::Track;
use support::race::Races;

fn main() -> warpweave::Result<()> {
    if let Err(why) = warpweave::Kernels::available() {
        println!("There is no GPU ({why}), so this times the CPU's twins of the kernels.");
        cpu::time(&mut criterion::Criterion::default().sample_size(10).configure_from_args());
        return Ok(());
    }
    let track = Track::open()?;
    let mut races = Races::new(150);
    gemm::race_all(&mut races, &track);
    streaming::race_all(&mut races, &track);
    let method = "Speed-up is the peer's time over ours: the median of 10 interleaved samples, each a run of CUDA graph \
        replays on normal random data.\nRates are TFLOP/s for gemms (M x N x K) and TB/s otherwise.";
    races.report("kernels", &format!("{}\n\n{method}", track.describe()));
    races.finish();
    Ok(())
}
