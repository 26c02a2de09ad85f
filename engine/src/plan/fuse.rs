//! Joins runs that are neighbours at both ends: along an axis, across bases and across pages.

use std::collections::BTreeMap;

use crate::transfer::{Axis, Batch, Ends, Shape};

/// Appends batches that copy the same bytes as `batch`, in longer runs where there are any.
///
/// Joining along one axis can make neighbours along another (K with V, then tokens, then layers),
/// so it starts over whenever a run grows. A run at least doubles then, which bounds the depth.
pub(super) fn fuse(batch: Batch, fused: &mut Vec<Batch>) {
    let Batch { bases, pages, shape } = batch;
    let shape = collapse(shape);
    let run = Ends { source: shape.run_bytes, target: shape.run_bytes };
    let longer = |times: usize| Shape { run_bytes: shape.run_bytes * times as u64, ..shape };

    let (bases, mut chained_bases) = chains(bases, |base| base.plus(run));
    while let Some((times, chained)) = chained_bases.pop_first() {
        // The list of pages is as long as the request, so its last user takes it.
        if bases.is_empty() && chained_bases.is_empty() {
            return fuse(Batch { bases: chained, pages, shape: longer(times) }, fused);
        }
        fuse(Batch { bases: chained, pages: pages.clone(), shape: longer(times) }, fused);
    }
    if bases.is_empty() {
        return;
    }
    let (pages, chained_pages) = chains(pages, |page| Ends {
        source: page.source + run.source,
        target: page.target + run.target,
    });
    for (times, pages) in chained_pages {
        fuse(Batch { bases: bases.clone(), pages, shape: longer(times) }, fused);
    }
    if !pages.is_empty() {
        fused.push(Batch { bases, pages, shape });
    }
}

/// Splits `starts` into those that stand alone and, by length, the heads of chains in which each
/// is the `next` of the one before.
fn chains<T: Copy + PartialEq>(
    mut starts: Vec<T>,
    next: impl Fn(T) -> T,
) -> (Vec<T>, BTreeMap<usize, Vec<T>>) {
    let (mut alone, mut seen, mut chained) = (0, 0, BTreeMap::<_, Vec<_>>::new());
    while let Some(chain) = starts[seen..].chunk_by(|before, after| next(*before) == *after).next()
    {
        let (head, len) = (chain[0], chain.len());
        if len == 1 {
            starts[alone] = head;
            alone += 1;
        } else {
            chained.entry(len).or_default().push(head);
        }
        seen += len;
    }
    starts.truncate(alone);
    starts.shrink_to_fit();
    (starts, chained)
}

/// The same runs with as few axes as will do. A lone axis is the inner one.
fn collapse(shape: Shape) -> Shape {
    let Shape { outer, inner, run_bytes } = shape;
    let continues = |axis: Axis, count: u64, stride: Ends<u64>| {
        axis.stride == Ends { source: count * stride.source, target: count * stride.target }
    };
    if inner.count == 1 && outer.count == 1 {
        Shape::contiguous(run_bytes)
    } else if inner.count == 1 {
        collapse(Shape { outer: Axis::ONCE, inner: outer, run_bytes })
    } else if continues(inner, run_bytes, Ends { source: 1, target: 1 }) {
        collapse(Shape { outer, inner: Axis::ONCE, run_bytes: run_bytes * inner.count })
    } else if continues(outer, inner.count, inner.stride) {
        let inner = Axis { count: inner.count * outer.count, ..inner };
        Shape { outer: Axis::ONCE, inner, run_bytes }
    } else {
        shape
    }
}
