//! Modules. Their PTX is never run, but what it declares is checked.

use std::ffi::c_char;

use super::capture::outside_capture;
use super::*;

#[derive(Clone)]
pub struct Entry {
    pub function: usize,
    pub name: String,
    /// The size of its parameter, if it has one and that is a structure.
    pub parameter_bytes: Option<usize>,
    pub max_threads: u32,
}

/// The newest PTX that a driver compiles.
fn newest_ptx(driver: u32) -> (u32, u32) {
    match (driver / 1000, driver % 1000 / 10) {
        (12, minor @ 6..) => (8, minor - 1),
        (major, minor) => (major - 4, minor),
    }
}

fn words(ptx: &str) -> Vec<&str> {
    let code = ptx.lines().filter_map(|line| line.split("//").next());
    let is_separator = |letter: char| letter.is_whitespace() || "(),".contains(letter);
    code.flat_map(|line| line.split(is_separator)).filter(|word| !word.is_empty()).collect()
}

fn after<'a>(words: &[&'a str], directive: &str) -> Option<&'a str> {
    words.windows(2).find(|pair| pair[0] == directive).map(|pair| pair[1])
}

fn version(words: &[&str]) -> Option<(u32, u32)> {
    let (major, minor) = after(words, ".version")?.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

fn runs_on(words: &[&str], (major, minor): (u32, u32)) -> Option<bool> {
    let (target, gpu) = (after(words, ".target")?.strip_prefix("sm_")?, major * 10 + minor);
    Some(match target.strip_suffix('a') {
        Some(only) => only.parse::<u32>().ok()? == gpu,
        None => target.parse::<u32>().ok()? <= gpu,
    })
}

/// `words` start after `.entry`.
fn entry(words: &[&str]) -> Option<Entry> {
    let head = &words[..words.iter().position(|word| word.starts_with('{'))?];
    let array_len = |word: &str| word.strip_suffix(']')?.split_once('[')?.1.parse().ok();
    let has_one_parameter = head.iter().filter(|word| **word == ".param").count() == 1;
    Some(Entry {
        function: new_handle(),
        name: head.first()?.to_string(),
        parameter_bytes: after(head, ".b8").and_then(array_len).filter(|_| has_one_parameter),
        max_threads: after(head, ".maxntid").map_or(Some(1024), |most| most.parse().ok())?,
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(out: &mut usize, image: *const c_char) -> Code {
    outside_capture("cuModuleLoadData", |gpu| {
        require(!image.is_null())?;
        let ptx = text(image);
        let words = words(&ptx);
        let version = version(&words).ok_or(INVALID_IMAGE)?;
        require_or(version <= newest_ptx(settings::version()), UNSUPPORTED_PTX_VERSION)?;
        require_or(runs_on(&words, gpu.settings().capability) == Some(true), INVALID_PTX)?;
        require_or(ptx.matches('{').count() == ptx.matches('}').count(), INVALID_PTX)?;
        let entries = words.split(|word| *word == ".entry").skip(1).map(entry);
        let entries = entries.collect::<Option<_>>().ok_or(INVALID_PTX)?;
        *out = new_handle();
        gpu.lock().modules.insert(*out, entries);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleGetFunction(out: &mut usize, module: usize, name: *const c_char) -> Code {
    in_context("cuModuleGetFunction", |gpu| {
        let (state, name) = (gpu.lock(), text(name));
        let entries = state.modules.get(&module).ok_or(INVALID_HANDLE)?;
        *out = entries.iter().find(|entry| entry.name == name).ok_or(NOT_FOUND)?.function;
        Ok(())
    })
}
