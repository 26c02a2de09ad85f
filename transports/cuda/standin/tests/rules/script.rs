//! `tests/gpu/standin`.

use std::io::Write;
use std::process::{Command, Stdio};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../tests/gpu/standin");

#[test]
fn commands_that_start_together_share_one_build_and_notice_nothing_but_the_library() {
    const REPORT: &str = r#"test -s "${LD_LIBRARY_PATH%%:*}/libcuda.so.1" &&
        printf '%s|' "$(pwd -P)" "${LD_LIBRARY_PATH#*:}" "$@" "$(cat)"; exit 7"#;
    let folder = tempfile::tempdir().unwrap();
    let start = |()| {
        let mut child = Command::new(SCRIPT)
            .args(["sh", "-c", REPORT, "sh", "two words", ""])
            .current_dir(&folder)
            .envs([("KVFERRY_CACHE", "cache"), ("LD_LIBRARY_PATH", "/others")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(b"input").unwrap();
        child
    };
    let directory = folder.path().canonicalize().unwrap();
    let expected = format!("{}|/others|two words||input|", directory.display());
    for child in [(); 3].map(start) {
        let output = child.wait_with_output().unwrap();
        let printed = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        assert_eq!((output.status.code(), printed), (Some(7), [expected.clone(), String::new()]));
    }
    let cached = std::fs::read_dir(directory.join("cache/cuda-standin")).unwrap();
    assert_eq!(cached.filter(|entry| entry.as_ref().unwrap().path().is_dir()).count(), 1);
}
