//! The disk tier: blocks in the files of a folder, which outlives the process and may be shared.
//!
//! The scheduler side keeps the index, makes and evicts files, and lists a record once every rank
//! has written its piece. Nothing is flushed or locked, since a reader checks every piece.

mod audit;
mod catalog;
mod drive;
mod edition;
mod folder;
mod format;
mod loads;
mod pieces;
mod segment;
mod writer;

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_engine::config::ByteSize;
use kvferry_engine::layout::Layout;
use kvferry_engine::{Error, Fingerprint, telemetry};
use parking_lot::Mutex;

pub use self::audit::{Contents, Damage, StoreFolder, StoredModel};
use self::catalog::Catalog;
pub use self::drive::{Access, Script};
use self::drive::{Drive, Fault, Reason};
use self::edition::Shape;
use self::folder::Folder;
use self::format::SegmentId;
pub(super) use self::pieces::{Faults, Pieces, Reads, Stretch};
use self::writer::Backlog;
use super::DiskConfig;
use super::journal::Journal;
use super::settings::Settings;
use super::tiers::{blocking, within};
use crate::Instance;
use crate::stats::{Meter, metric};

/// While the host is busy, the folder is looked at this often, or less if a look takes long.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_LOOK_INTERVAL: Duration = Duration::from_secs(2);
const REST_PER_LOOK: u32 = 50;
/// Of those that a folder has of other models, and that are named in the log.
const LOGGED_EDITIONS: usize = 8;

/// The parts that outlast a change of fingerprint.
struct Site {
    drive: Drive,
    shape: Shape,
    budget_bytes: u64,
    meter: Arc<Meter>,
    journal: Arc<Journal>,
    logged: Mutex<Logged>,
}

#[derive(Default)]
struct Logged {
    faults: BTreeSet<Reason>,
    editions: usize,
    fallback: bool,
}

impl Site {
    /// Counts it, and logs the first of its kind.
    fn complain(&self, fault: &Fault) {
        self.meter.count(metric::DISK_ERRORS, ("reason", fault.reason.name()));
        self.log(fault);
    }

    fn lose(&self, blocks: u64, fault: &Fault) {
        self.meter.increase(
            metric::DISK_LOST_BLOCKS,
            Some(("reason", fault.reason.name())),
            blocks,
        );
        self.log(fault);
    }

    fn log(&self, Fault { reason, cause }: &Fault) {
        let (folder, kind) = (self.drive.path.display(), reason.name());
        if self.logged.lock().faults.insert(*reason) {
            tracing::warn!(%folder, reason = kind, cause, "the disk tier has a fault; serving goes on, and more of this kind are only counted");
        }
    }

    fn pass_over(&self, file: SegmentId, why: &str) {
        let mut logged = self.logged.lock();
        logged.editions += 1;
        if logged.editions <= LOGGED_EDITIONS {
            tracing::info!(%file, why, "the folder has blocks that this instance cannot use");
        }
    }

    fn note_fallback(&self) {
        if self.drive.is_buffered() && !std::mem::replace(&mut self.logged.lock().fallback, true) {
            let cause = "the file system has no direct I/O";
            tracing::warn!(
                transport = "direct_io",
                cause,
                "offload is falling back to a slower path"
            );
            self.meter.count(telemetry::FALLBACKS, ("transport", "direct_io"));
        }
    }
}

/// The folder as an instance with one fingerprint sees it.
pub(super) struct Library {
    site: Arc<Site>,
    fingerprint: Fingerprint,
    pub catalog: Arc<Mutex<Catalog>>,
    /// Only threads that may block take this.
    folder: Mutex<Option<Folder>>,
    /// When the last look that has ended began.
    looked_at: tokio::sync::Mutex<Option<Instant>>,
    /// `None` while one is under way for a busy host.
    next_look: Mutex<Option<Instant>>,
}

impl Library {
    async fn in_folder<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Folder) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let library = self.clone();
        let result = blocking(move || {
            let Self { site, fingerprint, catalog, folder, .. } = &*library;
            match &mut *folder.lock() {
                Some(folder) => work(folder),
                none => work(none.insert(Folder::new(
                    site.clone(),
                    fingerprint.clone(),
                    catalog.clone(),
                )?)),
            }
        });
        let result = result.await;
        self.site.note_fallback();
        result.inspect_err(|fault| self.site.complain(fault))
    }

    /// Returns once the catalog has what the folder had at `since`, or at any time.
    async fn look(self: Arc<Self>, since: Option<Instant>) {
        let mut looked_at = self.looked_at.lock().await;
        if looked_at.is_none() || *looked_at < since {
            let began = Instant::now();
            let _ = self.in_folder(Folder::refresh).await;
            *looked_at = Some(began);
        }
    }
}

pub(super) struct Disk {
    site: Arc<Site>,
    patience: Duration,
    library: Mutex<Option<Arc<Library>>>,
    backlog: Backlog,
    /// Each read that is overdue holds a clone.
    overdue: Arc<()>,
}

impl Disk {
    /// Refuses a path that can never be a folder. A drive that is full or read-only is survived.
    pub fn check(config: &DiskConfig) -> Result<(), Error> {
        match Drive::new(&config.path, None, true).make_folder() {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::AlreadyExists
                        | ErrorKind::NotADirectory
                        | ErrorKind::InvalidInput
                        | ErrorKind::InvalidFilename
                ) =>
            {
                Err(Error::config(format!(
                    "`disk.path` is {:?}, which is not a folder: {error}",
                    config.path
                )))
            }
            _ => Ok(()),
        }
    }

    pub fn new(
        settings: &Settings,
        instance: &Instance,
        slots: &[Layout],
        meter: &Arc<Meter>,
        journal: Arc<Journal>,
    ) -> Result<Option<Arc<Self>>, Error> {
        let Some(DiskConfig { path, size, script }) = &settings.disk else { return Ok(None) };
        let shape = Shape::new(instance, slots);
        let least = ByteSize(shape.least_folder_bytes());
        if *size < least {
            return Err(Error::config(format!(
                "`disk.size` cannot hold one block of each group; it must be at least {least}"
            )));
        }
        let drive = Drive::new(path, script.clone(), settings.allow_fallback);
        let (meter, logged) = (meter.clone(), Mutex::default());
        let site = Arc::new(Site { drive, shape, budget_bytes: size.0, meter, journal, logged });
        Ok(Some(Arc::new(Self {
            site,
            patience: settings.load_timeout,
            library: Mutex::default(),
            backlog: Backlog::default(),
            overdue: Arc::default(),
        })))
    }

    pub fn identify(&self, fingerprint: &Fingerprint) {
        let library = self.library(fingerprint);
        let former = self.library.lock().replace(library);
        // Its catalog may have millions of entries.
        tokio::spawn(async move { drop(former) });
    }

    /// It is empty until the folder has been looked at. Work that has outlived its fingerprint gets
    /// one of its own.
    pub fn library(&self, fingerprint: &Fingerprint) -> Arc<Library> {
        let current = self.library.lock().clone().filter(|it| it.fingerprint == *fingerprint);
        current.unwrap_or_else(|| {
            Arc::new(Library {
                site: self.site.clone(),
                fingerprint: fingerprint.clone(),
                catalog: Arc::new(Mutex::new(Catalog::new(self.site.journal.clone()))),
                folder: Mutex::default(),
                looked_at: None.into(),
                next_look: Mutex::new(Some(Instant::now())),
            })
        })
    }

    /// While it is, requests do not wait for the drive.
    pub fn is_stalled(&self) -> bool {
        Arc::strong_count(&self.overdue) > 1
    }

    /// As [`within`], for work that reads the drive.
    fn patiently<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> impl Future<Output = Option<T>> {
        let (site, overdue, patience) =
            (self.site.clone(), Arc::downgrade(&self.overdue), self.patience);
        within(patience, work, move || {
            site.complain(&Fault::new(Reason::Slow, format!("a read has taken {patience:?}")));
            overdue.upgrade()
        })
    }

    /// Learns what other servers have written up to now.
    pub async fn look(&self, fingerprint: &Fingerprint) {
        self.patiently(self.library(fingerprint).look(Some(Instant::now()))).await;
    }

    /// Starts a look if one is due.
    pub fn keep_fresh(&self, fingerprint: &Fingerprint) {
        let (library, now) = (self.library(fingerprint), Instant::now());
        if library.next_look.lock().take_if(|due| *due <= now).is_some() {
            tokio::spawn(async move {
                library.clone().look(Some(now)).await;
                let rest =
                    (now.elapsed() * REST_PER_LOOK).clamp(LOOK_INTERVAL, LONGEST_LOOK_INTERVAL);
                *library.next_look.lock() = Some(Instant::now() + rest);
            });
        }
    }
}
