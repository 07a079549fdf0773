//! A GEMM fused with the collective next to it: all-gather + linear, or linear + reduce-scatter. Experts have dispatch +
//! grouped GEMM, and grouped GEMM + combine. In both pairs, each is the other's backward.

use super::routes::routed_rows;
use super::{
    Access, Collective, DType, Direction, Epilogue, FusedRoutes, Gemm, Kernel, Layout, Mat, Operation,
};
use super::{Transfer, Work};
use crate::Result;
use crate::error::require;
use crate::program::kernels::{Fp8Scaling, Fp8Shape, Pointwise, Quantized, SumRanks};
use gpu_kernels::gemm::MAX_PARTS;
use gpu_kernels::gemm::schedule::GROUP_ALIGNMENT;
use serde::{Deserialize, Serialize};

/// The size of a window's slots in a workspace for experts. Their rows never pass through the slots, which are then
/// used only to measure the link's speed.
const EXPERT_SLOT_BYTES: u64 = 2 << 20;

/// A collective and a GEMM as one op. Its result is bitwise equal to running them separately, unless that GEMM uses
/// split-K.
#[derive(Clone, Debug, PartialEq)]
pub struct Fused<M> {
    /// Either an all-gather or a dispatch into the GEMM's A, or a reduce-scatter or a combine of the GEMM's one output.
    /// That output is then only scratch memory. In FP8, the all-gather moves A's [`super::kernels::Fp8Shape::storage`].
    pub collective: Collective<M>,
    pub gemm: Gemm<M>,
    /// Present for experts.
    pub routes: Option<FusedRoutes<M>>,
    /// Whether an all-gather must also copy this rank's own rows into A. The fused GEMM does not need that copy,
    /// because it reads them from the all-gather's input.
    pub keeps_own_rows: bool,
}

/// What fused ops need of the memory that they communicate through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkspaceSize {
    /// The most rows that pass through it for one rank, and their width in elements of bf16.
    pub rows: u64,
    pub cols: u64,
    /// The flags that experts need for each member.
    pub expert_flags: u64,
}

impl WorkspaceSize {
    /// For the dense operations.
    pub fn dense([rows, cols]: [u64; 2]) -> Self {
        Self { rows, cols, expert_flags: 0 }
    }

    /// For `held` experts on each of `members` ranks, whose grouped GEMMs send or receive up to `rows` x `cols`
    /// elements.
    pub fn experts(members: usize, held: u64, [rows, cols]: [u64; 2]) -> Self {
        Self {
            rows: rows.min(EXPERT_SLOT_BYTES.div_ceil(2 * cols.max(1))),
            cols,
            expert_flags: held.max(rows.div_ceil(u64::from(GROUP_ALIGNMENT) * members as u64)),
        }
    }

    /// The smallest size that is at least `self` and at least `other`.
    pub fn covering(self, other: Self) -> Self {
        Self {
            rows: self.rows.max(other.rows),
            cols: self.cols.max(other.cols),
            expert_flags: self.expert_flags.max(other.expert_flags),
        }
    }
}

impl<M: Copy> Fused<M> {
    /// An all-gather + linear or a linear + reduce-scatter, depending on the collective.
    pub fn new(collective: Collective<M>, gemm: Gemm<M>) -> Self {
        Self { collective, gemm, routes: None, keeps_own_rows: true }
    }

    /// Whether the collective comes first, and brings the GEMM's A.
    pub fn gathers(&self) -> bool {
        match &self.routes {
            Some(routes) => routes.direction == Direction::ToExperts,
            None => matches!(self.collective.operation, Operation::AllGather { .. }),
        }
    }

    /// The same op with every matrix passed through `f`, in the order that they are used.
    pub fn map<N>(&self, mut f: impl FnMut(M, Access) -> N) -> Fused<N> {
        let map_routes = |f: &mut dyn FnMut(M, Access) -> N| {
            self.routes.map(|FusedRoutes { direction, pack, all_counts, lengths, origins }| {
                let [all_counts, lengths, origins] =
                    [all_counts, lengths, origins].map(|m| f(m, Access::Read));
                FusedRoutes { direction, pack: pack.map(f), all_counts, lengths, origins }
            })
        };
        let keeps_own_rows = self.keeps_own_rows;
        if self.gathers() {
            let collective = self.collective.map(&mut f);
            Fused { collective, routes: map_routes(&mut f), gemm: self.gemm.map(&mut f), keeps_own_rows }
        } else {
            let gemm = self.gemm.map(&mut f);
            Fused {
                gemm,
                routes: map_routes(&mut f),
                collective: self.collective.map(&mut f),
                keeps_own_rows,
            }
        }
    }

    /// Its unfused form, in order.
    pub fn apart(&self) -> Vec<Work<M>> {
        let mut work = vec![Work::Collective(self.collective.clone())];
        work.extend(self.routes.map(|routes| Work::Kernel(Kernel::Pack(routes.pack))));
        work.push(Work::Kernel(Kernel::Gemm(self.gemm.clone())));
        if !self.gathers() {
            work.reverse();
        }
        work
    }

    pub fn name(&self) -> &'static str {
        match (self.routes.is_some(), self.gathers()) {
            (false, true) => "all-gather + linear",
            (false, false) => "linear + reduce-scatter",
            (true, true) => "dispatch + linear",
            (true, false) => "linear + combine",
        }
    }
}

/// Work for one of the two streams, and the earlier piece on the other stream that it must wait for.
pub type Piece = (Work<Mat>, Option<usize>);

impl Fused<Mat> {
    /// Returns this rank's side of the collective, the GEMM's matrix that is received or sent, and each rank's number
    /// of rows in that matrix. The last is empty for experts.
    pub fn rows(&self) -> (Mat, Mat, &[u64]) {
        if let Some(FusedRoutes { direction, pack, .. }) = self.routes {
            let grouped = if self.gathers() { pack.out } else { pack.input };
            return (routed_rows(&self.collective, direction).unwrap_or_default(), grouped, &[]);
        }
        match &self.collective.operation {
            Operation::AllGather { input: own, out: all, counts }
            | Operation::ReduceScatter { input: all, out: own, counts } => (*own, *all, counts),
            _ => Default::default(),
        }
    }

    /// For a dense op, the most rows that a rank has, and their width in elements of bf16.
    pub fn capacity(&self) -> [u64; 2] {
        let (own, _, counts) = self.rows();
        [counts.iter().copied().max().unwrap_or(0), own.cols * own.dtype.bytes() / 2]
    }

    pub fn workspace_size(&self) -> WorkspaceSize {
        if self.routes.is_none() {
            return WorkspaceSize::dense(self.capacity());
        }
        let (_, grouped, _) = self.rows();
        WorkspaceSize::experts(self.collective.group.size, self.gemm.groups(), [grouped.rows, grouped.cols])
    }

    /// For an all-gather, the GEMM of this rank's own rows. It reads them from the all-gather's input, so it need not
    /// wait.
    pub fn own_gemm(&self) -> Gemm<Mat> {
        let (own, all, counts) = self.rows();
        let first = counts[..self.collective.group.me].iter().sum();
        let mut gemm = self.gemm.rows(first, own.rows);
        gemm.a.address = own.address;
        if let Some(scales) = gemm.scales.first_mut() {
            scales.address = own.address + (self.gemm.scales[0].address - all.address);
        }
        gemm
    }

    /// Checks this rank's operands.
    pub fn validate(&self) -> Result<()> {
        self.validate_operands().map_err(|error| error.within(self.name()))
    }

    fn validate_operands(&self) -> Result<()> {
        self.collective.validate()?;
        Kernel::from(self.gemm.clone()).validate()?;
        let Gemm { layout, a, parts, counts, scales, .. } = &self.gemm;
        let (own, all, each) = self.rows();
        require!(
            scales.first().is_none_or(|of_a| of_a.rows == a.rows || (of_a.rows == 1 && !self.gathers())),
            "the input must have scales for each of its rows"
        );
        let same_matrix = if self.gathers() && self.gemm.is_fp8() {
            let shape = Fp8Shape { rows: a.rows, cols: a.cols, scaling: Fp8Scaling::Rows };
            shape.storage(all.address) == all
                && shape.at(all.address) == Quantized { values: *a, scales: scales[0] }
        } else if self.gathers() {
            *a == all
        } else {
            matches!(&parts[..], [(_, epilogue)] if *epilogue == Epilogue::store(all))
        };
        require!(
            same_matrix && (self.routes.is_some() || !each.is_empty()),
            "the GEMM and the collective do not share a matrix"
        );
        if let Some(FusedRoutes { pack, .. }) = self.routes {
            Kernel::from(pack).validate()?;
            require!(
                own.cols == all.cols && all.is_dense() && all.rows > 0,
                "the experts' rows must be as wide as the routed ones, with no gaps, and there must be room for some"
            );
        }
        require!(
            *layout != Layout::WeightGradient && counts.is_some() == self.routes.is_some(),
            "the GEMM's rows must be the ranks' rows"
        );
        require!(parts.len() <= MAX_PARTS, "there are {} weights, and the limit is {MAX_PARTS}", parts.len());

        let gated = parts.iter().any(|(_, epilogue)| {
            epilogue.inputs.iter().flatten().any(|input| {
                parts.iter().any(|(_, other)| other != epilogue && other.out == *input && !input.is_empty())
            })
        });
        require!(
            !gated || parts.len() == 2,
            "only one of two weights' epilogues may read the other's output"
        );
        let mut mats = Vec::from_iter((!self.gathers() || !self.gemm.is_fp8()).then_some(own));
        for (b, epilogue) in parts {
            epilogue.map(&mut |mat, _| mats.push(mat));
            if !self.gemm.is_fp8() {
                mats.extend([a, b]);
            }
        }
        for mat in mats {
            require!(mat.dtype == DType::Bf16, "a matrix is {}, and all must be bf16", mat.dtype.name());
            require!(
                mat.stride < 1 << 32,
                "a matrix's rows are {} elements apart, which is too far",
                mat.stride
            );
            let aligned = mat.cols > 0 && mat.splits_into(8) && mat.stride.is_multiple_of(8);
            require!(
                aligned,
                "a matrix is {} x {}: each row must be a multiple of 8 elements, aligned to 16 bytes",
                mat.rows,
                mat.cols
            );
        }
        Ok(())
    }

    /// The size of the inbox of [`Self::pieces`], in which a reduce-scatter receives every rank's partial sums.
    pub fn inbox_bytes(&self) -> u64 {
        if self.collective.sums() { self.collective.group.size as u64 * self.rows().0.extent() } else { 0 }
    }

    /// Splits a dense op into a GEMM for each rank's rows and an exchange for each step round the ring, so that
    /// transfers overlap with GEMMs. This is how it runs where ranks cannot reach each other's memory. There, an op of
    /// experts runs [unfused](Self::apart) instead.
    pub fn pieces(&self, inbox: u64) -> Vec<Piece> {
        let group = self.collective.group;
        let (own, all, counts) = self.rows();
        let first = |member: usize| counts[..member].iter().sum();
        let rows_of = |mat: Mat, member: usize| mat.slice_rows(first(member), counts[member]);
        let gemm_of = |member: usize| self.gemm.rows(first(member), counts[member]);
        let work = |gemm| Work::Kernel(Kernel::Gemm(gemm));
        let exchange = |send, receive| {
            Work::Collective(Collective {
                group,
                operation: Operation::Exchange { sends: vec![send], receives: vec![receive] },
            })
        };
        let ring = (1..group.size).map(|distance| {
            ((group.me + distance) % group.size, (group.me + group.size - distance) % group.size)
        });
        let mut pieces = Vec::new();

        if self.gathers() {
            pieces.push((work(self.own_gemm()), None));
            if self.keeps_own_rows {
                let copy = Pointwise { input: own, epilogue: Epilogue::store(rows_of(all, group.me)) };
                pieces.push((Work::Kernel(copy.into()), None));
            }
            for (ahead, behind) in ring {
                pieces.push((
                    exchange(Transfer::whole(behind, own), Transfer::whole(ahead, rows_of(all, ahead))),
                    None,
                ));
                pieces.push((work(gemm_of(ahead)), Some(pieces.len() - 1)));
            }
            return pieces;
        }
        let stack = Mat::dense(inbox, own.dtype, group.size as u64 * own.rows, own.cols);
        let slot = |member: usize| stack.slice_rows(member as u64 * own.rows, own.rows);
        let partial = |member, out| {
            work(Gemm { parts: vec![(self.gemm.parts[0].0, Epilogue::store(out))], ..gemm_of(member) })
        };
        for (ahead, behind) in ring {
            pieces.push((partial(ahead, rows_of(all, ahead)), None));
            let transfers =
                exchange(Transfer::whole(ahead, rows_of(all, ahead)), Transfer::whole(behind, slot(behind)));
            pieces.push((transfers, Some(pieces.len() - 1)));
        }
        let last_exchange = pieces.len().checked_sub(1);
        pieces.push((partial(group.me, slot(group.me)), None));
        pieces.push((Work::Kernel(Kernel::SumRanks(SumRanks { input: stack, out: own })), last_exchange));
        pieces
    }
}
