//! Attention within chunks, in a store.

use kvferry_connectors::metric;
use kvferry_connectors::testing::{Host, Prompt, Setup};
use kvferry_engine::layout::GroupKind;

use crate::support::{offload, start};

const BLOCK_BYTES: u64 = 16 * 16;

/// Full attention and chunks of 64, in blocks of 16.
fn chunked() -> Setup {
    let mut setup = Setup::new(1, &[(GroupKind::Full, 16), (GroupKind::Window { tokens: 63 }, 16)]);
    setup.instance.groups[1].is_chunked = true;
    setup
}

/// The tokens and the blocks that are loaded for a prompt that begins with `shared` stored tokens.
fn hit(host: &mut Host, shared: u32) -> (u32, u64) {
    let before = host.stat("offload", metric::LOADED_BYTES);
    let tokens = host.serve(Prompt::new("request", (0..shared).chain([9999]))).loaded_tokens();
    host.settle();
    (tokens, (host.stat("offload", metric::LOADED_BYTES) - before) / BLOCK_BYTES)
}

#[test]
fn a_hit_loads_only_the_chunk_that_it_ends_in() {
    let mut host = start(offload(1 << 20), chunked());
    assert_eq!(hit(&mut host, 200), (0, 0));
    assert_eq!(hit(&mut host, 50), (48, 3 + 3));
    assert_eq!(hit(&mut host, 128), (128, 8));
    assert_eq!(hit(&mut host, 150), (144, 9 + 1));
}

#[test]
fn the_last_block_of_a_chunk_is_not_stored_since_no_hit_reads_it() {
    let mut host = start(offload(1 << 20), chunked());
    hit(&mut host, 128);
    assert_eq!(host.stat("offload", metric::STORED_BYTES), (8 + 6) * BLOCK_BYTES);
}

#[test]
fn only_a_window_can_be_chunked() {
    let mut instance = Setup::dense(1).instance;
    instance.groups[0].is_chunked = true;
    let error = offload(1 << 20).scheduler(&instance).err().unwrap();
    assert!(error.to_string().contains("group 0 is chunked, so it needs a window"), "{error}");
}
