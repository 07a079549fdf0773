//! The layers that architectures are built from. Each file has a family of them, with forward and backward side by
//! side.

pub mod activation;
pub mod collectives;
pub mod dispatch;
pub mod experts;
pub mod linear;
pub mod loss;
pub mod mlp;
pub mod residual;
pub mod sequential;
