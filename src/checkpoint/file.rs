//! One weight file: what lies where in it, and the hash of each such entry.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rayon::prelude::*;
use rustix::fs::{Advice, fadvise};
use safetensors::tensor::{Dtype, Metadata};

use super::{Coverage, sample, unreadable};
use crate::Error;
use crate::input::in_file;

/// The format's own limit.
const HEADER_BYTES: u64 = 100_000_000;
/// A safetensors file opens with its header's length.
const LENGTH_BYTES: u64 = size_of::<u64>() as u64;
const READ_BYTES: u64 = 1 << 20;

/// It is opened anew for each pass, as a checkpoint can have more files than a process may hold.
pub(super) struct WeightFile<'a> {
    path: &'a Path,
    pub entries: Vec<Entry>,
}

/// A tensor, or all of a file of another format.
pub(super) struct Entry {
    pub tensor: Option<Tensor>,
    offset: u64,
    pub bytes: u64,
}

pub(super) struct Tensor {
    pub name: String,
    dtype: Dtype,
    shape: Vec<usize>,
}

pub(super) struct Leaf {
    pub hash: blake3::Hash,
    pub hashed_bytes: u64,
}

impl<'a> WeightFile<'a> {
    pub fn survey(path: &'a Path) -> Result<Self, Error> {
        let about = path.metadata().map_err(|cause| unreadable(path, cause))?;
        // Opening a pipe would wait for its writer.
        if !about.is_file() {
            return Err(in_file(path, "not a regular file"));
        }
        let entries = match path.extension() {
            Some(extension) if extension == "safetensors" => tensors(path, about.len())?,
            _ => vec![Entry { tensor: None, offset: 0, bytes: about.len() }],
        };
        Ok(Self { path, entries })
    }

    /// A leaf for each entry, in their order.
    pub fn hash(&self, coverage: Coverage) -> Result<Vec<Leaf>, Error> {
        let leaves = open(self.path, coverage).and_then(|file| {
            self.entries.par_iter().map(|entry| entry.hash(&file, coverage)).collect()
        });
        leaves.map_err(|cause| unreadable(self.path, cause))
    }
}

fn open(path: &Path, coverage: Coverage) -> io::Result<File> {
    let file = File::open(path)?;
    if coverage == Coverage::Sample {
        // Readahead can fetch megabytes for each piece. This is only advice, so it may be refused.
        let _ = fadvise(&file, 0, None, Advice::Random);
    }
    Ok(file)
}

fn tensors(path: &Path, file_bytes: u64) -> Result<Vec<Entry>, Error> {
    let file = open(path, Coverage::Sample).map_err(|cause| unreadable(path, cause))?;
    let read = |buffer: &mut [u8], offset: u64| {
        let end = offset + buffer.len() as u64;
        if end > file_bytes {
            return Err(in_file(path, format!("cut short in its header, at {file_bytes} bytes")));
        }
        file.read_exact_at(buffer, offset).map_err(|cause| unreadable(path, cause))
    };
    let mut length = [0; LENGTH_BYTES as usize];
    read(&mut length, 0)?;
    if &length == b"version " {
        return Err(in_file(path, "a Git LFS pointer, not weights; run `git lfs pull`"));
    }
    let header_bytes = u64::from_le_bytes(length);
    if header_bytes > HEADER_BYTES {
        let cause =
            format!("its header would have {header_bytes} bytes, of {HEADER_BYTES} at most");
        return Err(in_file(path, format!("not a safetensors file: {cause}")));
    }
    let mut header = vec![0; header_bytes as usize];
    read(&mut header, LENGTH_BYTES)?;
    // This also checks that the tensors lie end to end, each with the size of its shape.
    let header: Metadata = serde_json::from_slice(&header)
        .map_err(|cause| in_file(path, format!("a malformed safetensors header: {cause}")))?;

    let start = LENGTH_BYTES + header_bytes;
    let (found, listed) = (file_bytes - start, header.data_len() as u64);
    if found != listed {
        let fault = if found < listed { "cut short" } else { "too long" };
        let cause = format!("{fault}: its header lists {listed} bytes of tensors; it has {found}");
        return Err(in_file(path, cause));
    }
    let entries = header.tensors().into_iter().map(|(name, info)| {
        let (first, end) = info.data_offsets;
        let tensor = Tensor { name, dtype: info.dtype, shape: info.shape.clone() };
        Entry { tensor: Some(tensor), offset: start + first as u64, bytes: (end - first) as u64 }
    });
    let mut entries = Vec::from_iter(entries);
    entries.sort_unstable_by_key(|entry| entry.offset);
    Ok(entries)
}

impl Entry {
    fn hash(&self, file: &File, coverage: Coverage) -> io::Result<Leaf> {
        let ranges = match (coverage, &self.tensor) {
            (Coverage::Full, _) => Vec::from_iter(Some(0..self.bytes)),
            (Coverage::Sample, Some(tensor)) => sample::of_tensor(&tensor.name, self.bytes),
            (Coverage::Sample, None) => sample::of_file(self.bytes),
        };
        let mut hasher = blake3::Hasher::new();
        let heading = self.heading();
        hasher.update(&(heading.len() as u64).to_le_bytes()).update(heading.as_bytes());
        let (mut buffer, mut hashed_bytes) = (Vec::new(), 0);
        for range in ranges {
            for start in range.clone().step_by(READ_BYTES as usize) {
                buffer.resize(READ_BYTES.min(range.end - start) as usize, 0);
                file.read_exact_at(&mut buffer, self.offset + start)?;
                hasher.update(&buffer);
            }
            hashed_bytes += range.end - range.start;
        }
        Ok(Leaf { hash: hasher.finalize(), hashed_bytes })
    }

    /// Such as `BF16 512x128 lm_head.weight`, or `file 4096`.
    fn heading(&self) -> String {
        let Some(Tensor { name, dtype, shape }) = &self.tensor else {
            return format!("file {}", self.bytes);
        };
        let shape = Vec::from_iter(shape.iter().map(usize::to_string)).join("x");
        format!("{dtype} {shape} {name}")
    }
}
