//! What rank processes tell each other at start: their hosts, their GPUs and their settings.

use super::driver::{Uuid, gpu_count, peer_access, uuid};
use crate::Result;
use crate::error::error;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

/// One rank's description of itself. It travels as JSON, so that another version can read the fields that it knows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RankInfo {
    pub rank: usize,
    pub host: String,
    /// The kernel's boot id, which tells apart machines that have the same name.
    pub boot_id: String,
    pub pid: u32,
    /// A random number, which tells apart processes that have the same pid in different containers.
    pub process_nonce: u64,
    pub gpu: Uuid,
    /// The GPUs that it sees, and whether its own can write to each.
    pub visible_gpus: Vec<(Uuid, bool)>,
    /// The value of `NCCL_HOSTID` in its environment.
    pub nccl_host_id: Option<String>,
    /// Where rank 0 of a job on one host hands out NCCL's id.
    pub port: Option<u16>,
    /// What must be equal on all ranks, by name.
    pub settings: BTreeMap<String, String>,
}

impl RankInfo {
    /// Describes this process as `rank` of `world`, on the GPU with this ordinal. It makes no CUDA context.
    pub fn of_this_process(rank: usize, world: usize, ordinal: usize) -> Result<Self> {
        static NONCE: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));
        let visible_gpus = (0..gpu_count()?).map(|other| Ok((uuid(other)?, peer_access(ordinal, other)?)));
        Ok(Self {
            rank,
            host: host_name(),
            boot_id: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            pid: std::process::id(),
            process_nonce: *NONCE,
            gpu: uuid(ordinal)?,
            visible_gpus: visible_gpus.collect::<Result<_>>()?,
            nccl_host_id: std::env::var(super::nccl::HOST_ID).ok(),
            port: None,
            settings: BTreeMap::from([
                ("Warpweave's version".into(), env!("CARGO_PKG_VERSION").into()),
                ("the number of ranks".into(), world.to_string()),
            ]),
        })
    }

    pub fn to_json(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(self).map_err(|cause| error!(Failed, "the settings cannot be encoded: {cause}"))
    }

    /// Whether its GPU can write to the other's, or `None` if it does not see that GPU.
    pub fn access_to(&self, other: &Self) -> Option<bool> {
        self.visible_gpus.iter().find(|(gpu, _)| *gpu == other.gpu).map(|&(_, writes)| writes)
    }

    /// Whether its kernels can write to the other's memory.
    pub fn reaches(&self, other: &Self) -> bool {
        self.machine() == other.machine() && self.access_to(other) == Some(true)
    }

    fn machine(&self) -> (&str, &str) {
        (&self.host, &self.boot_id)
    }
}

pub fn host_name() -> String {
    sysinfo::System::host_name().unwrap_or_default()
}

/// Some ranks in order: those of one host, or all.
pub struct Topology(pub Vec<RankInfo>);

impl Topology {
    /// Fails if a rank is there twice or differs from the first. The error names every setting that differs.
    pub fn check_agreement(&self) -> Result<()> {
        if let Some([first, _]) = self.0.array_windows().find(|[first, second]| first.rank == second.rank) {
            return Err(error!(Input, "two processes were started as rank {}", first.rank));
        }
        let Some((first, others)) = self.0.split_first() else { return Ok(()) };
        let Some(other) = others.iter().find(|other| other.settings != first.settings) else { return Ok(()) };
        let names: BTreeSet<&String> = first.settings.keys().chain(other.settings.keys()).collect();
        let side = |info: &RankInfo, name| {
            let value = info.settings.get(name).map_or("not given", String::as_str);
            format!("{value} on rank {} ({})", info.rank, info.host)
        };
        let differences: Vec<String> = names
            .into_iter()
            .filter(|&name| first.settings.get(name) != other.settings.get(name))
            .map(|name| format!("{name} is {} and {}", side(first, name), side(other, name)))
            .collect();
        Err(error!(Input, "the ranks differ: {}", differences.join("; ")))
    }

    fn count_distinct<'a, T: Ord>(&'a self, key: impl Fn(&'a RankInfo) -> T) -> usize {
        self.0.iter().map(key).collect::<BTreeSet<_>>().len()
    }

    pub fn gpus(&self) -> usize {
        self.count_distinct(|info| info.gpu)
    }

    pub fn hosts(&self) -> usize {
        self.count_distinct(RankInfo::machine)
    }

    pub fn processes(&self) -> usize {
        self.count_distinct(|info| (info.pid, info.process_nonce))
    }

    /// Whether any GPU has more than one rank.
    pub fn shares_gpus(&self) -> bool {
        self.gpus() < self.0.len()
    }

    /// Whether NCCL would find two ranks on one GPU of one host, which it refuses.
    pub fn needs_nccl_host_ids(&self) -> bool {
        self.count_distinct(|info| (info.gpu, &info.nccl_host_id)) < self.0.len()
    }

    /// The first rank that cannot write to another's memory, and that other rank.
    pub fn first_unreachable_pair(&self) -> Option<(&RankInfo, &RankInfo)> {
        let mut pairs = self.0.iter().flat_map(|from| self.0.iter().map(move |to| (from, to)));
        pairs.find(|(from, to)| !from.reaches(to))
    }
}
