//! Hopper's clusters, transaction barriers and tensor copies (TMA).

use core::arch::asm;

/// Waits for all the threads of the cluster. It orders no memory, so it does not wait for stores to drain.
#[inline(always)]
pub unsafe fn cluster_sync() {
    asm!("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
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
    /// Sets the arrivals in a phase. A [`cluster_sync`] must follow before anyone uses it.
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

    /// Lanes below `blocks` each arrive at this barrier in the cluster's block of their own index.
    #[inline(always)]
    pub unsafe fn arrive_in_cluster(self, blocks: u32) {
        asm!("{{ .reg .pred p; .reg .b32 l, r; mov.u32 l, %laneid; setp.lt.u32 p, l, {1};",
            "@p mapa.shared::cluster.u32 r, {0}, l; @p mbarrier.arrive.shared::cluster.b64 _, [r]; }}",
            in(reg32) self.0, in(reg32) blocks);
    }
}

/// Starts fetching a tensor map, so that its first copy does not wait for it.
#[inline(always)]
pub unsafe fn prefetch_tensor_map(map: u64) {
    asm!("prefetch.tensormap [{}];", in(reg64) map);
}

/// Starts copying the box at `at` (innermost first) to shared memory, with zeros where it leaves the tensor.
/// With `both`, it lands at the same place in both blocks of the cluster and counts at each one's barrier.
#[inline(always)]
pub unsafe fn tma_load(to: u32, map: u64, at: [u32; 3], barrier: MBarrier, both: bool) {
    if both {
        asm!("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster",
            "[{}], [{}, {{{}, {}, {}}}], [{}], {};", in(reg32) to, in(reg64) map,
            in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) barrier.0, in(reg16) 3u16);
    } else {
        asm!("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes",
            "[{}], [{}, {{{}, {}, {}}}], [{}];", in(reg32) to, in(reg64) map,
            in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) barrier.0);
    }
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
