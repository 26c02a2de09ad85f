//! The kernel's argument, and the tables that it reads.

use kvferry_engine::transfer::{Axis, Ends, Shape};

/// The widest access that the kernel makes.
const WIDEST_WORD_BYTES: u64 = 16;

/// An entry of a table, and a stride. `Ends` in `copy.cu`.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(16))]
pub(super) struct Pair {
    source: u64,
    target: u64,
}

impl From<Ends<u64>> for Pair {
    fn from(Ends { source, target }: Ends<u64>) -> Self {
        Self { source, target }
    }
}

/// Lets the kernel divide a number below 2^31 by `value` with a multiplication and a shift.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Divisor {
    value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    fn new(value: u64) -> Self {
        let power = value.next_power_of_two();
        let multiplier = ((power - value) << 32) / value + 1;
        Self { value: value as u32, multiplier: multiplier as u32, shift: power.ilog2() }
    }
}

/// `Launch` in `copy.cu`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Launch {
    outer_stride: Pair,
    inner_stride: Pair,
    bases: u64,
    pages: u64,
    run_words: Divisor,
    inner_count: Divisor,
    outer_count: Divisor,
    page_count: Divisor,
    pub words: u32,
    word_bytes: u32,
}

impl Launch {
    /// A copy of at least one byte and less than 2 GiB. On the device, `bases` are to be at
    /// `table_address`, and `pages` right after them.
    pub fn new(bases: &[Ends<u64>], pages: &[Ends<u64>], shape: Shape, table_address: u64) -> Self {
        let repeated = |axis: &&Axis| axis.count > 1;
        let axes = [shape.outer, shape.inner];
        let strides = axes.iter().filter(repeated).map(|axis| &axis.stride);
        let offsets = bases.iter().chain(pages).chain(strides);
        let bits = offsets.fold(shape.run_bytes, |bits, ends| bits | ends.source | ends.target);
        let word_bytes = 1 << (bits | WIDEST_WORD_BYTES).trailing_zeros();
        let bytes = bases.len() as u64 * pages.len() as u64 * shape.bytes();
        assert!((1..1 << 31).contains(&bytes));
        Self {
            outer_stride: shape.outer.stride.into(),
            inner_stride: shape.inner.stride.into(),
            bases: table_address,
            pages: table_address + (bases.len() * size_of::<Pair>()) as u64,
            run_words: Divisor::new(shape.run_bytes / word_bytes),
            inner_count: Divisor::new(shape.inner.count),
            outer_count: Divisor::new(shape.outer.count),
            page_count: Divisor::new(pages.len() as u64),
            words: (bytes / word_bytes) as u32,
            word_bytes: word_bytes as u32,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_argument_has_the_size_and_alignment_that_the_ptx_declares() {
        let (align, size) = (align_of::<Launch>(), size_of::<Launch>());
        let declaration = format!(".param .align {align} .b8 kvferry_copy_param_0[{size}]");
        assert!(super::super::PTX.contains(&declaration), "{declaration}");
    }

    #[test]
    fn a_divisor_divides_every_number_below_two_to_the_31() {
        let mut rng = fastrand::Rng::with_seed(1);
        let edges = (0..31).flat_map(|bit| [1 << bit, (1 << bit) + 1, (2 << bit) - 1]);
        for value in edges.chain(1..2000).collect::<Vec<u32>>() {
            let Divisor { multiplier, shift, .. } = Divisor::new(value.into());
            let last = i32::MAX as u32;
            let multiple = last / value * value;
            for n in [0, value - 1, value, multiple - 1, multiple, last, rng.u32(..last)] {
                let high = ((u64::from(n) * u64::from(multiplier)) >> 32) as u32;
                assert_eq!((high + n) >> shift, n / value, "{n} / {value}");
            }
        }
    }
}
