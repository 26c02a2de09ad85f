//! Refuses an allocator that can remap memory which a transport has pinned.
//!
//! With `expandable_segments:True`, PyTorch maps and unmaps pages under the addresses that it hands
//! out. A network card that registered the old pages then fails with access errors, or stalls.

use super::TransportRegistry;
use crate::config::EngineConfig;
use crate::error::Error;

/// PyTorch reads the first of these that is set, even to nothing, and ignores the rest.
const VARIABLES: [&str; 3] =
    ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];

/// Checks PyTorch's allocator settings against the parts of a stack.
///
/// `kvferry::Config` does this by itself. A host that starts engines or connectors without it calls
/// this first:
///
/// ```
/// use kvferry_engine::EngineConfig;
/// use kvferry_engine::transport::{AllocatorGuard, TransportRegistry};
///
/// let (config, transports) = (EngineConfig::default(), TransportRegistry::default());
/// AllocatorGuard::from_env().transports(&config, &transports).check()?;
/// # Ok::<(), kvferry_engine::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct AllocatorGuard {
    /// The variable that PyTorch reads, and its value.
    settings: Option<(&'static str, String)>,
    stable_pool: bool,
    pinning: Vec<String>,
}

impl AllocatorGuard {
    /// A guard for this process's environment.
    pub fn from_env() -> Self {
        Self::from_vars(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    fn from_vars(variable: impl Fn(&str) -> Option<String>) -> Self {
        let settings = VARIABLES.into_iter().find_map(|name| Some((name, variable(name)?)));
        Self { settings, stable_pool: false, pinning: Vec::new() }
    }

    /// Declares that the cache comes from a pool that keeps its pages whatever the settings say, as
    /// with vLLM's sleep mode or its cumem allocator.
    pub fn stable_pool(self, stable_pool: bool) -> Self {
        Self { stable_pool, ..self }
    }

    /// Adds a part of the stack, under the name that a refusal gives it.
    pub fn part(mut self, name: impl Into<String>, pins: bool) -> Self {
        self.pinning.extend(pins.then(|| name.into()));
        self
    }

    /// Adds the transports that `config` may use. One that `registry` lacks is presumed to pin.
    pub fn transports(self, config: &EngineConfig, registry: &TransportRegistry) -> Self {
        let names: Vec<_> = match config.transports.as_slice() {
            [] => registry.iter().map(|factory| factory.name()).collect(),
            names => names.iter().map(String::as_str).collect(),
        };
        names.into_iter().fold(self, |guard, name| {
            let pins = registry
                .get(name)
                .map_or(true, |it| it.pins_memory() && config.admits(it.protects_payload()));
            guard.part(format!("transport `{name}`"), pins)
        })
    }

    /// Passes unless the cache can be remapped and some part pins it.
    ///
    /// # Errors
    /// Names the variable, the parts that pin, and the ways out.
    pub fn check(&self) -> Result<(), Error> {
        let at_risk = !self.stable_pool && !self.pinning.is_empty();
        let Some((variable, settings)) = self.settings.as_ref().filter(|_| at_risk) else {
            return Ok(());
        };
        match expandable_segments(settings) {
            Ok(false) => Ok(()),
            Ok(true) => Err(Error::config(format!(
                "{variable} sets expandable_segments:True, so PyTorch can remap the KV cache while \
                 it is pinned by {}. Remove that setting; or take the cache from a stable pool \
                 (vLLM's --enable-sleep-mode or --enable-cumem-allocator; for another host, set \
                 `stable_pool`); or use only parts that do not pin, as with \
                 `transports = [\"shm\", \"tcp\"]`",
                self.pinning.join(" and ")
            ))),
            Err(value) => Err(Error::config(format!(
                "{variable} sets expandable_segments to {value:?}; PyTorch takes only True or False"
            ))),
        }
    }
}

/// The last value given to `expandable_segments`, or the first that is not a boolean.
///
/// Like PyTorch, this goes by position (key, separator, value or `[list]`, separator) and does not
/// look at what the separators are.
fn expandable_segments(settings: &str) -> Result<bool, String> {
    let mut tokens = tokens(settings).into_iter();
    let mut expandable = false;
    while let Some(key) = tokens.next() {
        let value = tokens.nth(1).unwrap_or_default();
        match (key.as_str(), value.as_str()) {
            ("expandable_segments", "True") => expandable = true,
            ("expandable_segments", "False") => expandable = false,
            ("expandable_segments", _) => return Err(value),
            (_, "[") => tokens.by_ref().take_while(|token| token != "]").for_each(drop),
            _ => {}
        }
        tokens.next();
    }
    Ok(expandable)
}

/// Words and punctuation. White space is dropped, even inside a word.
fn tokens(settings: &str) -> Vec<String> {
    let is_space = |c: &char| matches!(c, ' ' | '\t'..='\r');
    let mut spaced = String::new();
    for c in settings.chars().filter(|c| !is_space(c)) {
        match c {
            ',' | ':' | '[' | ']' => spaced.extend([' ', c, ' ']),
            _ => spaced.push(c),
        }
    }
    spaced.split_ascii_whitespace().map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::error::ErrorKind;
    use crate::transport::{Context, Transport, TransportError, TransportFactory};

    const EXPANDABLE: &str = "expandable_segments:True";

    fn guard(variables: &[(&str, &str)]) -> AllocatorGuard {
        AllocatorGuard::from_vars(|name| {
            Some(variables.iter().find(|set| set.0 == name)?.1.to_owned())
        })
    }

    fn refuses(variables: &[(&str, &str)]) -> bool {
        guard(variables).part("a part", true).check().is_err()
    }

    /// vllm#41237.
    #[test]
    fn expandable_segments_are_refused_from_either_variable_with_what_to_change() {
        for variable in ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"] {
            let guard = guard(&[(variable, EXPANDABLE)]).part("`a`", true).part("`b`", false);
            let error = guard.check().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Config);
            for words in [variable, "pinned by `a`.", "Remove that setting", "sleep-mode"] {
                assert!(error.to_string().contains(words), "{error}");
            }
        }
        assert!(!refuses(&[]));
    }

    #[test]
    fn settings_are_parsed_as_pytorch_parses_them() {
        for (settings, expandable) in [
            ("", false),
            ("expandable_segments:False", false),
            (" expandable_segments :\tTrue ", true),
            ("expandable_ segments:Tr ue", true),
            ("expandable_segments:True,", true),
            ("expandable_segments,True", true),
            ("max_split_size_mb:128, expandable_segments: True", true),
            ("roundup_power2_divisions:[256:1,512:2,>:4],expandable_segments:True", true),
            ("expandable_segments:True,expandable_segments:False", false),
            ("expandable_segments:False,expandable_segments:True", true),
            ("not_expandable_segments:True", false),
            ("other:[expandable_segments:True]", false),
            ("other:expandable_segments,True:1", false),
        ] {
            assert_eq!(refuses(&[("PYTORCH_ALLOC_CONF", settings)]), expandable, "{settings}");
        }
    }

    #[test]
    fn a_value_that_pytorch_rejects_is_named() {
        let guard = guard(&[("PYTORCH_ALLOC_CONF", "expandable_segments:true")]).part("a", true);
        assert!(guard.check().unwrap_err().to_string().contains("\"true\"; PyTorch takes only"));
    }

    #[test]
    fn only_the_variable_that_pytorch_reads_counts() {
        let (old, new) = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF");
        assert!(refuses(&[(old, EXPANDABLE), (new, "expandable_segments:False")]));
        assert!(!refuses(&[(old, "max_split_size_mb:128"), (new, EXPANDABLE)]));
        assert!(!refuses(&[(old, ""), (new, EXPANDABLE)]));
    }

    #[test]
    fn a_stable_pool_is_exempt() {
        let guard = guard(&[("PYTORCH_ALLOC_CONF", EXPANDABLE)]).part("a", true);
        assert_eq!(guard.stable_pool(true).check(), Ok(()));
    }

    #[test]
    fn a_transport_pins_unless_it_says_that_it_does_not() {
        struct Silent;
        impl TransportFactory for Silent {
            fn name(&self) -> &str {
                "silent"
            }
            fn start(&self, _: Context) -> Result<Arc<dyn Transport>, TransportError> {
                unreachable!("the guard starts nothing")
            }
        }
        struct Copying;
        impl TransportFactory for Copying {
            fn name(&self) -> &str {
                "copying"
            }
            fn start(&self, context: Context) -> Result<Arc<dyn Transport>, TransportError> {
                Silent.start(context)
            }
            fn pins_memory(&self) -> bool {
                false
            }
        }
        let registry = TransportRegistry::default().with(Copying).with(Silent);
        let check = |names: &[&str]| {
            let transports = names.iter().map(|name| name.to_string()).collect();
            let config = EngineConfig { transports, ..EngineConfig::default() };
            guard(&[("PYTORCH_ALLOC_CONF", EXPANDABLE)]).transports(&config, &registry).check()
        };
        assert_eq!(check(&["copying"]), Ok(()));
        for names in [&[][..], &["copying", "silent"]] {
            assert!(check(names).unwrap_err().to_string().contains("by transport `silent`."));
        }
        assert!(check(&["unknown"]).is_err());
    }
}
