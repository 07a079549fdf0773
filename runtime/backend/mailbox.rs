//! Messages between ranks that are threads of one process.

use super::Bootstrap;
use crate::Result;
use crate::error::error;
use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

#[derive(Default)]
struct Inbox {
    /// By receiver and sender. A sender waits until its message is taken, so a pair has at most one.
    messages: BTreeMap<(usize, usize), Vec<u8>>,
    /// The keys of `messages` in the order (sender, receiver), so that a sender can look up its own.
    untaken: BTreeSet<(usize, usize)>,
    /// By rank, its part of the all-gather that is under way.
    parts: BTreeMap<usize, Vec<u8>>,
    /// The result of the last all-gather. The next cannot end before every rank has taken it.
    gathered: Arc<Vec<Vec<u8>>>,
    /// The number of all-gathers that have ended.
    gathers: u64,
    cancelled: bool,
}

struct Mailboxes {
    inbox: Mutex<Inbox>,
    /// By rank, the condition variable that it waits on.
    wakeups: Vec<Condvar>,
    timeout: Duration,
}

/// One rank's endpoint.
#[derive(Clone)]
pub struct Mailbox {
    pub rank: usize,
    mailboxes: Arc<Mailboxes>,
}

impl Mailbox {
    /// Makes a connected mailbox for each of `world` ranks.
    pub fn for_world(world: usize, timeout: Duration) -> Vec<Self> {
        let mailboxes = Arc::new(Mailboxes {
            inbox: Mutex::default(),
            wakeups: (0..world).map(|_| Condvar::new()).collect(),
            timeout,
        });
        (0..world).map(|rank| Self { rank, mailboxes: mailboxes.clone() }).collect()
    }

    fn lock(&self) -> MutexGuard<'_, Inbox> {
        self.mailboxes.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends to some ranks and receives from some, each at most once. It returns once its own messages have been taken too.
    pub fn exchange(&self, sends: Vec<(usize, Vec<u8>)>, sources: &[usize]) -> Result<Vec<Vec<u8>>> {
        let me = self.rank;
        let Mailboxes { wakeups, timeout, .. } = &*self.mailboxes;
        let mut inbox = self.lock();
        for (to, message) in sends {
            inbox.messages.insert((to, me), message);
            inbox.untaken.insert((me, to));
            wakeups[to].notify_one();
        }
        let mut received = vec![Vec::new(); sources.len()];
        let mut missing: BTreeMap<usize, usize> = sources.iter().copied().zip(0..).collect();
        let mut waited_for = None;
        // A rank may be woken once for each message, so it looks only at those that have come.
        let pending = |inbox: &mut Inbox| {
            let own = (me, 0)..(me + 1, 0);
            let arrived = Vec::from_iter(inbox.messages.range(own.clone()).map(|(&(_, from), _)| from));
            for from in arrived {
                let Some(place) = missing.remove(&from) else { continue };
                received[place] = inbox.messages.remove(&(me, from)).unwrap_or_default();
                inbox.untaken.remove(&(from, me));
                wakeups[from].notify_one();
            }
            let first_untaken = inbox.untaken.range(own).next().map(|&(_, to)| to);
            waited_for = missing.keys().next().copied().or(first_untaken);
            waited_for.is_some() && !inbox.cancelled
        };
        drop(wakeups[me].wait_timeout_while(inbox, *timeout, pending));
        match waited_for {
            None => Ok(received),
            Some(rank) => self.check().and(Err(error!(Timeout, "waited {timeout:?} for rank {rank}"))),
        }
    }

    /// An all-gather whose result all ranks share. Messages between all pairs would cost the square of the number of
    /// ranks.
    fn all_gather_shared(&self, bytes: Vec<u8>) -> Result<Arc<Vec<Vec<u8>>>> {
        let Mailboxes { wakeups, timeout, .. } = &*self.mailboxes;
        let mut inbox = self.lock();
        let before = inbox.gathers;
        inbox.parts.insert(self.rank, bytes);
        if inbox.parts.len() == wakeups.len() {
            inbox.gathered = Arc::new(std::mem::take(&mut inbox.parts).into_values().collect());
            inbox.gathers += 1;
            wakeups.iter().for_each(Condvar::notify_one);
        }
        let pending = |inbox: &mut Inbox| inbox.gathers == before && !inbox.cancelled;
        let (inbox, _) = wakeups[self.rank]
            .wait_timeout_while(inbox, *timeout, pending)
            .unwrap_or_else(PoisonError::into_inner);
        if inbox.gathers > before {
            return Ok(inbox.gathered.clone());
        }
        let missing = (0..wakeups.len()).find(|rank| !inbox.parts.contains_key(rank)).unwrap_or_default();
        drop(inbox);
        self.check().and(Err(error!(Timeout, "waited {timeout:?} for rank {missing}")))
    }

    /// Makes every rank's waits give up.
    pub fn cancel(&self) {
        self.lock().cancelled = true;
        self.mailboxes.wakeups.iter().for_each(Condvar::notify_one);
    }

    /// Returns a `Cancelled` error if any rank has failed.
    pub fn check(&self) -> Result<()> {
        if self.lock().cancelled { Err(error!(Cancelled, "another rank failed")) } else { Ok(()) }
    }

    /// Runs a rank's work, and cancels the others if it fails or panics.
    pub fn supervise<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(work))
            .unwrap_or_else(|_| Err(error!(Failed, "it panicked")))
            .inspect_err(|_| self.cancel())
    }
}

impl Bootstrap for Mailbox {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.mailboxes.wakeups.len()
    }

    fn all_gather_bytes(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.all_gather_shared(bytes).map(Arc::unwrap_or_clone)
    }

    fn barrier(&self) -> Result<()> {
        self.all_gather_shared(Vec::new()).map(drop)
    }

    fn timeout(&self) -> Duration {
        self.mailboxes.timeout
    }
}
