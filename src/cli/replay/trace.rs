//! Request traces in Mooncake's format: a JSON object a line.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use crate::cli::host::Prompt;
use crate::{Digest, Error, config, input};

/// About a million requests.
const TRACE_BYTES: u64 = 256 << 20;
/// Several times the longest context of any model.
const PROMPT_TOKENS: u32 = 1 << 26;

#[derive(Deserialize)]
#[serde(expecting = "an object with `input_length` and `hash_ids`")]
struct Line {
    /// Milliseconds.
    #[serde(default)]
    timestamp: f64,
    input_length: u32,
    /// Numbers or strings.
    hash_ids: Vec<Value>,
}

/// The first `limit` requests of the trace at `path`. An error names the line.
pub fn read(path: &Path, chunk_tokens: u32, limit: usize) -> Result<Vec<Prompt>, Error> {
    let text = input::read_text(path, TRACE_BYTES)?;
    // Files that were joined keep each one's byte-order mark.
    let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}')).zip(1..);
    let prompts = lines.filter(|(line, _)| !line.trim().is_empty()).take(limit);
    let prompts = prompts.map(|(line, number): (_, usize)| {
        parse(line, format!("line-{number}"), chunk_tokens)
            .map_err(|cause| input::in_file(path, format!("line {number}: {cause}")))
    });
    let prompts = prompts.collect::<Result<Vec<_>, _>>()?;
    if prompts.is_empty() {
        return Err(input::in_file(path, "the trace has no requests"));
    }
    Ok(prompts)
}

/// For each prompt, the tokens in whole chunks that none before it had.
pub fn new_tokens(prompts: &[Prompt]) -> impl Iterator<Item = u32> {
    let mut seen = HashSet::new();
    prompts.iter().map(move |prompt| {
        let new = prompt.whole_chunks().iter().filter(|hash| seen.insert(**hash));
        new.count() as u32 * prompt.chunk_tokens
    })
}

/// The tokens in whole chunks that an earlier prompt had, which one unlimited cache would supply.
pub fn reusable_tokens(prompts: &[Prompt]) -> u64 {
    let repeated = |(prompt, new): (&Prompt, u32)| {
        u64::from(prompt.tokens - prompt.tokens % prompt.chunk_tokens - new)
    };
    prompts.iter().zip(new_tokens(prompts)).map(repeated).sum()
}

fn parse(line: &str, id: String, chunk_tokens: u32) -> Result<Prompt, String> {
    let mut value = serde_json::from_str(line).map_err(|cause| {
        let (column, cause) = (cause.column(), cause.to_string());
        let cause = cause.split(" at line ").next().unwrap_or_default();
        format!("{cause} at column {column}; each line is one JSON object")
    })?;
    input::restore_integers(&mut value);
    let Line { timestamp, input_length: tokens, hash_ids } =
        config::from_value(&value).map_err(|cause| cause.to_string())?;
    let arrival = Duration::try_from_secs_f64(timestamp / 1e3)
        .map_err(|_| format!("`timestamp` is {timestamp}; it counts milliseconds from 0"))?;
    if !(1..=PROMPT_TOKENS).contains(&tokens) {
        return Err(format!("`input_length` is {tokens}; it must be 1 to {PROMPT_TOKENS}"));
    }
    let chunks = tokens.div_ceil(chunk_tokens) as usize;
    if !((tokens / chunk_tokens) as usize..=chunks).contains(&hash_ids.len()) {
        return Err(format!(
            "{tokens} tokens make {chunks} chunks of {chunk_tokens}, but `hash_ids` has {}; \
             --chunk-tokens sets another size",
            hash_ids.len()
        ));
    }
    if let Some(index) = hash_ids.iter().position(|id| !id.is_number() && !id.is_string()) {
        return Err(format!("`hash_ids[{index}]` must be a number or a string"));
    }
    // A partial last chunk that has no hash is shared with nobody.
    let names = hash_ids.iter().map(ToString::to_string).chain([id.clone()]).take(chunks);
    let hashes = names.scan(0u64, |hash, name| {
        let Digest(bytes) = Digest::of(format!("{hash} {name}").as_bytes());
        *hash = u64::from_le_bytes(*bytes.first_chunk()?);
        Some(*hash)
    });
    Ok(Prompt { hashes: hashes.collect(), id, arrival, tokens, chunk_tokens })
}
