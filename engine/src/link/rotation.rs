//! Following `secret_file` while the engine runs.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::secrets::{Keyring, Keys, SecretFiles};
use super::trust::Trust;
use crate::config::EngineConfig;
use crate::error::{Error, ErrorKind};
use crate::transport::Workers;

/// Unlike inotify, reading works through swapped symlinks and on network file systems.
const READ_INTERVAL: Duration = Duration::from_secs(1);

/// The thread that reads the file, which may block. Dropping this ends it.
#[derive(Default)]
pub(crate) struct SecretWatch {
    keep_going: Mutex<Option<mpsc::Sender<()>>>,
    /// The thread keeps a receiver.
    running: watch::Sender<()>,
}

impl SecretWatch {
    pub fn start(config: &EngineConfig, trust: &Trust, workers: &Workers) -> Result<Self, Error> {
        let Some(files) = files_to_follow(config) else { return Ok(Self::default()) };
        let (trust, running) = (trust.clone(), watch::Sender::new(()));
        let mut rotation = Rotation::new(*trust.keyring.borrow(), config);
        let ((keep_going, told), alive) = (mpsc::channel(), running.subscribe());
        let body = move || {
            let _alive = &alive;
            while told.recv_timeout(READ_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let keyring = rotation.after(files.read(), Instant::now());
                if *trust.keyring.borrow() != keyring {
                    trust.keyring.send_replace(keyring);
                    let accepts = Vec::from_iter(keyring.accepted().map(|keys| keys.label()));
                    let (uses, accepts) = (keyring.used.label(), accepts.join(","));
                    tracing::info!(%uses, %accepts, "the secrets have changed");
                }
            }
        };
        workers.spawn("secret", body).map_err(|error| {
            Error::new(ErrorKind::Overloaded, format!("no thread to read `secret_file`: {error}"))
        })?;
        Ok(Self { keep_going: Mutex::new(Some(keep_going)), running })
    }

    /// Returns when the thread has ended.
    pub async fn stop(&self) {
        self.keep_going.lock().take();
        self.running.closed().await;
    }
}

/// A pipe can be read only once. A descriptor's name, such as `/dev/fd/3` or `/dev/stdin`, may come
/// to mean another of the host's files.
fn files_to_follow(config: &EngineConfig) -> Option<SecretFiles> {
    let path = config.secret_file.as_ref().filter(|it| config.secret.is_none() && it.is_file())?;
    // The host may change its working directory.
    let path = std::path::absolute(path).ok()?;
    let folder = path.parent()?.canonicalize().ok()?;
    let is_descriptor = folder.starts_with("/proc") || folder == Path::new("/dev");
    SecretFiles::at(&path).ok().filter(|_| !is_descriptor)
}

/// Decides from readings of the files which secrets are in force. It has no I/O and no clock.
struct Rotation {
    files: Keyring,
    last_reading: Result<Keyring, Error>,
    /// The secret that was in use when the file was overwritten, and when that was.
    replaced: Option<(Keys, Instant)>,
    overlap: Duration,
    longest_hold: Duration,
}

impl Rotation {
    fn new(files: Keyring, config: &EngineConfig) -> Self {
        let (overlap, longest_hold) = (config.secret_overlap, config.max_lease.max(config.lease));
        Self { files, last_reading: Ok(files), replaced: None, overlap, longest_hold }
    }

    /// A change counts once it has been read twice, since one reading may find a file half written,
    /// or the two files from either side of a swap.
    fn after(&mut self, reading: Result<Keyring, Error>, now: Instant) -> Keyring {
        match (&reading, &self.last_reading) {
            (Ok(files), Ok(before)) if files == before && *files != self.files => {
                let Keyring { used, also } = self.in_force(now);
                // With two files, it is the operator who takes a rotation through its steps, unless
                // the first was left out.
                let is_sudden =
                    files.also.is_none_or(|second| second == used && also != Some(files.used));
                self.replaced = (is_sudden && files.used != used).then_some((used, now));
                self.files = *files;
            }
            (Err(error), Ok(_)) => tracing::warn!(%error, "keeping the last good secret"),
            _ => {}
        }
        self.last_reading = reading;
        self.in_force(now)
    }

    /// Peers may see an overwritten file up to `overlap` later. So the new secret is not used until
    /// they all know it, and the old one is accepted until their last ticket under it has ended.
    fn in_force(&self, now: Instant) -> Keyring {
        let new = self.files.used;
        match self.replaced.map(|(old, at)| (old, now - at)) {
            Some((old, age)) if age < self.overlap => Keyring { used: old, also: Some(new) },
            Some((old, age)) if age < 2 * self.overlap + self.longest_hold => {
                Keyring { used: new, also: Some(old) }
            }
            _ => self.files,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    /// A secret is a letter. Files and keyrings are one or two of them, and "!" is no reading.
    fn assert_course(start: &str, course: &[(u64, &str, &str)]) {
        let keyring = |letters: &str| {
            let mut keys = letters.bytes().map(|letter| Keys::derive(&[letter]));
            Keyring { used: keys.next().unwrap(), also: keys.next() }
        };
        let config = EngineConfig::default();
        let (mut rotation, began) = (Rotation::new(keyring(start), &config), Instant::now());
        for &(second, files, expected) in course {
            let reading =
                if files == "!" { Err(Error::config("gone")) } else { Ok(keyring(files)) };
            let in_force = rotation.after(reading, began + Duration::from_secs(second));
            assert!(in_force == keyring(expected), "at {second} s, it is not {expected}");
        }
    }

    #[test]
    fn an_overwritten_secret_gives_way_in_three_steps() {
        let course = [(0, "b", "ab"), (179, "b", "ab"), (180, "b", "ba"), (959, "b", "ba")];
        assert_course("a", &[&[(0, "b", "a")][..], &course, &[(960, "b", "b")]].concat());
    }

    #[test]
    fn two_files_are_obeyed_at_once_even_in_the_middle_of_an_overlap() {
        assert_course("ab", &[(0, "ba", "ab"), (1, "ba", "ba"), (2, "b", "ba"), (3, "b", "b")]);
        assert_course("a", &[(0, "b", "a"), (1, "b", "ab"), (2, "bb", "ab"), (3, "bb", "bb")]);
    }

    #[test]
    fn a_new_secret_waits_for_the_peers_where_the_first_step_was_left_out() {
        let course = [(0, "ba", "ab"), (179, "ba", "ab"), (180, "ba", "ba"), (9999, "ba", "ba")];
        let last_step = [(9999, "b", "ba"), (9999, "b", "b")];
        assert_course("a", &[&[(0, "ba", "a")][..], &course, &last_step].concat());
    }

    #[test]
    fn a_file_is_followed_by_its_name_but_not_by_a_descriptor() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let is_followed = |path: String| {
            assert!(Path::new(&path).is_file());
            let config = EngineConfig { secret_file: Some(path.into()), ..Default::default() };
            files_to_follow(&config).is_some()
        };
        assert!(is_followed(file.path().display().to_string()));
        for folder in ["/dev/fd", "/proc/self/fd"] {
            assert!(!is_followed(format!("{folder}/{}", file.as_raw_fd())));
        }
    }

    #[test]
    fn what_is_read_only_once_changes_nothing() {
        assert_course("ab", &[(0, "aa", "ab"), (1, "a", "ab"), (2, "!", "ab"), (3, "a", "ab")]);
    }

    #[test]
    fn an_overlap_runs_its_course_while_the_file_is_missing() {
        assert_course("a", &[(0, "b", "a"), (0, "b", "ab"), (180, "!", "ba"), (960, "!", "b")]);
    }

    #[test]
    fn each_spell_without_a_good_file_is_one_warning() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
        let course = ["!", "!", "!", "a", "!", "!"].map(|files| (0, files, "a"));
        tracing::subscriber::with_default(subscriber, || assert_course("a", &course));
        let log = std::fs::read_to_string(log).unwrap();
        assert_eq!(log.matches("keeping the last good secret").count(), 2, "{log}");
    }

    #[test]
    fn a_secret_that_is_taken_back_is_never_used() {
        let course =
            [(0, "b", "a"), (1, "b", "ab"), (2, "a", "ab"), (3, "a", "a"), (200, "a", "a")];
        assert_course("a", &course);
    }
}
