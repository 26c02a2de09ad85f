// The copy kernel's own source, for the CPU. `launch.rs` runs it a block at a time, and translates
// every address that it touches.

#include <csetjmp>
#include <cstddef>
#include <cstdint>
#include <cstring>

#define __device__
#define __global__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)

namespace standin {

struct Extents {
    uint32_t x, y, z;
};

// `access.rs` has the same layout.
struct Window {
    uint64_t start, len, host;
};

// `launch.rs` has the same layout.
struct Block {
    const void *argument;
    void *access;
    uint32_t (*translate)(void *access, uint64_t address, uint64_t bytes, bool is_store, Window *out);
    Extents grid, threads, index;
    bool stores_wrong_bytes;
};

// The last translation of each 2 MiB granule, which no two mappings share.
constexpr unsigned GRANULE_BITS = 21, WINDOWS = 1024;

struct Running {
    Block block;
    Extents thread;
    Window windows[2][WINDOWS];
    jmp_buf on_fault;
};

static thread_local Running *running;

__attribute__((noinline)) static void translate(uint64_t address, uint64_t bytes, bool is_store, Window &window) {
    const Block &block = running->block;
    uint32_t error = block.translate(block.access, address, bytes, is_store, &window);
    if (error) longjmp(running->on_fault, error);
}

__forceinline__ char *find(uint64_t address, uint64_t bytes, bool is_store) {
    Window &window = running->windows[is_store][(address >> GRANULE_BITS) % WINDOWS];
    uint64_t offset = address - window.start;
    if (offset >= window.len || window.len - offset < bytes || address % bytes) {
        translate(address, bytes, is_store, window);
    }
    return reinterpret_cast<char *>(window.host + (address - window.start));
}

} // namespace standin

#define threadIdx (standin::running->thread)
#define blockIdx (standin::running->block.index)
#define blockDim (standin::running->block.threads)
#define gridDim (standin::running->block.grid)

template <class T> __forceinline__ T load(uint64_t address) {
    T value;
    memcpy(&value, standin::find(address, sizeof(T), false), sizeof(T));
    return value;
}

template <class T> __forceinline__ void store(uint64_t address, T value) {
    char *bytes = standin::find(address, sizeof(T), true);
    memcpy(bytes, &value, sizeof(T));
    if (standin::running->block.stores_wrong_bytes) ++*bytes;
}

__forceinline__ uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }

#include "copy.cu"

extern "C" size_t kernel_argument_bytes() { return sizeof(Launch); }

// Runs the threads one after another, the last first, and returns the error of the first fault.
extern "C" uint32_t kernel_run_block(const standin::Block *block) {
    standin::Running running{};
    running.block = *block;
    standin::running = &running;
    Launch launch;
    memcpy(&launch, block->argument, sizeof launch);
    if (int error = setjmp(running.on_fault)) return error;
    for (uint32_t z = blockDim.z; z--;) {
        for (uint32_t y = blockDim.y; y--;) {
            for (uint32_t x = blockDim.x; x--;) {
                threadIdx = {x, y, z};
                kvferry_copy(launch);
            }
        }
    }
    return 0;
}
