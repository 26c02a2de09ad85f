//! Launches the copy kernel.

use std::ffi::CString;

use crate::raw::*;

pub const PTX: &str = include_str!("../../../kernel/copy.ptx");

pub fn load(ptx: &str) -> Result<u64, u32> {
    let ptx = CString::new(ptx).unwrap();
    get!(cuModuleLoadData(ptx.as_ptr()))
}

/// `Launch` in `copy.cu`.
#[repr(C, align(16))]
pub struct Launch {
    strides: [u64; 4],
    bases: u64,
    pages: u64,
    extents: [[u32; 3]; 4],
    pub words: u32,
    word_bytes: u32,
}

impl Launch {
    /// One run, whose source and target are at `table`. Both sizes are powers of two.
    pub fn new(table: u64, bytes: u32, word_bytes: u32) -> Self {
        let words = bytes / word_bytes;
        let extents = [words, 1, 1, 1].map(|extent| [extent, 1, extent.ilog2()]);
        Self {
            strides: [0; 4],
            bases: table,
            pages: upload(&[0_u64; 2]),
            extents,
            words,
            word_bytes,
        }
    }

    pub fn start(&self, blocks: u32, threads: u32, stream: u64) -> u32 {
        let function = get!(cuModuleGetFunction(load(PTX).unwrap(), c"kvferry_copy".as_ptr()));
        let parameters = [std::ptr::from_ref(self)];
        let (function, parameters) = (function.unwrap(), parameters.as_ptr());
        cu!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, 0))
    }
}

/// Copies with the kernel, and gives the result of waiting for it.
pub fn copy(source: u64, target: u64, bytes: u32, word_bytes: u32) -> u32 {
    let (launch, stream) =
        (Launch::new(upload(&[source, target]), bytes, word_bytes), new_stream());
    assert_eq!(launch.start(16, 512, stream), 0);
    cu!(cuStreamSynchronize(stream))
}

pub fn read_by_kernel(source: u64, bytes: u32) -> Result<Vec<u8>, u32> {
    let target = allocate(bytes.into());
    match copy(source, target, bytes, 16) {
        0 => read(target, bytes as usize),
        error => Err(error),
    }
}
