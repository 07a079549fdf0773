//! Warpweave's GPU kernels.
//!
//! For `nvptx64-nvidia-cuda` this crate compiles to the entry points in [`table`]. For the host it holds what
//! both sides must agree on: argument structs, tile constants, index arithmetic and scalar maths.
//!
//! Device code trusts its arguments. The launchers in the `warpweave` crate check them, and are the only
//! supported way in: nothing here is a stable interface.
#![cfg_attr(target_arch = "nvptx64", no_std)]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx, asm_experimental_arch))]
// Device code is raw memory access throughout, and indexes register arrays by unrolled counters.
#![cfg_attr(target_arch = "nvptx64", allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop))]

#[cfg(target_arch = "nvptx64")]
mod element;
#[cfg(target_arch = "nvptx64")]
mod ptx;

pub mod control;
pub mod fused;
pub mod gemm;
pub mod journal;
pub mod math;
pub mod matrix;
pub mod norm;
pub mod operands;
pub mod optimizer;
pub mod peer;
pub mod permute;
pub mod pointwise;
pub mod random;
pub mod reduce;
pub mod routing;
pub mod rows;
pub mod scratch;
pub mod sweep;
pub mod table;
pub mod watch;

#[cfg(target_arch = "nvptx64")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    ptx::trap()
}
