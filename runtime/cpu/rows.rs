//! The CPU's twins of the norm's kernels, and of those that sort and spread experts' rows.

use super::Memory;
use super::kernels::deliver;
use gpu_kernels::norm::{Norm, NormInputGradient, NormWeightGradient};
use gpu_kernels::operands::Cells;
use gpu_kernels::routing::{NONE, sort::Sort, spread::Spread};

fn mean(terms: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = terms.len() as f64;
    (terms.map(f64::from).sum::<f64>() / count) as f32
}

pub fn norm(memory: &mut Memory, kernel: &Norm) {
    let gain = memory.read(&kernel.gain);
    for row in 0..kernel.input.rows {
        let x = memory.read(&kernel.input.slice_rows(row, 1));
        let scale = (mean(x.iter().map(|x| x * x)) + kernel.epsilon).sqrt().recip();
        let y: Vec<f32> = x.iter().zip(&gain).map(|(x, gain)| x * scale * gain).collect();
        memory.write(&kernel.out.slice_rows(row, 1), &y);
        memory.set_number(&kernel.scales, row, 0, scale);
    }
}

pub fn norm_input_gradient(memory: &mut Memory, kernel: &NormInputGradient) {
    let gain = memory.read(&kernel.gain);
    for (row, scale) in (0..).zip(memory.read(&kernel.scales)) {
        let [x, dy, residual] =
            [kernel.input, kernel.gradient, kernel.residual].map(|mat| memory.read(&mat.slice_rows(row, 1)));
        let along_x = mean((0..x.len()).map(|i| dy[i] * gain[i] * x[i])) * scale * scale;
        let dx = (0..x.len()).map(|i| scale.mul_add(dy[i] * gain[i] - x[i] * along_x, residual[i]));
        memory.write(&kernel.out.slice_rows(row, 1), &dx.collect::<Vec<_>>());
    }
}

pub fn norm_weight_gradient(memory: &mut Memory, kernel: &NormWeightGradient) {
    let mut sums = vec![0.0; kernel.input.cols as usize];
    for (row, scale) in (0..).zip(memory.read(&kernel.scales)) {
        let [x, dy] = [kernel.input, kernel.gradient].map(|mat| memory.read(&mat.slice_rows(row, 1)));
        sums.iter_mut().enumerate().for_each(|(i, sum)| *sum += f64::from(x[i] * scale) * f64::from(dy[i]));
    }
    deliver(memory, &kernel.out, kernel.accumulate != 0, &sums);
}

pub fn sort(memory: &mut Memory, kernel: &Sort) {
    let choices = memory.indices(&kernel.choices);
    let k = kernel.choices.cols;
    for list in [kernel.choice_of_row, kernel.token_of_row] {
        (0..list.rows).for_each(|row| memory.set_word(&list, row, 0, NONE));
    }
    let mut start = 0;
    let mut counts = Vec::new();
    for expert in 0..kernel.counts.cols {
        let own: Vec<u64> =
            (0..).zip(&choices).filter(|(_, chosen)| **chosen == expert).map(|(at, _)| at).collect();
        for (row, choice) in (start..).zip(&own) {
            memory.set_word(&kernel.row_of_choice.flattened(), 0, *choice, row as u32);
            memory.set_word(&kernel.choice_of_row, row, 0, *choice as u32);
            memory.set_word(&kernel.token_of_row, row, 0, (choice / k) as u32);
        }
        memory.set_word(&kernel.counts, 0, expert, own.len() as u32);
        counts.push(own.len() as f64);
        start += (own.len() as u64).next_multiple_of(kernel.alignment.into());
    }
    deliver(memory, &kernel.totals, kernel.accumulate != 0, &counts);
}

pub fn spread(memory: &mut Memory, kernel: &Spread) {
    let weights = memory.read(&kernel.weights);
    for (row, choice) in (0..).zip(memory.indices(&kernel.choice_of_row)) {
        let Some(weight) = weights.get(choice as usize) else {
            memory.row_mut(&kernel.out, row).fill(0);
            continue;
        };
        let dy = memory.read(&kernel.gradient.slice_rows(choice / kernel.weights.cols, 1));
        let y = memory.read(&kernel.rows.slice_rows(row, 1));
        let dot: f64 = dy.iter().zip(y).map(|(&dy, y)| f64::from(dy) * f64::from(y)).sum();
        memory.set_number(&kernel.weight_gradient.flattened(), 0, choice, dot as f32);
        memory.write(&kernel.out.slice_rows(row, 1), &dy.iter().map(|dy| weight * dy).collect::<Vec<_>>());
    }
}
