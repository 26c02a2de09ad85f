//! Primary contexts, and each thread's stack of them. A handle is the GPU's ordinal plus one.

use std::cell::RefCell;

use super::*;

thread_local! {
    static STACK: RefCell<Vec<Arc<Gpu>>> = const { RefCell::new(Vec::new()) };
}

pub fn current() -> Option<Arc<Gpu>> {
    STACK.try_with(|stack| stack.borrow().last().cloned()).ok().flatten()
}

fn handle(gpu: &Gpu) -> usize {
    gpu.ordinal as usize + 1
}

fn gpu_of(context: usize) -> Result<Arc<Gpu>, Code> {
    let ordinal = i32::try_from(context).map_or(-1, |context| context - 1);
    Gpu::get(ordinal).or(Err(INVALID_CONTEXT))
}

fn push(context: usize) -> Outcome {
    let gpu = gpu_of(context)?;
    // A thread that is ending may have lost its stack already.
    STACK.try_with(|stack| stack.borrow_mut().push(gpu)).or(Err(INVALID_CONTEXT))
}

fn pop() -> Option<Arc<Gpu>> {
    STACK.try_with(|stack| stack.borrow_mut().pop()).ok().flatten()
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(out: &mut usize, device: i32) -> Code {
    call("cuDevicePrimaryCtxRetain", || Gpu::get(device).map(|gpu| *out = handle(&gpu)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(out: &mut usize) -> Code {
    call("cuCtxGetCurrent", || {
        *out = current().map_or(0, |gpu| handle(&gpu));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> Code {
    call("cuCtxSetCurrent", || {
        pop();
        if context == 0 { Ok(()) } else { push(context) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: usize) -> Code {
    call("cuCtxPushCurrent", || push(context))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(out: Option<&mut usize>) -> Code {
    call("cuCtxPopCurrent", || {
        let gpu = pop().ok_or(INVALID_CONTEXT)?;
        *out.unwrap_or(&mut 0) = handle(&gpu);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxEnablePeerAccess(peer: usize, flags: u32) -> Code {
    in_context("cuCtxEnablePeerAccess", |gpu| {
        let peer = gpu_of(peer)?.number;
        require(flags == 0)?;
        require_or(peer != gpu.number, INVALID_CONTEXT)?;
        require_or(gpu.can_reach(peer), PEER_ACCESS_UNSUPPORTED)?;
        require_or(gpu.lock().enabled_peers.insert(peer), PEER_ACCESS_ALREADY_ENABLED)
    })
}

/// No card writes to the stand-in, so there is only the call to check and to count.
#[unsafe(no_mangle)]
extern "C" fn cuFlushGPUDirectRDMAWrites(target: u32, scope: u32) -> Code {
    const CURRENT_CONTEXT: u32 = 0;
    const SCOPES: [u32; 2] = [100, 200];
    const FROM_THE_HOST: u32 = 1;
    in_context("cuFlushGPUDirectRDMAWrites", |gpu| {
        require(target == CURRENT_CONTEXT && SCOPES.contains(&scope))?;
        require_or(gpu.settings().rdma_flush_options & FROM_THE_HOST != 0, NOT_SUPPORTED)
    })
}
