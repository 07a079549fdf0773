//! The shapes that are measured.

use crate::Result;
use crate::error::require;
use clap::ValueEnum;
use gpu_kernels::peer::MAX_MEMBERS;

/// A block of a Llama model under sequence parallelism.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    #[value(name = "llama_07B_MHA")]
    SmallAttention,
    #[value(name = "llama_07B_FFN")]
    SmallFeedForward,
    #[value(name = "llama_70B_MHA")]
    LargeAttention,
    #[value(name = "llama_70B_FFN")]
    LargeFeedForward,
}

/// Which of the block's two fused operations is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum FusedStep {
    /// All-gather + linear
    Ag,
    /// Linear + reduce-scatter
    Rs,
}

/// Whether the other ranks really run, or are simulated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum SetUp {
    /// All ranks run: each on its own GPU if there are enough, and otherwise on its part of one GPU's SMs
    #[value(alias = "shared")]
    Ranks,
    /// One rank runs, and the others' buffers are in pinned host memory
    Pcie,
    /// One rank runs, and the others' buffers are in device memory and released at 370 GB/s
    Modelled,
}

/// One measurement: `rows` on each of `world` ranks, times `weights` matrices of `k` x `n`.
#[derive(Clone, Copy, Debug)]
pub struct FusedCase {
    pub step: FusedStep,
    pub set_up: SetUp,
    pub world: usize,
    pub rows: u64,
    pub weights: usize,
    pub n: u64,
    pub k: u64,
}

impl FusedCase {
    pub fn new(scenario: Scenario, step: FusedStep, set_up: SetUp, world: usize) -> Result<Self> {
        use Scenario::*;
        require!(
            (2..=MAX_MEMBERS).contains(&world) && world.is_power_of_two(),
            "--world-size {world} is not 2, 4, 8 or 16, which the scenarios' sizes divide by"
        );
        let (rows, outer) = match scenario {
            SmallAttention | SmallFeedForward => (8 * 4096 / world as u64, 4096),
            LargeAttention | LargeFeedForward => (2048, 8192),
        };
        let (weights, inner) = match scenario {
            SmallAttention | LargeAttention => (3, outer),
            SmallFeedForward | LargeFeedForward => (2, u64::next_multiple_of(8 * outer / 3, 256)),
        };
        let inner = inner / world as u64;
        Ok(match step {
            FusedStep::Ag => Self { step, set_up, world, rows, weights, n: inner, k: outer },
            FusedStep::Rs => Self { step, set_up, world, rows, weights: 1, n: outer, k: inner },
        })
    }

    /// A case small enough for the CPU, with a 64th of the rows and a 16th of `n` and `k`.
    pub fn scaled_down(self) -> Self {
        let shrink = |side: u64| (side / 16).next_multiple_of(8);
        Self { rows: shrink(self.rows / 4), n: shrink(self.n), k: shrink(self.k), ..self }
    }

    /// How many ranks really run.
    pub fn running(&self) -> usize {
        if self.set_up == SetUp::Ranks { self.world } else { 1 }
    }

    /// The width of the rows that are sent between ranks.
    pub fn cols(&self) -> u64 {
        if self.step == FusedStep::Ag { self.k } else { self.n }
    }

    /// The bytes that one rank receives.
    pub fn bytes(&self) -> u64 {
        2 * (self.world as u64 - 1) * self.rows * self.cols()
    }
}

impl std::fmt::Display for FusedCase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "({}x{})x({}x{})x{}", self.world, self.rows, self.weights, self.n, self.k)
    }
}
