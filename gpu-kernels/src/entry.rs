//! What the host knows of a kernel, and the macro that makes its entry point. [`crate::table`] lists the kernels.

use crate::gemm::mma::TILINGS;
use crate::gemm::{thin, wgmma};
use crate::routing::sort;
use crate::{attention, fp8, norm, peer, reduce, sweep};
use core::marker::PhantomData;

/// The PTX target that a kernel is built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Runs on every GPU from Ampere up.
    Sm80,
    /// Runs on Hopper alone.
    Sm90a,
}

impl Target {
    /// Its name in PTX.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sm80 => "sm_80",
            Self::Sm90a => "sm_90a",
        }
    }
}

/// What a kernel's blocks need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockShape {
    /// Threads.
    pub threads: u32,
    /// Shared memory.
    pub shared_bytes: u32,
    /// How many blocks must fit on an SM (`.minnctapersm`), which bounds their registers.
    pub resident: u32,
    /// With programmatic dependent launch (PDL), a kernel may start before the previous one ends. If this is `false`,
    /// the entry point begins by waiting for that kernel. If it is `true`, the body sets itself up first and then calls
    /// `griddep_wait` itself.
    pub calls_griddep_wait: bool,
}

/// One kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelInfo {
    /// Its name in PTX and in profilers.
    pub name: &'static str,
    /// The oldest target that it is built for.
    pub oldest: Target,
    /// The shape of its blocks.
    pub block: BlockShape,
}

/// A kernel that takes an `A`.
#[derive(Clone, Copy, Debug)]
pub struct Entry<A>(pub KernelInfo, pub(crate) PhantomData<A>);

macro_rules! table {
    ($($oldest:ident { $($name:ident($args:ty), $block:expr, $body:expr;)* })*) => {
        /// Every kernel.
        pub const ALL: &[KernelInfo] = &[$($($name.0,)*)*];
        $($(
            #[doc = concat!("The `", stringify!($name), "` kernel.")]
            #[allow(non_upper_case_globals)]
            pub const $name: Entry<$args> =
                Entry(KernelInfo { name: stringify!($name), oldest: Target::$oldest, block: $block }, core::marker::PhantomData);

            #[cfg(target_arch = "nvptx64")]
            const _: () = {
                #[unsafe(no_mangle)]
                unsafe extern "ptx-kernel" fn $name(_: $args) {
                    let address;
                    core::arch::asm!(concat!("mov.u64 {}, ", stringify!($name), "_param_0;"), out(reg64) address,
                        options(pure, nomem, nostack));
                    if !$block.calls_griddep_wait {
                        crate::ptx::griddep_wait();
                    }
                    $body(crate::ptx::KernelParam::<$args>::new(address))
                }
            };
        )*)*
    };
}
pub(crate) use table;

/// The block shape of a memory-bound kernel that needs no shared memory.
pub(crate) const fn streaming(resident: u32) -> BlockShape {
    BlockShape { threads: sweep::THREADS, shared_bytes: 0, resident, calls_griddep_wait: false }
}

pub(crate) const fn mma_block(tiling: usize) -> BlockShape {
    let tiling = TILINGS[tiling];
    BlockShape {
        threads: tiling.threads(),
        shared_bytes: tiling.shared_bytes(),
        resident: tiling.resident,
        calls_griddep_wait: true,
    }
}

pub(crate) const HOPPER: BlockShape = BlockShape {
    threads: wgmma::THREADS,
    shared_bytes: wgmma::SHARED_BYTES,
    resident: 1,
    calls_griddep_wait: true,
};
pub(crate) const THIN: BlockShape =
    BlockShape { threads: thin::THREADS, shared_bytes: 0, resident: 4, calls_griddep_wait: true };
pub(crate) const REDUCING: BlockShape = BlockShape { shared_bytes: reduce::SHARED_BYTES, ..streaming(4) };
pub(crate) const NORM: BlockShape = BlockShape { shared_bytes: norm::SHARED_BYTES, ..streaming(4) };
pub(crate) const QUANTIZING: BlockShape = BlockShape { shared_bytes: fp8::SHARED_BYTES, ..streaming(2) };
pub(crate) const PEER: BlockShape = BlockShape {
    threads: peer::THREADS,
    shared_bytes: peer::SHARED_BYTES,
    resident: 1,
    calls_griddep_wait: false,
};
pub(crate) const SORTING: BlockShape =
    BlockShape { threads: sort::THREADS, shared_bytes: sort::SHARED_BYTES, ..streaming(1) };
pub(crate) const ONE_WARP: BlockShape = BlockShape { threads: 32, ..streaming(1) };
pub(crate) const ATTENTION: BlockShape =
    BlockShape { shared_bytes: attention::wgmma::SHARED_BYTES, ..HOPPER };
pub(crate) const LISTING_TILES: BlockShape = BlockShape {
    threads: attention::tiles::THREADS,
    shared_bytes: attention::tiles::SHARED_BYTES,
    ..streaming(1)
};

pub(crate) const fn attention_mma(element_bytes: u32, width: u32, resident: u32) -> BlockShape {
    let shared_bytes = attention::mma::shared_bytes(element_bytes, width);
    BlockShape { threads: attention::mma::THREADS, shared_bytes, ..streaming(resident) }
}
