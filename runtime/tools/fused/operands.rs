//! Builds a case's fused op, for either backend.

use super::load::ExpertLoad;
use super::{FusedCase, FusedStep};
use crate::program::kernels::Regroup;
use crate::program::{
    Axis, Collective, DType, Direction, Epilogue, ExpertRoutes, Fused, Gemm, Layout, Mesh, Operation, View,
};

/// One rank's operands.
pub struct Operands {
    /// Two copies of the op, which share their inputs and have separate outputs.
    pub ops: [Fused<View>; 2],
    /// For experts, the kernel that must run once before them, and the content of its `all_counts`.
    pub regroup: Option<(Regroup<View>, Vec<u8>)>,
    /// The rows of the GEMM that are in use.
    gemm_rows: u64,
}

impl Operands {
    /// `matrix` allocates a matrix of a given type and shape. The caller fills the bf16 ones with random numbers.
    pub fn new(case: &FusedCase, rank: usize, mut matrix: impl FnMut(DType, u64, u64) -> View) -> Self {
        let group = Mesh::new(case.world, 1, 1).group(Axis::Tp, rank);
        let load = ExpertLoad::of(case);
        let routes = load.as_ref().map(|load| {
            let experts = (load.experts_per_rank() * case.world) as u64;
            ExpertRoutes::new(group, experts, load.arrivals(0), |rows, cols| matrix(DType::U32, rows, cols))
        });
        let mut random = |rows, cols| matrix(DType::Bf16, rows, cols);
        let own_rows = case.rows * case.experts.map_or(1, |experts| experts.top_k);
        let all = routes.map_or(case.tokens(), |routes| routes.padded_rows());
        let local_experts = load.as_ref().map_or(1, ExpertLoad::experts_per_rank) as u64;
        let gathers = case.step.gathers();
        let input = random(if gathers { own_rows } else { all }, case.k);
        let weights: Vec<View> = (0..case.weights).map(|_| random(local_experts * case.k, case.n)).collect();
        let ops = [(); 2].map(|()| {
            let parts: Vec<_> =
                weights.iter().map(|&weight| (weight, Epilogue::store(random(all, case.n)))).collect();
            let partials = parts[0].1.out;
            let a = if gathers { random(all, case.k) } else { input };
            let own = if gathers { input } else { random(own_rows, case.n) };
            // xformers' benchmark stores its weights as `[k, n]`.
            let gemm = Gemm::with_parts(Layout::InputGradient, a, parts);
            if let Some(routes) = routes {
                let direction = if gathers { Direction::ToExperts } else { Direction::ToTokens };
                return routes.fused(direction, own, random(routes.arrivals(), case.cols()), gemm);
            }
            let counts = vec![case.rows; case.world];
            let operation = if case.step == FusedStep::Ag {
                Operation::AllGather { input: own, out: a, counts }
            } else {
                Operation::ReduceScatter { input: partials, out: own, counts }
            };
            Fused::new(Collective { group, operation }, gemm)
        });
        Self {
            ops,
            regroup: routes.zip(load.as_ref()).map(|(routes, load)| (routes.regroup, load.table())),
            gemm_rows: load.map_or(all, |load| load.padded_rows(rank)),
        }
    }

    /// Each result of the first op, beside that of the second. There is one for each weight.
    pub fn results(&self) -> Vec<[View; 2]> {
        let of_op = |op: &Fused<View>| match &op.collective.operation {
            _ if op.gathers() => {
                op.gemm.parts.iter().map(|(_, part)| part.out.rows(0, self.gemm_rows)).collect()
            }
            Operation::Exchange { receives, .. } => vec![receives[0].data],
            Operation::AllReduce { out, .. }
            | Operation::AllGather { out, .. }
            | Operation::ReduceScatter { out, .. } => vec![*out],
        };
        of_op(&self.ops[0]).into_iter().zip(of_op(&self.ops[1])).map(Into::into).collect()
    }

    /// The rows of A of both ops.
    pub fn gemm_inputs(&self) -> [View; 2] {
        self.ops.each_ref().map(|op| op.gemm.a.rows(0, self.gemm_rows))
    }
}
