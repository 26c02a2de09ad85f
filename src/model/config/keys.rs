//! Typed access to a config's keys, with errors that name them.

use clap::ValueEnum;
use serde_json::{Map, Value};

use crate::Error;
use crate::model::KvDtype;

/// The most heads, or elements in a head. Keeps every product of three of them in range.
const MAX_DIMENSION: u32 = 1 << 14;

/// Where multimodal models keep their language model.
const NESTS: [&str; 3] = ["text_config", "llm_config", "language_config"];

/// One JSON object of a config, and optionally one layer's exceptions to it.
#[derive(Clone, Copy)]
pub(super) struct Keys<'a> {
    place: Place<'a>,
    map: &'a Map<String, Value>,
    exceptions: Option<&'a Map<String, Value>>,
}

/// Where an object lies, by which its keys are named.
#[derive(Clone, Copy)]
enum Place<'a> {
    Config,
    OtherFile(&'static str),
    Within(&'a Keys<'a>, &'a str),
}

impl<'a> Keys<'a> {
    pub fn new(config: &'a Value) -> Result<Self, Error> {
        let map = config.as_object().ok_or_else(|| {
            Error::config(format!("a model's config is a JSON object, not {}", quoted(config)))
        })?;
        Ok(Self { place: Place::Config, map, exceptions: None })
    }

    /// The keys of a file that lies beside the config.
    pub fn of_file(name: &'static str, contents: &'a Value) -> Result<Self, Error> {
        let map = contents.as_object().ok_or_else(|| {
            Error::config(format!("{name} must hold a JSON object, not {}", quoted(contents)))
        })?;
        Ok(Self { place: Place::OtherFile(name), map, exceptions: None })
    }

    /// The language model's keys: a nested object, or these.
    pub fn language_model(&self) -> Keys<'_> {
        let nested = |nest| Some(self.within(nest, self.get(nest)?.as_object()?));
        NESTS.into_iter().find_map(nested).unwrap_or(*self)
    }

    /// The keys of the object under `key`.
    pub fn object<'b>(&'b self, key: &'b str) -> Result<Option<Keys<'b>>, Error> {
        Ok(self.parse(key, "an object", Value::as_object)?.map(|map| self.within(key, map)))
    }

    /// The keys of `map`, which lies in this object as `name`.
    pub fn within<'b>(&'b self, name: &'b str, map: &'b Map<String, Value>) -> Keys<'b> {
        Keys { place: Place::Within(self, name), map, exceptions: None }
    }

    /// The full name of `key`, such as `text_config.head_dim`.
    pub fn path(&self, key: &str) -> String {
        match self.place {
            Place::Config => key.to_owned(),
            Place::OtherFile(name) => format!("{name}: {key}"),
            Place::Within(outer, name) => format!("{}.{key}", outer.path(name)),
        }
    }

    /// The keys as `layer` sees them, after `per_layer_config`.
    pub fn of_layer(self, layer: usize) -> Self {
        let all = self.get("per_layer_config").and_then(Value::as_object);
        let own = all.into_iter().flatten().find(|(index, _)| index.parse() == Ok(layer));
        Self { exceptions: own.and_then(|(_, keys)| keys.as_object()), ..self }
    }

    /// A key that is null counts as absent.
    pub fn get(&self, key: &str) -> Option<&'a Value> {
        let exception = self.exceptions.and_then(|exceptions| exceptions.get(key));
        exception.or(self.map.get(key)).filter(|value| !value.is_null())
    }

    /// Whether the key is written out, be it as null.
    pub fn mentions(&self, key: &str) -> bool {
        self.map.contains_key(key)
    }

    /// A whole number in `0..=max`.
    pub fn number(&self, key: &str, max: u32) -> Result<Option<u32>, Error> {
        let expected = format!("a whole number up to {max}");
        self.parse(key, &expected, |value| whole(value).filter(|number| *number <= max))
    }

    /// The first of `names` that is there, in `1..=max`.
    pub fn positive(&self, names: &[&str], max: u32) -> Result<Option<u32>, Error> {
        let Some(key) = names.iter().find(|key| self.get(key).is_some()) else { return Ok(None) };
        let expected = format!("a whole number from 1 to {max}");
        self.parse(key, &expected, |value| whole(value).filter(|n| (1..=max).contains(n)))
    }

    /// A count of heads or a head's size, under the first of `names` that is there.
    pub fn optional_dimension(&self, names: &[&str]) -> Result<Option<u32>, Error> {
        self.positive(names, MAX_DIMENSION)
    }

    pub fn dimension(&self, names: &[&str]) -> Result<u32, Error> {
        self.optional_dimension(names)?.ok_or_else(|| self.missing(names[0]))
    }

    /// The head size of a config that states none.
    pub fn hidden_size_per_head(&self, heads: u32) -> Result<u32, Error> {
        let hidden = self.positive(&["hidden_size", "n_embd"], MAX_DIMENSION * heads)?;
        match hidden.ok_or_else(|| self.missing("hidden_size"))? {
            hidden if hidden.is_multiple_of(heads) => Ok(hidden / heads),
            hidden => Err(self.wrong(
                "hidden_size",
                format!("is {hidden}, which {heads} attention heads do not divide; state head_dim"),
            )),
        }
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>, Error> {
        self.parse(key, "true or false", |value| {
            value.as_bool().or_else(|| word(value)?.parse().ok())
        })
    }

    /// Text, in lower case.
    pub fn word(&self, key: &str) -> Result<Option<String>, Error> {
        self.parse(key, "a string", word)
    }

    pub fn dtype(&self, key: &str) -> Result<Option<KvDtype>, Error> {
        let named = |value: &Value| match word(value)?.trim_start_matches("torch.") {
            "auto" => Some(None),
            name => KvDtype::from_str(name, true).ok().map(Some),
        };
        Ok(self.parse(key, "bfloat16, float16 or float32", named)?.flatten())
    }

    /// A list with an entry for each of `layers`. Entries beyond belong to drafting layers.
    pub fn per_layer<T>(
        &self,
        key: &str,
        layers: usize,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>, Error> {
        let Some(list) = self.parse(key, "a list", Value::as_array)? else { return Ok(None) };
        let entries = list.get(..layers).ok_or_else(|| {
            self.wrong(key, format!("has {} entries, but there are {layers} layers", list.len()))
        })?;
        let entry = |(layer, value)| {
            read(value).ok_or_else(|| self.unexpected(&format!("{key}[{layer}]"), value, expected))
        };
        entries.iter().enumerate().map(entry).collect::<Result<_, _>>().map(Some)
    }

    /// A list of layers, counted from 1, as a flag for each of `layers`.
    pub fn layer_set(&self, key: &str, layers: usize) -> Result<Vec<bool>, Error> {
        let list = self.parse(key, "a list", Value::as_array)?.ok_or_else(|| self.missing(key))?;
        let mut members = vec![false; layers];
        for (nth, value) in list.iter().enumerate() {
            let layer =
                whole(value).and_then(|ordinal| ordinal.checked_sub(1)).ok_or_else(|| {
                    self.unexpected(
                        &format!("{key}[{nth}]"),
                        value,
                        "a layer's number, counted from 1",
                    )
                })?;
            // Numbers beyond belong to drafting layers.
            if let Some(member) = members.get_mut(layer as usize) {
                *member = true;
            }
        }
        Ok(members)
    }

    pub fn missing(&self, key: &str) -> Error {
        self.wrong(key, "is missing, and the cache cannot be worked out without it")
    }

    pub fn wrong(&self, key: &str, complaint: impl std::fmt::Display) -> Error {
        Error::config(format!("{} {complaint}", self.path(key)))
    }

    pub fn unexpected(&self, key: &str, value: &Value, expected: &str) -> Error {
        self.wrong(key, format!("is {}; expected {expected}", quoted(value)))
    }

    fn parse<T>(
        &self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let read = |value| read(value).ok_or_else(|| self.unexpected(key, value, expected));
        self.get(key).map(read).transpose()
    }
}

/// Also reads `32.0` and `"32"`, which scripts that rewrite configs leave behind.
pub(super) fn whole(value: &Value) -> Option<u32> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    (f64::from(number as u32) == number).then_some(number as u32)
}

/// 0 or 1, or a boolean.
pub(super) fn bit(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| whole(value).filter(|bit| *bit <= 1).map(|bit| bit == 1))
}

pub(super) fn word(value: &Value) -> Option<String> {
    Some(value.as_str()?.trim().to_lowercase())
}

/// A value as JSON, cut to a length that suits a message.
pub(super) fn quoted(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(60) {
        Some((cut, _)) => format!("{}...", &text[..cut]),
        None => text,
    }
}
