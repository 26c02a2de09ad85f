//! Each of the engine's modules imports only from the rows below its own.

use std::path::Path;

/// `docs/architecture.md` draws the same.
const ROWS: [&[&str]; 12] = [
    &["testing"],
    &["api"],
    &["runtime"],
    &["actors"],
    &["peer"],
    &["link", "shared"],
    &["wire", "protocol"],
    &["message", "staging"],
    &["types", "transport"],
    &["memory", "plan", "ticket"],
    &["config", "layout", "process"],
    &["error", "ids", "telemetry", "transfer"],
];

fn row_of(module: &str) -> Option<usize> {
    ROWS.iter().position(|row| row.contains(&module))
}

/// What follows each `crate::` in a file or folder, leaving out comments and tests.
fn imports(path: &Path) -> Vec<String> {
    if ["tests", "tests.rs", "recorded.rs"].iter().any(|name| path.ends_with(name)) {
        return Vec::new();
    }
    if path.is_dir() {
        return path
            .read_dir()
            .unwrap()
            .flat_map(|entry| imports(&entry.unwrap().path()))
            .collect();
    }
    let text = std::fs::read_to_string(path).unwrap();
    let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
    let code = lines.filter(|line| !line.trim_start().starts_with("//")).collect::<String>();
    let first_word = |rest: &str| rest.chars().take_while(|it| it.is_alphanumeric()).collect();
    code.replace("$crate::", "").split("crate::").skip(1).map(first_word).collect()
}

#[test]
fn every_module_imports_only_from_the_rows_below_its_own() {
    let mut checked = 0;
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("src").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if module == "lib" {
            continue;
        }
        let row = row_of(module).unwrap_or_else(|| panic!("`{module}` has no row"));
        // A name that `lib.rs` re-exports has no row either, since it would hide a cycle.
        for import in imports(&path).into_iter().filter(|import| import != module) {
            assert!(row_of(&import) > Some(row), "`{module}` imports `crate::{import}`");
            checked += 1;
        }
    }
    assert!(checked > 100, "only {checked} imports were found");
}
