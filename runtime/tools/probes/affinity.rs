//! Pins each rank's host thread to a CPU, so that its times do not include moves between CPUs.

use crate::Result;
use crate::error::{error, require};
use core_affinity::CoreId;

/// A CPU for each rank.
#[derive(Clone, Debug)]
pub struct Affinity(Vec<usize>);

impl Affinity {
    /// The CPUs that were asked for, or else those that this process may use.
    pub fn choose(asked: Option<Vec<usize>>, world: usize) -> Result<Self> {
        let allowed: Vec<usize> =
            core_affinity::get_core_ids().into_iter().flatten().map(|core| core.id).collect();
        let cpus = asked.unwrap_or_else(|| spread(&allowed, world));
        require!(cpus.len() >= world, "--cpu-affinity names {} CPUs for {world} ranks", cpus.len());
        match cpus[..world].iter().find(|cpu| !allowed.contains(cpu)) {
            Some(cpu) => {
                Err(error!(Input, "--cpu-affinity names CPU {cpu}, and this process may use {allowed:?}"))
            }
            None => Ok(Self(cpus)),
        }
    }

    /// Pins the calling thread.
    pub(super) fn pin(&self, rank: usize) -> Result<()> {
        let pinned = self.0.get(rank).is_some_and(|&id| core_affinity::set_for_current(CoreId { id }));
        pinned
            .then_some(())
            .ok_or_else(|| error!(Failed, "the thread cannot be pinned to its CPU in {:?}", self.0))
    }
}

/// Takes every other CPU, then the ones in between, and starts again if there are more ranks than CPUs.
fn spread(allowed: &[usize], world: usize) -> Vec<usize> {
    allowed.iter().step_by(2).chain(allowed.iter().skip(1).step_by(2)).copied().cycle().take(world).collect()
}

#[test]
fn the_default_wraps_round_the_cpus_that_are_allowed() {
    assert_eq!(spread(&(0..16).collect::<Vec<_>>(), 4), [0, 2, 4, 6]);
    assert_eq!(spread(&[3, 5, 9], 4), [3, 9, 5, 3]);
    assert_eq!(spread(&[7], 2), [7, 7]);
}
