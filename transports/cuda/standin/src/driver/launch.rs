//! Launches of the copy kernel, which `kernel.cpp` has built for the CPU.

use std::ffi::c_void;

use super::access::{Access, Agent, READ, READ_WRITE, Window};
use super::*;

const KERNEL: &str = "kvferry_copy";

/// `kernel.cpp` has the same layout.
#[repr(C)]
struct Block {
    argument: *const u8,
    access: *mut c_void,
    translate: extern "C" fn(&mut Access, u64, u64, bool, &mut Window) -> Code,
    grid: [u32; 3],
    threads: [u32; 3],
    index: [u32; 3],
    stores_wrong_bytes: bool,
}

unsafe extern "C" {
    safe fn kernel_argument_bytes() -> usize;
    fn kernel_run_block(block: &Block) -> Code;
}

extern "C" fn translate(
    access: &mut Access,
    address: u64,
    bytes: u64,
    is_store: bool,
    out: &mut Window,
) -> Code {
    if !address.is_multiple_of(bytes) {
        return access.fault(MISALIGNED_ADDRESS, address, &format!("a word has {bytes} bytes"));
    }
    match access.window(address, if is_store { READ_WRITE } else { READ }) {
        Ok(window) if window.start + window.len - address < bytes => {
            access.fault(ILLEGAL_ADDRESS, address, "the word runs past the end of its mapping")
        }
        Ok(window) => {
            *out = window;
            0
        }
        Err(error) => error,
    }
}

fn volume(extents: [u32; 3]) -> u64 {
    extents.into_iter().map(u64::from).product()
}

/// Each number below `count`, from a random one on and in steps of a prime that no extent reaches.
fn shuffled(count: u64) -> impl Iterator<Item = u64> {
    const STEP: u64 = 4_294_967_311;
    let next = move |number: &u64| Some((number + STEP) % count);
    std::iter::successors(Some(os::random() % count), next).take(count as usize)
}

fn run(gpu: &Gpu, grid: [u32; 3], threads: [u32; 3], argument: &[u8]) -> Outcome {
    let stores_wrong_bytes = gpu.settings().kernels_are_wrong;
    let [width, height, _] = grid.map(u64::from);
    shuffled(volume(grid)).try_for_each(|n| {
        let index = [n % width, n / width % height, n / width / height].map(|at| at as u32);
        // An access for each block, so that memory can be taken away in mid-launch.
        Access::during(gpu, Agent::Kernel, |access| {
            let (argument, access) = (argument.as_ptr(), std::ptr::from_mut(access).cast());
            let block =
                Block { argument, access, translate, grid, threads, index, stores_wrong_bytes };
            // SAFETY: the argument is whole, and the kernel touches only what `translate` allows.
            let error = unsafe { kernel_run_block(&block) };
            require_or(error == 0, error)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchKernel(
    function: usize,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    threads_x: u32,
    threads_y: u32,
    threads_z: u32,
    shared_bytes: u32,
    stream: usize,
    parameters: Option<&*const u8>,
    extra: usize,
) -> Code {
    const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
    const MAX_THREADS: [u32; 3] = [1024, 1024, 64];
    const MAX_SHARED_BYTES: u32 = 48 << 10;
    let (grid, threads) = ([grid_x, grid_y, grid_z], [threads_x, threads_y, threads_z]);
    let fits =
        |extents: [u32; 3], most: [u32; 3]| (0..3).all(|n| (1..=most[n]).contains(&extents[n]));
    in_context("cuLaunchKernel", |gpu| {
        let entry = gpu.lock().modules.values().flatten().find(|e| e.function == function).cloned();
        let entry = entry.ok_or(INVALID_HANDLE)?;
        require(fits(grid, MAX_GRID) && fits(threads, MAX_THREADS))?;
        require(volume(threads) <= entry.max_threads.into() && shared_bytes <= MAX_SHARED_BYTES)?;
        let bytes = kernel_argument_bytes();
        require_or(entry.name == KERNEL && entry.parameter_bytes == Some(bytes), NOT_SUPPORTED)?;
        let argument = parameters.filter(|first| !first.is_null() && extra == 0);
        let argument = array(*argument.ok_or(INVALID_VALUE)?, bytes).to_vec();
        streams::enqueue(gpu, stream, move |gpu| run(gpu, grid, threads, &argument))
    })
}
