//! AdamW.

use super::norm::expect_epsilon;
use super::{Kernels, Matrix, MatrixMut};
use crate::Result;
use crate::error::{error, require};
use crate::program::kernels::AdamW;
use cudarc::driver::CudaSlice;
use gpu_kernels::control::update_param;
use half::bf16;

/// The hyperparameters and the step's state that all weights share in one step of AdamW.
///
/// The numbers that change from step to step lie on the device. So a graph that holds calls of [`Kernels::adamw`] serves
/// every step, with a call of [`Kernels::set_adamw_step`] before each replay.
#[derive(Debug)]
pub struct AdamWStep {
    betas: [f32; 2],
    epsilon: f32,
    update_params: Option<CudaSlice<f32>>,
}

impl AdamWStep {
    /// Takes AdamW's betas and epsilon. PyTorch's defaults are `[0.9, 0.999]` and `1e-8`.
    pub fn new(betas: [f32; 2], epsilon: f32) -> Result<Self> {
        require!(
            betas.iter().all(|beta| (0.0..1.0).contains(beta)),
            "the betas are {betas:?}, and must be from 0 to below 1"
        );
        expect_epsilon(epsilon)?;
        Ok(Self { betas, epsilon, update_params: None })
    }
}

impl Kernels {
    /// Sets the step's number, which starts at 1, and its learning rate. Every gradient is multiplied by
    /// `gradient_scale`, which is how to clip them.
    pub fn set_adamw_step(
        &self,
        step: &mut AdamWStep,
        number: u64,
        learning_rate: f32,
        gradient_scale: f32,
    ) -> Result<()> {
        require!(number > 0, "AdamW's steps are numbered from 1");
        require!(
            learning_rate.is_finite() && gradient_scale.is_finite(),
            "the learning rate is {learning_rate} and the gradient's scale {gradient_scale}, but both must be finite"
        );
        let [first, second] = step.betas.map(|beta| 1.0 - f64::from(beta).powf(number as f64));
        let mut values = [0.0; update_param::COUNT as usize];
        values[update_param::UPDATE as usize] = 1.0;
        values[update_param::LEARNING_RATE as usize] = learning_rate;
        values[update_param::CLIP as usize] = gradient_scale;
        values[update_param::FIRST_CORRECTION as usize] = first.recip() as f32;
        values[update_param::SECOND_CORRECTION as usize] = second.sqrt().recip() as f32;
        // The driver has copied pageable memory, such as this array, by the time that its call returns.
        match &mut step.update_params {
            Some(on_device) => self.stream.memcpy_htod(&values, on_device),
            None => self.stream.clone_htod(&values).map(|on_device| step.update_params = Some(on_device)),
        }
        .map_err(|cause| error!(Failed, "AdamW's step could not be copied to the GPU: {cause}"))
    }

    /// One update of `w` and of its first and second moments, as `torch.optim.AdamW` makes it, with a `bf16` copy of
    /// the new weights in `rounded`. The moments start as zeros.
    pub fn adamw<'a>(
        &'a self,
        step: &'a AdamWStep,
        w: MatrixMut<'a, f32>,
        gradient: Matrix<'a, f32>,
        [first_moment, second_moment]: [MatrixMut<'a, f32>; 2],
        weight_decay: f32,
        rounded: Option<MatrixMut<'a, bf16>>,
    ) -> Result<()> {
        require!(weight_decay.is_finite(), "the weight decay is {weight_decay}, and must be finite");
        let update_params = step
            .update_params
            .as_ref()
            .ok_or_else(|| error!(Input, "call `set_adamw_step` before `adamw`"))?;
        self.run(|uses| {
            let kernel = AdamW {
                gradient: gradient.bind(uses)?,
                update_params: Matrix::new(update_params, 1, update_params.len())?.bind(uses)?,
                master: w.bind(uses)?,
                first_moment: first_moment.bind(uses)?,
                second_moment: second_moment.bind(uses)?,
                rounded: rounded.map(|m| m.bind(uses)).transpose()?,
                squares: None,
                betas: step.betas,
                epsilon: step.epsilon,
                weight_decay,
            };
            Ok(kernel.into())
        })
    }
}
