//! Has `compile` make a `libcuda.so`, which Cargo cannot do for a dependent's tests.

use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for source in ["compile", "src/driver", "../kernel/copy.cu"] {
        println!("cargo::rerun-if-changed={source}");
    }
    let folder = std::env::var_os("OUT_DIR").ok_or("Cargo did not set OUT_DIR")?;
    if !Command::new("./compile").arg(folder).status()?.success() {
        return Err("the stand-in driver does not compile; it needs g++ as well as rustc".into());
    }
    Ok(())
}
