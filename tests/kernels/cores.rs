//! The kernels' CPU implementations divide their work among cores, and give the same bits with any number of them.

use crate::rig::{FLOATS, Rig};
use warpweave::program::kernels::{SquaredError, Sum};
use warpweave::program::{DType, Epilogue, Function, Gemm, Layout, Over};

fn results(cores: usize) -> Vec<Vec<f64>> {
    let run = || {
        let rig = &mut Rig::cpu();
        let mut outputs = Vec::new();
        let [m, n, k] = [301, 1030, 270];
        for dtype in FLOATS {
            for (layout, a, b) in [
                (Layout::Forward, [m, k], [n, k]),
                (Layout::InputGradient, [m, k], [k, n]),
                (Layout::WeightGradient, [k, m], [k, n]),
            ] {
                let [a, b] = [a, b].map(|shape| rig.reals(dtype, shape, 1.0));
                let plain = Epilogue::store(rig.blank(DType::F32, [m, n]));
                for epilogue in [plain, rig.full_epilogue(Function::SwiGlu, dtype, [m, n])] {
                    rig.run(Gemm::new(layout, a, b, epilogue.clone()).into());
                    outputs.push(rig.read(epilogue.out));
                }
                rig.clear();
            }
        }
        let input = rig.reals(DType::F32, [m, n], 1.0);
        for (over, count) in [(Over::All, 1), (Over::EachRow, m), (Over::EachColumn, n)] {
            let out = rig.list(DType::F32, count);
            rig.run(Sum { input, out, over, accumulate: false }.into());
            outputs.push(rig.read(out));
        }
        let loss = rig.list(DType::F32, 1);
        rig.run(
            SquaredError { input, target: None, loss, gradient: None, scale: 1.0, accumulate: false }.into(),
        );
        outputs.push(rig.read(loss));
        outputs
    };
    rayon::ThreadPoolBuilder::new().num_threads(cores).build().unwrap().install(run)
}

#[test]
fn results_do_not_depend_on_the_number_of_cores() {
    let alone = results(1);
    for cores in [3, 16] {
        assert!(results(cores) == alone, "{cores} cores differ from one");
    }
}
