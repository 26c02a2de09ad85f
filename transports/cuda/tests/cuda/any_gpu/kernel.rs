//! The kernel's copies, against the same copies on the CPU.

use std::slice::from_ref;

use kvferry_engine::memory::{self, DeviceMemory, Region};
use kvferry_engine::testing::conformance::random_transfer;
use kvferry_engine::transfer::{Ends, Transfer};

use super::device;
use crate::copies::{check_shapes, reversed};
use crate::{contents, noise};

/// To the GPU, within it, and from it.
fn check_every_direction(bytes: u64, transfers: impl IntoIterator<Item = Transfer>) {
    let device = device();
    device.prepare().unwrap();
    let pinned = device.allocate_pinned(bytes).unwrap();
    let [one, other] = [(); 2].map(|()| device.allocate(bytes).unwrap());
    let [source, expected] = [(); 2].map(|()| Region::allocate(bytes).unwrap());
    let (pattern, background) = (noise(1, bytes), noise(2, bytes));
    source.write(0, &pattern).unwrap();
    for (number, transfer) in transfers.into_iter().enumerate() {
        expected.write(0, &background).unwrap();
        memory::copy(&transfer, from_ref(&source), from_ref(&expected)).unwrap();
        for (direction, (from, to)) in
            (0..).zip([(&pinned, &one), (&one, &other), (&other, &pinned)])
        {
            from.write(0, &pattern).unwrap();
            to.write(0, &background).unwrap();
            memory::copy(&transfer, from_ref(from), from_ref(to)).unwrap();
            assert!(
                contents(to) == contents(&expected),
                "transfer {number}, direction {direction}"
            );
        }
    }
}

#[test]
fn every_shape_lands_as_it_does_on_the_host() {
    let device = device();
    device.prepare().unwrap();
    check_shapes(|bytes| device.allocate(bytes).unwrap());
}

#[test]
fn random_transfers_land_exactly() {
    const BYTES: u64 = 1 << 20;
    check_every_direction(BYTES, (0..40).map(|seed| random_transfer(seed, &[BYTES], &[BYTES])));
}

#[test]
fn one_odd_number_anywhere_narrows_every_access() {
    type Field = fn(&mut Transfer) -> &mut u64;
    let fields: [Field; 9] = [
        |it| &mut it.batches[0].bases[0].source.offset,
        |it| &mut it.batches[0].bases[0].target.offset,
        |it| &mut it.batches[0].pages[1].source,
        |it| &mut it.batches[0].pages[1].target,
        |it| &mut it.batches[0].shape.outer.stride.source,
        |it| &mut it.batches[0].shape.outer.stride.target,
        |it| &mut it.batches[0].shape.inner.stride.source,
        |it| &mut it.batches[0].shape.inner.stride.target,
        |it| &mut it.batches[0].shape.run_bytes,
    ];
    let nudged = |(field, by): (Field, u64)| {
        let mut transfer = reversed(3, 1024);
        let shape = &mut transfer.batches[0].shape;
        (shape.outer.count, shape.outer.stride) = (2, Ends { source: 64, target: 256 });
        (shape.inner.count, shape.inner.stride) = (3, Ends { source: 192, target: 64 });
        shape.run_bytes = 32;
        *field(&mut transfer) += by;
        transfer
    };
    let cases = fields.into_iter().flat_map(|field| [1, 2, 4, 8].map(|by| (field, by)));
    check_every_direction(4096, cases.map(nudged));
}

#[test]
fn more_pages_or_bases_than_a_table_holds_land_exactly() {
    const PIECES: u64 = 40_000;
    let pages = reversed(PIECES, 16);
    let mut bases = pages.clone();
    let batch = &mut bases.batches[0];
    batch.bases = batch.pages.iter().map(|page| Ends::default().plus(*page)).collect();
    batch.pages = vec![Ends::default()];
    check_every_direction(PIECES * 16, [pages, bases]);
}
