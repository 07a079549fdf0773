//! The public calls that a decoder is made of, as a user's program makes them. Other files test their kernels in depth.

use crate::api::{TestResult, expect, view, view_mut};
use crate::float64::assert_close;
use warpweave::cudarc::driver::CudaContext;
use warpweave::{
    AdamWStep, AttentionInputs, CrossEntropyGradients, ErrorKind, IGNORED_LABEL, KernelWorkspace, Kernels,
    Matrix, MatrixMut, NormInputs, Output, PackedDocuments, QkNorm, RopeFrequencies, RopeScaling, bf16,
};

#[test]
#[ignore = "needs a GPU"]
fn the_norm_rope_and_the_embedding_compute_what_they_say() -> TestResult {
    let _turn = crate::rig::gpu_turn();
    let stream = CudaContext::new(0)?.new_stream()?;
    let k = Kernels::new(&stream)?;
    let x = stream.clone_htod(&[2f32, 2., 4., -4.])?;
    let gain = stream.clone_htod(&[1f32, 3.])?;
    let other_gain = stream.clone_htod(&[2f32, 1.])?;
    let dy = stream.clone_htod(&[1f32, 0., 0., 1.])?;
    let [mut y, mut terms] = [(); 2].map(|()| stream.alloc_zeros::<f32>(4).unwrap());
    let [mut scales, mut pair] = [(); 2].map(|()| stream.alloc_zeros::<f32>(2).unwrap());

    k.rms_norm(view(&x, 2), view(&gain, 1), 0.0, view_mut(&mut y, 2), view_mut(&mut scales, 2))?;
    expect(&y, &[1., 3., 1., -3.]);
    for (residual, dx) in
        [(None, [0.25, -0.25, 0.375, 0.375]), (Some(view(&dy, 2)), [1.25, -0.25, 0.375, 1.375])]
    {
        let forward = NormInputs { x: view(&x, 2), gain: view(&gain, 1), scales: view(&scales, 2) };
        k.rms_norm_gradients(forward, view(&dy, 2), residual, view_mut(&mut y, 2), view_mut(&mut pair, 1))?;
        expect(&y, &dx);
        expect(&pair, &[1., -1.]);
    }

    // One token at position 1, with two heads of width 2, which turn by one radian.
    let one = stream.clone_htod(&[1u32])?;
    k.rope_table(
        view(&one, 1),
        &RopeFrequencies::new(2, 1e4, RopeScaling::Default)?,
        view_mut(&mut pair, 1),
    )?;
    let table = view(&pair, 1);
    let (sin, cos) = 1f64.sin_cos();
    let mut qk = dy.clone();
    k.rope(table, view_mut(&mut qk, 1))?;
    expect(&qk, &[cos, sin, -sin, cos]);
    k.rope_gradient(table, view_mut(&mut qk, 1))?;
    expect(&qk, &[1., 0., 0., 1.]);
    let norm =
        QkNorm { query_gain: view(&gain, 1), key_gain: view(&other_gain, 1), query_heads: 1, epsilon: 0.0 };
    k.qk_norm_rope(norm, table, view(&x, 1), view_mut(&mut y, 1))?;
    expect(&y, &[cos - 3. * sin, 3. * cos + sin, 2. * cos + sin, 2. * sin - cos]);
    k.rope(table, view_mut(&mut qk, 1))?;
    k.qk_norm_rope_gradient(norm, table, view(&x, 1), view_mut(&mut qk, 1), view_mut(&mut terms, 1))?;
    expect(&qk, &[0.25, -0.25, 0.125, 0.125]);
    expect(&terms, &[1., 0., 0., -1.]);

    let tokens = stream.clone_htod(&[1u32, 1])?;
    let workspace = &mut KernelWorkspace::default();
    k.embedding(view(&x, 2), view(&tokens, 2), view_mut(&mut y, 2))?;
    expect(&y, &[4., -4., 4., -4.]);
    k.embedding_gradient(view(&x, 2), view(&tokens, 2), Output::accumulate(view_mut(&mut y, 2)), workspace)?;
    expect(&y, &[4., -4., 10., -6.]);
    k.embedding_gradient(view(&x, 2), view(&tokens, 2), view_mut(&mut y, 2), workspace)?;
    expect(&y, &[0., 0., 6., -2.]);
    Ok(k.synchronize()?)
}

/// With a constant gradient, the corrected moments cancel, and each step moves a weight by the learning rate.
#[test]
#[ignore = "needs a GPU"]
fn adamw_follows_its_steps() -> TestResult {
    let _turn = crate::rig::gpu_turn();
    let stream = CudaContext::new(0)?.new_stream()?;
    let k = Kernels::new(&stream)?;
    let mut w = stream.clone_htod(&[4f32, 8.])?;
    let gradient = stream.clone_htod(&[2f32, -6.])?;
    let [mut first, mut second] = [(); 2].map(|()| stream.alloc_zeros::<f32>(2).unwrap());
    let mut rounded = stream.alloc_zeros::<bf16>(2)?;
    let mut step = AdamWStep::new([0.5, 0.75], 0.0)?;
    for (number, learning_rate, expected) in [(1, 1.0, [1., 5.]), (2, 0.5, [0.25, 4.25])] {
        k.set_adamw_step(&mut step, number, learning_rate, 0.5)?;
        let moments = [view_mut(&mut first, 1), view_mut(&mut second, 1)];
        k.adamw(
            &step,
            view_mut(&mut w, 1),
            view(&gradient, 1),
            moments,
            0.5,
            Some(view_mut(&mut rounded, 1)),
        )?;
        expect(&w, &expected);
    }
    expect(&first, &[0.75, -2.25]);
    assert_eq!(stream.clone_dtoh(&rounded)?, [0.25, 4.25].map(bf16::from_f32));
    Ok(())
}

/// The vocabulary is so large that these tokens take two chunks. Each chunk has tokens with the weights 0, 1 and 3.
#[test]
#[ignore = "needs a GPU"]
fn the_chunked_head_weighs_each_tokens_loss() -> TestResult {
    const TOKENS: usize = 131;
    const VOCABULARY: usize = 600_001;
    let _turn = crate::rig::gpu_turn();
    let stream = CudaContext::new(0)?.new_stream()?;
    let k = Kernels::new(&stream)?;
    // The width is 1, and the weight is 1 for token 0 and otherwise 0. So all logits but the first are 0.
    let xs: Vec<f32> = (0..TOKENS).map(|token| 11.0 + (token % 5) as f32).collect();
    let weights: Vec<f32> = (0..TOKENS).map(|token| [0.0, 1.0, 3.0][token % 3]).collect();
    let targets: Vec<u32> = (0..TOKENS).map(|token| [0, 1, 0, IGNORED_LABEL][token % 4]).collect();
    let mut exact_losses = vec![0.0; TOKENS];
    let mut exact_dx = vec![0.0; TOKENS];
    let mut exact_dw = [0.0; 3];
    for token in (0..TOKENS).filter(|&token| targets[token] != IGNORED_LABEL) {
        let x = f64::from(xs[token]);
        let sum = x.exp() + (VOCABULARY - 1) as f64;
        let mut d_logits = [x.exp() / sum, 1.0 / sum, 1.0 / sum];
        exact_losses[token] = -d_logits[targets[token] as usize].ln();
        d_logits[targets[token] as usize] -= 1.0;
        exact_dx[token] = f64::from(weights[token]) * d_logits[0];
        exact_dw
            .iter_mut()
            .zip(d_logits)
            .for_each(|(dw, d_logit)| *dw += f64::from(weights[token]) * d_logit * x);
    }

    let x = stream.clone_htod(&xs)?;
    let w = stream.clone_htod(&(0..VOCABULARY).map(|row| f32::from(row == 0)).collect::<Vec<_>>())?;
    let scale = stream.clone_htod(&weights)?;
    let labels = stream.clone_htod(&targets)?;
    let [mut losses, mut losses_alone, mut dx, mut dw] = [TOKENS, TOKENS, TOKENS, VOCABULARY]
        .map(|length| stream.clone_htod(&vec![f32::NAN; length]).unwrap());
    for (losses, with_gradients) in [(&mut losses, true), (&mut losses_alone, false)] {
        let gradients = with_gradients.then_some(CrossEntropyGradients {
            scale: view(&scale, TOKENS),
            dx: view_mut(&mut dx, TOKENS),
            dw: view_mut(&mut dw, VOCABULARY).into(),
        });
        let losses = view_mut(losses, TOKENS);
        let workspace = &mut KernelWorkspace::default();
        k.linear_cross_entropy(
            view(&x, TOKENS),
            view(&w, VOCABULARY),
            view(&labels, TOKENS),
            losses,
            gradients,
            workspace,
        )?;
    }
    for (name, buffer, exact) in [
        ("losses", &losses, &exact_losses[..]),
        ("losses alone", &losses_alone, &exact_losses),
        ("dx", &dx, &exact_dx),
        ("dw", &dw, &exact_dw),
    ] {
        let actual: Vec<f64> = stream.clone_dtoh(buffer)?.into_iter().map(f64::from).collect();
        assert_close(name, &actual[..exact.len()], exact, 1e-4, 3e-5);
    }
    Ok(())
}

/// The queries are 0, so a token's output is the mean of the values that it sees.
#[test]
#[ignore = "needs a GPU"]
fn attention_keeps_to_its_documents() -> TestResult {
    let _turn = crate::rig::gpu_turn();
    let stream = CudaContext::new(0)?.new_stream()?;
    let k = Kernels::new(&stream)?;
    let qkv = stream.clone_htod(&[0f32, 1., 2., 0., 3., 4., 0., 5., 8.])?;
    let qkv = [0, 1, 2].map(|col| view(&qkv, 3).slice(0..3, col..col + 1).unwrap());
    let dy = stream.clone_htod(&[1f32, 2., 3.])?;
    let [mut y, mut log_sums, mut d_qkv] = [3, 3, 9].map(|length| stream.alloc_zeros::<f32>(length).unwrap());
    let mut documents = PackedDocuments::default();

    k.documents_from_bounds(view(&stream.clone_htod(&[0u32, 2])?, 2), 3, &mut documents)?;
    k.attention(AttentionInputs::new(qkv, 1, &documents), view_mut(&mut y, 3), view_mut(&mut log_sums, 1))?;
    expect(&y, &[2., 3., 0.]);

    k.documents_from_positions(view(&stream.clone_htod(&[0u32, 1, 0])?, 3), &mut documents)?;
    let inputs = AttentionInputs::new(qkv, 1, &documents).with_scale(0.5);
    k.attention(inputs, view_mut(&mut y, 3), view_mut(&mut log_sums, 1))?;
    expect(&y, &[2., 3., 8.]);
    expect(&log_sums, &[0., 1., 0.]);
    let workspace = &mut KernelWorkspace::default();
    k.attention_gradients(
        inputs,
        view(&y, 3),
        view(&log_sums, 1),
        view(&dy, 3),
        view_mut(&mut d_qkv, 3),
        workspace,
    )?;
    expect(&d_qkv, &[0., 0., 2., 1., 0., 1., 0., 0., 3.]);
    Ok(k.synchronize()?)
}

#[test]
#[ignore = "needs a GPU"]
fn wrong_operands_are_errors_and_write_nothing() -> TestResult {
    let _turn = crate::rig::gpu_turn();
    let stream = CudaContext::new(0)?.default_stream();
    let k = Kernels::new(&stream)?;
    let ones = stream.clone_htod(&[1f32; 4])?;
    let x = view(&ones, 2);
    let ids = stream.clone_htod(&[0u32, 1])?;
    let [mut y, mut z, mut third] = [(); 3].map(|()| stream.alloc_zeros::<f32>(4).unwrap());
    let workspace = &mut KernelWorkspace::default();
    let mut step = AdamWStep::new([0.9, 0.999], 1e-8)?;
    let mut short = PackedDocuments::default();
    k.documents_from_positions(Matrix::new(&ids, 1, 1)?, &mut short)?;
    let unfilled = PackedDocuments::default();
    let [short, unfilled] = [&short, &unfilled].map(|documents| AttentionInputs::new([x; 3], 2, documents));
    let wrong_dw = CrossEntropyGradients {
        scale: x.slice(0..1, 0..1)?,
        dx: view_mut(&mut z, 2),
        dw: view_mut(&mut third, 1).into(),
    };
    let errors = [
        (
            k.linear_cross_entropy(
                x,
                x,
                view(&ids, 2),
                MatrixMut::new(&mut y, 2, 1)?,
                Some(wrong_dw),
                workspace,
            ),
            "is 1 x 4, but must be 2 x 2",
        ),
        (
            k.linear_cross_entropy(x, x, view(&ids, 1), MatrixMut::new(&mut y, 2, 1)?, None, workspace),
            "column of labels",
        ),
        (
            k.embedding_gradient(x, view(&ids, 2), Output::residual(view_mut(&mut y, 2), x), workspace),
            "`Output::store` or",
        ),
        (k.attention(unfilled, view_mut(&mut y, 2), MatrixMut::new(&mut z, 1, 2)?), "have not been filled"),
        (k.attention(short, view_mut(&mut y, 2), MatrixMut::new(&mut z, 1, 2)?), "there are 2 queries"),
        (k.rope(x, MatrixMut::new(&mut y, 2, 1)?), "not whole heads of width 2"),
        (
            k.adamw(&step, view_mut(&mut y, 2), x, [view_mut(&mut z, 2), view_mut(&mut third, 2)], 0.0, None),
            "`set_adamw_step` before",
        ),
        (k.set_adamw_step(&mut step, 0, 1.0, 1.0), "numbered from 1"),
        (AdamWStep::new([0.9, 1.0], 1e-8).map(drop), "below 1"),
    ];
    for (result, cause) in errors {
        let error = result.unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(cause), "{error}");
    }
    [y, z, third].iter().for_each(|buffer| expect(buffer, &[0.; 4]));
    Ok(())
}
