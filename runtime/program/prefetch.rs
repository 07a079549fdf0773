//! Spreads the gathers of weights that a routine starts with over its forward pass.
//!
//! At most one collective is in flight. If all the gathers stayed at the start, the first layer's own collectives would
//! wait for the last of them.

use super::{Kernel, Op, Program, Role, Work};

impl Program {
    /// Moves the weight all-gathers that each routine starts with to shortly before their first uses, in the order of
    /// those uses. A *stretch* is a run of ops with no collective. Each gather goes to the start of the last stretch
    /// that has a GEMM or an attention before the first use, so that the gather overlaps with that kernel.
    pub(super) fn spread_prefetches(mut self) -> Self {
        for routine in &mut self.routines {
            let count = routine.ops.iter().take_while(|op| op.role == Role::Background).count();
            if count == 0 {
                continue;
            }
            let mut gathers = std::mem::take(&mut routine.ops);
            let ops = gathers.split_off(count);
            // For each buffer, the index at which to insert its gather, and the index of its first use.
            let mut places = vec![None; self.buffers.len()];
            let mut stretch = 0;
            let mut place = 0;
            for (index, op) in ops.iter().enumerate() {
                for (view, _) in op.accesses() {
                    places[view.buffer].get_or_insert((place, index));
                }
                match op.work {
                    Work::Kernel(Kernel::Gemm(_) | Kernel::Attention(_)) => place = stretch,
                    Work::Kernel(_) => {}
                    Work::Collective(_) | Work::Fused(_) => stretch = index + 1,
                }
            }
            let place_of = |gather: &Op| places[gather.accesses()[0].0.buffer].unwrap_or_default();
            gathers.sort_by_cached_key(place_of);
            let mut gathers = gathers.into_iter().map(|gather| (place_of(&gather).0, gather)).peekable();
            for (index, op) in ops.into_iter().enumerate() {
                while let Some((_, gather)) = gathers.next_if(|(place, _)| *place <= index) {
                    routine.ops.push(gather);
                }
                routine.ops.push(op);
            }
        }
        self
    }
}
