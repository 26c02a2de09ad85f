//! The cache type that a quantised checkpoint declares, as vLLM reads it for `--kv-cache-dtype auto`.

use serde_json::Value;

use super::family::{Family, Scheme};
use super::keys::{Keys, quoted, word};
use crate::Error;

pub(in crate::model) const QUANTISATION: &str = "quantization_config";

/// Where older versions of ModelOpt save the same, beside `config.json`.
pub(in crate::model) const QUANTISATION_FILE: &str = "hf_quant_config.json";

const SCHEME: &str = "kv_cache_scheme";
const ALGORITHM: &str = "kv_cache_quant_algo";

/// The path of the key that declares an fp8 cache, if one does. `file` is [`QUANTISATION_FILE`].
pub(super) fn declared_fp8(
    root: Keys,
    text: Keys,
    family: Family,
    file: Option<&Value>,
) -> Result<Option<String>, Error> {
    let file = file.map(|file| Keys::of_file(QUANTISATION_FILE, file)).transpose()?;
    let (outer, inner) = (root.object(QUANTISATION)?.or(file), text.object(QUANTISATION)?);
    // vLLM looks for ModelOpt's at the top alone, to which Kimi-K3 lifts its language model's.
    let top = if matches!(family.scheme, Scheme::Kda) { inner.or(outer) } else { outer };
    // vLLM's layer for keys and values applies compressed-tensors', so latents keep their type.
    let latent = matches!(family.scheme, Scheme::Latent | Scheme::Compressed | Scheme::Kda);
    let declared = match (top, outer.or(inner)) {
        (Some(keys), _) if is_modelopt(keys)? => modelopt(keys)?,
        (_, Some(keys)) if !latent => compressed_tensors(keys)?,
        _ => None,
    };
    if declared.is_none()
        && let Some((keys, key, value)) = outer.iter().chain(&inner).find_map(declaration)
    {
        let (path, value) = (keys.path(key), quoted(value));
        tracing::warn!(
            "{path} is {value}, but vLLM ignores it in this config, and so does kvferry"
        );
    }
    Ok(declared)
}

/// The first key that says anything of the cache, with its object and its value.
fn declaration<'a>(outer: &'a Keys<'a>) -> Option<(Keys<'a>, &'static str, &'a Value)> {
    let nested = outer.get("quantization").and_then(Value::as_object);
    let inner = nested.map_or(*outer, |nested| outer.within("quantization", nested));
    let blank = |value: &Value| *value == "" || value.as_object().is_some_and(|it| it.is_empty());
    [(inner, SCHEME), (*outer, SCHEME), (inner, ALGORITHM), (*outer, ALGORITHM)]
        .into_iter()
        .find_map(|(keys, key)| Some((keys, key, keys.get(key).filter(|value| !blank(value))?)))
}

fn is_modelopt(keys: Keys) -> Result<bool, Error> {
    if keys.word("quant_method")?.is_some_and(|method| method.starts_with("modelopt")) {
        return Ok(true);
    }
    // Its older configs name no method.
    let Some(inner) = keys.object("quantization")? else { return Ok(false) };
    let producer = keys.get("producer").and_then(|producer| word(producer.get("name")?));
    let marked = producer.as_deref() == Some("modelopt") || inner.mentions("modelopt_quant_config");
    Ok(marked && inner.get("quant_algo").is_some())
}

fn modelopt(outer: Keys) -> Result<Option<String>, Error> {
    let Some((keys, key, value)) = declaration(&outer) else { return Ok(None) };
    let format = match value {
        Value::String(_) => word(value),
        Value::Object(scheme) => {
            let scheme = keys.within(key, scheme);
            match (float_bits(scheme)?, scheme.flag("dynamic")?) {
                (Some(8), Some(false)) => Some("fp8".to_owned()),
                (Some(4), _) => Some("nvfp4".to_owned()),
                _ => None,
            }
        }
        _ => return Err(keys.unexpected(key, value, "a string or an object")),
    };
    match format.as_deref() {
        Some("fp8") => Ok(Some(keys.path(key))),
        Some("nvfp4") => Err(keys.wrong(
            key,
            "declares an NVFP4 cache, whose layout is not known; choose a type with --kv-dtype",
        )),
        _ => Ok(None),
    }
}

fn compressed_tensors(keys: Keys) -> Result<Option<String>, Error> {
    let method = keys.word("quant_method")?;
    if !matches!(method.as_deref(), Some("compressed-tensors" | "compressed_tensors")) {
        return Ok(None);
    }
    match keys.object(SCHEME)?.map(float_bits).transpose()? {
        None => Ok(None),
        Some(Some(8)) => Ok(Some(keys.path(SCHEME))),
        Some(_) => Err(keys.wrong(
            SCHEME,
            "is not of 8-bit floats, the only kind that vLLM runs; choose a type with --kv-dtype",
        )),
    }
}

/// The width of a scheme's elements, if they are floats.
fn float_bits(scheme: Keys) -> Result<Option<u32>, Error> {
    let float = scheme.word("type")?.as_deref() == Some("float");
    Ok(scheme.number("num_bits", 64)?.filter(|_| float))
}
