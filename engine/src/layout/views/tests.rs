use super::*;

/// An array of two-byte elements without gaps.
fn dense(shape: &[u64]) -> View {
    let stride = |axis: usize| 2 * shape[axis + 1..].iter().product::<u64>();
    View::new("float16", 2, (0..shape.len()).map(|axis| (shape[axis], stride(axis))))
}

fn span(start: u32, len: u32, total: u32) -> Span {
    Span { start, len, total }
}

fn second_of_two() -> Shard {
    Shard::of(1, 2, 1).unwrap()
}

fn states(shapes: &[&[u64]]) -> Vec<PackedState> {
    let state =
        |shape: &&[u64]| PackedState { dtype: "half".into(), item_bytes: 2, shape: shape.to_vec() };
    shapes.iter().map(state).collect()
}

fn projection(label: &str, channels: u64, replicated: bool) -> Projection {
    Projection { label: label.into(), channels, replicated }
}

fn outline(layer: &Layer) -> Vec<(&str, u64, Span, Span)> {
    layer.parts.iter().map(|part| (&*part.name, part.offset, part.shard, part.cell)).collect()
}

#[test]
fn an_extent_reaches_just_past_the_last_element() {
    assert_eq!(View::new("float16", 2, [(3, 100), (4, 2)]).extent_bytes(), 208);
    assert_eq!(dense(&[3, 0]).extent_bytes(), 0);
}

#[test]
fn kernel_blocks_may_have_an_axis_of_their_own() {
    let view = View::new("uint8", 1, [(5, 1000), (2, 40), (1, 0), (8, 4), (4, 1)]);
    let layer = Layer::attention("it", &view, Shard::WHOLE, &Attention::new(16)).unwrap();
    let Part { kernel_blocks, strides, .. } = layer.parts[0];
    assert_eq!((layer.blocks, kernel_blocks), (5, 2));
    assert_eq!((strides.block, strides.kernel_block, strides.token), (1000, 40, 4));
    let error = Layer::attention("it", &view, Shard::WHOLE, &Attention::new(8)).unwrap_err();
    assert!(error.to_string().contains("[blocks, heads, tokens, content]"), "{error}");
}

#[test]
fn consecutive_replicas_hold_one_shard() {
    let starts = [0, 1, 2, 3].map(|rank| Shard::of(rank, 4, 2).unwrap().span(3).unwrap().start);
    assert_eq!(starts, [0, 0, 3, 3]);
    for (rank, ranks, replicas) in [(4, 4, 1), (0, 4, 3), (0, 4, 0), (0, 0, 0)] {
        assert!(Shard::of(rank, ranks, replicas).is_err(), "{rank} of {ranks} by {replicas}");
    }
}

#[test]
fn small_pages_make_up_a_block_and_a_remainder_is_left_out() {
    let view = dense(&[7, 2, 8, 4]);
    let layer = Layer::attention("kv", &view, second_of_two(), &Attention::new(16)).unwrap();
    assert_eq!(outline(&layer), [("kv", 0, span(2, 2, 4), Span::whole(8))]);
    assert_eq!((layer.blocks, layer.parts[0].kernel_blocks), (3, 2));
    let strides = Strides { block: 256, kernel_block: 128, shard: 64, token: 8 };
    assert_eq!(layer.parts[0].strides, strides);
}

#[test]
fn an_opaque_page_is_cut_between_heads_only_if_each_is_contiguous() {
    let opaque = Attention { opaque: Some("tiles"), ..Attention::new(8) };
    let by_token = View::new("float16", 2, [(4, 128), (2, 8), (8, 16), (4, 2)]);
    for (view, slots, bytes) in [(dense(&[4, 2, 8, 4]), 2, 64), (by_token, 1, 128)] {
        let layer = Layer::attention("kv", &view, Shard::WHOLE, &opaque).unwrap();
        assert_eq!(outline(&layer), [("kv", 0, Span::whole(slots), Span::whole(bytes))]);
        assert_eq!(layer.parts[0].opaque.as_deref(), Some("tiles 2x8x8"));
        assert_eq!(layer.parts[0].tokens_per_cell, 8);
    }
}

#[test]
fn a_state_stored_by_rows_has_a_part_for_each_and_they_move_together() {
    let view = View::new("float16", 2, [(4, 20), (5, 2), (2, 10)]);
    let layer = Layer::state("conv", &view, second_of_two()).unwrap();
    let rows =
        [("conv", 0, span(5, 5, 10), span(0, 2, 4)), ("conv", 10, span(5, 5, 10), span(2, 2, 4))];
    assert_eq!(outline(&layer), rows);
    let places: Vec<_> = layer.parts_at(3, 100).map(|part| (part.region, part.offset)).collect();
    assert_eq!(places, [(3, 100), (3, 110)]);
}

#[test]
fn each_projection_is_sharded_by_itself_and_the_next_state_is_aligned() {
    let states = states(&[&[6, 3], &[2, 4]]);
    let projections = [projection("x", 4, false), projection("b", 2, true)];
    let packed =
        Packed { alignment_bytes: 64, projections: Some(&projections), ..Packed::new(&states) };
    let layer = Layer::packed("m", &dense(&[4, 1, 1, 40]), second_of_two(), &packed).unwrap();
    let expected = [
        ("m.x", 0, span(4, 4, 8), Span::whole(6)),
        ("m.b", 24, Span::whole(2), Span::whole(6)),
        ("m.state", 64, span(2, 2, 4), Span::whole(8)),
    ];
    assert_eq!(outline(&layer), expected);
}

#[test]
fn states_whose_division_is_unknown_stay_whole() {
    let (states, pages) = (states(&[&[6, 3], &[2]]), dense(&[4, 1, 1, 20]));
    let layer = Layer::packed("m", &pages, second_of_two(), &Packed::new(&states)).unwrap();
    let mine = span(1, 1, 2);
    let expected = [("m.state0", 0, mine, Span::whole(36)), ("m.state1", 36, mine, Span::whole(4))];
    assert_eq!(outline(&layer), expected);
}

#[test]
fn a_view_that_is_not_what_it_is_said_to_be_is_refused_by_name() {
    let attention = |view| Layer::attention("it", &view, Shard::WHOLE, &Attention::new(16));
    let packed = |shape, channels| {
        let (states, projections) = (states(&[shape]), [projection("x", channels, false)]);
        let packed = Packed { projections: Some(&projections), ..Packed::new(&states) };
        Layer::packed("it", &dense(&[4, 1, 1, 20]), Shard::WHOLE, &packed)
    };
    for (layer, complaint) in [
        (attention(dense(&[4, 16, 4])), "[blocks, heads, tokens, content]"),
        (attention(dense(&[4, 2, 5, 4])), "pages of 5 tokens"),
        (attention(dense(&[4, 2, 0, 4])), "pages of 0 tokens"),
        (attention(dense(&[4, 1 << 32, 16, 4])), "the limit is 2^32"),
        (Layer::state("it", &dense(&[4]), Shard::WHOLE), "[blocks, channels, ...]"),
        (packed(&[7, 3], 7), "pages of 40 bytes"),
        (packed(&[6, 3], 5), "projections of 5"),
        (packed(&[6], 6), "two axes"),
    ] {
        let message = layer.unwrap_err().to_string();
        assert!(message.starts_with("`it` ") && message.contains(complaint), "{message}");
    }
}
