//! Device memory and pinned host memory, freed when dropped.

use super::Gpu;
use super::driver::{cu, cu_get};
use super::stream::Stream;
use crate::Result;
use crate::error::require;
use crate::values::copy_in_parallel;
use cudarc::driver::sys;
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

/// A plain allocation, which CUDA IPC can share. Freeing it waits for the whole context.
pub struct DeviceMemory {
    gpu: Arc<Gpu>,
    pub address: u64,
    pub bytes: u64,
}

impl DeviceMemory {
    /// At least `bytes`, with every word set to `word`.
    pub fn filled(gpu: &Arc<Gpu>, stream: &Stream, bytes: u64, word: u32) -> Result<Self> {
        let bytes = bytes.max(1).next_multiple_of(4);
        // SAFETY: the fill stays inside the new allocation.
        unsafe {
            let memory = Self { gpu: gpu.clone(), address: cu_get!(cuMemAlloc_v2(bytes as usize))?, bytes };
            cu!(cuMemsetD32Async(memory.address, word, bytes as usize / 4, stream.raw()))?;
            stream.synchronize()?;
            Ok(memory)
        }
    }

    fn check(&self, address: u64, bytes: u64) -> Result<()> {
        let inside = address >= self.address && address + bytes <= self.address + self.bytes;
        require!(inside || bytes == 0, "{bytes} bytes at {address:#x} are outside their allocation");
        Ok(())
    }

    /// Copies to an address inside it, after the stream's earlier work, and waits.
    pub fn write(&self, stream: &Stream, address: u64, bytes: &[u8]) -> Result<()> {
        self.check(address, bytes.len() as u64)?;
        // SAFETY: the range was checked, and the source outlives the wait.
        unsafe { cu!(cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), stream.raw()))? };
        stream.synchronize()
    }

    /// Copies from an address inside it, after the stream's earlier work.
    pub fn read(&self, stream: &Stream, address: u64, count: u64) -> Result<Vec<u8>> {
        self.check(address, count)?;
        let mut bytes = vec![0u8; count as usize];
        self.read_into(stream, address, &mut bytes).map(|()| bytes)
    }

    /// [`Self::read`] into memory that the caller has.
    pub fn read_into(&self, stream: &Stream, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.check(address, bytes.len() as u64)?;
        // SAFETY: the range was checked, and the destination outlives the wait.
        unsafe { cu!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), stream.raw()))? };
        stream.synchronize()
    }

    /// Sets bytes inside it to 0, after the stream's earlier work, and waits.
    pub fn fill_with_zeros(&self, stream: &Stream, address: u64, count: u64) -> Result<()> {
        self.check(address, count)?;
        if count > 0 {
            // SAFETY: the range was checked.
            unsafe { cu!(cuMemsetD8Async(address, 0, count as usize, stream.raw()))? };
        }
        stream.synchronize()
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let _ = self.gpu.bind();
        // SAFETY: it was allocated here and is freed once.
        let _ = unsafe { sys::cuMemFree_v2(self.address) };
    }
}

/// Host memory that kernels can read and write, at the same address.
pub struct PinnedMemory {
    _gpu: Arc<Gpu>,
    pub address: u64,
    words: usize,
}

impl PinnedMemory {
    /// Zeroed words of 8 bytes.
    pub fn new(gpu: &Arc<Gpu>, words: usize) -> Result<Self> {
        let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP | sys::CU_MEMHOSTALLOC_PORTABLE;
        // SAFETY: the fill stays inside the new allocation.
        unsafe {
            let pointer: *mut std::ffi::c_void = cu_get!(cuMemHostAlloc(8 * words, flags))?;
            pointer.write_bytes(0, 8 * words);
            Ok(Self { _gpu: gpu.clone(), address: pointer as u64, words })
        }
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the allocation is that long and aligned to a page, and atomics allow the GPU's writes.
        unsafe { std::slice::from_raw_parts(self.address as *const AtomicU64, self.words) }
    }
}

/// A pinned staging buffer for copies between pageable host memory and the device. The driver would stage them too, but
/// it fills its buffer on one core, and this one is filled in parallel.
pub struct BounceBuffer(RefCell<PinnedMemory>);

impl BounceBuffer {
    const MAX_BYTES: u64 = 16 << 20;

    /// A buffer sized for copies to and from `memory`.
    pub fn new(memory: &DeviceMemory) -> Result<Self> {
        let words = memory.bytes.min(Self::MAX_BYTES).div_ceil(8) as usize;
        PinnedMemory::new(&memory.gpu, words).map(RefCell::new).map(Self)
    }

    /// [`DeviceMemory::write`], through the buffer.
    pub fn write(
        &self,
        memory: &DeviceMemory,
        stream: &Stream,
        mut address: u64,
        bytes: &[u8],
    ) -> Result<()> {
        let mut pinned = self.0.borrow_mut();
        let buffer = Self::bytes(&mut pinned);
        for chunk in bytes.chunks(buffer.len()) {
            copy_in_parallel(&mut buffer[..chunk.len()], chunk);
            memory.write(stream, address, &buffer[..chunk.len()])?;
            address += chunk.len() as u64;
        }
        Ok(())
    }

    /// [`DeviceMemory::read_into`], through the buffer.
    pub fn read(
        &self,
        memory: &DeviceMemory,
        stream: &Stream,
        mut address: u64,
        bytes: &mut [u8],
    ) -> Result<()> {
        let mut pinned = self.0.borrow_mut();
        let buffer = Self::bytes(&mut pinned);
        for chunk in bytes.chunks_mut(buffer.len()) {
            memory.read_into(stream, address, &mut buffer[..chunk.len()])?;
            copy_in_parallel(chunk, &buffer[..chunk.len()]);
            address += chunk.len() as u64;
        }
        Ok(())
    }

    fn bytes(pinned: &mut PinnedMemory) -> &mut [u8] {
        // SAFETY: the allocation is that long. No kernel knows of it, and every copy is waited for.
        unsafe { std::slice::from_raw_parts_mut(pinned.address as *mut u8, 8 * pinned.words) }
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: it was allocated here and is freed once.
        let _ = unsafe { sys::cuMemFreeHost(self.address as *mut _) };
    }
}
