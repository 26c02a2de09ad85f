//! The means to spell out a format. Numbers, strings, lists and options are as postcard has them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::Version;

pub(super) struct Writer<'a> {
    pub version: Version,
    pub bytes: &'a mut Vec<u8>,
}

pub(super) struct Reader<'a> {
    pub version: Version,
    pub bytes: &'a [u8],
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Malformed {
    #[error("no variant has the tag {0}")]
    UnknownTag(u32),
    #[error("{0}")]
    Other(String),
}

impl Malformed {
    pub fn because(cause: impl ToString) -> Self {
        Self::Other(cause.to_string())
    }
}

pub(super) trait Format: Sized {
    fn put(&self, writer: &mut Writer<'_>);

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed>;
}

macro_rules! as_postcard {
    ($($type:ty),*) => {$(
        impl Format for $type {
            fn put(&self, writer: &mut Writer<'_>) {
                postcard::to_io(self, &mut *writer.bytes).expect("a Vec has room");
            }

            fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
                let value;
                (value, reader.bytes) = postcard::take_from_bytes(reader.bytes).map_err(Malformed::because)?;
                Ok(value)
            }
        }
    )*};
}

as_postcard!(bool, u8, u32, u64, usize, i64, [u8; 32], String, Arc<str>, Duration, SocketAddr);

macro_rules! put_each {
    ($writer:ident: $($value:expr),*) => { $($value.put($writer);)* };
}

macro_rules! take_each {
    ($reader:ident: $($name:ident),*) => { $(let $name = Format::take($reader)?;)* };
}

/// Optional fields at a message's very end, which version 1 lacks. Trailing `None`s take no bytes.
macro_rules! append_each {
    ($writer:ident: $($value:expr),*) => {
        if $writer.version > Version::V1 {
            let mut end = $writer.bytes.len();
            $($value.put($writer);
            if $value.is_some() {
                end = $writer.bytes.len();
            })*
            $writer.bytes.truncate(end);
        }
    };
}

macro_rules! take_appended {
    ($reader:ident: $($name:ident),*) => {$(
        let is_absent = $reader.bytes.is_empty() || $reader.version == Version::V1;
        let $name = if is_absent { None } else { Format::take($reader)? };
    )*};
}

/// A struct is its fields, in the order given.
macro_rules! fields {
    ($($type:ident { $($field:tt),* })*) => {$(
        impl Format for $type {
            fn put(&self, writer: &mut Writer<'_>) {
                $(self.$field.put(writer);)*
            }

            fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
                Ok(Self { $($field: Format::take(reader)?),* })
            }
        }
    )*};
}

/// An enum is a variant's tag, and then its fields in the order given. Those after a `+` are
/// appended. A variant that is newer than a version is sent there as the older one after `=>`.
macro_rules! variants {
    ($($type:ident {
        $($tag:literal: $variant:ident
            $(($($item:ident),* $(+ $($last_item:ident),*)?))?
            $({ $($field:ident),* $(+ $($last_field:ident),*)? })?,)*
        $(before $version:ident: $newer:pat => $older:expr,)*
    })*) => {$(
        impl Format for $type {
            fn put(&self, writer: &mut Writer<'_>) {
                match self {
                    $($newer if writer.version < Version::$version => $older.put(writer),)*
                    $(Self::$variant $(($($item,)* $($($last_item),*)?))? $({ $($field,)* $($($last_field),*)? })? => {
                        u32::put(&$tag, writer);
                        $($($item.put(writer);)* $(append_each!(writer: $($last_item),*);)?)?
                        $($($field.put(writer);)* $(append_each!(writer: $($last_field),*);)?)?
                    })*
                }
            }

            fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
                match u32::take(reader)? {
                    $($tag => {
                        $(take_each!(reader: $($item),*);)?
                        $(take_each!(reader: $($field),*);)?
                        $($(take_appended!(reader: $($last_item),*);)?)?
                        $($(take_appended!(reader: $($last_field),*);)?)?
                        Ok(Self::$variant $(($($item,)* $($($last_item),*)?))? $({ $($field,)* $($($last_field),*)? })?)
                    })*
                    tag => Err(Malformed::UnknownTag(tag)),
                }
            }
        }
    )*};
}

pub(super) use {append_each, fields, put_each, take_appended, take_each, variants};

impl<T: Format> Format for Vec<T> {
    fn put(&self, writer: &mut Writer<'_>) {
        self.len().put(writer);
        self.iter().for_each(|item| item.put(writer));
    }

    /// Every item takes a byte, so a false length runs out of input and not of memory.
    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        (0..usize::take(reader)?).map(|_| T::take(reader)).collect()
    }
}

impl<T: Format> Format for Box<T> {
    fn put(&self, writer: &mut Writer<'_>) {
        T::put(self, writer);
    }

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        T::take(reader).map(Box::new)
    }
}

impl<T: Format> Format for Option<T> {
    fn put(&self, writer: &mut Writer<'_>) {
        self.is_some().put(writer);
        self.iter().for_each(|value| value.put(writer));
    }

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        bool::take(reader)?.then(|| T::take(reader)).transpose()
    }
}

impl<T: Format, E: Format> Format for Result<T, E> {
    fn put(&self, writer: &mut Writer<'_>) {
        self.is_err().put(writer);
        match self {
            Ok(value) => value.put(writer),
            Err(error) => error.put(writer),
        }
    }

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        if bool::take(reader)? { E::take(reader).map(Err) } else { T::take(reader).map(Ok) }
    }
}
