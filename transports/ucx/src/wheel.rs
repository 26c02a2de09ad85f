//! Finds the libucp that NIXL's wheels bring, as `nixl_cu13.libs/libucp-HASH.so.0.0.0`.

use std::env::{split_paths, var_os};
use std::fs::{read, read_dir};
use std::path::{Path, PathBuf};

/// The one that suits this process best, in the folders from which its Python would import.
pub(crate) fn libucp() -> Option<PathBuf> {
    let maps = read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let mut folders: Vec<_> = var_os("PYTHONPATH").iter().flat_map(split_paths).collect();
    if let Some(environment) = var_os("VIRTUAL_ENV") {
        let pythons = entries(&Path::new(&environment).join("lib"), "python");
        folders.extend(pythons.iter().map(|python| python.join("site-packages")));
    }
    choose(&loaded_code(&maps), &folders)
}

fn loaded_code(maps: &str) -> Vec<&Path> {
    let executable = maps.lines().filter(|line| line.contains(" r-xp "));
    executable.filter_map(|line| Some(Path::new(&line[line.find('/')?..]))).collect()
}

/// Looks beside the Python packages whose code is `loaded`, kvferry's own among them, and then in
/// `more_folders`.
fn choose(loaded: &[&Path], more_folders: &[PathBuf]) -> Option<PathBuf> {
    let holds_packages =
        |folder: &&Path| folder.ends_with("site-packages") || folder.ends_with("dist-packages");
    let mut folders: Vec<_> =
        loaded.iter().filter_map(|file| file.ancestors().find(holds_packages)).collect();
    folders.sort_unstable();
    folders.dedup();
    folders.extend(more_folders.iter().map(PathBuf::as_path));

    let wheels = folders.iter().flat_map(|folder| entries(folder, "nixl_cu"));
    let libraries = wheels.flat_map(|wheel| entries(&wheel, "libucp-"));
    let ranked = libraries.filter_map(|library| {
        let wheel = name(library.parent()?);
        let cuda: u32 = wheel.strip_prefix("nixl_cu")?.strip_suffix(".libs")?.parse().ok()?;
        let runtime = format!("libcudart.so.{cuda}");
        let has_runtime = loaded.iter().any(|file| name(file).starts_with(&runtime));
        // The wheels share their libraries' names, so one process cannot have both. Where nothing
        // tells, the older CUDA runs on more drivers.
        Some(((!loaded.contains(&&*library), !has_runtime, cuda), library))
    });
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, library)| library)
}

fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let paths = read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| name(path).starts_with(prefix)).collect()
}

fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wheel_is_the_one_in_use_or_that_of_the_processs_cuda_or_the_older() {
        let home = tempfile::TempDir::with_prefix("a home ").unwrap();
        let site = home.path().join("lib/python3.12/site-packages");
        let [cu12, cu13] = [12, 13].map(|cuda| {
            let library = site.join(format!("nixl_cu{cuda}.libs/libucp-b39b3ed9.so.0.0.0"));
            std::fs::create_dir_all(library.parent().unwrap()).unwrap();
            std::fs::write(&library, "").unwrap();
            library
        });
        let chosen = |permissions: &str, files: &[&Path]| {
            let line =
                |file: &&Path| format!("10-20 {permissions} 0 fe:00 7   {}\n", file.display());
            choose(&loaded_code(&files.iter().map(line).collect::<String>()), &[])
        };
        let own = &*site.join("kvferry/_native.abi3.so");
        let runtime = Path::new("/usr/local/cuda/lib64/libcudart.so.13.0.96");

        assert_eq!(chosen("r-xp", &[own]).as_ref(), Some(&cu12));
        assert_eq!(chosen("r-xp", &[own, runtime]), Some(cu13));
        assert_eq!(chosen("r-xp", &[runtime, &cu12]).as_ref(), Some(&cu12));
        assert_eq!(chosen("r-xp", &[runtime]), None);
        assert_eq!(chosen("r--p", &[own]), None, "a folder is not trusted for its data alone");
        assert_eq!(choose(&[], &[site]), Some(cu12));
    }
}
