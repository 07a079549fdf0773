//! Programs, collectives and the presets: on the CPU and, with `--ignored`, on the GPU over each transport.

/// Makes each function of a `Venue` a test on each of them.
macro_rules! everywhere {
    ($($name:ident),* $(,)?) => {
        mod cpu { $(#[test] fn $name() { super::$name(warpweave::launch::Venue::Cpu) })* }
        everywhere!(@gpu peer, crate::ranks::PEER, $($name)*);
        everywhere!(@gpu nccl, crate::ranks::NCCL, $($name)*);
    };
    (@gpu $module:ident, $venue:expr, $($name:ident)*) => {
        mod $module { $(#[test] #[ignore = "needs a GPU"] fn $name() { super::$name($venue) })* }
    };
}

mod collectives;
mod command;
mod dense;
#[path = "../support/float64.rs"]
mod float64;
mod fused;
mod programs;
mod pytorch;
mod ranks;
