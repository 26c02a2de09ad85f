//! Running the executable, and judging how it ended.

use std::process::{Command, Output};

use serde_json::Value;

/// The executable with `args`, untouched by settings in the caller's environment.
pub fn kvferry(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvferry"));
    for name in ["KVFERRY_SECRET", "KVFERRY_LOG", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"] {
        command.env_remove(name);
    }
    command.args(args);
    command
}

/// Runs to the end and checks the exit code.
pub trait Outcome {
    /// What a run that must succeed printed.
    fn succeeds(&mut self) -> String;

    /// The error text of a run that must fail, without a panic.
    fn fails(&mut self) -> String;

    /// The JSON that a run that must succeed printed.
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.succeeds()).expect("the output is one JSON value")
    }
}

impl Outcome for Command {
    #[track_caller]
    fn succeeds(&mut self) -> String {
        let Output { status, stdout, stderr } = self.output().unwrap();
        assert!(status.success(), "{self:?}: {status}\n{}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    #[track_caller]
    fn fails(&mut self) -> String {
        let Output { status, stderr, .. } = self.output().unwrap();
        let stderr = String::from_utf8(stderr).unwrap();
        assert!(matches!(status.code(), Some(1..=3)), "{self:?}: {status}\n{stderr}");
        assert!(!stderr.contains("panicked"), "{stderr}");
        stderr
    }
}
