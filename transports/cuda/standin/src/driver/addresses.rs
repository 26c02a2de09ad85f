//! Device addresses. The CPU faults on them, and freed ones are the first to be given out again.

use super::*;

/// The number of the GPU that addresses were taken for, if any.
type Owner = Option<u32>;

struct Span {
    /// With the gap after it, which catches an overrun.
    room: u64,
    owner: Owner,
}

#[derive(Default)]
pub struct Addresses {
    /// They stay here once freed, so that none is ever mistaken for the host's.
    spans: BTreeMap<u64, Span>,
    /// By owner and room. Each GPU has its own, so that tests do not take each other's.
    freed: HashMap<(Owner, u64), Vec<u64>>,
}

impl Addresses {
    pub fn take(&mut self, owner: Owner, len: u64, alignment: u64) -> Result<u64, Code> {
        const ADDRESS_SPACE_BYTES: u64 = 1 << 47;
        require_or(len.max(alignment) < ADDRESS_SPACE_BYTES, OUT_OF_MEMORY)?;
        let room = (len + PAGE_BYTES).next_multiple_of(GRANULE_BYTES);
        let alignment = alignment.max(GRANULE_BYTES);
        let freed = self.freed.entry((owner, room)).or_default();
        if let Some(start) = freed.pop_if(|start| start.is_multiple_of(alignment)) {
            return Ok(start);
        }
        let start = os::map_nothing(room + alignment)?.next_multiple_of(alignment);
        self.spans.insert(start, Span { room, owner });
        Ok(start)
    }

    pub fn give_back(&mut self, start: u64) {
        let Span { room, owner } = self.spans[&start];
        self.freed.entry((owner, room)).or_default().push(start);
    }

    pub fn contains(&self, address: u64) -> bool {
        memory::containing(&self.spans, address, |span| span.room).is_some()
    }
}
