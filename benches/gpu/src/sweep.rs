//! The speed of a copy, by the size of its pieces.

use std::slice::from_ref;

use kvferry::cuda::Device;
use kvferry::memory::{self, DeviceMemory};
use kvferry::transfer::{Batch, Ends, Shape, Transfer};

use crate::{gb_per_s, median, timed};

/// As many as a small model has layers.
const BASES: u64 = 16;

pub fn report(bytes: u64, rounds: u32) -> anyhow::Result<()> {
    let device = Device::open(0)?;
    device.prepare()?;
    let (pinned, one, other) =
        (device.allocate_pinned(bytes)?, device.allocate(bytes)?, device.allocate(bytes)?);
    pinned.write(
        0,
        &Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(bytes as usize)),
    )?;
    for (direction, source, target) in [
        ("to the GPU", &pinned, &one),
        ("within it", &one, &other),
        ("to the host", &other, &pinned),
    ] {
        let sizes = (8..=20).step_by(2).map(|power| 1 << power);
        for piece_bytes in sizes.filter(|piece_bytes| piece_bytes * BASES <= bytes) {
            let transfer = scattered(bytes, piece_bytes);
            let copy = || memory::copy(&transfer, from_ref(source), from_ref(target));
            let [time] = median(rounds, || Ok([timed(copy)?]))?;
            let gb_per_s = gb_per_s(transfer.bytes(), time);
            let result = serde_json::json!({
                "direction": direction, "piece_bytes": piece_bytes, "gb_per_s": gb_per_s,
            });
            println!("{result}");
        }
    }
    Ok(())
}

fn scattered(bytes: u64, piece_bytes: u64) -> Transfer {
    let pages_per_base = bytes / BASES / piece_bytes;
    let offsets = || {
        let mut offsets = Vec::from_iter((0..pages_per_base).map(|page| page * piece_bytes));
        fastrand::shuffle(&mut offsets);
        offsets.into_iter()
    };
    let pages = offsets().zip(offsets()).map(|(source, target)| Ends { source, target }).collect();
    let starts = (0..BASES).map(|base| base * pages_per_base * piece_bytes);
    let bases = starts.map(|at| Ends::default().plus(Ends { source: at, target: at })).collect();
    Transfer { batches: vec![Batch { bases, pages, shape: Shape::contiguous(piece_bytes) }] }
}
