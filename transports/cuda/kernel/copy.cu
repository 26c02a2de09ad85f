// kvferry's one kernel. It copies a batch: one shape, repeated at every page of every base.
//
// `regenerate` turns this into `copy.ptx`. The stand-in driver builds it for the CPU, and supplies
// `load`, `store` and CUDA's built-in names itself.

typedef unsigned int u32;
typedef unsigned long long u64;

#ifdef __CUDACC__
template <class T> __device__ __forceinline__ T *global(u64 address) {
    return (T *)__cvta_global_to_generic(address);
}
template <class T> __device__ __forceinline__ T load(u64 address) { return *global<T>(address); }
template <class T> __device__ __forceinline__ void store(u64 address, T value) { *global<T>(address) = value; }
#endif

// Loads that a thread issues before its first store, to hide a link's latency.
constexpr u32 IN_FLIGHT = 4;

struct alignas(16) Ends {
    u64 source, target;
};

// A division of numbers below 2^31 as a multiplication, after Granlund and Montgomery.
struct Divisor {
    u32 value, multiplier, shift;
};

// `Launch` in `src/kernel/launch.rs` has the same layout.
struct Launch {
    Ends outer_stride, inner_stride;
    // Where the two tables of `Ends` are: addresses for the bases, and offsets for the pages.
    u64 bases, pages;
    // The extent of each axis but the slowest, which is that of the bases.
    Divisor run_words, inner_count, outer_count, page_count;
    // How many words there are in all, and their size, to which every address is aligned.
    u32 words, word_bytes;
};

// Takes the fastest remaining axis off `index`, and returns the position on it.
__device__ __forceinline__ u32 take(u32 &index, Divisor extent) {
    u32 rest = (__umulhi(index, extent.multiplier) + index) >> extent.shift;
    u32 position = index - rest * extent.value;
    index = rest;
    return position;
}

// Words are numbered through the whole batch, so that a warp is busy however short the runs are.
template <class Word> __device__ __forceinline__ Ends locate(const Launch &launch, u32 index) {
    u64 in_run = take(index, launch.run_words) * sizeof(Word);
    u64 inner = take(index, launch.inner_count);
    u64 outer = take(index, launch.outer_count);
    Ends page = load<Ends>(launch.pages + take(index, launch.page_count) * sizeof(Ends));
    Ends base = load<Ends>(launch.bases + index * sizeof(Ends));
    return {
        base.source + page.source + outer * launch.outer_stride.source + inner * launch.inner_stride.source + in_run,
        base.target + page.target + outer * launch.outer_stride.target + inner * launch.inner_stride.target + in_run,
    };
}

template <class Word> __device__ __forceinline__ void copy_words(const Launch &launch) {
    u32 tile = IN_FLIGHT * blockDim.x;
    for (u32 first = blockIdx.x * tile + threadIdx.x; first < launch.words; first += gridDim.x * tile) {
        Word words[IN_FLIGHT];
        u64 targets[IN_FLIGHT];
        // Past the end a thread loads its first word again, since a branch would space the loads out.
#pragma unroll
        for (u32 n = 0; n < IN_FLIGHT; n++) {
            u32 index = first + n * blockDim.x;
            Ends at = locate<Word>(launch, index < launch.words ? index : first);
            words[n] = load<Word>(at.source);
            targets[n] = at.target;
        }
#pragma unroll
        for (u32 n = 0; n < IN_FLIGHT; n++) {
            if (first + n * blockDim.x < launch.words) store(targets[n], words[n]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(512, 1) kvferry_copy(Launch launch) {
    switch (launch.word_bytes) {
    case 16: return copy_words<Ends>(launch);
    case 8: return copy_words<u64>(launch);
    case 4: return copy_words<u32>(launch);
    case 2: return copy_words<unsigned short>(launch);
    default: return copy_words<unsigned char>(launch);
    }
}
