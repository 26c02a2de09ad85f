//! `secret_file` changes under running engines. `tests/processes` has the whole procedure.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use kvferry_engine::{Engine, ErrorKind, Role, telemetry};
use tempfile::TempDir;

use super::with_secret;
use crate::rig::*;

const HOUR: Duration = Duration::from_secs(3600);

/// A secret is a letter, as for [`with_secret`].
struct Files(TempDir);

impl Files {
    fn new(secret: &str) -> Self {
        let files = Self(TempDir::new().unwrap());
        files.write("secret", secret);
        files
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, secret: &str) {
        fs::write(self.path(name), secret.repeat(16) + "\n").unwrap();
    }

    fn on(&self, rig: &Rig) -> Rig {
        rig.with(|config| config.secret_file = Some(self.path("secret")))
    }
}

fn accepts(rig: &Rig, engine: &Engine, secret: &str) -> bool {
    let outcome = with_secret(rig, secret).solo().inspect(&engine.address().to_string());
    outcome.is_ok()
}

#[track_caller]
fn hand_over(from: &Node, to: &Node) {
    let fill = fastrand::u8(..);
    from.fill(&[1], fill);
    to.load(&from.offer(offer_of(&[1], fill).lease(HOUR)).unwrap(), &[2]).unwrap();
    assert!(to.holds(&[2], fill));
    released(from);
}

#[test]
fn engines_that_see_an_overwritten_file_at_different_times_keep_working_together() {
    let rig = Rig::new().with(|config| config.secret_overlap = HOUR);
    let files = [Files::new("a"), Files::new("a")];
    let [early, late] = files.each_ref().map(|files| files.on(&rig).solo());
    files[0].write("secret", "b");
    eventually("one knows the new secret", || accepts(&rig, &early, "b"));
    assert!(!accepts(&rig, &late, "b"));
    hand_over(&early, &late);
    hand_over(&late, &early);
    hand_over(&with_secret(&rig, "b").solo(), &early);
}

#[test]
fn an_overwritten_secret_is_retired_with_no_failed_handoff_and_no_new_link() {
    let rig = Rig::new();
    let (files, second) = (Files::new("a"), Duration::from_secs(1));
    let brief =
        rig.with(|it| (it.secret_overlap, it.lease, it.max_lease) = (6 * second, second, second));
    let (prefill, decode) = files.on(&brief).pair();
    let left_behind = with_secret(&rig, "a").solo();
    hand_over(&left_behind, &decode);
    hand_over(&prefill, &left_behind);

    files.write("secret", "b");
    eventually("both have closed their links under the old secret", || {
        hand_over(&prefill, &decode);
        left_behind.status().unwrap().peers.is_empty()
    });
    hand_over(&prefill, &decode);
    assert_eq!(decode.counter(telemetry::LINKS, &[]), 2);
    assert!(!accepts(&rig, &prefill, "a"));
    let error = decode.give_up(&left_behind.hold(&[1], 1)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ForeignTicket);
    hand_over(&prefill, &with_secret(&rig, "b").solo());
}

#[test]
fn a_file_that_is_missing_empty_or_short_leaves_the_last_good_secret_in_force() {
    let rig = Rig::new().with(|config| config.secret_overlap = Duration::from_millis(1));
    let files = ["a"; 4].map(Files::new);
    let engines = files.each_ref().map(|files| files.on(&rig).solo());
    fs::remove_file(files[0].path("secret")).unwrap();
    fs::write(files[1].path("secret"), "").unwrap();
    fs::write(files[2].path("secret"), "short").unwrap();
    // The fourth shows that there has been time to notice.
    for letter in ["b", "c"] {
        files[3].write("secret", letter);
        eventually("a good file is read", || accepts(&rig, &engines[3], letter));
    }
    for (files, engine) in files.iter().zip(&engines).take(3) {
        hand_over(engine, &with_secret(&rig, "a").solo());
        files.write("secret", "d");
    }
    eventually("all recover", || engines[..3].iter().all(|engine| accepts(&rig, engine, "d")));
}

#[test]
fn a_secret_is_the_whole_file_and_a_bad_second_one_is_named_at_the_start() {
    let (rig, files) = (Rig::new(), Files::new("two\nlines"));
    let engine = files.on(&rig).solo();
    assert!(accepts(&rig, &engine, "two\nlines"));

    fs::write(files.path("secret.also"), "short").unwrap();
    let message = files.on(&rig).start(Role::Solo).unwrap_err().to_string();
    assert!(message.contains("secret.also\" has 5 bytes"), "{message}");
}
