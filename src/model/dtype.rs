//! Element types of a cache.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The element type of a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum KvDtype {
    /// Four bytes
    #[value(aliases = ["float32", "float", "f32"])]
    Fp32,
    /// Two bytes, IEEE half precision
    #[value(aliases = ["float16", "half", "f16"])]
    Fp16,
    /// Two bytes, bfloat16
    #[value(alias = "bfloat16")]
    Bf16,
    /// One byte, E4M3
    #[value(aliases = ["fp8_e4m3", "float8_e4m3fn", "fp8_ds_mla"])]
    Fp8,
    /// One byte, E5M2
    #[value(name = "fp8_e5m2", alias = "float8_e5m2")]
    Fp8E5m2,
}

impl KvDtype {
    /// Bytes in an element.
    pub fn bytes(self) -> u32 {
        match self {
            Self::Fp32 => 4,
            Self::Fp16 | Self::Bf16 => 2,
            Self::Fp8 | Self::Fp8E5m2 => 1,
        }
    }

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fp32 => "fp32",
            Self::Fp16 => "fp16",
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
            Self::Fp8E5m2 => "fp8_e5m2",
        }
    }

    pub(super) fn is_fp8(self) -> bool {
        self.bytes() == 1
    }
}

impl fmt::Display for KvDtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What decided the element type of a model's cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum DtypeSource {
    /// Whoever loaded the model.
    Given,
    /// The config's key of that path.
    Key(String),
    /// Nothing did, so it is bf16.
    Default,
}
