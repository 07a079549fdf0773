//! The operations that a group runs together. All their matrices are dense.

use super::Access::{self, Read, Write};
use super::kernels::checks::expect;
use super::{Axis, DType, Group, Mat};
use crate::Result;
use crate::error::require;

/// One side of a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transfer<M> {
    /// The member at the other end, which may be this rank.
    pub member: usize,
    pub data: M,
    /// If present, a column of indices, and the message is the rows of `data` that it lists. The transport then gathers
    /// or scatters the rows itself, which NCCL cannot do.
    pub rows: Option<M>,
    /// If present, the message is *routed*: only the device knows its size. This is a row of two `u32`, the message's
    /// first row in `data` and its number of rows. In an exchange, either all messages are routed or none is.
    pub extent: Option<M>,
}

impl<M> Transfer<M> {
    /// A message that is all of `data`.
    pub fn whole(member: usize, data: M) -> Self {
        Self { member, data, rows: None, extent: None }
    }
}

impl Transfer<Mat> {
    /// The message's size. For a routed message it is an upper bound.
    pub fn bytes(&self) -> u64 {
        self.rows.unwrap_or(self.data).rows * self.data.cols * self.data.dtype.bytes()
    }
}

/// What a collective does. Sums over our own transports are in f32, in rank order, and rounded once.
#[derive(Clone, Debug, PartialEq)]
pub enum Operation<M> {
    /// `input` may be `out`.
    AllReduce { input: M, out: M },
    /// Member `i` brings `counts[i]` rows.
    AllGather { input: M, out: M, counts: Vec<u64> },
    /// Member `i` keeps `counts[i]` rows.
    ReduceScatter { input: M, out: M, counts: Vec<u64> },
    /// Messages that progress together, at most one each way for a member. A send may block until it is received.
    Exchange { sends: Vec<Transfer<M>>, receives: Vec<Transfer<M>> },
}

/// An operation and who takes part.
#[derive(Clone, Debug, PartialEq)]
pub struct Collective<M> {
    pub group: Group,
    pub operation: Operation<M>,
}

impl<M: Copy> Collective<M> {
    /// The same collective with every matrix passed through `f`.
    pub fn map<N>(&self, mut f: impl FnMut(M, Access) -> N) -> Collective<N> {
        let mut transfers = |transfers: &[Transfer<M>], access| {
            let one = |t: &Transfer<M>| Transfer {
                member: t.member,
                rows: t.rows.map(|m| f(m, Read)),
                extent: t.extent.map(|m| f(m, Read)),
                data: f(t.data, access),
            };
            transfers.iter().map(one).collect()
        };
        let operation = match self.operation {
            Operation::Exchange { ref sends, ref receives } => {
                Operation::Exchange { sends: transfers(sends, Read), receives: transfers(receives, Write) }
            }
            Operation::AllReduce { input, out } => {
                Operation::AllReduce { input: f(input, Read), out: f(out, Write) }
            }
            Operation::AllGather { input, out, ref counts } => {
                Operation::AllGather { input: f(input, Read), out: f(out, Write), counts: counts.clone() }
            }
            Operation::ReduceScatter { input, out, ref counts } => {
                Operation::ReduceScatter { input: f(input, Read), out: f(out, Write), counts: counts.clone() }
            }
        };
        Collective { group: self.group, operation }
    }

    /// Its name in the operation log.
    pub fn name(&self) -> &'static str {
        match &self.operation {
            Operation::AllReduce { .. } => "AllReduce",
            Operation::AllGather { .. } => "AllGather",
            Operation::ReduceScatter { .. } => "ReduceScatter",
            Operation::Exchange { receives, .. } if receives.is_empty() => "Send",
            Operation::Exchange { sends, .. } if sends.is_empty() => "Recv",
            Operation::Exchange { .. } if self.group.axis == Axis::Pp => "SendRecv",
            Operation::Exchange { .. } => "AllToAll",
        }
    }

    /// Whether its messages' sizes are known only on the device.
    pub fn is_routed(&self) -> bool {
        let Operation::Exchange { sends, receives } = &self.operation else { return false };
        sends.iter().chain(receives).any(|transfer| transfer.extent.is_some())
    }
}

/// Each member's rows of a matrix.
fn segments(whole: Mat, counts: &[u64]) -> Vec<Transfer<Mat>> {
    let mut first = 0;
    let segment = |(member, &count): (usize, &u64)| {
        first += count;
        Transfer::whole(member, whole.slice_rows(first - count, count))
    };
    counts.iter().enumerate().map(segment).collect()
}

impl Collective<Mat> {
    /// Whether it is a reduction. All its receives then name the same matrix, which gets their sum.
    pub fn sums(&self) -> bool {
        matches!(self.operation, Operation::AllReduce { .. } | Operation::ReduceScatter { .. })
    }

    /// The same collective with fixed sizes. `read` returns the first row and the row count in a routed message's
    /// extent.
    pub fn settled(&self, read: impl Fn(&Mat) -> [u64; 2]) -> Self {
        let mut this = self.clone();
        if let Operation::Exchange { sends, receives } = &mut this.operation {
            for Transfer { data, extent, .. } in sends.iter_mut().chain(receives) {
                if let Some([first, count]) = extent.take().as_ref().map(&read) {
                    let first = first.min(data.rows);
                    *data = data.slice_rows(first, count.min(data.rows - first));
                }
            }
        }
        this
    }

    /// The collective as direct messages: what this rank sends, and what it receives.
    pub fn messages(&self) -> (Vec<Transfer<Mat>>, Vec<Transfer<Mat>>) {
        let for_all =
            |data: &Mat| (0..self.group.size).map(|member| Transfer::whole(member, *data)).collect();
        match &self.operation {
            Operation::AllReduce { input, out } => (for_all(input), for_all(out)),
            Operation::AllGather { input, out, counts } => (for_all(input), segments(*out, counts)),
            Operation::ReduceScatter { input, out, counts } => (segments(*input, counts), for_all(out)),
            Operation::Exchange { sends, receives } => (sends.clone(), receives.clone()),
        }
    }

    /// The [`Self::messages`] to and from `members`, which must be sorted. For an all-reduce, the cost of this call
    /// does not grow with the group.
    pub fn messages_with(&self, members: &[usize]) -> (Vec<Transfer<Mat>>, Vec<Transfer<Mat>>) {
        if let Operation::AllReduce { input, out } = self.operation {
            return [input, out]
                .map(|data| members.iter().map(|&member| Transfer::whole(member, data)).collect())
                .into();
        }
        let kept = |all: Vec<Transfer<Mat>>| {
            all.iter().filter(|t| members.binary_search(&t.member).is_ok()).copied().collect()
        };
        <[_; 2]>::from(self.messages()).map(kept).into()
    }

    /// The bytes that this rank puts in, or for a receive the bytes that it gets.
    pub fn payload_bytes(&self) -> u64 {
        match &self.operation {
            Operation::AllReduce { input, .. }
            | Operation::AllGather { input, .. }
            | Operation::ReduceScatter { input, .. } => input.extent(),
            Operation::Exchange { sends, receives } => {
                if sends.is_empty() { receives } else { sends }.iter().map(Transfer::bytes).sum()
            }
        }
    }

    /// Checks this rank's operands. [`super::check`] compares them with the other ranks'.
    pub fn validate(&self) -> Result<()> {
        self.validate_operands().map_err(|error| error.within(self.name()))
    }

    fn validate_operands(&self) -> Result<()> {
        let Group { size, me, .. } = self.group;
        match &self.operation {
            Operation::AllReduce { input, out } => {
                expect("output", out, input.dtype, input.rows, input.cols)?
            }
            Operation::AllGather { input: own, out: all, counts }
            | Operation::ReduceScatter { input: all, out: own, counts } => {
                require!(counts.len() == size, "there are {} row counts for {size} ranks", counts.len());
                let rows = counts.iter().fold(0u64, |sum, &count| sum.saturating_add(count));
                expect("matrix of all ranks' rows", all, own.dtype, rows, own.cols)?;
                expect("matrix of this rank's rows", own, own.dtype, counts[me], own.cols)?;
            }
            Operation::Exchange { .. } => {}
        }
        let all_alike = matches!(self.operation, Operation::AllReduce { .. });
        let (sends, receives) = if all_alike { self.messages_with(&[me]) } else { self.messages() };
        for transfers in [&sends, &receives] {
            let mut seen = vec![false; size];
            for Transfer { member, data, rows, extent } in transfers {
                require!(extent.is_some() == self.is_routed(), "only some of the messages are routed");
                if let Some(extent) = extent {
                    require!(rows.is_none(), "a routed message has no index");
                    expect("extent", extent, DType::U32, 1, 2)?;
                }
                require!(*member < size, "{} has no member {member}", self.group);
                require!(
                    !std::mem::replace(&mut seen[*member], true),
                    "member {member} has two messages one way"
                );
                require!(data.is_dense(), "a message must have no gaps between its rows");
                require!(!self.sums() || data.dtype != DType::U32, "indices cannot be summed");
                require!(data.dtype != DType::Fp8, "an FP8 matrix travels as its storage, with its scales");
                if let Some(rows) = rows {
                    require!(rows.is_dense(), "an index must have no gaps between its rows");
                    expect("index", rows, DType::U32, rows.rows, 1)?;
                }
            }
        }
        Ok(())
    }
}
