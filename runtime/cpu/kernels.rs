//! The CPU's twin of each kernel. They round where the GPU rounds; long sums are taken in f64.

use super::{Memory, rows};
use crate::Result;
use crate::program::{Epilogue, Kernel, Mat, Over};
use crate::values::round;
use gpu_kernels::operands::Independent;
use gpu_kernels::optimizer::{AdamW, descend};
use gpu_kernels::random::normal;

/// Checks a kernel's operands and runs it.
pub fn run_kernel(memory: &mut Memory, kernel: &Kernel<Mat>) -> Result<()> {
    kernel.validate()?;
    match kernel {
        Kernel::Gemm(gemm) => super::gemm::run(memory, gemm),
        Kernel::Pointwise { input, epilogue } => drain(memory, epilogue, memory.read(input)),
        Kernel::Sum { input, over, out, accumulate } => {
            let mut sums = vec![0.0; (out.rows * out.cols) as usize];
            for (index, value) in (0..).zip(memory.read(input)) {
                let place = match over {
                    Over::All => 0,
                    Over::EachRow => index / input.cols,
                    Over::EachColumn => index % input.cols,
                };
                sums[place as usize] += f64::from(value);
            }
            deliver(memory, out, *accumulate, &sums);
        }
        Kernel::SumRanks { input, out } => {
            let values = memory.read(input);
            memory.write(out, &sum_in_order(values.chunks((out.rows * out.cols).max(1) as usize)));
        }
        Kernel::SquaredError { input, target, scale, loss, accumulate, gradient } => {
            let mut errors = memory.read(input);
            if let Some(target) = target {
                errors.iter_mut().zip(memory.read(target)).for_each(|(error, target)| *error -= target);
            }
            let sum: f64 = errors.iter().map(|&error| f64::from(error).powi(2)).sum();
            deliver(memory, loss, *accumulate, &[sum * f64::from(*scale)]);
            if let Some(gradient) = gradient {
                errors.iter_mut().for_each(|error| *error *= 2.0 * scale);
                memory.write(gradient, &errors);
            }
        }
        Kernel::Pack { input, index, limit, out } => {
            let limit = limit.map_or(u64::MAX, |limit| memory.counter(&limit));
            for (row, source) in (0..limit).zip(memory.indices(index)) {
                match (source < input.rows).then(|| memory.row(input, source).to_vec()) {
                    Some(bytes) => memory.row_mut(out, row).copy_from_slice(&bytes),
                    None => memory.row_mut(out, row).fill(0),
                }
            }
        }
        Kernel::Unpack { input, index, weights, addend, out } => {
            unpack(memory, input, index, [*weights, *addend], out)
        }
        Kernel::Sgd { master, gradient, rounded, rate, scale } => {
            let step = -memory.read(rate)[0] * scale;
            let mut weights = memory.read(master);
            weights
                .iter_mut()
                .zip(memory.read(gradient))
                .for_each(|(w, gradient)| *w = descend(*w, gradient, step));
            [Some(master), rounded.as_ref()]
                .into_iter()
                .flatten()
                .for_each(|mat| memory.write(mat, &weights));
        }
        Kernel::Normal { out, step, draw } => {
            let number = draw.at(memory.counter(step));
            memory.write(
                out,
                &(0..out.rows * out.cols)
                    .map(|index| normal(draw.seed, number, draw.first + index))
                    .collect::<Vec<_>>(),
            );
        }
        Kernel::Norm(kernel) => rows::norm(memory, kernel),
        Kernel::NormInputGradient(kernel) => rows::norm_input_gradient(memory, kernel),
        Kernel::NormWeightGradient(kernel) => rows::norm_weight_gradient(memory, kernel),
        Kernel::Route(kernel) => each(memory, kernel),
        Kernel::RouteBackward(kernel) => each(memory, kernel),
        Kernel::Sort(kernel) => rows::sort(memory, kernel),
        Kernel::Regroup(kernel) => each(memory, kernel),
        Kernel::Spread(kernel) => rows::spread(memory, kernel),
        Kernel::Decide(kernel) => each(memory, kernel),
        Kernel::Shares(kernel) => each(memory, kernel),
        Kernel::AdamW { operands, rounded, squares } => adamw(memory, operands, rounded.as_ref(), *squares),
    }
    Ok(())
}

fn each(memory: &mut Memory, kernel: &impl Independent) {
    (0..kernel.threads()).for_each(|thread| kernel.work(memory, thread));
}

fn adamw(memory: &mut Memory, kernel: &AdamW, rounded: Option<&Mat>, squares: Option<Mat>) {
    let Some(rule) = kernel.rule(memory) else { return };
    let state = [kernel.master, kernel.first, kernel.second];
    let [mut weights, mut firsts, mut seconds] = state.map(|mat| memory.read(&mat));
    let gradients = memory.read(&kernel.gradient);
    if let Some(squares) = squares {
        let mut sums = vec![0.0; squares.cols as usize];
        for (sum, run) in sums.iter_mut().zip(gradients.chunks(256)) {
            *sum = run.iter().map(|&gradient| f64::from(gradient).powi(2)).sum::<f64>() as f32;
        }
        memory.write(&squares, &sums);
    }
    for (i, gradient) in gradients.into_iter().enumerate() {
        [weights[i], firsts[i], seconds[i]] = rule([weights[i], firsts[i], seconds[i], gradient]);
    }
    state
        .iter()
        .chain(rounded)
        .zip([&weights, &firsts, &seconds, &weights])
        .for_each(|(mat, new)| memory.write(mat, new));
}

/// Passes values through an epilogue's function and stores the results.
pub(super) fn drain(memory: &mut Memory, epilogue: &Epilogue<Mat>, mut values: Vec<f32>) {
    let read = |mat: Option<Mat>| mat.map(|mat| memory.read(&mat));
    let bias = read(epilogue.bias);
    let inputs = epilogue.inputs.map(read);
    let mut seconds = Vec::new();
    for (index, value) in values.iter_mut().enumerate() {
        *value = round(epilogue.out.dtype, *value);
        if let Some(bias) = &bias {
            *value = round(epilogue.out.dtype, *value + bias[index % bias.len()]);
        }
        let input = |which: usize| [inputs[which].as_ref().map_or(0.0, |input| input[index])];
        let ([first], [second]) = epilogue.function.apply([*value], input(0), input(1));
        *value = first;
        if epilogue.second.is_some() {
            seconds.push(second);
        }
    }
    memory.write(&epilogue.out, &values);
    if let Some(second) = &epilogue.second {
        memory.write(second, &seconds);
    }
}

/// The sum of equal lists in f32, first to last, as the GPU takes it.
pub(super) fn sum_in_order(lists: impl Iterator<Item = impl AsRef<[f32]>>) -> Vec<f32> {
    lists.fold(Vec::new(), |mut sums, list| {
        sums.resize(list.as_ref().len(), 0.0);
        sums.iter_mut().zip(list.as_ref()).for_each(|(sum, value)| *sum += value);
        sums
    })
}

pub(super) fn deliver(memory: &mut Memory, out: &Mat, accumulate: bool, sums: &[f64]) {
    let results =
        sums.iter().zip(memory.read(out)).map(|(&sum, old)| sum as f32 + if accumulate { old } else { 0.0 });
    memory.write(out, &results.collect::<Vec<_>>());
}

fn unpack(memory: &mut Memory, input: &Mat, index: &Mat, [weights, addend]: [Option<Mat>; 2], out: &Mat) {
    let sources = memory.indices(index);
    let weights = weights.map(|weights| memory.read(&weights));
    for row in 0..out.rows {
        let mut sums = vec![0.0; out.cols as usize];
        for choice in (row * index.cols..(row + 1) * index.cols).map(|choice| choice as usize) {
            if sources[choice] < input.rows {
                let weight = weights.as_ref().map_or(1.0, |weights| weights[choice]);
                let values = memory.read(&input.slice_rows(sources[choice], 1));
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum = weight.mul_add(value, *sum));
            }
        }
        let added = addend.map_or(Vec::new(), |addend| memory.read(&addend.slice_rows(row, 1)));
        sums.iter_mut().zip(added).for_each(|(sum, value)| *sum = round(out.dtype, *sum) + value);
        memory.write(&out.slice_rows(row, 1), &sums);
    }
}
