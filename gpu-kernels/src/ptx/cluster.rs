//! Hopper's clusters, transaction barriers and tensor copies (TMA).

use super::Raw;
use core::arch::asm;

/// Arrives at the barrier of all the cluster's threads. It orders no memory, so it does not wait for stores to drain.
#[inline(always)]
pub unsafe fn cluster_arrive() {
    asm!("barrier.cluster.arrive.relaxed;");
}

/// Waits until all the cluster's threads have called [`cluster_arrive`].
#[inline(always)]
pub unsafe fn cluster_wait() {
    asm!("barrier.cluster.wait;");
}

/// Waits until the stream's previous kernel has ended, then lets the next one start its set-up.
/// No global memory may be touched before it. The loader removes it for GPUs before Hopper, which have no
/// programmatic dependent launch (PDL).
#[inline(always)]
pub unsafe fn griddep_wait() {
    asm!("griddepcontrol.wait; griddepcontrol.launch_dependents;");
}

/// A barrier in shared memory that counts arrivals and bytes, and flips its phase when both are complete.
#[derive(Clone, Copy)]
pub struct MBarrier(pub u32);

impl MBarrier {
    /// Sets the arrivals in a phase. A barrier of the block or the cluster must follow before anyone uses it.
    #[inline(always)]
    pub unsafe fn init(self, arrivals: u32) {
        asm!("mbarrier.init.shared::cta.b64 [{}], {}; fence.mbarrier_init.release.cluster;",
            in(reg32) self.0, in(reg32) arrivals);
    }

    /// Whether the phase of this parity has ended. If so, it acquires what the arrivals released.
    #[inline(always)]
    pub unsafe fn try_wait(self, parity: u32) -> bool {
        let passed: u32;
        asm!("{{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [{1}], {2}; selp.u32 {0}, 1, 0, p; }}",
            out(reg32) passed, in(reg32) self.0, in(reg32) parity);
        passed != 0
    }

    /// Arrives, and makes the phase wait for `bytes` from tensor copies as well.
    #[inline(always)]
    pub unsafe fn arrive_expect_tx(self, bytes: u32) {
        asm!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};", in(reg32) self.0, in(reg32) bytes);
    }

    /// Arrives if it is `wanted`, with no branch.
    #[inline(always)]
    pub unsafe fn arrive_if(self, wanted: bool) {
        asm!("{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p mbarrier.arrive.shared::cta.b64 _, [{}]; }}",
            in(reg32) u32::from(wanted), in(reg32) self.0);
    }

    /// Arrives once this thread's earlier `cp.async` copies have landed.
    #[inline(always)]
    pub unsafe fn arrive_after_cp_async(self) {
        asm!("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{}];", in(reg32) self.0);
    }

    /// Lanes below `blocks` each arrive at this barrier in the cluster's block of their own index.
    #[inline(always)]
    pub unsafe fn arrive_in_cluster(self, blocks: u32) {
        asm!("{{ .reg .pred p; .reg .b32 l, r; mov.u32 l, %laneid; setp.lt.u32 p, l, {1};",
            "selp.u32 l, l, 0, p; mapa.shared::cluster.u32 r, {0}, l; @p mbarrier.arrive.shared::cluster.b64 _, [r]; }}",
            in(reg32) self.0, in(reg32) blocks);
    }

    /// Writes `words` at the address `to` of another block of the cluster, and arrives at this barrier there. Its phase
    /// ends once they have landed.
    #[inline(always)]
    pub unsafe fn send_to_block<const COUNT: usize>(self, rank: u32, to: u32, words: [Raw; COUNT]) {
        let [barrier, to] = [self.0, to].map(|own| {
            let theirs: u32;
            asm!("mapa.shared::cluster.u32 {}, {}, {};", out(reg32) theirs, in(reg32) own, in(reg32) rank);
            theirs
        });
        asm!("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [{}], {};", in(reg32) barrier, const 16 * COUNT);
        for (index, [a, b, c, d]) in words.into_iter().enumerate() {
            asm!("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [{}], {{{}, {}, {}, {}}}, [{}];",
                in(reg32) to + 16 * index as u32, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, in(reg32) barrier);
        }
    }
}

/// Starts fetching a tensor map, so that its first copy does not wait for it.
#[inline(always)]
pub unsafe fn prefetch_tensor_map(map: u64) {
    asm!("prefetch.tensormap [{}];", in(reg64) map);
}

/// Starts copying the box at `at` (innermost first) to shared memory if it is `wanted`, with zeros where it leaves the tensor.
/// With `multicast`, it lands at the same place in both blocks of the cluster and counts at each one's barrier.
#[inline(always)]
pub unsafe fn tma_load_if(wanted: bool, to: u32, map: u64, at: [u32; 3], barrier: MBarrier, multicast: bool) {
    macro_rules! issue {
        ($suffix:literal, $mask:literal) => {
            asm!(concat!("{{ .reg .pred p; setp.ne.u32 p, {}, 0; ",
                    "@p cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes", $suffix,
                    " [{}], [{}, {{{}, {}, {}}}], [{}]", $mask, "; }}"),
                in(reg32) u32::from(wanted), in(reg32) to, in(reg64) map,
                in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) barrier.0)
        };
    }
    if multicast { issue!(".multicast::cluster", ", 3") } else { issue!("", "") }
}

/// True in one lane, in a form that lets ptxas issue uniform instructions directly. The whole warp calls it.
#[inline(always)]
pub unsafe fn elect() -> bool {
    let elected: u32;
    asm!("{{ .reg .pred p; elect.sync _|p, -1; selp.u32 {}, 1, 0, p; }}", out(reg32) elected);
    elected != 0
}

/// Makes ordinary stores that this thread has acquired visible to its later tensor copies.
#[inline(always)]
pub unsafe fn fence_proxy_async_global() {
    asm!("fence.proxy.async.global;");
}

/// Makes this thread's stores to shared memory visible to `wgmma` and to bulk copies, once a barrier has followed.
#[inline(always)]
pub unsafe fn fence_proxy_async_shared() {
    asm!("fence.proxy.async.shared::cta;");
}

/// Starts adding `bytes` of 32-bit integers from shared to global memory, as a group of this thread's bulk copies.
#[inline(always)]
pub unsafe fn bulk_reduce_add_i32(to: u64, from: u32, bytes: u32) {
    asm!("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [{}], [{}], {}; cp.async.bulk.commit_group;",
        in(reg64) to, in(reg32) from, in(reg32) bytes);
}

/// Waits until this thread's bulk copies have read their shared memory.
#[inline(always)]
pub unsafe fn bulk_wait_read() {
    asm!("cp.async.bulk.wait_group.read 0;");
}

/// Waits until this thread's bulk copies have ended.
#[inline(always)]
pub unsafe fn bulk_wait() {
    asm!("cp.async.bulk.wait_group 0;");
}
