//! Causal attention in bf16, against cuDNN on whole sequences and against PyTorch's `varlen_attn` on packed documents.

#[path = "../../tests/support/attention.rs"]
mod float64;

use crate::support::float64::relative_error;
use crate::support::gpu::BenchGpu;
use crate::support::harness::{Comparison, Harness};
use warpweave::cuda::launcher::Tuning;
use warpweave::program::DType::{Bf16, F32};
use warpweave::program::kernels::{Attention, AttentionBackward, AttentionTiles, Packing};
use warpweave::program::{Kernel, Mat};

/// 24 documents in 16,384 tokens, of roughly log-normal length.
const PACKED: [u32; 24] = [
    160, 156, 384, 320, 1152, 985, 360, 60, 681, 140, 700, 671, 556, 1700, 1506, 385, 128, 91, 869, 1090,
    897, 104, 351, 2938,
];

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Forward,
    Backward,
}

struct AttentionCase {
    lengths: Vec<u32>,
    heads: u64,
    kv_heads: u64,
    width: u64,
    /// See `attention` in `baselines/pytorch.py`.
    baseline: &'static str,
}

pub fn compare_all(harness: &mut Harness, gpu: &BenchGpu) {
    let whole = [
        (8, 2048, 32, 8, 128),
        (4, 4096, 32, 8, 128),
        (2, 8192, 32, 8, 128),
        (1, 16384, 16, 16, 128),
        (8, 2048, 32, 8, 64),
        (16, 1024, 12, 12, 64),
        (16, 2048, 9, 3, 64),
    ];
    let whole = whole.map(|(batch, length, heads, kv_heads, width)| AttentionCase {
        lengths: vec![length; batch],
        heads,
        kv_heads,
        width,
        baseline: "cuDNN",
    });
    let packed = [128, 64].map(|width| AttentionCase {
        lengths: PACKED.into(),
        heads: 32,
        kv_heads: 8,
        width,
        baseline: "varlen_attn",
    });
    let on_mma = [128, 64].map(|width| AttentionCase {
        lengths: vec![2048; 4],
        heads: 32,
        kv_heads: 8,
        width,
        baseline: "flash",
    });
    for (group, cases) in
        [("attention", &whole[..]), ("packed attention", &packed), ("attention on mma.sync", &on_mma)]
    {
        for (pass, direction) in [("forward", Direction::Forward), ("backward", Direction::Backward)] {
            for case @ AttentionCase { lengths, heads, kv_heads, width, .. } in cases {
                let tokens: u32 = lengths.iter().sum();
                let name = format!("{} in {tokens} tokens, {heads}/{kv_heads} x {width}", lengths.len());
                harness.compare(&format!("{group} {pass}"), &name, || case.comparison(gpu, direction));
            }
        }
    }
}

impl AttentionCase {
    fn comparison<'a>(&self, gpu: &'a BenchGpu, direction: Direction) -> Comparison<'a> {
        let Self { heads, kv_heads, width, baseline, .. } = *self;
        let bounds: Vec<u32> =
            (0..=self.lengths.len()).map(|count| self.lengths[..count].iter().sum()).collect();
        let tokens = u64::from(bounds[self.lengths.len()]);
        gpu.clear();
        let columns = || {
            let all = gpu.random(Bf16, [tokens, (heads + 2 * kv_heads) * width]);
            [(0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)]
                .map(|(first, count)| all.slice_cols(first * width, count * width))
        };
        let documents = gpu.indices([bounds.len() as u64, 1], &bounds);
        let tiles = gpu.indices(AttentionTiles::shape(tokens), &[]);
        gpu.run(&AttentionTiles { documents, tiles, packing: Packing::Bounds }.into());
        let [q, k, v] = columns();
        let [out, d_out] = [(); 2].map(|()| gpu.random(Bf16, [tokens, heads * width]));
        let log_sums = gpu.random(F32, [heads, tokens]);
        let scale = (width as f32).powf(-0.5);
        let forward = Attention { q, k, v, tiles, out, log_sums, width, scale, sequence_length: tokens };
        let scratch = gpu.random(F32, [1, AttentionBackward::scratch_length(&q, width)]);
        let backward = forward.backward(d_out, columns(), scratch);

        let tuning = Tuning { force_mma: baseline == "flash", ..Tuning::default() };
        let passes = [Kernel::from(forward), backward.into()].map(|kernel| gpu.prepare(&kernel, tuning));
        passes.iter().for_each(|launches| gpu.enqueue(launches));
        self.check(gpu, &backward);

        let launches = &passes[direction as usize];
        let mut implementations =
            vec![gpu.replaying("ours", 4, || (0..4).for_each(|_| gpu.enqueue(launches)))];
        let lengths: Vec<String> = self.lengths.iter().map(u32::to_string).collect();
        let request = format!(
            "attention/{baseline} bf16 {} {heads} {kv_heads} {width} {}",
            direction as usize,
            lengths.join(" ")
        );
        implementations.extend(gpu.pytorch(baseline, &request));
        let squares: f64 = self.lengths.iter().map(|&length| f64::from(length).powi(2)).sum();
        let gemms = if direction == Direction::Forward { 2.0 } else { 5.0 };
        let note = launches.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        Comparison { implementations, work: gemms * squares * (heads * width) as f64, note }
    }

    /// Compares the last document's last tokens with float64, for the heads that share the last KV head. No earlier
    /// query sees those tokens' keys, so their dK and dV need only these queries.
    fn check(&self, gpu: &BenchGpu, kernel: &AttentionBackward) {
        const CHECKED: usize = 24;
        let length = self.lengths[self.lengths.len() - 1] as usize;
        let width = self.width as usize;
        let read = |mat: Mat, head: u64| {
            let document = mat.slice_rows(mat.rows - length as u64, length as u64);
            gpu.fetch(document.slice_cols(head * self.width, self.width), |host| host.values())
        };
        let compare = |name: &str, actual: &[f64], expected: &[f64]| {
            let first = (length - CHECKED) * width;
            let error = relative_error(&actual[first..], &expected[first..]);
            assert!(error < 6e-3, "{name} is {error:e} from float64");
        };
        let kv_head = self.kv_heads - 1;
        let [k, v] = [kernel.k, kernel.v].map(|mat| read(mat, kv_head));
        let mut sums = [(); 2].map(|()| vec![0.0; k.len()]);
        for head in kv_head * self.heads / self.kv_heads..self.heads {
            let [q, d_out] = [kernel.q, kernel.d_out].map(|mat| read(mat, head));
            let one = float64::Head { q: &q, k: &k, v: &v, d_out: &d_out, width, scale: kernel.scale.into() };
            let [out, dq, dk, dv] = one.attend(length - CHECKED..length);
            compare("the output", &read(kernel.out, head), &out);
            compare("dQ", &read(kernel.dq, head), &dq);
            for (sum, terms) in sums.iter_mut().zip([dk, dv]) {
                sum.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            }
        }
        compare("dK", &read(kernel.dk, kv_head), &sums[0]);
        compare("dV", &read(kernel.dv, kv_head), &sums[1]);
    }
}
