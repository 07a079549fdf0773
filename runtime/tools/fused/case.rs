//! One measurement's shape, and the checks that the fused operations and the set-ups can take it.

use super::load::{ExpertLoad, SKEW};
use super::operands::Operands;
use super::simulated_peers::SimulatedPeers;
use crate::Result;
use crate::error::require;
use crate::program::{Mat, View};
use clap::ValueEnum;
use gpu_kernels::gemm::MAX_PARTS;
use gpu_kernels::gemm::schedule::GROUP_ALIGNMENT;
use gpu_kernels::peer::MAX_MEMBERS;
use gpu_kernels::routing::MAX_EXPERTS;

/// The most tokens on one rank, and the most rows that it routes to experts.
const MAX_ROWS: u64 = 1 << 22;
/// The most input or output features.
const MAX_FEATURES: u64 = 1 << 20;
/// The fused kernels move rows in pieces of this many elements.
const FEATURE_MULTIPLE: u64 = 8;
/// On the CPU, a case with more multiply-adds than this over all ranks is scaled down.
const MAX_CPU_MULTIPLY_ADDS: u128 = 1 << 30;

/// Which of a block's fused operations is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum FusedStep {
    /// All-gather + linear
    Ag,
    /// Linear + reduce-scatter
    Rs,
    /// The all-to-all to the experts + their grouped GEMM
    Dispatch,
    /// The experts' grouped GEMM + the all-to-all back
    Combine,
}

impl FusedStep {
    /// Whether the rows cross the link before the GEMM.
    pub fn gathers(self) -> bool {
        matches!(self, Self::Ag | Self::Dispatch)
    }

    pub fn is_of_experts(self) -> bool {
        matches!(self, Self::Dispatch | Self::Combine)
    }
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

/// One rank's shard of a linear layer: some weights of equal shape, which all multiply the same input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinearShape {
    /// The tokens over all ranks.
    pub tokens: u64,
    pub in_features: u64,
    /// The output features of each weight.
    pub out_features: u64,
    pub weights: usize,
    /// If present, each expert has such weights.
    pub experts: Option<ExpertShape>,
}

impl LinearShape {
    /// The shape of one of a block's two GEMMs. The first, which gathers, maps the `outer` width to the `inner` with
    /// `weights` matrices. The second maps it back with one matrix.
    pub fn of_block(step: FusedStep, tokens: u64, [outer, inner]: [u64; 2], weights: usize) -> Self {
        if step.gathers() {
            Self { tokens, in_features: outer, out_features: inner, weights, experts: None }
        } else {
            Self { tokens, in_features: inner, out_features: outer, weights: 1, experts: None }
        }
    }
}

/// A layer of experts, which the ranks divide among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertShape {
    pub experts: u64,
    /// How many of them each token goes to.
    pub top_k: u64,
    /// Whether one expert has four times the mean load.
    pub skewed: bool,
}

impl ExpertShape {
    fn check(self, tokens_on_rank: u64, world: usize) -> Result<()> {
        let Self { experts, top_k, skewed } = self;
        require!(
            (1..=MAX_EXPERTS.into()).contains(&experts),
            "there are {experts} experts, not 1 to {MAX_EXPERTS}"
        );
        require!(experts.is_multiple_of(world as u64), "{experts} experts do not divide among {world} ranks");
        require!((1..=experts).contains(&top_k), "{top_k} of {experts} experts cannot be chosen");
        require!(
            tokens_on_rank * top_k <= MAX_ROWS,
            "a rank would route {} rows, and the limit is {MAX_ROWS}",
            tokens_on_rank * top_k
        );
        require!(
            !skewed || SKEW * top_k <= experts,
            "--skewed gives one expert {SKEW} times the mean load, which with {top_k} of {experts} is more than all tokens"
        );
        Ok(())
    }
}

/// One measurement: `rows` on each of `world` ranks, times `weights` matrices of `k` x `n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FusedCase {
    pub step: FusedStep,
    pub set_up: SetUp,
    pub world: usize,
    pub rows: u64,
    pub weights: usize,
    pub n: u64,
    pub k: u64,
    /// Present for a dispatch or a combine.
    pub experts: Option<ExpertShape>,
}

/// Refuses a number of ranks that the fused operations cannot have, or that cannot split so many tokens evenly.
pub(super) fn check_split(tokens: u64, world: usize) -> Result<()> {
    require!((2..=MAX_MEMBERS).contains(&world), "--world-size {world} is not between 2 and {MAX_MEMBERS}");
    require!(tokens > 0, "there are no tokens");
    require!(
        tokens.is_multiple_of(world as u64),
        "{tokens} tokens do not divide among {world} ranks, and the benchmark gives each rank equally many"
    );
    require!(
        tokens / world as u64 <= MAX_ROWS,
        "{tokens} tokens are too many for {world} ranks: the limit is {MAX_ROWS} on each"
    );
    Ok(())
}

impl FusedCase {
    /// Refuses a shape that the operation or the set-up cannot take, and names the cause.
    pub fn of_shape(shape: LinearShape, step: FusedStep, set_up: SetUp, world: usize) -> Result<Self> {
        let LinearShape { tokens, in_features, out_features, weights, experts } = shape;
        check_split(tokens, world)?;
        for (count, side) in [(in_features, "input"), (out_features, "output")] {
            require!(
                count > 0 && count.is_multiple_of(FEATURE_MULTIPLE),
                "a rank's weight has {count} {side} features, and the fused operations need a positive multiple of \
                 {FEATURE_MULTIPLE}"
            );
            require!(
                count <= MAX_FEATURES,
                "a rank's weight has {count} {side} features, and the limit is {MAX_FEATURES}"
            );
        }
        let (most_weights, allowed) = match step {
            FusedStep::Ag => (MAX_PARTS, format!("all-gather + linear takes 1 to {MAX_PARTS} weights")),
            FusedStep::Rs => (1, "linear + reduce-scatter takes 1 weight".into()),
            FusedStep::Dispatch => (MAX_PARTS, format!("dispatch + linear takes 1 to {MAX_PARTS} weights")),
            FusedStep::Combine => (1, "linear + combine takes 1 weight".into()),
        };
        require!((1..=most_weights).contains(&weights), "{allowed}, and not {weights}");
        let rows = tokens / world as u64;
        require!(
            experts.is_some() == step.is_of_experts(),
            "`dispatch` and `combine` are for experts, and `ag` and `rs` for layers that have none"
        );
        experts.map_or(Ok(()), |experts| experts.check(rows, world))?;
        let case = Self { step, set_up, world, rows, weights, n: out_features, k: in_features, experts };
        if set_up != SetUp::Ranks {
            SimulatedPeers::check(&case)?;
        }
        Ok(case)
    }

    /// The case itself if it is small enough for the CPU. Otherwise it takes a 64th of the rows and a 16th of `n` and
    /// `k`, as often as that needs.
    pub fn scaled_for_cpu(mut self) -> Self {
        let shrink =
            |side: u64, factor: u64| (side / factor).max(1).next_multiple_of(FEATURE_MULTIPLE).min(side);
        while self.multiply_adds() > MAX_CPU_MULTIPLY_ADDS {
            self = Self { rows: shrink(self.rows, 64), n: shrink(self.n, 16), k: shrink(self.k, 16), ..self };
        }
        self
    }

    /// The multiply-adds of all ranks together.
    fn multiply_adds(&self) -> u128 {
        let rows = match self.experts {
            Some(ExpertShape { experts, top_k, .. }) => {
                self.tokens() * top_k + experts * u64::from(GROUP_ALIGNMENT)
            }
            None => self.tokens() * self.world as u64,
        };
        [self.weights as u64, rows, self.n, self.k].map(u128::from).iter().product()
    }

    /// The tokens over all ranks.
    pub fn tokens(&self) -> u64 {
        self.world as u64 * self.rows
    }

    /// How many ranks really run.
    pub fn running(&self) -> usize {
        if self.set_up == SetUp::Ranks { self.world } else { 1 }
    }

    /// The width of the rows that are sent between ranks.
    pub fn cols(&self) -> u64 {
        if self.step.gathers() { self.k } else { self.n }
    }

    /// The bytes that cross the busiest rank's link in its busier direction.
    pub fn bytes(&self) -> u64 {
        let rows = match ExpertLoad::of(self) {
            Some(load) => load.arrivals(0) - load.between(0, 0),
            None => (self.world as u64 - 1) * self.rows,
        };
        2 * rows * self.cols()
    }

    /// The bytes of one rank's inputs and results, without its peer-memory windows.
    pub fn operand_bytes(&self) -> u64 {
        let mut bytes = 0;
        Operands::new(self, 0, |dtype, rows, cols| {
            let mat = Mat::dense(0, dtype, rows, cols);
            bytes += mat.extent();
            View { buffer: 0, mat }
        });
        bytes
    }
}

impl std::fmt::Display for FusedCase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "({}x{})x({}x{})x{}", self.world, self.rows, self.weights, self.n, self.k)?;
        let Some(ExpertShape { experts, top_k, skewed }) = self.experts else { return Ok(()) };
        write!(f, ", top {top_k} of {experts} experts, {}", if skewed { "skewed" } else { "balanced" })
    }
}
