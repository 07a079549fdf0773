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

mod entry;

pub mod attention;
pub mod control;
pub mod cross_entropy;
pub mod deadline;
pub mod embedding;
pub mod fp8;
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
pub mod rope;
pub mod routing;
pub mod rows;
pub mod scratch;
pub mod sections;
pub mod signed;
pub mod sweep;

/// Every kernel, once. A line gives its name, its argument, the shape of its blocks and its body.
pub mod table {
    use crate::attention::{self, AttentionArgs, AttentionBackwardArgs, wgmma::WithMaps};
    #[cfg(target_arch = "nvptx64")]
    use crate::element::{Bf16, F32};
    use crate::embedding::{self, Swept};
    use crate::entry::*;
    pub use crate::entry::{BlockShape, Entry, KernelInfo, Target};
    use crate::fused::{ExpertArgs, FusedArgs, pacer};
    #[cfg(target_arch = "nvptx64")]
    use crate::fused::{combine::Combine, dispatch::Dispatch, gather::Gather, scatter::Scatter};
    use crate::gemm::wgmma::{QuantizingArgs, WgmmaArgs, WithScales};
    use crate::gemm::{GemmArgs, Layout, thin};
    use crate::routing::{choose, regroup, sort, spread};
    use crate::rows::ByRow;
    use crate::{control, journal, norm, optimizer, peer, permute, pointwise, random, reduce};
    use crate::{cross_entropy, fp8, matrix::Mat, rope, signed};
    #[cfg(target_arch = "nvptx64")]
    use crate::{
        gemm::mma::device::gemm as mma_gemm,
        gemm::wgmma::FUSED_FP8_COLUMNS,
        gemm::wgmma::device::{fp8_gemm, gemm as wgmma_gemm, quantizing_gemm},
        gemm::{K_MAJOR, MN_MAJOR},
        operands::device::{per_thread, per_warp},
        pointwise::Function,
    };

    table! {
        Sm90a {
            wgmma_forward_128x256(WgmmaArgs), HOPPER, wgmma_gemm::<256, K_MAJOR, K_MAJOR, _>;
            wgmma_forward_128x192(WgmmaArgs), HOPPER, wgmma_gemm::<192, K_MAJOR, K_MAJOR, _>;
            wgmma_forward_128x128(WgmmaArgs), HOPPER, wgmma_gemm::<128, K_MAJOR, K_MAJOR, _>;
            wgmma_forward_128x64(WgmmaArgs), HOPPER, wgmma_gemm::<64, K_MAJOR, K_MAJOR, _>;
            wgmma_dgrad_128x256(WgmmaArgs), HOPPER, wgmma_gemm::<256, K_MAJOR, MN_MAJOR, _>;
            wgmma_dgrad_128x192(WgmmaArgs), HOPPER, wgmma_gemm::<192, K_MAJOR, MN_MAJOR, _>;
            wgmma_dgrad_128x128(WgmmaArgs), HOPPER, wgmma_gemm::<128, K_MAJOR, MN_MAJOR, _>;
            wgmma_dgrad_128x64(WgmmaArgs), HOPPER, wgmma_gemm::<64, K_MAJOR, MN_MAJOR, _>;
            wgmma_wgrad_128x256(WgmmaArgs), HOPPER, wgmma_gemm::<256, MN_MAJOR, MN_MAJOR, _>;
            wgmma_wgrad_128x192(WgmmaArgs), HOPPER, wgmma_gemm::<192, MN_MAJOR, MN_MAJOR, _>;
            wgmma_wgrad_128x128(WgmmaArgs), HOPPER, wgmma_gemm::<128, MN_MAJOR, MN_MAJOR, _>;
            wgmma_wgrad_128x64(WgmmaArgs), HOPPER, wgmma_gemm::<64, MN_MAJOR, MN_MAJOR, _>;
            wgmma_sum_k_splits(WgmmaArgs), BlockShape { calls_griddep_wait: true, ..streaming(2) }, crate::gemm::wgmma::split_k::sum_k_splits;

            all_gather_forward(FusedArgs), HOPPER, |args| wgmma_gemm::<256, K_MAJOR, K_MAJOR, _>(Gather(args));
            all_gather_dgrad(FusedArgs), HOPPER, |args| wgmma_gemm::<256, K_MAJOR, MN_MAJOR, _>(Gather(args));
            forward_reduce_scatter(FusedArgs), HOPPER, |args| wgmma_gemm::<256, K_MAJOR, K_MAJOR, _>(Scatter::<256>(args));
            dgrad_reduce_scatter(FusedArgs), HOPPER, |args| wgmma_gemm::<256, K_MAJOR, MN_MAJOR, _>(Scatter::<256>(args));
            all_gather_forward_narrow(FusedArgs), HOPPER, |args| wgmma_gemm::<128, K_MAJOR, K_MAJOR, _>(Gather(args));
            all_gather_dgrad_narrow(FusedArgs), HOPPER, |args| wgmma_gemm::<128, K_MAJOR, MN_MAJOR, _>(Gather(args));
            forward_reduce_scatter_narrow(FusedArgs), HOPPER, |args| wgmma_gemm::<128, K_MAJOR, K_MAJOR, _>(Scatter::<128>(args));
            dgrad_reduce_scatter_narrow(FusedArgs), HOPPER, |args| wgmma_gemm::<128, K_MAJOR, MN_MAJOR, _>(Scatter::<128>(args));
            dispatch_forward(ExpertArgs), HOPPER, |args| wgmma_gemm::<256, K_MAJOR, K_MAJOR, _>(Dispatch(args));
            dispatch_dgrad(ExpertArgs), HOPPER, |args| wgmma_gemm::<256, K_MAJOR, MN_MAJOR, _>(Dispatch(args));
            forward_combine(ExpertArgs), HOPPER, |args| wgmma_gemm::<256, K_MAJOR, K_MAJOR, _>(Combine(args));
            dgrad_combine(ExpertArgs), HOPPER, |args| wgmma_gemm::<256, K_MAJOR, MN_MAJOR, _>(Combine(args));

            quantize(fp8::QuantizeArgs), QUANTIZING, fp8::device::quantize::<false>;
            quantize_from_fp8(fp8::QuantizeArgs), QUANTIZING, fp8::device::quantize::<true>;
            wgmma_fp8_128x128(WithScales<WgmmaArgs>), HOPPER, |args| fp8_gemm::<128, _, _>(args, |plain| plain);
            wgmma_fp8_128x256(WithScales<WgmmaArgs>), HOPPER, |args| fp8_gemm::<256, _, _>(args, |plain| plain);
            wgmma_fp8_swiglu(QuantizingArgs), HOPPER, quantizing_gemm::<false>;
            wgmma_fp8_swiglu_backward(QuantizingArgs), HOPPER, quantizing_gemm::<true>;
            all_gather_fp8(WithScales<FusedArgs>), HOPPER, |args| fp8_gemm::<FUSED_FP8_COLUMNS, _, _>(args, Gather);
            fp8_reduce_scatter(WithScales<FusedArgs>), HOPPER, |args| fp8_gemm::<FUSED_FP8_COLUMNS, _, _>(args, Scatter::<FUSED_FP8_COLUMNS>);

            attention_forward_64(WithMaps<AttentionArgs>), ATTENTION, attention::wgmma::forward::forward::<64>;
            attention_key_bounds_64(AttentionBackwardArgs), REDUCING, attention::wgmma::fixed_point::key_bounds::<64>;
            attention_prepare_64(AttentionBackwardArgs), streaming(2), attention::wgmma::fixed_point::prepare::<64>;
            attention_backward_64(WithMaps<AttentionBackwardArgs>), ATTENTION, attention::wgmma::backward::backward::<64>;
            attention_finish_64(AttentionBackwardArgs), streaming(3), attention::wgmma::fixed_point::finish::<64>;
            attention_forward_128(WithMaps<AttentionArgs>), ATTENTION, attention::wgmma::forward::forward::<128>;
            attention_key_bounds_128(AttentionBackwardArgs), REDUCING, attention::wgmma::fixed_point::key_bounds::<128>;
            attention_prepare_128(AttentionBackwardArgs), streaming(2), attention::wgmma::fixed_point::prepare::<128>;
            attention_backward_128(WithMaps<AttentionBackwardArgs>), ATTENTION, attention::wgmma::backward::backward::<128>;
            attention_finish_128(AttentionBackwardArgs), streaming(3), attention::wgmma::fixed_point::finish::<128>;
            pace_flags(pacer::Pacer), BlockShape { threads: pacer::THREADS, shared_bytes: 32, ..ONE_WARP }, pacer::pacer;
        }
        Sm80 {
            mma_bf16_forward_128x256(GemmArgs), mma_block(5), mma_gemm::<5, K_MAJOR, K_MAJOR>;
            mma_bf16_forward_128x128(GemmArgs), mma_block(0), mma_gemm::<0, K_MAJOR, K_MAJOR>;
            mma_bf16_dgrad_128x256(GemmArgs), mma_block(5), mma_gemm::<5, K_MAJOR, MN_MAJOR>;
            mma_bf16_dgrad_128x128(GemmArgs), mma_block(0), mma_gemm::<0, K_MAJOR, MN_MAJOR>;
            mma_bf16_wgrad_128x128(GemmArgs), mma_block(0), mma_gemm::<0, MN_MAJOR, MN_MAJOR>;
            mma_f32_forward_128x128(GemmArgs), mma_block(1), mma_gemm::<1, K_MAJOR, K_MAJOR>;
            mma_f32_dgrad_128x128(GemmArgs), mma_block(1), mma_gemm::<1, K_MAJOR, MN_MAJOR>;
            mma_f32_wgrad_128x128(GemmArgs), mma_block(1), mma_gemm::<1, MN_MAJOR, MN_MAJOR>;
            mma_f32_forward_64x64(GemmArgs), mma_block(2), mma_gemm::<2, K_MAJOR, K_MAJOR>;
            mma_f32_dgrad_64x64(GemmArgs), mma_block(2), mma_gemm::<2, K_MAJOR, MN_MAJOR>;
            mma_f32_wgrad_64x64(GemmArgs), mma_block(2), mma_gemm::<2, MN_MAJOR, MN_MAJOR>;
            mma_f32_forward_32x32(GemmArgs), mma_block(3), mma_gemm::<3, K_MAJOR, K_MAJOR>;
            mma_f32_dgrad_32x32(GemmArgs), mma_block(3), mma_gemm::<3, K_MAJOR, MN_MAJOR>;
            mma_f32_wgrad_64x32(GemmArgs), mma_block(4), mma_gemm::<4, MN_MAJOR, MN_MAJOR>;
            f32_forward_few_rows(thin::ThinArgs), THIN, thin::device::few_rows;
            f32_wgrad_short_sums(thin::ThinArgs), THIN, thin::device::short_sums;

            attention_tiles(attention::tiles::AttentionTilesArgs), LISTING_TILES, attention::tiles::device::list_tiles;
            attention_mma_bf16_forward_64(AttentionArgs), attention_mma(2, 64, 2), attention::mma::passes::forward::<Bf16, 64>;
            attention_mma_bf16_dq_64(AttentionBackwardArgs), attention_mma(2, 64, 1), attention::mma::passes::dq::<Bf16, 64>;
            attention_mma_bf16_dkv_64(AttentionBackwardArgs), attention_mma(2, 64, 1), attention::mma::passes::dkv::<Bf16, 64>;
            attention_mma_bf16_forward_128(AttentionArgs), attention_mma(2, 128, 1), attention::mma::passes::forward::<Bf16, 128>;
            attention_mma_bf16_dq_128(AttentionBackwardArgs), attention_mma(2, 128, 1), attention::mma::passes::dq::<Bf16, 128>;
            attention_mma_bf16_dkv_128(AttentionBackwardArgs), attention_mma(2, 128, 1), attention::mma::passes::dkv::<Bf16, 128>;
            attention_mma_f32_forward_64(AttentionArgs), attention_mma(4, 64, 1), attention::mma::passes::forward::<F32, 64>;
            attention_mma_f32_dq_64(AttentionBackwardArgs), attention_mma(4, 64, 1), attention::mma::passes::dq::<F32, 64>;
            attention_mma_f32_dkv_64(AttentionBackwardArgs), attention_mma(4, 64, 1), attention::mma::passes::dkv::<F32, 64>;
            attention_mma_f32_forward_128(AttentionArgs), attention_mma(4, 128, 1), attention::mma::passes::forward::<F32, 128>;
            attention_mma_f32_dq_128(AttentionBackwardArgs), attention_mma(4, 128, 1), attention::mma::passes::dq::<F32, 128>;
            attention_mma_f32_dkv_128(AttentionBackwardArgs), attention_mma(4, 128, 1), attention::mma::passes::dkv::<F32, 128>;

            pointwise_any(pointwise::PointwiseArgs), streaming(4), pointwise::device::pointwise;
            cast(pointwise::PointwiseArgs), streaming(8), pointwise::device::cast;
            gelu(pointwise::PointwiseArgs), streaming(8), |args| pointwise::device::only(args, Function::Gelu);
            gelu_backward(pointwise::PointwiseArgs), streaming(6), |args| pointwise::device::only(args, Function::GeluBackward);
            sum(reduce::TotalSumArgs), REDUCING, reduce::total::sum;
            squared_error(reduce::TotalSumArgs), REDUCING, reduce::total::squared_error;
            sum_rows(reduce::AxisSumArgs), REDUCING, reduce::axis::sum_rows;
            sum_columns(reduce::AxisSumArgs), REDUCING, reduce::axis::sum_columns;
            sum_ranks(reduce::RankSumArgs), streaming(5), reduce::axis::sum_ranks;
            pack(permute::PermuteArgs), streaming(8), permute::device::pack;
            unpack(permute::PermuteArgs), streaming(4), permute::device::unpack;
            normal(random::NormalArgs), streaming(4), random::device::normal;
            rms_norm(norm::ByTeam<norm::Norm>), NORM, norm::device::norm;
            rms_norm_dgrad(norm::ByTeam<norm::NormGradientArgs>), BlockShape { resident: 2, ..NORM }, norm::device::dgrad;

            rope_table(rope::RopeTableArgs), streaming(4), rope::device::table;
            rope(ByRow<rope::Rope>), streaming(4), rope::device::rope;
            norm_rope(ByRow<rope::NormRope>), streaming(3), rope::device::norm_rope;
            norm_rope_gradient(ByRow<rope::NormRopeGradient>), streaming(2), rope::device::norm_rope_gradient;
            embedding(Swept<embedding::Embedding>), streaming(8), embedding::device::embedding;
            zero(Swept<Mat>), streaming(8), embedding::device::zero;
            sort_token_runs(embedding::SortRuns), streaming(4), per_thread;
            merge_token_runs(embedding::MergeRuns), streaming(4), per_thread;
            embedding_carries(Swept<embedding::TokenSums>), streaming(4), embedding::device::carries;
            embedding_gradient(Swept<embedding::TokenSums>), streaming(4), embedding::device::gradient;
            cross_entropy(cross_entropy::CrossEntropy), cross_entropy::CACHING, cross_entropy::device::cross_entropy::<{ cross_entropy::THREADS }>;
            cross_entropy_wide(cross_entropy::CrossEntropy), cross_entropy::WIDE, cross_entropy::device::cross_entropy::<{ cross_entropy::WIDE.threads }>;
            logit_statistics(cross_entropy::LogitStatistics), cross_entropy::ONE_PASS, cross_entropy::device::statistics;
            cross_entropy_loss(cross_entropy::CrossEntropyLoss), streaming(4), per_thread;
            cross_entropy_gradient(cross_entropy::CrossEntropyGradient), cross_entropy::ONE_PASS, cross_entropy::device::gradient;

            route(choose::Route), streaming(4), per_warp;
            route_backward(choose::RouteBackward), streaming(2), per_warp;
            count_choices(sort::SortArgs), SORTING, sort::device::count;
            sort_choices(sort::SortArgs), SORTING, sort::device::sort;
            regroup(regroup::Regroup), streaming(2), per_thread;
            pack_choices(ByRow<spread::PackChoices>), streaming(8), spread::device::pack_choices;
            unpack_backward(ByRow<spread::UnpackBackward>), streaming(5), spread::device::unpack_backward;

            targets(signed::Targets), REDUCING, signed::device::targets;
            scaled_loss(signed::ScaledLoss), streaming(4), per_thread;
            expert_counts(signed::ExpertCounts), streaming(4), per_thread;

            decide(control::StepControl), streaming(2), per_thread;
            update_shares(control::UpdateExpertLoad), streaming(2), per_thread;
            sgd(optimizer::SgdArgs), streaming(6), optimizer::device::sgd;
            adamw(optimizer::AdamWArgs), streaming(4), optimizer::device::adamw;

            peer_copy(peer::Exchange), PEER, peer::bulk::peer_copy;
            peer_sum(peer::Exchange), PEER, peer::bulk::peer_sum;
            peer_quick(peer::Exchange), BlockShape { resident: 2, ..PEER }, peer::low_latency::peer_quick;
            stamp(journal::Stamp), ONE_WARP, journal::device::stamp;
            sleep(journal::Sleep), ONE_WARP, journal::device::sleep;
            end_step(journal::EndStep), ONE_WARP, journal::device::end_step;
        }
    }

    /// The `wgmma` kernels, with each one's layout and tile width.
    pub const HOPPER_GEMMS: [(Layout, u32, Entry<WgmmaArgs>); 12] = [
        (Layout::Forward, 256, wgmma_forward_128x256),
        (Layout::Forward, 192, wgmma_forward_128x192),
        (Layout::Forward, 128, wgmma_forward_128x128),
        (Layout::Forward, 64, wgmma_forward_128x64),
        (Layout::InputGradient, 256, wgmma_dgrad_128x256),
        (Layout::InputGradient, 192, wgmma_dgrad_128x192),
        (Layout::InputGradient, 128, wgmma_dgrad_128x128),
        (Layout::InputGradient, 64, wgmma_dgrad_128x64),
        (Layout::WeightGradient, 256, wgmma_wgrad_128x256),
        (Layout::WeightGradient, 192, wgmma_wgrad_128x192),
        (Layout::WeightGradient, 128, wgmma_wgrad_128x128),
        (Layout::WeightGradient, 64, wgmma_wgrad_128x64),
    ];

    /// The dense fused kernels in bf16, with their layout and tile width: the all-gather, and then the reduce-scatter.
    pub const FUSED_GEMMS: [(Layout, u32, [Entry<FusedArgs>; 2]); 4] = [
        (Layout::Forward, 256, [all_gather_forward, forward_reduce_scatter]),
        (Layout::Forward, 128, [all_gather_forward_narrow, forward_reduce_scatter_narrow]),
        (Layout::InputGradient, 256, [all_gather_dgrad, dgrad_reduce_scatter]),
        (Layout::InputGradient, 128, [all_gather_dgrad_narrow, dgrad_reduce_scatter_narrow]),
    ];

    /// The `mma.sync` kernels, with each one's layout and index into [`crate::gemm::mma::TILINGS`].
    pub const MMA_GEMMS: [(Layout, usize, Entry<GemmArgs>); 14] = [
        (Layout::Forward, 5, mma_bf16_forward_128x256),
        (Layout::Forward, 0, mma_bf16_forward_128x128),
        (Layout::InputGradient, 5, mma_bf16_dgrad_128x256),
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
}

#[cfg(target_arch = "nvptx64")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    ptx::trap()
}
