//! Device memory and pinned host memory, freed when dropped.

use super::Gpu;
use super::driver::{cu, cu_get};
use super::stream::Stream;
use crate::Result;
use crate::error::require;
use cudarc::driver::sys;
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
        // SAFETY: the range was checked, and the destination outlives the wait.
        unsafe { cu!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), stream.raw()))? };
        stream.synchronize().map(|()| bytes)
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

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: it was allocated here and is freed once.
        let _ = unsafe { sys::cuMemFreeHost(self.address as *mut _) };
    }
}
