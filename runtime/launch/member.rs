//! What rank processes tell each other at start, and what follows from it.

use super::RankEnv;
use crate::Result;
use crate::cuda::driver::Uuid;
use crate::error::error;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// One rank's account of itself. It travels as JSON, so that other versions can read what they know of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    pub rank: usize,
    pub host: String,
    /// Tells apart machines that have one name.
    pub boot: String,
    pub process: u32,
    pub gpu: Uuid,
    /// The GPUs that it sees, and whether its own can write to each.
    pub sees: Vec<(Uuid, bool)>,
    /// A free port, from rank 0 of a job on one host.
    pub port: Option<u16>,
    /// What all ranks must have alike, by name.
    pub settings: BTreeMap<String, String>,
}

impl Member {
    pub fn to_json(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(self).map_err(|cause| error!(Failed, "the settings cannot be shared: {cause}"))
    }

    fn is_beside(&self, other: &Self) -> bool {
        (&self.host, &self.boot) == (&other.host, &other.boot)
    }

    /// `None` if it does not see the other's GPU.
    fn access_to(&self, other: &Self) -> Option<bool> {
        self.sees.iter().find(|(gpu, _)| *gpu == other.gpu).map(|&(_, writes)| writes)
    }

    /// Whether its kernels can write to the other's memory.
    pub fn reaches(&self, other: &Self) -> bool {
        self.is_beside(other) && self.access_to(other) == Some(true)
    }
}

/// Some ranks, in order: those of one host, or all.
pub struct Roster(pub Vec<Member>);

impl Roster {
    /// Names every setting in which the first rank that differs does so.
    pub fn compare(&self) -> Result<()> {
        if let Some([first, _]) = self.0.array_windows().find(|[first, second]| first.rank == second.rank) {
            return Err(error!(Input, "two processes were started as rank {}", first.rank));
        }
        let Some((first, others)) = self.0.split_first() else { return Ok(()) };
        let Some(other) = others.iter().find(|other| other.settings != first.settings) else { return Ok(()) };
        let names: BTreeSet<&String> = first.settings.keys().chain(other.settings.keys()).collect();
        let side = |member: &Member, name| {
            let value = member.settings.get(name).map_or("not given", String::as_str);
            format!("{value} on rank {} ({})", member.rank, member.host)
        };
        let differences: Vec<String> = names
            .into_iter()
            .filter(|&name| first.settings.get(name) != other.settings.get(name))
            .map(|name| format!("{name} is {} and {}", side(first, name), side(other, name)))
            .collect();
        Err(error!(Input, "the ranks differ: {}", differences.join("; ")))
    }

    pub fn gpus(&self) -> usize {
        self.0.iter().map(|member| member.gpu).collect::<BTreeSet<_>>().len()
    }

    pub fn hosts(&self) -> usize {
        self.0.iter().map(|member| (&member.host, &member.boot)).collect::<BTreeSet<_>>().len()
    }

    /// Whether any GPU has more than one rank.
    pub fn shares_gpus(&self) -> bool {
        self.gpus() < self.0.len()
    }

    /// For one host's ranks: the first pair that cannot use peer memory, and what to do about it.
    pub fn out_of_reach(&self, rank_env: &RankEnv) -> Option<String> {
        let mut pairs = self.0.iter().flat_map(|one| self.0.iter().map(move |other| (one, other)));
        let (one, other) = pairs.find(|(one, other)| !one.reaches(other))?;
        let cause = match one.access_to(other) {
            None => format!(
                "it does not see that GPU. Let every rank see all of its host's GPUs: `{}`",
                rank_env.launch_line()
            ),
            Some(_) => {
                "there is no peer access between them (`nvidia-smi topo -p2p w` shows where there is). \
                        This works without it: `runtime … --transport nccl --no-peer-memory`"
                    .into()
            }
        };
        Some(format!("on {}, rank {} cannot reach rank {}'s GPU: {cause}", one.host, one.rank, other.rank))
    }
}
