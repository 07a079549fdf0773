//! Rounding to bf16, and passing the values through the epilogue's function.
//!
//! The first area holds a slab. The second holds what the function reads for the next piece, which `cp.async` brings
//! while the main loop goes on. Loads into registers could not do that: ptxas waits for them before the next step.

use super::{EpilogueStage, WarpRows, area};
use crate::element::{Bf16, Scalar};
use crate::gemm::wgmma::{BOX, EpilogueInputs, EpilogueWork, Link};
use crate::matrix::Mat;
use crate::pointwise::{EpilogueArgs, Function};
use crate::ptx::*;
use core::array::from_fn;

/// A thread's part of a slab of bf16: four blocks of 16 x 16.
pub type Slab = [Raw; 4];

/// One slab of the sums, rounded.
#[inline(always)]
pub fn narrow_slab(sums: &Accumulators, slab: usize) -> Slab {
    from_fn(|block| Bf16::narrow::<8>(from_fn(|i| sums[32 * slab + 8 * block + i])))
}

/// The address of 16 bytes of a staged slab, swizzled so that neither side has bank conflicts.
#[inline(always)]
pub fn staged_at(warp: u32, nth_area: u32, row: u32, chunk: u32) -> u32 {
    area(warp, nth_area) + row * 128 + (chunk ^ (row % 8)) * 16
}

/// Puts a slab in one of the warp's areas.
#[inline(always)]
pub unsafe fn stage(warp: u32, nth_area: u32, slab: &Slab) {
    for block in 0..4 {
        stmatrix(staged_at(warp, nth_area, lane() % 16, 2 * block + lane() / 16), slab[block as usize]);
    }
    sync_warp();
}

/// For tiles `N` columns wide.
pub struct Bf16Stage<const N: u32, L: Link> {
    link: L,
    warp: u32,
    warp_rows: WarpRows,
    /// The next piece: two to a slab.
    piece: u32,
    /// The slabs that are not staged yet.
    held: [Slab; 3],
}

impl<const N: u32, L: Link> Bf16Stage<N, L> {
    const SLABS: u32 = N / BOX;
    const PIECES: u32 = 2 * Self::SLABS;
    /// A link's idle warps take the registers of a third held slab. Its kernel stages two slabs at a time instead, and
    /// so loads the function's inputs only when it needs them.
    const STAGES_PAIRS: bool = L::USES_IDLE_WARPS;
    const FIRST_HELD: u32 = if Self::STAGES_PAIRS { 2 } else { 1 };

    #[inline(always)]
    pub fn new(link: L, warp: u32) -> Self {
        Self { link, warp, warp_rows: WarpRows::default(), piece: Self::PIECES, held: [[[0; 4]; 4]; 3] }
    }

    #[inline(always)]
    unsafe fn inputs(&self) -> EpilogueInputs {
        if L::SENDS_RESULTS { EpilogueInputs::None } else { self.link.core().reload().read().inputs }
    }

    #[inline(always)]
    unsafe fn has_gate(&self) -> bool {
        Self::SLABS.is_multiple_of(2) && self.inputs() == EpilogueInputs::Gate
    }

    /// Stages the held slabs that the next piece is the first to need.
    #[inline(always)]
    unsafe fn stage_held(&self) {
        let in_pairs = Self::STAGES_PAIRS || self.has_gate();
        for slab in Self::FIRST_HELD..Self::SLABS {
            let (first_piece, nth_area) = if in_pairs { (slab / 2 * 4, slab % 2) } else { (2 * slab, 0) };
            if self.piece == first_piece {
                stage(self.warp, nth_area, &self.held[(slab - Self::FIRST_HELD) as usize]);
            }
        }
    }

    /// The row of the first of the thread's two vectors of the next piece. The second is four rows down.
    #[inline(always)]
    fn first_row(&self) -> u32 {
        self.piece % 2 * 8 + lane() / 8
    }

    /// Where the second area has an input of the thread's `nth` vector. No other thread touches it.
    #[inline(always)]
    fn input_at(&self, nth: usize, input: usize) -> u32 {
        area(self.warp, 1) + 512 * (2 * nth + input) as u32 + 16 * lane()
    }

    /// Brings what a slab's function will read into L2, with half the warp for each input. Asked for much earlier than
    /// a slab ahead, the lines are evicted again before their use.
    #[inline(always)]
    unsafe fn prefetch_inputs(&self, warp_rows: WarpRows, slab: u32) {
        let (output, col) = warp_rows.slab(self.link.core().reload(), slab);
        let input = if lane() < 16 { output.inputs[0] } else { output.inputs[1] };
        let exists = lane() % 16 < warp_rows.rows && col < input.cols as u32;
        prefetch_if(exists, Bf16::at(&input, (warp_rows.row + lane() % 16).into(), col.into()));
    }

    /// Starts bringing the next piece's inputs.
    #[inline(always)]
    unsafe fn fetch_inputs(&self) {
        if self.inputs() != EpilogueInputs::Loaded || self.is_empty() {
            return;
        }
        let slab = self.piece / 2;
        if !Self::STAGES_PAIRS {
            let (output, first_col) = self.warp_rows.slab(self.link.core().reload(), slab);
            let place = Place::new(&self.warp_rows, self.first_row(), first_col, &output.out);
            for (nth, input) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                let wanted = place.exists[nth] && input < output.function.inputs();
                cp_async_if(wanted, self.input_at(nth, input), place.address(nth, &output.inputs[input]));
            }
            cp_async_commit();
        }
        if self.piece.is_multiple_of(2) && slab + 1 < Self::SLABS {
            self.prefetch_inputs(self.warp_rows, slab + 1);
        }
    }

    /// A piece is half of a slab.
    #[inline(always)]
    unsafe fn store_eight_rows(&self) {
        let slab = self.piece / 2;
        let row = self.first_row();
        let nth_area = if Self::STAGES_PAIRS { slab % 2 } else { 0 };
        let staged =
            |nth: usize| load_shared(staged_at(self.warp, nth_area, row + 4 * nth as u32, lane() % 8));
        let (output, first_col) = self.warp_rows.slab(self.link.core().reload(), slab);
        let place = Place::new(&self.warp_rows, row, first_col, &output.out);
        let plain =
            output.function == Function::Store && !output.bias.is_present() && !output.second.is_present();
        if L::SENDS_RESULTS || plain {
            let values = [staged(0), staged(1)];
            return (0..2).for_each(|nth| place.store(nth, &output.out, values[nth]));
        }
        cp_async_wait::<0>();
        // One vector at a time, since there are no registers for the arithmetic of both.
        for nth in 0..2 {
            let mut values = staged(nth);
            let [a, b] = from_fn(|input| {
                let wanted = place.exists[nth] && input < output.function.inputs();
                if Self::STAGES_PAIRS {
                    load_if(wanted, place.address(nth, &output.inputs[input]))
                } else {
                    load_shared(self.input_at(nth, input))
                }
            });
            if output.bias.is_present() {
                values = add_packed(values, place.load_bias(&output));
            }
            // Each arm is straight code for one function.
            let (first, second) = match output.function {
                Function::Store => apply_packed(Function::Store, values, a, b),
                Function::Add => apply_packed(Function::Add, values, a, b),
                Function::Gelu => apply_packed(Function::Gelu, values, a, b),
                Function::GeluBackward => apply_packed(Function::GeluBackward, values, a, b),
                Function::SwiGlu => apply_packed(Function::SwiGlu, values, a, b),
                Function::SwiGluBackward => apply_packed(Function::SwiGluBackward, values, a, b),
            };
            place.store(nth, &output.out, first);
            if output.second.is_present() {
                place.store(nth, &output.second, second);
            }
        }
    }

    /// Stores a whole tile, for a launch whose work is [`EpilogueWork::Stores`] or, with `ADDS`, [`EpilogueWork::Adds`].
    #[inline(always)]
    unsafe fn store_slabs<const ADDS: bool>(&self) {
        let parameter = self.link.core().reload();
        let slabs = [0, 1, 2, 3].map(|slab| {
            let (output, first_col) = self.warp_rows.slab(parameter, slab);
            (output, [0, 8].map(|row| Place::new(&self.warp_rows, row + lane() / 8, first_col, &output.out)))
        });
        // The thread's vector `nth` of a slab is in row `4 * nth + lane / 8`.
        let mut residuals = [[[0; 4]; 4]; 4];
        let mut biases = [[0; 4]; 4];
        for slab in 0..if ADDS { Self::SLABS as usize } else { 0 } {
            let (output, places) = &slabs[slab];
            biases[slab] =
                load_if(output.bias.is_present() && places[0].exists[0], places[0].bias_address(output));
            residuals[slab] = from_fn(|nth| {
                let place = &places[nth / 2];
                let wanted = output.function == Function::Add && place.exists[nth % 2];
                load_if(wanted, place.address(nth % 2, &output.inputs[0]))
            });
        }
        for slab in 0..Self::SLABS {
            let (output, places) = &slabs[slab as usize];
            let nth_area = slab % Self::FIRST_HELD;
            if let Some(held) = slab.checked_sub(Self::FIRST_HELD) {
                stage(self.warp, nth_area, &self.held[held as usize]);
            }
            for nth in 0..4 {
                let row = 4 * nth as u32 + lane() / 8;
                let mut values = load_shared(staged_at(self.warp, nth_area, row, lane() % 8));
                if ADDS && output.bias.is_present() {
                    values = add_packed(values, biases[slab as usize]);
                }
                if ADDS && output.function == Function::Add {
                    values = add_packed(values, residuals[slab as usize][nth]);
                }
                places[nth / 2].store(nth % 2, &output.out, values);
            }
            sync_warp();
        }
        if ADDS {
            // The first piece's inputs are on their way to the second area, which must not change hands before they land.
            cp_async_wait::<0>();
            sync_warp();
        }
    }

    /// A piece is four rows of both areas, which hold a slab of the gate and of its up projection.
    #[inline(always)]
    unsafe fn store_gate_and_up(&self) {
        let row = self.piece % 4 * 4 + lane() / 8;
        let mut values = [0, 1].map(|nth_area| load_shared(staged_at(self.warp, nth_area, row, lane() % 8)));
        let outputs @ [gate, up] = [0, 1].map(|part| self.link.core().reload().gemm().part(part).output);
        let first_col = (self.warp_rows.first_slab / 2 + self.piece / 4) * BOX;
        let place = Place::new(&self.warp_rows, row, first_col, &gate.out);
        for part in 0..2 {
            if outputs[part].bias.is_present() {
                values[part] = add_packed(values[part], place.load_bias(&outputs[part]));
            }
        }
        let (gated, _) = apply_packed(Function::SwiGlu, values[1], values[0], [0; 4]);
        place.store(0, &gate.out, values[0]);
        place.store(0, &up.out, gated);
        if up.second.is_present() {
            place.store(0, &up.second, values[1]);
        }
    }
}

impl<const N: u32, L: Link> EpilogueStage for Bf16Stage<N, L> {
    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.piece == Self::PIECES
    }

    #[inline(always)]
    unsafe fn expect(&self, warp_rows: WarpRows) {
        if self.inputs() == EpilogueInputs::Loaded {
            self.prefetch_inputs(warp_rows, 0);
        }
    }

    #[inline(always)]
    unsafe fn fill(&mut self, warp_rows: WarpRows, sums: &Accumulators, wanted: bool) {
        self.warp_rows = warp_rows;
        self.piece = broadcast(if wanted { 0 } else { Self::PIECES });
        self.fetch_inputs();
        for slab in 0..Self::SLABS {
            let blocks = narrow_slab(sums, slab as usize);
            match slab.checked_sub(Self::FIRST_HELD) {
                None => stage(self.warp, slab, &blocks),
                Some(held) => self.held[held as usize] = blocks,
            }
        }
        if !Self::STAGES_PAIRS && self.has_gate() {
            stage(self.warp, 1, &self.held[0]);
        }
    }

    #[inline(always)]
    unsafe fn store_piece(&mut self) {
        if self.has_gate() {
            self.store_gate_and_up();
        } else {
            self.store_eight_rows();
        }
        sync_warp();
        // If ptxas cannot see that this is uniform, it moves the whole main loop out of the uniform registers.
        self.piece = broadcast(self.piece + 1);
        self.fetch_inputs();
        self.stage_held();
    }

    #[inline(always)]
    unsafe fn store_in_one_burst(&mut self) {
        if self.is_empty() {
            return;
        }
        // Each arm is straight code, so that all its loads are in flight together.
        match self.link.core().reload().read().work {
            EpilogueWork::Stores => self.store_slabs::<false>(),
            EpilogueWork::Adds => self.store_slabs::<true>(),
            EpilogueWork::Other => return,
        }
        self.piece = Self::PIECES;
    }
}

/// Where a thread's two vectors of a piece lie in every matrix of the epilogue. The second is four rows below the first.
struct Place {
    row: u32,
    col: u32,
    exists: [bool; 2],
}

impl Place {
    #[inline(always)]
    fn new(warp_rows: &WarpRows, row: u32, first_col: u32, out: &Mat) -> Self {
        let col = first_col + lane() % 8 * 8;
        let exists = [row, row + 4].map(|row| row < warp_rows.rows && col < out.cols as u32);
        Self { row: warp_rows.row + row, col, exists }
    }

    #[inline(always)]
    fn address(&self, nth: usize, mat: &Mat) -> u64 {
        // The launcher keeps strides within 32 bits, which saves registers here.
        let mat = Mat { stride: (mat.stride as u32).into(), ..*mat };
        Bf16::at(&mat, (self.row + 4 * nth as u32).into(), self.col.into())
    }

    #[inline(always)]
    unsafe fn store(&self, nth: usize, mat: &Mat, values: Raw) {
        store_if(self.exists[nth], self.address(nth, mat), values);
    }

    #[inline(always)]
    fn bias_address(&self, output: &EpilogueArgs) -> u64 {
        Bf16::at(&output.bias, 0, self.col.into())
    }

    #[inline(always)]
    unsafe fn load_bias(&self, output: &EpilogueArgs) -> Raw {
        load_if(self.exists[0], self.bias_address(output))
    }
}

/// Adds two vectors of bf16. It gives the bits of adding them in f32 and rounding.
#[inline(always)]
fn add_packed(a: Raw, b: Raw) -> Raw {
    from_fn(|word| add_bf16x2(a[word], b[word]))
}

/// [`Function::apply`] on vectors of bf16.
#[inline(always)]
pub fn apply_packed(function: Function, values: Raw, a: Raw, b: Raw) -> (Raw, Raw) {
    let (first, second) = function.apply::<8>(Bf16::widen(values), Bf16::widen(a), Bf16::widen(b));
    match function {
        Function::Store => (values, values),
        Function::Add => (add_packed(values, a), values),
        Function::Gelu | Function::GeluBackward | Function::SwiGlu => (Bf16::narrow(first), values),
        Function::SwiGluBackward => (Bf16::narrow(first), Bf16::narrow(second)),
    }
}
