#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    kvferry_cuda::fuzz(bytes);
    kvferry_shm::fuzz(bytes);
    kvferry_tcp::fuzz(bytes);
    kvferry_ucx::fuzz(bytes);
    kvferry_verbs::fuzz(bytes);
});
