//! A sequence-parallel MLP on two ranks, in two fused operations: `cargo run --release --example fused`.

use warpweave::{Matrix, MatrixMut, Output, Pass, Ranks, bf16};

fn main() -> warpweave::Result<()> {
    // Each rank has some of the tokens, and a shard of the MLP that is `hidden` units wide.
    let tokens = [300, 212];
    let width = 1024;
    let hidden = 2048;
    let all_tokens: usize = tokens.iter().sum();

    Ranks::new(2).run(|rank| {
        let own_tokens = tokens[rank.rank()];
        let fused = rank.fused(300, width)?;
        let filled =
            |length: usize, value: f32| rank.stream().clone_htod(&vec![bf16::from_f32(value); length]);
        let x = filled(own_tokens * width, 1.0)?;
        let w1 = filled(hidden * width, 1.0 / 1024.0)?;
        let w2 = filled(width * hidden, 1.0 / 4096.0)?;
        let mut gathered = filled(all_tokens * width, 0.0)?;
        let mut h = filled(all_tokens * hidden, 0.0)?;
        let mut y = filled(own_tokens * width, 0.0)?;

        let up = (
            Matrix::new(&w1, hidden, width)?,
            Output::gelu(MatrixMut::new(&mut h, all_tokens, hidden)?, None),
        );
        let x = Matrix::new(&x, own_tokens, width)?;
        let gathered = MatrixMut::new(&mut gathered, all_tokens, width)?;
        fused.all_gather_linear(Pass::Forward, &tokens, x, gathered, [up])?;

        let h = Matrix::new(&h, all_tokens, hidden)?;
        let down = Matrix::new(&w2, width, hidden)?;
        fused.linear_reduce_scatter(
            Pass::Forward,
            &tokens,
            h,
            down,
            MatrixMut::new(&mut y, own_tokens, width)?,
        )?;

        rank.synchronize()?;
        println!("{rank:?}: y = gelu(1) = {}", rank.stream().clone_dtoh(&y)?[0]);
        Ok(())
    })?;
    Ok(())
}
