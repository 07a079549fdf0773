//! Every kernel, once: the entry point for the device, and what the host needs to load and launch it.

use crate::fused::{FusedGemm, pacer};
use crate::gemm::mma::TILINGS;
use crate::gemm::{Gemm, Layout, thin, wgmma};
use crate::routing::{choose, regroup, sort, spread};
use crate::rows::ByRow;
use crate::{control, journal, norm, optimizer, peer, permute, pointwise, random, reduce, sweep};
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
    /// Both.
    pub const ALL: [Self; 2] = [Self::Sm80, Self::Sm90a];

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
pub struct Block {
    /// Threads.
    pub threads: u32,
    /// Shared memory.
    pub shared_bytes: u32,
    /// How many must fit on a multiprocessor, which bounds their registers.
    pub resident: u32,
    /// On Hopper a kernel may start before the one ahead of it ends. Most wait for that first thing. The products
    /// set themselves up first.
    pub waits_itself: bool,
}

/// One kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    /// Its name in PTX and in profilers.
    pub name: &'static str,
    /// The oldest target that it is built for.
    pub oldest: Target,
    /// Its blocks.
    pub block: Block,
}

/// A kernel that takes an `A`.
#[derive(Clone, Copy, Debug)]
pub struct Entry<A>(pub Variant, PhantomData<A>);

macro_rules! table {
    ($($oldest:ident if $built:meta { $($name:ident($args:ty), $block:expr, $body:expr;)* })*) => {
        /// Every kernel.
        pub const ALL: &[Variant] = &[$($($name.0,)*)*];
        $($(
            #[doc = concat!("The `", stringify!($name), "` kernel.")]
            #[allow(non_upper_case_globals)]
            pub const $name: Entry<$args> =
                Entry(Variant { name: stringify!($name), oldest: Target::$oldest, block: $block }, PhantomData);

            #[cfg(all(target_arch = "nvptx64", $built))]
            const _: () = {
                #[unsafe(no_mangle)]
                unsafe extern "ptx-kernel" fn $name(_: $args) {
                    let address;
                    core::arch::asm!(concat!("mov.u64 {}, ", stringify!($name), "_param_0;"), out(reg64) address,
                        options(pure, nomem, nostack));
                    if !$block.waits_itself {
                        crate::ptx::follow_previous_kernel();
                    }
                    $body(crate::ptx::Parameter::<$args>::new(address))
                }
            };
        )*)*
    };
}

const fn streaming(resident: u32) -> Block {
    Block { threads: sweep::THREADS, shared_bytes: 0, resident, waits_itself: false }
}

const fn mma_block(tiling: usize) -> Block {
    let tiling = TILINGS[tiling];
    Block {
        threads: tiling.threads(),
        shared_bytes: tiling.shared_bytes(),
        resident: tiling.resident,
        waits_itself: true,
    }
}

const HOPPER: Block =
    Block { threads: wgmma::THREADS, shared_bytes: wgmma::SHARED_BYTES, resident: 1, waits_itself: true };
const THIN: Block = Block { threads: thin::THREADS, shared_bytes: 0, resident: 4, waits_itself: true };
const REDUCING: Block = Block { shared_bytes: reduce::SHARED_BYTES, ..streaming(4) };
const PEER: Block =
    Block { threads: peer::THREADS, shared_bytes: peer::SHARED_BYTES, resident: 1, waits_itself: false };
const SORTING: Block = Block { threads: sort::THREADS, shared_bytes: sort::SHARED_BYTES, ..streaming(1) };
const ONE_WARP: Block = Block { threads: 32, ..streaming(1) };

#[cfg(target_arch = "nvptx64")]
use crate::fused::{gather::Gather, scatter::Scatter};
#[cfg(target_arch = "nvptx64")]
use crate::{
    gemm::mma::device::gemm as mma_gemm, gemm::wgmma::device::gemm as hopper_gemm, operands::device::each,
    pointwise::Function,
};
use wgmma::HopperGemm;

table! {
    Sm90a if sm = "90a" {
        wgmma_forward_128x256(HopperGemm), HOPPER, hopper_gemm::<256, false, false, _>;
        wgmma_forward_128x128(HopperGemm), HOPPER, hopper_gemm::<128, false, false, _>;
        wgmma_forward_128x64(HopperGemm), HOPPER, hopper_gemm::<64, false, false, _>;
        wgmma_dgrad_128x256(HopperGemm), HOPPER, hopper_gemm::<256, false, true, _>;
        wgmma_dgrad_128x128(HopperGemm), HOPPER, hopper_gemm::<128, false, true, _>;
        wgmma_dgrad_128x64(HopperGemm), HOPPER, hopper_gemm::<64, false, true, _>;
        wgmma_wgrad_128x256(HopperGemm), HOPPER, hopper_gemm::<256, true, true, _>;
        wgmma_wgrad_128x128(HopperGemm), HOPPER, hopper_gemm::<128, true, true, _>;

        all_gather_forward(FusedGemm), HOPPER, |args| hopper_gemm::<256, false, false, _>(Gather(args));
        all_gather_dgrad(FusedGemm), HOPPER, |args| hopper_gemm::<256, false, true, _>(Gather(args));
        forward_reduce_scatter(FusedGemm), HOPPER, |args| hopper_gemm::<256, false, false, _>(Scatter(args));
        dgrad_reduce_scatter(FusedGemm), HOPPER, |args| hopper_gemm::<256, false, true, _>(Scatter(args));
        pace_flags(pacer::Pacer), Block { threads: pacer::THREADS, shared_bytes: 32, ..ONE_WARP }, pacer::pacer;
    }
    Sm80 if any(sm = "80", sm = "90a") {
        mma_bf16_forward_128x128(Gemm), mma_block(0), mma_gemm::<0, false, false>;
        mma_bf16_dgrad_128x128(Gemm), mma_block(0), mma_gemm::<0, false, true>;
        mma_bf16_wgrad_128x128(Gemm), mma_block(0), mma_gemm::<0, true, true>;
        mma_f32_forward_128x128(Gemm), mma_block(1), mma_gemm::<1, false, false>;
        mma_f32_dgrad_128x128(Gemm), mma_block(1), mma_gemm::<1, false, true>;
        mma_f32_wgrad_128x128(Gemm), mma_block(1), mma_gemm::<1, true, true>;
        mma_f32_forward_64x64(Gemm), mma_block(2), mma_gemm::<2, false, false>;
        mma_f32_dgrad_64x64(Gemm), mma_block(2), mma_gemm::<2, false, true>;
        mma_f32_wgrad_64x64(Gemm), mma_block(2), mma_gemm::<2, true, true>;
        mma_f32_forward_32x32(Gemm), mma_block(3), mma_gemm::<3, false, false>;
        mma_f32_dgrad_32x32(Gemm), mma_block(3), mma_gemm::<3, false, true>;
        mma_f32_wgrad_64x32(Gemm), mma_block(4), mma_gemm::<4, true, true>;
        f32_forward_few_rows(thin::Thin), THIN, thin::device::few_rows;
        f32_wgrad_short_sums(thin::Thin), THIN, thin::device::short_sums;

        pointwise_any(pointwise::Pointwise), streaming(4), pointwise::device::pointwise;
        cast(pointwise::Pointwise), streaming(8), pointwise::device::cast;
        gelu(pointwise::Pointwise), streaming(8), |args| pointwise::device::only(args, Function::Gelu);
        gelu_backward(pointwise::Pointwise), streaming(6), |args| pointwise::device::only(args, Function::GeluBackward);
        sum(reduce::Total), REDUCING, reduce::total::sum;
        squared_error(reduce::Total), REDUCING, reduce::total::squared_error;
        sum_rows(reduce::AxisSum), REDUCING, reduce::axis::sum_rows;
        sum_columns(reduce::AxisSum), REDUCING, reduce::axis::sum_columns;
        sum_ranks(reduce::RankSum), streaming(5), reduce::axis::sum_ranks;
        pack(permute::Permute), streaming(8), permute::device::pack;
        unpack(permute::Permute), streaming(4), permute::device::unpack;
        normal(random::Normal), streaming(4), random::device::normal;
        rms_norm(ByRow<norm::Norm>), streaming(4), norm::device::norm;
        rms_norm_dgrad(ByRow<norm::NormInputGradient>), streaming(2), norm::device::dgrad;
        rms_norm_wgrad(norm::GainSum), REDUCING, norm::device::wgrad;

        route(choose::Route), streaming(2), each;
        route_backward(choose::RouteBackward), streaming(2), each;
        sort_choices(sort::Sort), SORTING, sort::device::sort;
        regroup(regroup::Regroup), streaming(2), each;
        unpack_backward(ByRow<spread::Spread>), streaming(4), spread::device::spread;

        decide(control::Decide), streaming(2), each;
        update_shares(control::Shares), streaming(2), each;
        sgd(optimizer::Sgd), streaming(6), optimizer::device::sgd;
        adamw(optimizer::AdamWLaunch), streaming(4), optimizer::device::adamw;

        peer_copy(peer::Exchange), PEER, peer::bulk::peer_copy;
        peer_sum(peer::Exchange), PEER, peer::bulk::peer_sum;
        peer_quick(peer::Exchange), Block { resident: 2, ..PEER }, peer::quick::peer_quick;
        stamp(journal::Stamp), ONE_WARP, journal::device::stamp;
        sleep(journal::Sleep), ONE_WARP, journal::device::sleep;
        end_step(journal::EndStep), ONE_WARP, journal::device::end_step;
    }
}

/// The `wgmma` kernels, with each one's layout and tile width.
pub const HOPPER_GEMMS: [(Layout, u32, Entry<HopperGemm>); 8] = [
    (Layout::Forward, 256, wgmma_forward_128x256),
    (Layout::Forward, 128, wgmma_forward_128x128),
    (Layout::Forward, 64, wgmma_forward_128x64),
    (Layout::InputGradient, 256, wgmma_dgrad_128x256),
    (Layout::InputGradient, 128, wgmma_dgrad_128x128),
    (Layout::InputGradient, 64, wgmma_dgrad_128x64),
    (Layout::WeightGradient, 256, wgmma_wgrad_128x256),
    (Layout::WeightGradient, 128, wgmma_wgrad_128x128),
];

/// The `mma.sync` kernels, with each one's layout and index into [`TILINGS`].
pub const MMA_GEMMS: [(Layout, usize, Entry<Gemm>); 12] = [
    (Layout::Forward, 0, mma_bf16_forward_128x128),
    (Layout::InputGradient, 0, mma_bf16_dgrad_128x128),
    (Layout::WeightGradient, 0, mma_bf16_wgrad_128x128),
    (Layout::Forward, 1, mma_f32_forward_128x128),
    (Layout::InputGradient, 1, mma_f32_dgrad_128x128),
    (Layout::WeightGradient, 1, mma_f32_wgrad_128x128),
    (Layout::Forward, 2, mma_f32_forward_64x64),
    (Layout::InputGradient, 2, mma_f32_dgrad_64x64),
    (Layout::WeightGradient, 2, mma_f32_wgrad_64x64),
    (Layout::Forward, 3, mma_f32_forward_32x32),
    (Layout::InputGradient, 3, mma_f32_dgrad_32x32),
    (Layout::WeightGradient, 4, mma_f32_wgrad_64x32),
];
