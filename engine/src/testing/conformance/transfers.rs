//! Transfers to try a transport on.

use fastrand::Rng;

use crate::transfer::{Axis, Batch, Ends, Location, Shape, Transfer};

/// One run of `bytes`, between these offsets of each end's first region.
pub fn contiguous(source: u64, target: u64, bytes: u64) -> Transfer {
    let (bases, pages) = (vec![Ends::default()], vec![Ends { source, target }]);
    Transfer { batches: vec![Batch { bases, pages, shape: Shape::contiguous(bytes) }] }
}

/// A transfer between regions of these lengths, each of 1 MiB or more, that writes no byte twice.
///
/// Over the seeds come runs of one byte to many pages, odd offsets, gaps of every size, transposed
/// axes, and neighbours that touch at one end, both or neither.
pub fn random_transfer(seed: u64, source_lens: &[u64], target_lens: &[u64]) -> Transfer {
    let mut rng = Rng::with_seed(seed);
    let batch_count = rng.u64(1..=3);
    let batch = |index| {
        // Each batch writes its own slice of every target region.
        let room = Ends {
            source: source_lens.iter().min().map_or(0, |len| len / 2),
            target: target_lens.iter().min().map_or(0, |len| len / batch_count),
        };
        let (shape, pages) = random_pages(&mut rng, room);
        let base = |region| Ends {
            source: Location {
                region: rng.u32(..source_lens.len() as u32),
                offset: rng.u64(..room.source),
            },
            target: Location { region, offset: index * room.target },
        };
        Batch { bases: (0..target_lens.len() as u32).map(base).collect(), pages, shape }
    };
    Transfer { batches: (0..batch_count).map(batch).collect() }
}

fn random_pages(rng: &mut Rng, room: Ends<u64>) -> (Shape, Vec<Ends<u64>>) {
    let (shape, extent) = loop {
        let shape = random_shape(rng);
        let extent = shape.extent();
        if extent.source <= room.source && extent.target <= room.target {
            break (shape, extent);
        }
    };
    let mut slots = |extent: u64, room: u64| {
        let mut slots: Vec<_> = (0..(room / extent).min(24)).map(|slot| slot * extent).collect();
        if rng.bool() {
            rng.shuffle(&mut slots);
        }
        slots
    };
    let pages =
        slots(extent.source, room.source).into_iter().zip(slots(extent.target, room.target));
    (shape, pages.map(|(source, target)| Ends { source, target }).collect())
}

fn random_shape(rng: &mut Rng) -> Shape {
    let longest = [4, 300, 5000, 100_000][rng.usize(..4)];
    let run_bytes = rng.u64(1..=longest);
    let counts = [rng.u64(1..=4), rng.u64(1..=12)];
    let mut strides = || {
        let (slow, fast) = if rng.bool() { (0, 1) } else { (1, 0) };
        let mut gap = || [0, 0, rng.u64(..100), rng.u64(..9000)][rng.usize(..4)];
        let mut strides = [0; 2];
        strides[fast] = run_bytes + gap();
        strides[slow] = strides[fast] * counts[fast] + gap();
        strides
    };
    let (source, target) = (strides(), strides());
    let axis =
        |n: usize| Axis { count: counts[n], stride: Ends { source: source[n], target: target[n] } };
    Shape { outer: axis(0), inner: axis(1), run_bytes }
}
