//! The grid of ranks, and the groups along its axes.

use std::fmt;

/// A direction in the mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Axis {
    /// Shards of one layer.
    Tp,
    /// Stages of the pipeline.
    Pp,
    /// Replicas.
    Dp,
    /// Neighbouring replicas that divide the experts among them.
    Ep,
    /// The replicas that hold the same experts.
    ExpertDp,
    /// Every rank.
    World,
}

impl Axis {
    pub const ALL: [Self; 6] = [Self::Tp, Self::Pp, Self::Dp, Self::Ep, Self::ExpertDp, Self::World];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tp => "tp",
            Self::Pp => "pp",
            Self::Dp => "dp",
            Self::Ep => "ep",
            Self::ExpertDp => "expert_dp",
            Self::World => "world",
        }
    }
}

/// The ranks, numbered with `tp` running fastest and `dp` slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mesh {
    pub tp: usize,
    pub pp: usize,
    pub dp: usize,
    /// The size of an expert-parallel group. It divides `dp`.
    pub ep: usize,
}

impl Mesh {
    /// A mesh in which every replica holds every expert.
    pub const fn new(tp: usize, pp: usize, dp: usize) -> Self {
        Self { tp, pp, dp, ep: 1 }
    }

    pub fn world(&self) -> usize {
        self.tp * self.pp * self.dp
    }

    /// The ranks that differ from `rank` only along `axis`.
    pub fn group(&self, axis: Axis, rank: usize) -> Group {
        let (stride, size) = match axis {
            Axis::Tp => (1, self.tp),
            Axis::Pp => (self.tp, self.pp),
            Axis::Dp => (self.tp * self.pp, self.dp),
            Axis::Ep => (self.tp * self.pp, self.ep),
            Axis::ExpertDp => (self.tp * self.pp * self.ep, self.dp / self.ep),
            Axis::World => (1, self.world()),
        };
        let me = rank / stride % size;
        Group { axis, size, me, first: rank - me * stride, stride }
    }
}

/// One rank's view of a group. Its *members* count from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    pub axis: Axis,
    pub size: usize,
    /// This rank's index in the group.
    pub me: usize,
    first: usize,
    stride: usize,
}

impl Group {
    /// The global rank of a member.
    pub fn rank(&self, member: usize) -> usize {
        self.first + member * self.stride
    }

    /// The index in this group of a global rank, if it is a member.
    pub fn member(&self, rank: usize) -> Option<usize> {
        Some(rank.checked_sub(self.first)? / self.stride)
            .filter(|&member| member < self.size && self.rank(member) == rank)
    }

    /// This group's index among the groups along its axis.
    pub fn index(&self) -> usize {
        self.first / (self.stride * self.size) * self.stride + self.first % self.stride
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.axis {
            Axis::World => f.write_str("world"),
            axis => write!(f, "{}{}", axis.name(), self.index()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_agree_on_their_group_and_groups_have_distinct_numbers() {
        let mesh = Mesh { tp: 2, pp: 3, dp: 6, ep: 2 };
        for axis in Axis::ALL {
            let mut numbers = Vec::new();
            for rank in 0..mesh.world() {
                let group = mesh.group(axis, rank);
                assert_eq!(group.rank(group.me), rank);
                assert_eq!(mesh.group(axis, group.rank(0)), Group { me: 0, ..group });
                numbers.extend((group.me == 0).then_some(group.index()));
            }
            assert_eq!(numbers, (0..mesh.world() / mesh.group(axis, 0).size).collect::<Vec<_>>());
        }
    }
}
