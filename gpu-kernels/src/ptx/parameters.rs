//! Reading a kernel's argument directly from the parameter space.
//!
//! rustc copies a by-value argument to local memory as soon as an array in it is indexed at run time. Loads
//! from the parameter space stay in the constant bank, and those that go unused are dropped.

use core::arch::asm;
use core::marker::PhantomData;
use core::mem::MaybeUninit;

/// A `T` in the kernel's parameter space.
pub struct KernelParam<T>(u64, PhantomData<T>);

impl<T> Clone for KernelParam<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for KernelParam<T> {}

impl<T> KernelParam<T> {
    /// `address` must be that of a `T` in the parameter space.
    #[inline(always)]
    pub unsafe fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }

    /// Its value.
    #[inline(always)]
    pub unsafe fn read(self) -> T {
        const { assert!(align_of::<T>() >= 8) };
        let mut value = MaybeUninit::<T>::uninit();
        for word in 0..size_of::<T>() / 8 {
            let bits: u64;
            asm!("ld.param.u64 {}, [{}];", out(reg64) bits, in(reg64) self.0 + 8 * word as u64,
                options(pure, nomem, nostack));
            value.as_mut_ptr().cast::<u64>().add(word).write(bits);
        }
        value.assume_init()
    }

    /// The same parameter, through a volatile move. Its fields are then loaded again at this point, and are not kept in
    /// registers from an earlier read.
    #[inline(always)]
    pub unsafe fn reload(self) -> Self {
        let address;
        asm!("mov.u64 {}, {};", out(reg64) address, in(reg64) self.0, options(nomem, nostack));
        Self::new(address)
    }

    /// Element `index` of the array of `F` that starts `offset` bytes in.
    #[inline(always)]
    pub unsafe fn element<F>(self, offset: usize, index: u32) -> KernelParam<F> {
        KernelParam::new(self.0 + offset as u64 + u64::from(index) * size_of::<F>() as u64)
    }

    /// Its generic address, which is how TMA takes a tensor map.
    #[inline(always)]
    pub unsafe fn generic(self) -> u64 {
        let address;
        asm!("cvta.param.u64 {}, {};", out(reg64) address, in(reg64) self.0, options(pure, nomem, nostack));
        address
    }
}
