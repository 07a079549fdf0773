//! How the threads of a memory-bound kernel divide a matrix among them.

/// Threads in a block of a memory-bound kernel.
pub const THREADS: u32 = 256;

/// Cuts a matrix into patches. A block takes a patch, and each of its threads a few vectors of it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Sweep {
    rows: u64,
    cols: u64,
    /// The number of patches.
    pub patches: u32,
    patches_across: u32,
    /// A patch is `1 << width_log2` vectors wide.
    width_log2: u32,
    height: u32,
    /// Elements in a vector.
    pub vector_width: u32,
}

impl Sweep {
    /// A sweep in which each thread takes `depth` vectors (a power of two) of `vector_width` elements, a divisor of
    /// `cols`. `None` if a grid cannot hold the patches.
    pub fn new(rows: u64, cols: u64, vector_width: u32, depth: u32) -> Option<Self> {
        let vectors = cols / u64::from(vector_width);
        let width = vectors.next_power_of_two().min(u64::from(THREADS * depth));
        let height = THREADS * depth / width as u32;
        let across = vectors.div_ceil(width);
        let patches = i32::try_from(across.checked_mul(rows.div_ceil(height.into()))?).ok()? as u32;
        Some(Self {
            rows,
            cols,
            patches,
            patches_across: across as u32,
            width_log2: width.ilog2(),
            height,
            vector_width,
        })
    }

    /// The row and first column of a thread's `turn`th vector, unless that lies outside the matrix.
    #[inline(always)]
    pub fn place(&self, patch: u32, thread: u32, turn: u32) -> Option<(u64, u64)> {
        let slot = turn * THREADS + thread;
        let down = if self.rows == 1 { 0 } else { patch / self.patches_across.max(1) };
        let across = patch - down * self.patches_across;
        let row = u64::from(down) * u64::from(self.height) + u64::from(slot >> self.width_log2);
        let vector = (u64::from(across) << self.width_log2) + u64::from(slot & ((1 << self.width_log2) - 1));
        let col = vector * u64::from(self.vector_width);
        (row < self.rows && col < self.cols).then_some((row, col))
    }

    /// Runs `fetch` on each of this thread's `DEPTH` vectors and only then `finish`, so that the loads overlap.
    #[cfg(target_arch = "nvptx64")]
    #[inline(always)]
    pub(crate) fn visit<const DEPTH: usize, V: Copy + Default>(
        &self,
        patch: u32,
        fetch: impl Fn(u64, u64) -> V,
        mut finish: impl FnMut(u64, u64, V),
    ) {
        let thread = crate::ptx::thread();
        let mut fetched = [V::default(); DEPTH];
        for turn in 0..DEPTH {
            if let Some((row, col)) = self.place(patch, thread, turn as u32) {
                fetched[turn] = fetch(row, col);
            }
        }
        for turn in 0..DEPTH {
            if let Some((row, col)) = self.place(patch, thread, turn as u32) {
                finish(row, col, fetched[turn]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(sweep: Sweep, patch: u32, depth: u32) -> impl Iterator<Item = (u64, u64)> {
        (0..depth * THREADS).filter_map(move |slot| sweep.place(patch, slot % THREADS, slot / THREADS))
    }

    #[test]
    fn every_vector_is_visited_once() {
        for (rows, cols, vector_width) in
            [(1, 1, 1), (37, 200, 8), (3, 9001, 1), (1, 70_000, 4), (5000, 8, 8), (0, 8, 8)]
        {
            let sweep = Sweep::new(rows, cols, vector_width, 4).unwrap();
            let mut seen: Vec<_> = (0..sweep.patches).flat_map(|patch| places(sweep, patch, 4)).collect();
            seen.sort_unstable();
            let all =
                (0..rows).flat_map(|row| (0..cols).step_by(vector_width as usize).map(move |col| (row, col)));
            assert_eq!(seen, all.collect::<Vec<_>>());
        }
    }

    #[test]
    fn no_count_passes_through_32_bits() {
        for (rows, cols) in [(131_073, 32_768), (1, 131_073 * 32_768)] {
            for vector_width in [1, 8] {
                let sweep = Sweep::new(rows, cols, vector_width, 2).unwrap();
                assert_eq!(
                    places(sweep, sweep.patches - 1, 2).max(),
                    Some((rows - 1, cols - u64::from(vector_width)))
                );
            }
        }
    }
}
