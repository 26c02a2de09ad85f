//! Compiles `src/driver` into a `libcuda.so`, which Cargo cannot do for a dependent's tests.

use std::env::var_os;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=src/driver");
    let variable = |name| var_os(name).ok_or(format!("Cargo did not set {name}"));
    let folder = PathBuf::from(variable("OUT_DIR")?);
    let status = Command::new(variable("RUSTC")?)
        .args(["src/driver/mod.rs", "--edition=2024", "--crate-type=cdylib", "--crate-name=cuda"])
        .args(["-Copt-level=1", "-Cpanic=abort", "-Cstrip=debuginfo"])
        // Once it is loaded, the name that cudarc tries first means this library, even on a machine
        // with a real driver. The search path lets `standin_alias` claim the other name.
        .arg("-Clink-arg=-Wl,-soname,libcuda.so,-rpath,$ORIGIN,--disable-new-dtags")
        .arg("--target")
        .arg(variable("TARGET")?)
        .arg("--out-dir")
        .arg(&folder)
        .status()?;
    if !status.success() {
        return Err("the stand-in driver does not compile".into());
    }
    let alias = folder.join("libcuda.so.1");
    if !alias.is_symlink() {
        std::os::unix::fs::symlink("libcuda.so", alias)?;
    }
    Ok(())
}
