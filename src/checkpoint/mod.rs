//! Tells checkpoints apart by their weights, for the `weights` facet of a [`Fingerprint`].
//!
//! ```no_run
//! use kvferry::checkpoint::{Coverage, digest};
//!
//! println!("{}", digest(["/models/Qwen3-0.6B"], Coverage::Sample)?);
//! # Ok::<(), kvferry::Error>(())
//! ```
//!
//! Peers of other releases and stored KV rely on these digests, so whatever changes one is a new
//! version of it.
//!
//! [`Fingerprint`]: crate::Fingerprint

mod file;
mod folder;
mod sample;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::{fmt, io};

use rayon::prelude::*;

use self::file::WeightFile;
use crate::Error;

/// Reads in flight. A sample's time is their latency, on a network file system above all.
const READERS: usize = 32;

/// How much of a checkpoint is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Coverage {
    /// Every tensor's name, type and shape, small tensors whole, and pieces of large ones.
    Sample,
    /// Every byte of every tensor.
    Full,
}

impl Coverage {
    fn label(self) -> &'static str {
        match self {
            Self::Sample => "sample-v1",
            Self::Full => "full-v1",
        }
    }
}

/// A checkpoint's digest, and what was read to find it.
///
/// It displays as its coverage, its version and 32 hex digits: `sample-v1:5f0c…`. Compare that.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checksum {
    /// The weight files.
    pub files: usize,
    /// The tensors in those of them that are safetensors files.
    pub tensors: usize,
    /// The size of the weights.
    pub bytes: u64,
    /// How many of those bytes were hashed.
    pub hashed_bytes: u64,
    coverage: Coverage,
    hash: blake3::Hash,
}

impl fmt::Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.coverage.label(), &self.hash.to_hex()[..32])
    }
}

/// Hashes the weights in `paths`, each a file or a model's folder.
///
/// The digest does not depend on the files' names or order, nor on how tensors are spread over
/// safetensors files. A file with another extension is hashed as plain bytes.
///
/// # Errors
/// A path cannot be read, a folder has no weights, or a safetensors file is cut short or malformed.
pub fn digest(
    paths: impl IntoIterator<Item = impl AsRef<Path>>,
    coverage: Coverage,
) -> Result<Checksum, Error> {
    let paths = folder::weight_files(paths)?;
    let readers = rayon::ThreadPoolBuilder::new()
        .num_threads(READERS)
        .thread_name(|_| "kvferry-hash".into())
        .build()
        .map_err(|cause| Error::config(format!("cannot start threads to read weights: {cause}")))?;
    // Every header comes first, so that a bad file is refused before the long part.
    let files: Vec<_> = readers.install(|| {
        paths.par_iter().map(|path| WeightFile::survey(path)).collect::<Result<_, _>>()
    })?;
    let hashes: Vec<_> = readers
        .install(|| files.par_iter().map(|file| file.hash(coverage)).collect::<Result<_, _>>())?;

    let entries = || files.iter().flat_map(|file| &file.entries);
    let names = entries().map(|entry| entry.tensor.as_ref().map(|tensor| &tensor.name));
    let mut leaves = Vec::from_iter(names.zip(hashes.iter().flatten()));
    // Plain files have no name, and a checkpoint saved by rank has each name once for every rank.
    leaves.sort_unstable_by_key(|(name, leaf)| (*name, leaf.hash.as_bytes()));
    let mut root = blake3::Hasher::new();
    root.update(coverage.label().as_bytes());
    for (_, leaf) in &leaves {
        root.update(leaf.hash.as_bytes());
    }
    Ok(Checksum {
        files: files.len(),
        tensors: entries().filter(|entry| entry.tensor.is_some()).count(),
        bytes: entries().fold(0, |sum, entry| entry.bytes.saturating_add(sum)),
        hashed_bytes: leaves.iter().map(|(_, leaf)| leaf.hashed_bytes).sum(),
        coverage,
        hash: root.finalize(),
    })
}

fn unreadable(path: &Path, cause: io::Error) -> Error {
    Error::config(format!("cannot read {}: {cause}", path.display()))
}
