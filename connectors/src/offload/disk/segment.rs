//! Reads what a file says of itself.

use std::fs::{File, Metadata};
use std::io;

use super::drive::{Buffer, Drive, Fault};
use super::format::{
    Description, ENTRY_BYTES, Flaw, Geometry, Header, Name, PAGE_BYTES, SegmentId, damaged, pages,
};

/// A record's index, and what the table says of it.
pub(super) type Entry = (u32, Result<Name, Flaw>);

pub(super) enum Unreadable {
    /// The file is as it is.
    Flawed(Flaw),
    /// The drive may give it later.
    Failed(io::Error),
}

impl From<Flaw> for Unreadable {
    fn from(flaw: Flaw) -> Self {
        Self::Flawed(flaw)
    }
}

impl From<io::Error> for Unreadable {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Unreadable> for Fault {
    fn from(unreadable: Unreadable) -> Self {
        match unreadable {
            Unreadable::Flawed(flaw) => flaw.into(),
            Unreadable::Failed(error) => error.into(),
        }
    }
}

pub(super) struct Segment<'a> {
    drive: &'a Drive,
    file: File,
    pub metadata: Metadata,
    buffer: Buffer,
}

impl<'a> Segment<'a> {
    pub fn open(drive: &'a Drive, id: SegmentId) -> io::Result<Self> {
        let file = drive.open(id, false)?;
        Ok(Self { drive, metadata: file.metadata()?, file, buffer: Buffer::default() })
    }

    pub fn read(&mut self, offset: u64, bytes: u64) -> io::Result<&[u8]> {
        self.drive.read(&self.file, offset, bytes, &mut self.buffer)
    }

    pub fn header(&mut self) -> Result<Header, Unreadable> {
        Ok(Header::decode(self.read(0, PAGE_BYTES)?)?)
    }

    pub fn description(&mut self, header: &Header) -> Result<Description, Unreadable> {
        let range = header.description_range();
        let bytes = self.read(0, pages(range.end as u64))?.get(range);
        Ok(Description::decode(
            bytes.ok_or_else(|| damaged("it is cut short"))?,
            header.description,
        )?)
    }

    /// The entries that have been written, from record `first` on.
    pub fn entries(&mut self, geometry: &Geometry, first: u32) -> Result<Vec<Entry>, Unreadable> {
        let (table, skipped) = (geometry.table(), u64::from(first) * ENTRY_BYTES as u64);
        let start = table.start + skipped - skipped % PAGE_BYTES;
        let bytes = self.read(start, table.end - start)?;
        if (bytes.len() as u64) < table.end - start {
            return Err(damaged("it is cut short").into());
        }
        let (entries, _) = bytes[(skipped % PAGE_BYTES) as usize..].as_chunks();
        let entries = (first..geometry.header.capacity).zip(entries);
        Ok(entries.filter_map(|(record, entry)| Some((record, Name::of_entry(entry)?))).collect())
    }
}
