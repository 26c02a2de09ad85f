//! Looks into a store's folder from outside any server.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use kvferry_engine::{Digest, Error, Fingerprint};
use serde::Serialize;

use super::drive::{Drive, Fault};
use super::format::{Description, Flaw, Geometry, Name, SegmentId};
use super::segment::{Segment, Unreadable};

/// Bytes that are read at once.
const STRETCH_BYTES: u64 = 8 << 20;

/// The folder of an offload store's disk tier. Servers may be using it meanwhile.
pub struct StoreFolder {
    drive: Drive,
}

/// What a folder holds. Files that are not the store's do not count.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Contents {
    /// How many files.
    pub files: u64,
    /// The space that they take.
    pub bytes: u64,
    /// One for each model, setting and layout that has written there.
    pub models: Vec<StoredModel>,
    /// Files in the format of a later release.
    pub newer_files: u64,
    /// What cannot be used.
    pub damage: Vec<Damage>,
}

/// The blocks that one kind of server has written.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct StoredModel {
    /// The model's name, which is not what identifies it.
    pub model: String,
    /// Its [`Fingerprint`], as that is displayed.
    pub fingerprint: String,
    /// The fingerprint's facets.
    pub facets: BTreeMap<String, String>,
    /// How its block hashes were computed.
    pub hashing: String,
    /// The tokens in a block of each cache group.
    pub tokens_per_block: Vec<u32>,
    /// The most pieces that a block has: one for each rank that is not another's replica.
    pub pieces: usize,
    /// How many files.
    pub files: u64,
    /// The space that they take.
    pub bytes: u64,
    /// The records that they list, and that were not found to be damaged.
    pub blocks: u64,
}

/// A file or a record that cannot be used.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Damage {
    /// The file.
    pub path: PathBuf,
    /// The record's index, or `None` for the whole file.
    pub record: Option<u32>,
    /// What is wrong.
    pub cause: String,
}

/// How far a walk over the folder has got.
#[derive(Default)]
struct Walk {
    contents: Contents,
    /// With the index of its model.
    descriptions: HashMap<Digest, (Description, usize)>,
}

impl StoreFolder {
    /// The folder at `path`. Nothing is read yet.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self { drive: Drive::new(path.as_ref(), None, true) }
    }

    /// Reads the files' tables, and no record.
    ///
    /// # Errors
    /// The folder cannot be listed.
    pub fn contents(&self) -> Result<Contents, Error> {
        self.walk(false, &mut |_| {})
    }

    /// Checks every record as a load would. `progress` is given each file's bytes when it is done.
    ///
    /// # Errors
    /// The folder cannot be listed.
    pub fn verify(&self, mut progress: impl FnMut(u64)) -> Result<Contents, Error> {
        self.walk(true, &mut progress)
    }

    /// Deletes the oldest of the store's files until they take at most `bytes`, and returns how
    /// many it has deleted. Those of other users are left out.
    ///
    /// # Errors
    /// The folder cannot be listed, or a file cannot be deleted.
    pub fn trim(&self, bytes: u64) -> Result<u64, Error> {
        let (mut kept, mut deleted) = (0_u64, 0);
        for id in self.list()?.into_iter().rev() {
            let Ok(segment) = Segment::open(&self.drive, id) else { continue };
            kept = kept.saturating_add(segment.metadata.len());
            if kept > bytes || bytes == 0 {
                let refused = |cause| {
                    Error::invalid(format!("cannot delete {:?}: {cause}", self.drive.path_of(id)))
                };
                self.drive.remove(id).map_err(refused)?;
                deleted += 1;
            }
        }
        Ok(deleted)
    }

    fn list(&self) -> Result<Vec<SegmentId>, Error> {
        let refused = |cause| {
            Error::invalid(format!("cannot list the folder {:?}: {cause}", self.drive.path))
        };
        let mut ids = self.drive.list().map_err(refused)?;
        ids.sort_unstable();
        Ok(ids)
    }

    fn walk(&self, reads_records: bool, progress: &mut dyn FnMut(u64)) -> Result<Contents, Error> {
        let mut walk = Walk::default();
        for id in self.list()? {
            let before = walk.contents.bytes;
            match walk.visit(&self.drive, id, reads_records) {
                Ok(()) => {}
                Err(Unreadable::Flawed(Flaw::Version(_))) => walk.contents.newer_files += 1,
                // A server has just evicted it.
                Err(Unreadable::Failed(error)) if error.kind() == io::ErrorKind::NotFound => {}
                Err(unreadable) => {
                    let (path, cause) = (self.drive.path_of(id), Fault::from(unreadable).cause);
                    walk.contents.damage.push(Damage { path, record: None, cause });
                }
            }
            progress(walk.contents.bytes - before);
        }
        Ok(walk.contents)
    }
}

impl Walk {
    fn visit(
        &mut self,
        drive: &Drive,
        id: SegmentId,
        reads_records: bool,
    ) -> Result<(), Unreadable> {
        let (Self { contents, descriptions }, mut segment) = (self, Segment::open(drive, id)?);
        contents.files += 1;
        contents.bytes = contents.bytes.saturating_add(segment.metadata.len());
        let header = segment.header()?;
        if reads_records || !descriptions.contains_key(&header.description) {
            let description = segment.description(&header)?;
            descriptions.entry(header.description).or_insert_with(|| {
                contents.models.push(StoredModel::of(&description));
                (description, contents.models.len() - 1)
            });
        }
        let (description, model) = &descriptions[&header.description];
        let geometry = Geometry::new(header, description)?;
        let mut records = BTreeMap::from_iter(segment.entries(&geometry, 0)?);
        if reads_records {
            check_records(&mut segment, &geometry, &mut records)?;
        }
        let model = &mut contents.models[*model];
        model.files += 1;
        model.bytes = model.bytes.saturating_add(segment.metadata.len());
        for (record, name) in records {
            match name {
                Ok(_) => model.blocks += 1,
                Err(flaw) => {
                    let (path, cause) = (drive.path_of(id), flaw.to_string());
                    contents.damage.push(Damage { path, record: Some(record), cause });
                }
            }
        }
        Ok(())
    }
}

/// Puts its flaw in place of the name of each record that has one.
fn check_records(
    segment: &mut Segment,
    geometry: &Geometry,
    records: &mut BTreeMap<u32, Result<Name, Flaw>>,
) -> io::Result<()> {
    let end = records.last_key_value().map_or(0, |(record, _)| record + 1);
    for piece in geometry.pieces() {
        let extent_bytes = piece.extent_bytes();
        let step = (STRETCH_BYTES / extent_bytes).max(1) as u32;
        for first in (0..end).step_by(step as usize) {
            let count = step.min(end - first);
            let bytes = segment
                .read(geometry.offset(piece.piece, first), u64::from(count) * extent_bytes)?;
            for (record, entry) in records.range_mut(first..first + count) {
                let extent = bytes.chunks(extent_bytes as usize).nth((record - first) as usize);
                if let Ok(name) = entry
                    && let Err(flaw) = piece.open(name, extent.unwrap_or_default())
                {
                    *entry = Err(flaw);
                }
            }
        }
    }
    Ok(())
}

impl StoredModel {
    fn of(description: &Description) -> Self {
        let Description { model, fingerprint: facets, hashing, groups, .. } = description.clone();
        Self {
            model,
            fingerprint: Fingerprint::new(facets.clone())
                .map(|it| it.to_string())
                .unwrap_or_default(),
            facets,
            hashing,
            tokens_per_block: groups.iter().map(|group| group.tokens_per_block).collect(),
            pieces: groups.iter().map(|group| group.pieces.len()).max().unwrap_or(0),
            ..Self::default()
        }
    }
}
