//! Running the executable, and judging how it ended.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

/// The executable with `args`, untouched by settings in the caller's environment.
pub fn kvferry(args: &[&str]) -> Command {
    kvferry_at(env!("CARGO_BIN_EXE_kvferry").as_ref(), args)
}

/// The same for another build's executable.
pub fn kvferry_at(program: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(program);
    heed_interrupts(&mut command);
    for name in ["KVFERRY_SECRET", "KVFERRY_LOG", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"] {
        command.env_remove(name);
    }
    command.args(args);
    command
}

/// As in a terminal, even if the tests run as a background job, which inherits an ignored SIGINT.
#[allow(unsafe_code)]
fn heed_interrupts(command: &mut Command) {
    // SAFETY: `signal` is safe to call between `fork` and `exec`.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    };
}

/// Runs to the end and checks the exit code.
pub trait Outcome {
    /// What a run that must succeed printed.
    fn succeeds(&mut self) -> String;

    /// The error text of a run that must fail, without a panic.
    fn fails(&mut self) -> String;

    /// The error text of a run that must be refused for a wrong flag, file or setting.
    fn is_refused(&mut self) -> String;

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
        exits_with(self, &[1, 2])
    }

    #[track_caller]
    fn is_refused(&mut self) -> String {
        exits_with(self, &[2])
    }
}

#[track_caller]
fn exits_with(command: &mut Command, codes: &[i32]) -> String {
    let Output { status, stderr, .. } = command.output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(codes.contains(&status.code().unwrap_or(0)), "{command:?}: {status}\n{stderr}");
    assert!(!stderr.contains("panicked"), "{stderr}");
    stderr
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

/// Waits for a condition, for far longer than it should ever take.
#[track_caller]
pub fn eventually<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = found() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "never saw that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Files for one test, in a folder with a space in its name.
pub struct Files(TempDir);

impl Files {
    pub fn new() -> Self {
        Self(TempDir::with_prefix("kvferry test ").unwrap())
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().to_owned()
    }

    /// Writes a file, and returns its path.
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    /// A model of one layer and one head, whose cache has 128 bytes a token.
    pub fn tiny_model(&self) -> String {
        let model = json!({
            "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 32,
            "num_attention_heads": 1, "num_key_value_heads": 1,
        });
        self.write("config.json", model.to_string())
    }
}

/// A `bench --listen` on a free port, which is ended on drop.
pub struct Listener {
    pub process: Child,
    pub address: String,
}

impl Listener {
    /// Returns once its pools are registered.
    pub fn start(args: &[&str]) -> Self {
        Self::of(kvferry(&["bench", "--json"]).args(args))
    }

    /// The same, for any `bench --json`.
    pub fn of(bench: &mut Command) -> Self {
        bench.args(["--listen", "127.0.0.1:0"]);
        // A group of its own, so that a test can press Ctrl-C on it alone.
        let process = bench.stdout(Stdio::piped()).process_group(0).spawn().unwrap();
        let mut listener = Self { process, address: String::new() };
        let mut line = String::new();
        BufReader::new(listener.process.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let greeting: Value = serde_json::from_str(&line).expect("the listener starts");
        greeting["listening"].as_str().unwrap().clone_into(&mut listener.address);
        listener
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The `short` workload, in pools that cost a test nothing.
pub const SHORT: [&str; 4] = ["--workload", "short", "--pool-blocks", "8"];
