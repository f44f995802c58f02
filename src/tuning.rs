//! Parsers that the daemon's flags and the plugin's `config` share. Each error says what to write.

use clap::builder::{BoolishValueParser, TypedValueParser};

use crate::quantity;

pub fn workers(text: &str) -> Result<u16, &'static str> {
    text.parse().ok().filter(|count| (1..=1024).contains(count)).ok_or("write a number from 1 to 1024")
}

pub fn requests(text: &str) -> Result<u32, &'static str> {
    let count = text.parse().ok().filter(|count| (1..=1_000_000).contains(count));
    count.ok_or("write a number from 1 to 1000000")
}

pub fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = quantity::parse(text).filter(|bytes| *bytes >= 65536.0);
    bytes.map(|bytes| bytes as usize).ok_or("write a size of 64Ki or more, such as 32Mi")
}

pub fn switch(text: &str) -> Result<bool, &'static str> {
    let parsed = BoolishValueParser::new().parse_ref(&clap::Command::default(), None, text.as_ref());
    parsed.map_err(|_| "write true or false")
}

/// Items with commas between them, and perhaps spaces and a last comma.
pub fn list<T, E>(text: &str, item: fn(&str) -> Result<T, E>) -> Result<Vec<T>, E> {
    text.split(',').map(str::trim).filter(|part| !part.is_empty()).map(item).collect()
}
