use super::*;
use crate::layout::{Group, GroupKind, Layout, Part, Span, Strides};
use crate::memory::Region;

/// Heads 2 and 3 of 4, token-major, in blocks of 4 tokens. A cell has 12 bytes, in `views`.
fn cache(kind: GroupKind, views: &[std::ops::Range<u32>]) -> Cache {
    let view = |bytes: &std::ops::Range<u32>| {
        let cell = Span { start: bytes.start, len: bytes.end - bytes.start, total: 12 };
        let strides = Strides { block: 100, kernel_block: 0, token: 24, shard: 12 };
        let heads = Span { start: 2, len: 2, total: 4 };
        Part::new("kv", "fp8", heads, cell, strides).at(0, bytes.start.into())
    };
    let mut group = Group::new(kind, 4, 5, views.iter().map(view).collect());
    group.null_block = Some(0);
    Cache::new(Layout::new("tiny", vec![group]), vec![Region::allocate(500).unwrap()]).unwrap()
}

fn whole_cells(kind: GroupKind) -> Cache {
    cache(kind, std::slice::from_ref(&(0..12)))
}

fn request(tokens: std::ops::Range<u32>, blocks: &[BlockId]) -> [Wanted; 1] {
    [Wanted::new(tokens, blocks.to_vec())]
}

fn memory(cache: &Cache) -> Vec<u8> {
    let mut bytes = vec![0; 500];
    cache.regions()[0].read(0, &mut bytes).unwrap();
    bytes
}

#[test]
fn every_flipped_byte_of_a_request_is_caught_and_named_and_no_other() {
    let (cache, content) = (whole_cells(GroupKind::Full), Content::uniform(1));
    let request = request(1..7, &[3, 1]);
    assert_eq!(fill(&cache, &content, &request).unwrap(), 6 * 24);
    for (at, byte) in (0..).zip(memory(&cache)) {
        cache.regions()[0].write(at.into(), &[byte ^ 1]).unwrap();
        let (block, slot): (u32, u32) = (at / 100, at % 100 / 24);
        let token = match (block, slot) {
            (3, 1..4) => Some(slot),
            (1, 0..3) => Some(4 + slot),
            _ => None,
        };
        let named = token.map(|token| Mismatch {
            part: "kv".into(),
            head: 2 + at % 100 % 24 / 12,
            token,
            byte: at % 100 % 12,
            block,
            found: byte ^ 1,
            expected: byte,
        });
        match check(&cache, &content, &request) {
            Ok(bytes) => assert_eq!((bytes, named), (6 * 24, None)),
            Err(PatternError::Mismatch(found)) => assert_eq!(Some(*found), named),
            Err(other) => panic!("{other}"),
        }
        cache.regions()[0].write(at.into(), &[byte]).unwrap();
    }
}

#[test]
fn a_cell_has_the_same_bytes_however_views_cut_it() {
    let filled = |cache: Cache| {
        fill(&cache, &Content::uniform(1), &request(0..8, &[4, 2])).unwrap();
        memory(&cache)
    };
    let whole = filled(whole_cells(GroupKind::Full));
    for cut in 1..11 {
        assert_eq!(filled(cache(GroupKind::Full, &[0..cut, cut..cut + 1, cut + 1..12])), whole);
    }
}

#[test]
fn no_two_cells_are_alike() {
    let cache = whole_cells(GroupKind::Full);
    fill(&cache, &Content::uniform(0), &request(0..16, &[1, 2, 3, 4])).unwrap();
    let memory = memory(&cache);
    let cells = memory[100..].chunks(100).flat_map(|block| block[..96].chunks(12));
    assert_eq!(cells.collect::<std::collections::HashSet<_>>().len(), 32);
}

#[test]
fn requests_agree_as_far_as_their_chunks_do() {
    let cache = whole_cells(GroupKind::Full);
    fill(&cache, &Content::chunked(3, vec![7, 8, 9]), &request(0..8, &[1, 2])).unwrap();
    let other = Content::chunked(3, vec![7, 8, 1]);
    assert_eq!(check(&cache, &other, &request(0..6, &[1, 2])).unwrap(), 6 * 24);
    let error = check(&cache, &other, &request(0..8, &[1, 2])).unwrap_err();
    assert!(error.to_string().starts_with("kv, head 2, token 6, byte 0 (in block 2)"), "{error}");
}

#[test]
fn a_window_is_filled_where_it_has_blocks_and_checked_only_within() {
    let (cache, content) = (whole_cells(GroupKind::Window { tokens: 3 }), Content::uniform(1));
    let request = request(0..10, &[0, 2, 1]);
    assert_eq!(fill(&cache, &content, &request).unwrap(), 6 * 24);
    assert_eq!(check(&cache, &content, &request).unwrap(), 3 * 24);
    assert_eq!(memory(&cache)[..100], [0; 100]);
}

#[test]
fn a_state_of_another_length_or_a_poisoned_one_fails() {
    let (cache, content) = (whole_cells(GroupKind::State), Content::uniform(1));
    assert_eq!(fill(&cache, &content, &request(0..7, &[0, 3])).unwrap(), 24);
    assert_eq!(check(&cache, &content, &request(5..7, &[0, 3])).unwrap(), 24);
    assert!(check(&cache, &content, &request(0..6, &[0, 3])).is_err());
    poison(&cache, &request(0..7, &[0, 3])).unwrap();
    assert!(check(&cache, &content, &request(0..7, &[0, 3])).is_err());
}

#[test]
fn tables_that_do_not_suit_the_cache_are_refused() {
    let cache = whole_cells(GroupKind::Full);
    let refusal = |request: &[Wanted]| poison(&cache, request).unwrap_err().to_string();
    assert_eq!(refusal(&[]), "0 block tables for 1 groups");
    assert_eq!(refusal(&request(0..5, &[1])), "a table of 1 blocks does not reach token 4");
    assert_eq!(refusal(&request(0..4, &[5])), "no block 5 in a pool of 5");
}
