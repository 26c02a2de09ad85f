//! A group's blocks with every gap taken out.

use super::grid::{Dimension, dimensions};
use super::{Group, Part, Strides};

/// A part on its way into a dense block.
struct View<'a> {
    part: &'a mut Part,
    /// Where it started.
    region: u32,
    offset: u64,
    /// The axes within a block that have yet to get a new stride, the outermost last.
    axes: Vec<Dimension>,
}

impl Group {
    /// The same parts in region 0, where block 0 fills the bytes that are returned. They keep their
    /// order, so that copies to and from there have long runs. The group has been checked.
    pub(crate) fn dense(&self) -> (Self, u64) {
        let mut dense = self.clone();
        let mut views = Vec::from_iter(dense.parts.iter_mut().map(|part| {
            let mut axes = dimensions(self, part);
            axes.retain(|axis| axis.name != "block");
            part.strides = Strides::default();
            View { region: part.region, offset: part.offset, part, axes }
        }));
        views.sort_by_key(|view| (view.region, view.offset));
        let bytes = pack(&mut views, 0);
        dense.parts.iter_mut().for_each(|part| part.strides.block = bytes);
        (dense, bytes)
    }
}

/// Places `views` from byte `start` on, and returns the bytes that they take.
fn pack(mut views: &mut [View], start: u64) -> u64 {
    let mut bytes = 0_u64;
    while let Some(first) = views.first() {
        // Views that take turns along one axis, as K and V do in each head, go on doing so.
        let outermost = |view: &View| view.axes.last().map(|axis| (axis.count, axis.stride));
        let takes_turns = |view: &&View| {
            (view.region, outermost(view)) == (first.region, outermost(first))
                && outermost(first).is_some_and(|(_, stride)| view.offset - first.offset < stride)
        };
        let count = views.iter().take_while(takes_turns).count().max(1);
        let together = views.split_off_mut(..count).expect("they were counted");
        bytes = bytes.saturating_add(pack_together(together, start.saturating_add(bytes)));
    }
    bytes
}

fn pack_together(views: &mut [View], start: u64) -> u64 {
    let axes: Vec<_> = views.iter_mut().filter_map(|view| view.axes.pop()).collect();
    let Some(Dimension { count, .. }) = axes.first() else {
        let part = &mut *views[0].part;
        (part.region, part.offset) = (0, start);
        return part.cell.len.into();
    };
    let stride = pack(views, start);
    for (View { part, .. }, axis) in views.iter_mut().zip(&axes) {
        match axis.name {
            "shard" => part.strides.shard = stride,
            "token" => part.strides.token = stride,
            _ => part.strides.kernel_block = stride,
        }
    }
    stride.saturating_mul((*count).into())
}
