//! Keeps the catalog in step with a folder that other servers change too, and that within its budget.
//!
//! Servers agree on nothing but the files' names, which give their order. Every method blocks.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use kvferry_engine::{Digest, Fingerprint};
use parking_lot::Mutex;

use super::Site;
use super::catalog::Catalog;
use super::drive::{Fault, Reason};
use super::edition::Edition;
use super::format::{ENTRY_BYTES, Flaw, Geometry, Header, MAX_CAPACITY, PAGE_BYTES, SegmentId};
use super::segment::{Entry, Segment, Unreadable};
use crate::stats::metric;

/// Eviction takes whole files, so each is a small share of the budget.
const MAX_SEGMENT_BYTES: u64 = 256 << 20;
const MIN_SEGMENTS_PER_GROUP: u64 = 32;
/// Files that go for one that a quota has refused, which the drive's free space does not show.
const EVICTIONS_WHEN_FULL: u32 = 4;
/// A file that is still unreadable at this age is not one that another server is just creating,
/// even by a clock that is some way behind.
const CREATION_TIME: Duration = Duration::from_secs(600);
/// Every stopped server leaves files that are not full. Those that have not changed for long are
/// looked at less often.
const DORMANT_AFTER: Duration = Duration::from_secs(600);
const DORMANT_INTERVAL: Duration = Duration::from_secs(10);
/// A second write may leave a file's time as it was for this long.
const CLOCK_GRAIN: Duration = Duration::from_secs(2);
/// Of a table that looks different each time.
const MAX_REREADS: usize = 4;

struct Known {
    bytes: u64,
    state: State,
}

enum State {
    /// It has not been read, or could not be.
    Unread { is_counted: bool },
    /// Another server may list more records in it.
    Growing {
        geometry: Arc<Geometry>,
        listed: u32,
        changed: SystemTime,
        read_at: Option<Instant>,
        noticed: Instant,
    },
    /// There is no more to learn from it.
    Settled,
}

pub(super) struct Folder {
    site: Arc<Site>,
    fingerprint: Fingerprint,
    catalog: Arc<Mutex<Catalog>>,
    files: BTreeMap<SegmentId, Known>,
    /// `None` for those of other weights or settings.
    editions: HashMap<Digest, Option<Arc<Edition>>>,
    /// With its description as it is written.
    own: (Arc<Edition>, Vec<u8>),
    /// The configured size, or what the drive has room for.
    budget_bytes: u64,
    /// Not after that has failed to make room, until a file could be made again.
    may_evict_when_full: bool,
}

impl Folder {
    pub fn new(
        site: Arc<Site>,
        fingerprint: Fingerprint,
        catalog: Arc<Mutex<Catalog>>,
    ) -> Result<Self, Fault> {
        let description = site.shape.describe(&fingerprint);
        let text = description.encode();
        let own = Edition::new(Digest::of(&text), description, &site.shape, &fingerprint);
        let own = Arc::new(own.map_err(Fault::other)?);
        catalog.lock().add_edition(own.clone());
        let (editions, budget_bytes) =
            ([(own.digest, Some(own.clone()))].into(), site.budget_bytes);
        let (files, own) = (BTreeMap::new(), (own, text));
        Ok(Self {
            site,
            fingerprint,
            catalog,
            files,
            editions,
            own,
            budget_bytes,
            may_evict_when_full: true,
        })
    }

    pub fn refresh(&mut self) -> Result<(), Fault> {
        let listed = match self.site.drive.list() {
            Err(error) if error.kind() == ErrorKind::NotFound => BTreeSet::new(),
            listed => BTreeSet::from_iter(listed?),
        };
        for id in Vec::from_iter(self.files.keys().copied().filter(|id| !listed.contains(id))) {
            self.drop_file(id, Reason::Missing.name());
        }
        for id in listed {
            let unread = || Known { bytes: 0, state: State::Unread { is_counted: false } };
            if self.files.entry(id).or_insert_with(unread).state.is_due()
                && let Err(unreadable) = self.read(id)
            {
                self.set_aside(id, unreadable);
            }
        }
        self.make_room(0)
    }

    fn read(&mut self, id: SegmentId) -> Result<(), Unreadable> {
        let site = self.site.clone();
        let mut segment = Segment::open(&site.drive, id)?;
        let modified = segment.metadata.modified()?;
        self.files.entry(id).and_modify(|known| known.bytes = segment.metadata.len());
        if let State::Unread { .. } = self.files[&id].state {
            let state = self.introduce(id, &mut segment)?;
            self.files.entry(id).and_modify(|known| known.state = state);
        }
        let Some(Known { state, .. }) = self.files.get_mut(&id) else { return Ok(()) };
        let State::Growing { geometry, listed, changed, read_at, noticed } = state else {
            return Ok(());
        };
        if *changed != modified {
            (*changed, *noticed) = (modified, Instant::now());
        }
        if read_at.replace(Instant::now()).is_some_and(|at| at > *noticed + CLOCK_GRAIN) {
            return Ok(());
        }
        let entries =
            steady_entries(&mut segment, geometry, *listed).inspect_err(|_| *read_at = None)?;
        *listed = entries.last().map_or(*listed, |(record, _)| record + 1);
        if *listed == geometry.header.capacity {
            *state = State::Settled;
        }
        for flaw in entries.iter().filter_map(|(_, name)| name.as_ref().err()) {
            site.lose(1, &Fault::new(Reason::Damaged, format!("{id}: {flaw}")));
        }
        let sound = entries.into_iter().filter_map(|(record, name)| Some((record, name.ok()?)));
        self.catalog.lock().add(id, sound);
        Ok(())
    }

    fn introduce(&mut self, id: SegmentId, segment: &mut Segment) -> Result<State, Unreadable> {
        let header = segment.header()?;
        if !self.editions.contains_key(&header.description) {
            let (digest, description) = (header.description, segment.description(&header)?);
            let edition = Edition::new(digest, description, &self.site.shape, &self.fingerprint)
                .inspect_err(|why| self.site.pass_over(id, why))
                .map(Arc::new)
                .inspect(|edition| self.catalog.lock().add_edition(edition.clone()));
            self.editions.insert(digest, edition.ok());
        }
        let Some(edition) = &self.editions[&header.description] else { return Ok(State::Settled) };
        let geometry = Arc::new(Geometry::new(header, &edition.description)?);
        self.catalog.lock().add_segment(id, edition, geometry.clone());
        let (changed, noticed) = (SystemTime::UNIX_EPOCH, Instant::now());
        Ok(State::Growing { geometry, listed: 0, changed, read_at: None, noticed })
    }

    fn set_aside(&mut self, id: SegmentId, unreadable: Unreadable) {
        let Some(known) = self.files.get_mut(&id) else { return };
        let is_old = Duration::from_micros(now().0.saturating_sub(id.0)) > CREATION_TIME;
        match unreadable {
            Unreadable::Failed(error) if error.kind() == ErrorKind::NotFound => {
                self.drop_file(id, Reason::Missing.name());
            }
            // It is another user's, so it is neither counted nor evicted.
            Unreadable::Failed(error) if error.kind() == ErrorKind::PermissionDenied => {
                *known = Known { bytes: 0, state: State::Settled };
            }
            Unreadable::Failed(error) => self.site.complain(&error.into()),
            Unreadable::Flawed(flaw @ Flaw::Version(_)) => {
                known.state = State::Settled;
                self.site.pass_over(id, &flaw.to_string());
            }
            Unreadable::Flawed(Flaw::Blank) if !is_old => {}
            Unreadable::Flawed(flaw) => {
                let is_counted = matches!(known.state, State::Unread { is_counted: true });
                known.state =
                    if is_old { State::Settled } else { State::Unread { is_counted: true } };
                let blocks = self.catalog.lock().remove_segment(id).max((!is_counted).into());
                self.site.lose(blocks, &Fault::new(Reason::Damaged, format!("{id}: {flaw}")));
                if is_old && self.site.drive.remove(id).is_ok() {
                    self.files.remove(&id);
                }
            }
        }
    }

    fn drop_file(&mut self, id: SegmentId, reason: &'static str) {
        self.files.remove(&id);
        let blocks = self.catalog.lock().remove_segment(id);
        self.site.meter.increase(metric::DISK_LOST_BLOCKS, Some(("reason", reason)), blocks);
    }

    fn bytes(&self) -> u64 {
        self.files.values().map(|known| known.bytes).fold(0, u64::saturating_add)
    }

    /// Evicts the oldest files until `bytes` more fit the budget.
    fn make_room(&mut self, bytes: u64) -> Result<(), Fault> {
        let (mut used, mut result) = (self.bytes(), Ok(()));
        while used.saturating_add(bytes) > self.budget_bytes && used > 0 && result.is_ok() {
            result = self.evict().map(|freed| used = used.saturating_sub(freed));
        }
        self.site.meter.set(metric::DISK_BYTES, used);
        // A block that is used while it lies in the oldest quarter is written again, so eviction in
        // the order of writing keeps what is in use.
        let mut newer = bytes;
        let is_aging = |(_, known): &(&SegmentId, &Known)| {
            newer = newer.saturating_add(known.bytes);
            newer > self.budget_bytes / 4 * 3
        };
        let newest_aging = self.files.iter().rev().find(is_aging);
        self.catalog.lock().aging_before =
            SegmentId(newest_aging.map_or(0, |(id, _)| id.0.saturating_add(1)));
        result
    }

    fn evict(&mut self) -> Result<u64, Fault> {
        let oldest = self.files.iter().find(|(_, known)| known.bytes > 0);
        let full = || Fault::new(Reason::Full, "the drive has no room for a file");
        let (&id, &Known { bytes, .. }) = oldest.ok_or_else(full)?;
        self.site.drive.remove(id)?;
        self.drop_file(id, "evicted");
        Ok(bytes)
    }

    /// Begins a file for blocks of `group`. Another server may have taken the same room, so a
    /// refresh must follow.
    pub fn create(&mut self, group: usize) -> Result<(SegmentId, Arc<Geometry>), Fault> {
        let site = self.site.clone();
        site.drive.make_folder()?;
        self.refresh()?;
        // A sixteenth of what the store could take is left to whatever else uses the drive.
        let room = site.drive.free_bytes().map(|free| free.saturating_add(self.bytes()));
        self.budget_bytes =
            site.budget_bytes.min(room.map_or(u64::MAX, |room| room - (room / 16).min(1 << 30)));
        let geometry = Arc::new(self.geometry(group)?);
        let bytes = geometry.file_bytes();
        if self.budget_bytes < site.budget_bytes
            && self.bytes().saturating_add(bytes) > self.budget_bytes
        {
            site.complain(&Fault::new(Reason::Full, "the drive has less room than `disk.size`"));
        }
        if bytes > self.budget_bytes {
            return Err(Fault::new(
                Reason::Full,
                format!("there is no room for a file of {bytes} bytes"),
            ));
        }
        self.make_room(bytes)?;

        // A clock that is behind must not make the new file the next to go.
        let after_newest = self.files.last_key_value().map(|(id, _)| id.0.saturating_add(1));
        let mut id =
            SegmentId(after_newest.filter(|&id| id < u64::MAX / 2).unwrap_or(0)).max(now());
        // Space may come back late, or go to something else. That must not cost the whole store.
        let (mut evictions, may_evict) = (0..EVICTIONS_WHEN_FULL, self.may_evict_when_full);
        let file = loop {
            match site.drive.create(id, bytes) {
                Ok(file) => break file,
                Err(error) if error.kind() == ErrorKind::AlreadyExists => id.0 += 1,
                Err(error) => match Fault::from(error) {
                    fault
                        if fault.reason == Reason::Full
                            && may_evict
                            && evictions.next().is_some()
                            && self.evict().is_ok() =>
                    {
                        site.complain(&fault)
                    }
                    fault => {
                        self.may_evict_when_full &= fault.reason != Reason::Full;
                        return Err(fault);
                    }
                },
            }
        };
        self.may_evict_when_full = true;
        let head = [geometry.header.encode(), self.own.1.clone()].concat();
        site.drive.write_padded(&file, 0, &head).inspect_err(|_| drop(site.drive.remove(id)))?;
        self.files.insert(id, Known { bytes, state: State::Settled });
        self.catalog.lock().add_segment(id, &self.own.0, geometry.clone());
        Ok((id, geometry))
    }

    fn geometry(&self, group: usize) -> Result<Geometry, Flaw> {
        let (edition, text) = &self.own;
        let header = Header {
            group: group as u32,
            capacity: 1,
            description_bytes: text.len() as u32,
            description: edition.digest,
        };
        let mut geometry = Geometry::new(header, &edition.description)?;
        let segments = MIN_SEGMENTS_PER_GROUP * edition.description.groups.len() as u64;
        let bytes = (self.budget_bytes / segments).min(MAX_SEGMENT_BYTES);
        geometry.header.capacity =
            (bytes / geometry.record_bytes().max(1)).clamp(1, MAX_CAPACITY.into()) as u32;
        Ok(geometry)
    }
}

impl State {
    fn is_due(&self) -> bool {
        match self {
            Self::Growing { changed, read_at: Some(read_at), .. } => {
                changed.elapsed().unwrap_or_default() < DORMANT_AFTER
                    || read_at.elapsed() > DORMANT_INTERVAL
            }
            state => !matches!(state, Self::Settled),
        }
    }
}

/// A read that meets another server's write can see half an entry, or a gap before later ones.
/// Neither is believed until it has been read twice.
fn steady_entries(
    segment: &mut Segment,
    geometry: &Geometry,
    first: u32,
) -> Result<Vec<Entry>, Unreadable> {
    let mut entries = segment.entries(geometry, first)?;
    for _ in 0..MAX_REREADS {
        if (first..).zip(&entries).all(|(next, (record, name))| *record == next && name.is_ok()) {
            break;
        }
        let again = segment.entries(geometry, first)?;
        if again == std::mem::replace(&mut entries, again.clone()) {
            break;
        }
    }
    // A page that is written for the first time reads as zeros for a while after the one before it
    // has changed. So a last entry that spans two is left for the next look.
    let page_of = |record: u32, byte| (record as usize * ENTRY_BYTES + byte) as u64 / PAGE_BYTES;
    entries.pop_if(|(record, name)| {
        name.is_err() && page_of(*record, 0) != page_of(*record, ENTRY_BYTES - 1)
    });
    Ok(entries)
}

fn now() -> SegmentId {
    SegmentId(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64)
}
