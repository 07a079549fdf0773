//! RoPE, with and without a norm over each head.

use crate::float64::assert_close;
use crate::rig::{FLOATS, Placing, Rig, assert_near};
use warpweave::program::kernels::{
    NormRope, NormRopeGradient, Rope, RopeFrequencies, RopeScaling, RopeTable, Rotation,
};
use warpweave::program::{DType, View};

on_both!(
    rotations_match_float64_both_ways_and_in_place,
    the_normed_rotation_and_its_gradients_match_float64,
    far_positions_are_within_one_rounding_in_bf16,
);

const LLAMA3: RopeScaling = RopeScaling::Llama3 {
    factor: 32.0,
    low_freq_factor: 1.0,
    high_freq_factor: 4.0,
    original_max_position_embeddings: 8192,
};

/// A table on the device, and its angles in float64.
struct Angles {
    table: View,
    width: usize,
    radians: Vec<f64>,
}

impl Angles {
    fn new(rig: &mut Rig, width: u64, positions: &[f32]) -> Self {
        let frequencies = RopeFrequencies::new(width, 5e5, LLAMA3).unwrap();
        let tokens = positions.len() as u64;
        let table = rig.blank(DType::F32, [tokens, width]);
        let column = rig.given(DType::U32, [tokens, 1], positions);
        rig.run(RopeTable { positions: column, out: table, frequencies }.into());
        // Transformers rounds the angle to f32 too.
        let of_token = |position: &f32| {
            frequencies.as_slice().iter().map(|f| f64::from(position * f)).collect::<Vec<_>>()
        };
        Self { table, width: width as usize, radians: positions.iter().flat_map(of_token).collect() }
    }

    /// Turns each head of `x`, whose rows have `cols` elements.
    fn rotate(&self, x: &[f64], cols: u64, sign: f64) -> Vec<f64> {
        let half = self.width / 2;
        let element = |i: usize| {
            let (sin, cos) = (sign * self.radians[i / cols as usize * half + i % half]).sin_cos();
            if i % self.width < half {
                x[i] * cos - x[i + half] * sin
            } else {
                x[i] * cos + x[i - half] * sin
            }
        };
        (0..x.len()).map(element).collect()
    }
}

/// Runs `case` with each type and placing, and a table and the numbers of query and key heads.
fn for_each_case(rig: &mut Rig, mut case: impl FnMut(&mut Rig, DType, &Angles, [u64; 2])) {
    for placing in [Placing::Dense, Placing::Padded, Placing::Unaligned] {
        for (tokens, width, heads) in [
            (19, 64, [9, 3]),
            (9, 128, [5, 1]),
            (3, 2, [37, 2]),
            (5, 8, [4, 2]),
            (4, 80, [3, 3]),
            (3, 126, [2, 1]),
            (2, 16, [0, 1]),
            (0, 64, [1, 1]),
        ] {
            for dtype in FLOATS {
                rig.placing = placing;
                rig.clear();
                let positions: Vec<f32> = (0..tokens).map(|_| rig.below(200_000) as f32).collect();
                let angles = Angles::new(rig, width, &positions);
                case(rig, dtype, &angles, heads);
            }
        }
    }
}

fn rotations_match_float64_both_ways_and_in_place(rig: &mut Rig) {
    for_each_case(rig, |rig, dtype, angles, [query_heads, key_heads]| {
        let table = angles.table;
        let cols = (query_heads + key_heads) * table.mat.cols;
        // The rig checks that the columns of V, which follow, keep their bits.
        let input = rig.reals(dtype, [table.mat.rows, cols + table.mat.cols], 2.0).cols(0, cols);
        let x = rig.read(input);
        let out = rig.blank(dtype, [table.mat.rows, cols]);
        rig.run(Rope { input, table, out, rotation: Rotation::Forward }.into());
        assert_near(rig, out, angles.rotate(&x, cols, 1.0));
        rig.run(Rope { input, table, out: input, rotation: Rotation::Backward }.into());
        assert_near(rig, input, angles.rotate(&x, cols, -1.0));
    });
}

fn the_normed_rotation_and_its_gradients_match_float64(rig: &mut Rig) {
    for_each_case(rig, |rig, dtype, angles, [query_heads, key_heads]| {
        let table = angles.table;
        let width = angles.width;
        let tokens = table.mat.rows;
        let cols = (query_heads + key_heads) * width as u64;
        let [input, gradient] = [(); 2].map(|()| rig.reals(dtype, [tokens, cols], 2.0));
        let [query_gain, key_gain] = [(); 2].map(|()| rig.reals(dtype, [1, width as u64], 2.0));
        let query_heads = query_heads as u32;
        let epsilon = 0.25;

        let x = rig.read(input);
        let gains = [rig.read(query_gain), rig.read(key_gain)].concat();
        let gain_index =
            |i: usize| usize::from(i % cols as usize >= query_heads as usize * width) * width + i % width;
        let head_mean = |i: usize, of: &dyn Fn(usize) -> f64| {
            (0..width).map(|j| of(i - i % width + j)).sum::<f64>() / width as f64
        };
        let each = |of: &dyn Fn(usize) -> f64| (0..x.len()).map(of).collect::<Vec<f64>>();
        let scale = each(&|i| (head_mean(i, &|j| x[j] * x[j]) + f64::from(epsilon)).powf(-0.5));
        let unit = each(&|i| x[i] * scale[i]);

        let out = rig.blank(dtype, [tokens, cols]);
        rig.run(NormRope { input, table, query_gain, key_gain, out, query_heads, epsilon }.into());
        assert_near(rig, out, angles.rotate(&each(&|i| unit[i] * gains[gain_index(i)]), cols, 1.0));

        let dy = angles.rotate(&rig.read(gradient), cols, -1.0);
        let d_unit = each(&|i| dy[i] * gains[gain_index(i)]);
        let gain_terms = rig.blank(DType::F32, [tokens, 2 * width as u64]);
        let out = gradient;
        rig.run(
            NormRopeGradient {
                input,
                table,
                query_gain,
                key_gain,
                gradient,
                out,
                gain_terms,
                query_heads,
                epsilon,
            }
            .into(),
        );
        assert_near(
            rig,
            out,
            each(&|i| scale[i] * (d_unit[i] - unit[i] * head_mean(i, &|j| d_unit[j] * unit[j]))),
        );
        let mut terms = vec![0.0; tokens as usize * 2 * width];
        (0..x.len()).for_each(|i| terms[i / cols as usize * 2 * width + gain_index(i)] += dy[i] * unit[i]);
        assert_near(rig, gain_terms, terms);
    });
}

/// bf16 cannot tell position 257 from 256, and a fast sine is useless at an angle of 131,071.
fn far_positions_are_within_one_rounding_in_bf16(rig: &mut Rig) {
    let angles = Angles::new(rig, 128, &[0.0, 256.0, 257.0, 4097.0, 131_071.0, 16_777_215.0]);
    let of_token =
        |row: &[f64]| row.iter().map(|a| a.cos()).chain(row.iter().map(|a| a.sin())).collect::<Vec<_>>();
    let exact: Vec<f64> = angles.radians.chunks(64).flat_map(of_token).collect();
    assert_close("table", &rig.read(angles.table), &exact, 0.0, 3e-7);

    let input = rig.reals(DType::Bf16, [6, 256], 1.0);
    let exact = angles.rotate(&rig.read(input), 256, 1.0);
    rig.run(Rope { input, table: angles.table, out: input, rotation: Rotation::Forward }.into());
    assert_near(rig, input, exact);
}

/// The figures are `inv_freq` in transformers 5.27. Pairs 15 to 17 of Llama 3.2 are those that its scaling blends.
#[test]
fn frequencies_have_the_bits_of_transformers() {
    let check = |width, theta, scaling, expected: &[(usize, f32)]| {
        let frequencies = RopeFrequencies::new(width, theta, scaling).unwrap();
        expected
            .iter()
            .for_each(|&(pair, value)| assert_eq!(frequencies.as_slice()[pair], value, "{scaling:?} {pair}"));
    };
    check(
        64,
        1e5,
        RopeScaling::Default,
        &[(0, 1.0), (1, 0.69783056), (16, 0.0031622779), (31, 1.4330127e-5)],
    );
    check(
        80,
        1e4,
        RopeScaling::Linear { factor: 3.0 },
        &[(0, 0.33333334), (7, 0.06650875), (39, 4.1964173e-5)],
    );
    let llama =
        [(14, 0.003211446), (15, 0.001290548), (16, 0.0004295567), (17, 9.708286e-5), (18, 1.9461639e-5)];
    check(64, 5e5, LLAMA3, &llama);
}

#[test]
fn senseless_frequencies_are_refused() {
    let crossed = RopeScaling::Llama3 {
        factor: 8.0,
        low_freq_factor: 4.0,
        high_freq_factor: 4.0,
        original_max_position_embeddings: 8192,
    };
    for (width, theta, scaling, cause) in [
        (7, 1e4, RopeScaling::Default, "even head width"),
        (130, 1e4, RopeScaling::Default, "from 2 to 128"),
        (64, 0.0, RopeScaling::Default, "theta of 0"),
        (64, f64::NAN, RopeScaling::Default, "theta of NaN"),
        (64, 1e4, RopeScaling::Linear { factor: 0.0 }, "factor: 0"),
        (64, 1e4, crossed, "low_freq_factor < high_freq_factor"),
    ] {
        let error = RopeFrequencies::new(width, theta, scaling).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
