//! What only version 2 has, and its block tables, which are short where blocks are neighbours.
//!
//! A table is its length, and then its stretches of consecutive ids. A stretch is its distance
//! from the end of the one before, times two, plus one if its length follows. Otherwise that is 1.

use std::sync::Arc;

use super::format::{Format, Malformed, Reader, Writer};
use crate::config::limits::{ATTACHMENT_BYTES, FRAME_BYTES, OFFER_BLOCKS};
use crate::layout::BlockId;
use crate::plan::Mark;
use crate::ticket::Ticket;

/// An attachment.
impl Format for Arc<[u8]> {
    fn put(&self, writer: &mut Writer<'_>) {
        put_bytes(self, writer);
    }

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        take_bytes(reader, "an attachment", ATTACHMENT_BYTES).map(Self::from)
    }
}

/// A call, or its answer.
impl Format for Box<[u8]> {
    fn put(&self, writer: &mut Writer<'_>) {
        put_bytes(self, writer);
    }

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        take_bytes(reader, "a call", FRAME_BYTES).map(Self::from)
    }
}

/// Their number, and then all at once.
fn put_bytes(bytes: &[u8], writer: &mut Writer<'_>) {
    bytes.len().put(writer);
    writer.bytes.extend_from_slice(bytes);
}

fn take_bytes<'a>(reader: &mut Reader<'a>, what: &str, most: usize) -> Result<&'a [u8], Malformed> {
    let len = Some(usize::take(reader)?).filter(|len| *len <= most);
    len.and_then(|len| reader.bytes.split_off(..len))
        .ok_or_else(|| Malformed::Other(format!("{what} is cut short, or over {most} bytes")))
}

impl Format for Mark {
    fn put(&self, writer: &mut Writer<'_>) {
        self.0.to_vec().put(writer);
    }

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        Vec::take(reader).map(|tokens| Self(tokens.into()))
    }
}

impl Format for Ticket {
    fn put(&self, writer: &mut Writer<'_>) {
        self.to_string().put(writer);
    }

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        String::take(reader)?.parse().map_err(Malformed::because)
    }
}

pub(super) fn put_tables(tables: &[Vec<BlockId>], writer: &mut Writer<'_>) {
    tables.len().put(writer);
    for table in tables {
        table.len().put(writer);
        let mut end = 0;
        for stretch in table.chunk_by(|before, after| before.checked_add(1) == Some(*after)) {
            let (first, is_long) = (i64::from(stretch[0]), stretch.len() > 1);
            ((first - end) * 2 + i64::from(is_long)).put(writer);
            if is_long {
                stretch.len().put(writer);
            }
            end = first + stretch.len() as i64;
        }
    }
}

/// A few bytes can stand for many ids, so their number is bounded before any is made.
pub(super) fn take_tables(reader: &mut Reader<'_>) -> Result<Vec<Vec<BlockId>>, Malformed> {
    let (count, mut room) = (usize::take(reader)?, OFFER_BLOCKS);
    let too_many = || Malformed::Other(format!("an offer lists at most {OFFER_BLOCKS} blocks"));
    let take_next = |_| {
        let len = usize::take(reader)?;
        room = room.checked_sub(len.saturating_add(1)).ok_or_else(too_many)?;
        take_table(len, reader)
    };
    (0..count).map(take_next).collect()
}

fn take_table(len: usize, reader: &mut Reader<'_>) -> Result<Vec<BlockId>, Malformed> {
    let (mut table, mut end) = (Vec::with_capacity(len), 0);
    while table.len() < len {
        let head = i64::take(reader)?;
        let count = if head & 1 == 1 { usize::take(reader)? } else { 1 };
        if !(1..=len - table.len()).contains(&count) {
            return Err(Malformed::because("a stretch of blocks does not fit its table"));
        }
        let first = end + (head >> 1);
        end = first + count as i64;
        let id = |id| {
            BlockId::try_from(id).map_err(|_| Malformed::because("a block id is out of range"))
        };
        table.extend(id(first)?..=id(end - 1)?);
    }
    Ok(table)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Version;

    fn encoded(tables: &[Vec<BlockId>]) -> Vec<u8> {
        let mut bytes = Vec::new();
        put_tables(tables, &mut Writer { version: Version::V2, bytes: &mut bytes });
        bytes
    }

    fn decoded(bytes: &[u8]) -> Result<Vec<Vec<BlockId>>, String> {
        take_tables(&mut Reader { version: Version::V2, bytes }).map_err(|error| error.to_string())
    }

    #[test]
    fn any_table_comes_back_and_takes_at_most_five_bytes_a_block() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut last = 0_u32;
            let next = || {
                let choices =
                    [last.wrapping_add(1), last.wrapping_sub(1), 0, u32::MAX, rng.u32(..)];
                last = rng.choice(choices).unwrap();
                last
            };
            let tables = vec![Vec::new(), std::iter::repeat_with(next).take(40).collect()];
            assert!(encoded(&tables).len() <= 3 + 5 * 40);
            assert_eq!(decoded(&encoded(&tables)), Ok(tables));
        }
    }

    #[test]
    fn a_million_neighbours_take_a_few_bytes() {
        assert_eq!(encoded(&[(7..1_000_007).collect()]), [1, 192, 132, 61, 30, 192, 132, 61]);
    }

    #[test]
    fn a_few_bytes_cannot_stand_for_more_than_an_offer_or_for_ids_that_are_none() {
        let half = Vec::from_iter(0..OFFER_BLOCKS as u32 / 2);
        assert!(decoded(&encoded(&[half.clone(), half])).unwrap_err().contains("at most"));
        for (bytes, cause) in [
            (&[1, 2, 2, 3][..], "does not fit"),
            (&[1, 2, 2, 0], "does not fit"),
            (&[1, 1, 3], "out of range"),
            (&[1, 1, 252, 255, 255, 255, 255, 255, 255, 255, 255, 1], "out of range"),
        ] {
            assert!(decoded(bytes).unwrap_err().contains(cause), "{bytes:?}");
        }
    }
}
