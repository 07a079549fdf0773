//! The shapes of real models' linear layers: a fixed list of awkward ones, and a draw from public models.

use rand_mt::Mt64;

const DRAWN: usize = 60;
const TOKENS: [u64; 12] = [512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768];
/// Training computes the LM head in chunks of at most this many tokens.
const MOST_HEAD_TOKENS: u64 = 8192;
/// A layer whose tokens x outputs x inputs is over this is drawn again. It would take over 6 ms a run on an H100.
const MOST_WORK: u64 = 1 << 41;

/// The tokens, output features and input features of layers whose widths suit no usual tile, or that have few tiles.
pub const AWKWARD: [[u64; 3]; 8] = [
    [16384, 960, 576],
    [16384, 3072, 576],
    [16384, 576, 1536],
    [8192, 49152, 576],
    [4096, 151_936, 896],
    [8192, 50257, 768],
    [8192, 3584, 2368],
    [2048, 2048, 2048],
];

/// Each model's width, hidden width, heads, KV heads, head width and vocabulary.
const MODELS: [(&str, [u64; 6]); 28] = [
    ("SmolLM2-135M", [576, 1536, 9, 3, 64, 49152]),
    ("SmolLM2-360M", [960, 2560, 15, 5, 64, 49152]),
    ("SmolLM2-1.7B", [2048, 8192, 32, 32, 64, 49152]),
    ("SmolLM3-3B", [2048, 11008, 16, 4, 128, 128_256]),
    ("TinyLlama-1.1B", [2048, 5632, 32, 4, 64, 32000]),
    ("Llama-2-7B", [4096, 11008, 32, 32, 128, 32000]),
    ("Llama-2-13B", [5120, 13824, 40, 40, 128, 32000]),
    ("Llama-3.2-1B", [2048, 8192, 32, 8, 64, 128_256]),
    ("Llama-3.2-3B", [3072, 8192, 24, 8, 128, 128_256]),
    ("Llama-3-8B", [4096, 14336, 32, 8, 128, 128_256]),
    ("Llama-3-70B", [8192, 28672, 64, 8, 128, 128_256]),
    ("Mistral-7B-v0.3", [4096, 14336, 32, 8, 128, 32768]),
    ("Mistral-Nemo", [5120, 14336, 32, 8, 128, 131_072]),
    ("Mistral-Small-24B", [5120, 32768, 32, 8, 128, 131_072]),
    ("Qwen2.5-0.5B", [896, 4864, 14, 2, 64, 151_936]),
    ("Qwen2.5-1.5B", [1536, 8960, 12, 2, 128, 151_936]),
    ("Qwen2.5-3B", [2048, 11008, 16, 2, 128, 151_936]),
    ("Qwen2.5-7B", [3584, 18944, 28, 4, 128, 152_064]),
    ("Qwen2.5-14B", [5120, 13824, 40, 8, 128, 152_064]),
    ("Qwen2.5-32B", [5120, 27648, 40, 8, 128, 152_064]),
    ("Qwen2.5-72B", [8192, 29568, 64, 8, 128, 152_064]),
    ("Qwen3-0.6B", [1024, 3072, 16, 8, 128, 151_936]),
    ("Qwen3-1.7B", [2048, 6144, 16, 8, 128, 151_936]),
    ("Qwen3-4B", [2560, 9728, 32, 8, 128, 151_936]),
    ("Qwen3-8B", [4096, 12288, 32, 8, 128, 151_936]),
    ("Gemma-2-2B", [2304, 9216, 8, 4, 256, 256_000]),
    ("Phi-3-mini", [3072, 8192, 32, 32, 96, 32064]),
    ("Yi-34B", [7168, 20480, 56, 8, 128, 64000]),
];

/// Draws distinct layers at random, each with a label that names its model and projection. A layer is one
/// tensor-parallel rank's shard, given as its tokens, output features and input features, which are multiples of 8.
pub fn draw(seed: u64) -> Vec<(String, [u64; 3])> {
    let mut generator = Mt64::new(seed);
    let mut below = |count: usize| (generator.next_u64() % count as u64) as usize;
    let mut layers: Vec<(String, [u64; 3])> = Vec::new();
    while layers.len() < DRAWN {
        let (model, [d_model, hidden, heads, kv_heads, head_width, vocabulary]) = MODELS[below(MODELS.len())];
        let tp = 1 << below(4);
        let tokens = TOKENS[below(TOKENS.len())];
        let shard = |size: u64| size.div_ceil(tp).next_multiple_of(8);
        let of_heads = |heads: u64| heads.div_ceil(tp) * head_width;
        let projections = [
            ("qkv", [tokens, of_heads(heads) + 2 * of_heads(kv_heads), d_model]),
            ("o", [tokens, d_model, of_heads(heads)]),
            ("gate and up", [tokens, 2 * shard(hidden), d_model]),
            ("down", [tokens, d_model, shard(hidden)]),
            ("head", [tokens.min(MOST_HEAD_TOKENS), shard(vocabulary), d_model]),
        ];
        let (projection, sizes) = projections[below(projections.len())];
        if sizes.iter().product::<u64>() <= MOST_WORK && layers.iter().all(|(_, other)| *other != sizes) {
            layers.push((format!("{model} {projection}, tp {tp}"), sizes));
        }
    }
    layers
}
