//! A folder that goes when the command does, however that ends.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::process::{Launcher, Parent, Process};
use crate::Error;

pub(super) struct Scratch {
    pub path: PathBuf,
    _keeper: Process,
}

impl Scratch {
    /// A new folder in `parent`, which is made for the time being if it is missing.
    pub fn inside(parent: &Path, launcher: &Launcher) -> anyhow::Result<Self> {
        let mut keeper = launcher.spawn("scratch", "the scratch folder".into())?;
        let name: String = keeper.ask(&parent.as_os_str())?;
        Ok(Self { path: parent.join(name), _keeper: keeper })
    }
}

/// The process that makes the folder, and deletes it once its parent is gone.
pub(super) fn keep() -> anyhow::Result<()> {
    // Out of the reach of Ctrl-C.
    rustix::process::setpgid(None, None)?;
    let link = Parent::connect()?;
    let Some(parent) = link.order::<std::ffi::OsString>()?.map(PathBuf::from) else {
        return Ok(());
    };
    let missing = Vec::from_iter(parent.ancestors().take_while(|folder| !folder.exists()));
    let folder = fs::create_dir_all(&parent)
        .and_then(|()| TempDir::with_prefix_in("kvferry-scratch-", &parent))
        .map_err(|cause| Error::config(format!("cannot make a folder in {parent:?}: {cause}")));
    let name = |it: &TempDir| it.path().file_name().unwrap_or_default().display().to_string();
    link.reply(folder.as_ref().map(name).map_err(Error::clone));
    link.order::<()>()?;
    folder.map_or(Ok(()), TempDir::close)?;
    missing.into_iter().for_each(|folder| drop(fs::remove_dir(folder)));
    Ok(())
}
