//! Version 1 of the files in a store's folder. `docs/disk-format.md` spells it out.
//!
//! Users keep these files across releases. So every type here is the format's own, and a key is only
//! ever added, for the servers that need it.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use kvferry_engine::Digest;
use kvferry_engine::layout::{Group, GroupKind, Layout, Part, Slice, Span, Strides};
use serde::{Deserialize, Serialize};
use twox_hash::{XxHash3_64, XxHash3_128};

pub(super) const VERSION: u32 = 1;
const MAGIC: [u8; 8] = *b"kvferry\n";
/// Direct I/O works in multiples of this on every drive.
pub(super) const PAGE_BYTES: u64 = 4096;
pub(super) const HEADER_BYTES: usize = 72;
pub(super) const ENTRY_BYTES: usize = 40;
const TRAILER_BYTES: usize = 96;
const CHECKSUM_BYTES: usize = 16;

/// Records in a file. Its table is read whole, and leaves the index under one lock.
pub(super) const MAX_CAPACITY: u32 = 4096;
/// That of the largest models on 64 ranks has under two megabytes.
pub(super) const MAX_DESCRIPTION_BYTES: u32 = 16 << 20;
/// One rank's share of one block, which is read whole. The largest states have a tenth of it.
const MAX_PIECE_BYTES: u64 = 2 << 30;
const MAX_PIECES: usize = 1024;

/// Names a file, by the microsecond in which it was begun.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(in crate::offload) struct SegmentId(pub u64);

impl SegmentId {
    /// `None` for any file that is not the store's.
    pub fn parse(name: &str) -> Option<Self> {
        let digits = name.strip_prefix("kv-")?.strip_suffix(".kvf")?;
        u64::from_str_radix(digits, 16).ok().map(Self).filter(|id| id.to_string() == name)
    }
}

impl fmt::Display for SegmentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kv-{:016x}.kvf", self.0)
    }
}

/// Why a file or a record cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Flaw {
    Damaged(String),
    /// Its header has not been written. Another server may be about to.
    Blank,
    /// It is whole, and in a form that this release does not know. Others may.
    Version(String),
}

pub(super) fn damaged(what: impl fmt::Display) -> Flaw {
    Flaw::Damaged(what.to_string())
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Damaged(what) | Self::Version(what) => f.write_str(what),
            Self::Blank => f.write_str("it has no header"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    /// Which of the description's groups the records are blocks of.
    pub group: u32,
    pub capacity: u32,
    pub description_bytes: u32,
    pub description: Digest,
}

impl Header {
    pub fn encode(&self) -> Vec<u8> {
        let numbers = [VERSION, self.group, self.capacity, self.description_bytes];
        let mut bytes = [&MAGIC[..], numbers.map(u32::to_le_bytes).as_flattened()].concat();
        bytes.extend(self.description.0);
        bytes.extend(checksum(&bytes));
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Flaw> {
        if bytes.iter().all(|&byte| byte == 0) {
            return Err(Flaw::Blank);
        }
        let torn = || damaged("its header is torn or altered");
        let mut bytes = *bytes
            .first_chunk::<HEADER_BYTES>()
            .filter(|it| it.starts_with(&MAGIC))
            .ok_or_else(torn)?;
        let [version, group, capacity, description_bytes] =
            [8, 12, 16, 20].map(|at| number(&bytes, at));
        // A later header may be checked in any way, but one of ours must not pass for it by a flip.
        bytes[8..12].copy_from_slice(&VERSION.to_le_bytes());
        if version > VERSION && !is_intact(&bytes) {
            return Err(Flaw::Version(format!("it has format {version}, of a later release")));
        } else if version != VERSION || !is_intact(&bytes) {
            return Err(torn());
        } else if !(1..=MAX_CAPACITY).contains(&capacity)
            || description_bytes > MAX_DESCRIPTION_BYTES
        {
            return Err(damaged("its header is beyond the format's limits"));
        }
        Ok(Self { group, capacity, description_bytes, description: digest(&bytes, 24) })
    }

    pub fn description_range(&self) -> Range<usize> {
        HEADER_BYTES..HEADER_BYTES + self.description_bytes as usize
    }
}

/// What computed a file's KV, and where each of its bytes lies in logical coordinates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Description {
    pub model: String,
    pub fingerprint: BTreeMap<String, String>,
    pub hashing: String,
    pub hash_tokens: u32,
    pub groups: Vec<StoredGroup>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StoredGroup {
    pub is_state: bool,
    pub tokens_per_block: u32,
    /// Together they are a block. Each is what one rank had, and replicas count once.
    pub pieces: Vec<Piece>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Piece {
    pub bytes: u64,
    parts: Vec<StoredPart>,
    /// Rank, ranks and interleave, unless the piece has all of the block's tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    slice: Option<[u32; 3]>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredPart {
    name: String,
    dtype: String,
    offset: u64,
    /// Start, length and total.
    shard: [u32; 3],
    cell: [u32; 3],
    kernel_blocks: u32,
    tokens_per_cell: u32,
    opaque: Option<String>,
    /// Between kernel blocks, cells and heads.
    strides: [u64; 3],
    /// Only a reader's own are used.
    #[serde(skip)]
    columns: Vec<u32>,
}

impl Description {
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("its keys are strings")
    }

    pub fn decode(bytes: &[u8], expected: Digest) -> Result<Self, Flaw> {
        if Digest::of(bytes) != expected {
            return Err(damaged("its description is torn or altered"));
        }
        let unreadable = |cause: &dyn fmt::Display| {
            Flaw::Version(format!("its description may be a later release's: {cause}"))
        };
        let description: Self = serde_json::from_slice(bytes).map_err(|it| unreadable(&it))?;
        for group in &description.groups {
            if group.pieces.len() > MAX_PIECES
                || group.pieces.iter().any(|it| it.bytes > MAX_PIECE_BYTES)
            {
                return Err(unreadable(&"a block is beyond the format's limits"));
            }
            for piece in &group.pieces {
                group.layout_of(piece).check(&[piece.bytes]).map_err(|it| unreadable(&it))?;
            }
        }
        Ok(description)
    }
}

impl StoredGroup {
    /// The piece as a cache of one block. A window's blocks are stored whole, like any other.
    pub fn layout_of(&self, piece: &Piece) -> Layout {
        let span = |[start, len, total]: [u32; 3]| Span { start, len, total };
        let part = |it: &StoredPart| {
            let [kernel_block, token, shard] = it.strides;
            let strides = Strides { block: piece.bytes, kernel_block, token, shard };
            let mut part = Part::new(&it.name, &it.dtype, span(it.shard), span(it.cell), strides);
            (part.kernel_blocks, part.tokens_per_cell) = (it.kernel_blocks, it.tokens_per_cell);
            (part.opaque, part.columns) = (it.opaque.clone(), it.columns.clone());
            part.at(0, it.offset)
        };
        let kind = if self.is_state { GroupKind::State } else { GroupKind::Full };
        let parts = piece.parts.iter().map(part).collect();
        let mut group = Group::new(kind, self.tokens_per_block, 1, parts);
        if let Some([rank, ranks, interleave]) = piece.slice {
            group.slice = Slice { rank, ranks, interleave };
        }
        Layout::new("", vec![group])
    }
}

impl Piece {
    /// What a slot of `group` holds, if that is anything.
    pub fn of(group: &Group) -> Option<Self> {
        let span = |Span { start, len, total }| [start, len, total];
        let part = |it: &Part| StoredPart {
            name: it.name.clone(),
            dtype: it.dtype.clone(),
            offset: it.offset,
            shard: span(it.shard),
            cell: span(it.cell),
            kernel_blocks: it.kernel_blocks,
            tokens_per_cell: it.tokens_per_cell,
            opaque: it.opaque.clone(),
            strides: [it.strides.kernel_block, it.strides.token, it.strides.shard],
            columns: it.columns.clone(),
        };
        let bytes = group.parts.first()?.strides.block;
        let Slice { rank, ranks, interleave } = group.slice;
        let slice = (!group.slice.is_whole()).then_some([rank, ranks, interleave]);
        Some(Self { bytes, parts: group.parts.iter().map(part).collect(), slice })
    }
}

/// Where things lie in one file: the header, the description, the table, and then for each piece
/// an array with that piece of every record, so that a rank reads and writes long stretches.
#[derive(Clone, Debug)]
pub(super) struct Geometry {
    pub header: Header,
    piece_bytes: Vec<u64>,
}

impl Geometry {
    pub fn new(header: Header, description: &Description) -> Result<Self, Flaw> {
        let group = description.groups.get(header.group as usize);
        let group = group.ok_or_else(|| damaged("its description lacks its group"))?;
        Ok(Self { header, piece_bytes: group.pieces.iter().map(|piece| piece.bytes).collect() })
    }

    pub fn table(&self) -> Range<u64> {
        let start = pages(self.header.description_range().end as u64);
        start..start + pages(u64::from(self.header.capacity) * ENTRY_BYTES as u64)
    }

    pub fn pieces(&self) -> impl Iterator<Item = PieceId> {
        let Header { description, group, .. } = self.header;
        (0..).zip(&self.piece_bytes).map(move |(piece, &bytes)| PieceId {
            description,
            group,
            piece,
            bytes,
        })
    }

    pub fn record_bytes(&self) -> u64 {
        self.pieces().map(|piece| piece.extent_bytes()).sum()
    }

    pub fn offset(&self, piece: u32, record: u32) -> u64 {
        let share = |it: PieceId| {
            let records = if it.piece < piece { self.header.capacity } else { record };
            u64::from(records) * it.extent_bytes()
        };
        self.table().end + self.pieces().take(piece as usize + 1).map(share).sum::<u64>()
    }

    pub fn file_bytes(&self) -> u64 {
        self.table().end + u64::from(self.header.capacity) * self.record_bytes()
    }
}

/// Which block of its group a record is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::offload) struct Name {
    pub hash: Digest,
    pub position: u32,
}

impl Name {
    fn encode(&self) -> [u8; 36] {
        let mut bytes = [0; 36];
        bytes[..32].copy_from_slice(&self.hash.0);
        bytes[32..].copy_from_slice(&self.position.to_le_bytes());
        bytes
    }

    pub fn short(&self) -> u64 {
        XxHash3_64::oneshot(&self.encode())
    }

    pub fn entry(&self) -> [u8; ENTRY_BYTES] {
        let mut entry = [0; ENTRY_BYTES];
        entry[..36].copy_from_slice(&self.encode());
        entry[36..].copy_from_slice(&(self.short() as u32).to_le_bytes());
        entry
    }

    /// `None` for an entry that has not been written.
    pub(super) fn of_entry(entry: &[u8; ENTRY_BYTES]) -> Option<Result<Self, Flaw>> {
        let name = Self { hash: digest(entry, 0), position: number(entry, 32) };
        let checked = (name.entry() == *entry).then_some(name);
        (*entry != [0; ENTRY_BYTES]).then(|| checked.ok_or_else(|| damaged("its entry is altered")))
    }
}

/// Says which piece some bytes must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::offload) struct PieceId {
    description: Digest,
    group: u32,
    pub piece: u32,
    pub bytes: u64,
}

impl PieceId {
    /// Its payload, then zeros, then its trailer.
    pub fn extent_bytes(&self) -> u64 {
        pages(self.bytes + TRAILER_BYTES as u64)
    }

    fn label(&self, name: &Name) -> Vec<u8> {
        let numbers = [self.group, self.piece, VERSION].map(u32::to_le_bytes);
        [&name.encode()[..], numbers.as_flattened(), &self.description.0].concat()
    }

    /// Fills `tail`, which is the rest of the extent that begins with `payload`.
    pub fn seal(&self, name: &Name, payload: &[u8], tail: &mut [u8]) {
        let (trailer, sum) = (tail.len() - TRAILER_BYTES, tail.len() - CHECKSUM_BYTES);
        tail[..trailer].fill(0);
        tail[trailer..sum].copy_from_slice(&self.label(name));
        let checksum = checksum_of_both(payload, &tail[..sum]);
        tail[sum..].copy_from_slice(&checksum);
    }

    /// Whether the two together are the extent of this piece of the block `name`.
    pub(super) fn check(&self, name: &Name, payload: &[u8], tail: &[u8]) -> Result<(), Flaw> {
        let is_whole = [payload, tail].map(|it| it.len() as u64)
            == [self.bytes, self.extent_bytes() - self.bytes];
        let is_intact = |(summed, sum)| checksum_of_both(payload, summed) == sum;
        if !is_whole || !tail.split_last_chunk().map(|(it, sum)| (it, *sum)).is_some_and(is_intact)
        {
            return Err(damaged("it is torn or altered"));
        } else if !tail[tail.len() - TRAILER_BYTES..].starts_with(&self.label(name)) {
            return Err(damaged("it is another block"));
        }
        Ok(())
    }

    /// The payload, if the extent is this piece of the block `name`.
    pub(super) fn open<'a>(&self, name: &Name, extent: &'a [u8]) -> Result<&'a [u8], Flaw> {
        let (payload, tail) = extent.split_at_checked(self.bytes as usize).unwrap_or_default();
        self.check(name, payload, tail).map(|()| payload)
    }
}

pub(super) fn pages(bytes: u64) -> u64 {
    bytes.next_multiple_of(PAGE_BYTES)
}

fn checksum(bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    XxHash3_128::oneshot(bytes).to_le_bytes()
}

fn checksum_of_both(first: &[u8], second: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = XxHash3_128::new();
    hasher.write(first);
    hasher.write(second);
    hasher.finish_128().to_le_bytes()
}

fn is_intact(bytes: &[u8]) -> bool {
    bytes.split_last_chunk().is_some_and(|(summed, sum)| checksum(summed) == *sum)
}

fn number(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|index| bytes[at + index]))
}

fn digest(bytes: &[u8], at: usize) -> Digest {
    Digest(std::array::from_fn(|index| bytes[at + index]))
}
