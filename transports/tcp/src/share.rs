//! The chunks of one read that fall to one stream.

use std::sync::Arc;

use kvferry_engine::transfer::{ChunkSize, Chunks, Transfer};

use crate::job::Job;
use crate::wire::CHUNK;

/// Less than this is not worth waking another thread for.
const MIN_SHARE_BYTES: u64 = 256 << 10;

/// Each chunk goes to the share that has had the fewest bytes. Every share works that out for
/// itself and makes only its own chunks, as they are asked for.
pub(crate) struct Share {
    pub job: Arc<Job>,
    chunks: Chunks<Arc<Job>>,
    index: usize,
    dealt_bytes: Vec<u64>,
}

impl Share {
    /// Up to `count` shares of about equal size, none of them empty.
    pub fn deal(job: Arc<Job>, count: usize) -> impl Iterator<Item = Self> {
        let even_bytes = job.read.transfer().bytes().div_ceil(count as u64).max(MIN_SHARE_BYTES);
        let bytes = even_bytes.div_ceil(even_bytes.div_ceil(CHUNK.bytes));
        (0..count).map_while(move |index| {
            let size = ChunkSize { bytes, ..CHUNK };
            let chunks = Chunks::new(job.clone(), |job| job.read.transfer(), size);
            let mut share = Self { job: job.clone(), chunks, index, dealt_bytes: vec![0; count] };
            share.pass_others();
            (!share.is_done()).then_some(share)
        })
    }

    pub fn next_chunk(&mut self) -> Option<Transfer> {
        let chunk = self.chunks.next()?;
        self.dealt_bytes[self.index] += chunk.bytes();
        self.pass_others();
        Some(chunk)
    }

    pub fn is_done(&self) -> bool {
        self.chunks.is_done()
    }

    fn pass_others(&mut self) {
        while let Some((index, dealt)) =
            self.dealt_bytes.iter_mut().enumerate().min_by_key(|(_, dealt)| **dealt)
            && index != self.index
            && let Some(bytes) = self.chunks.pass()
        {
            *dealt += bytes;
        }
    }
}
