//! Cuts replies into objects as they arrive, so that only one object is in memory at a time.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

/// What a buffer keeps after one huge object has passed through it.
const KEPT_CAPACITY: usize = 64 * 1024;

/// Passes on `buffer` plus `tail`, without copying where the buffer is empty.
fn emit(buffer: &mut Vec<u8>, tail: &[u8], each: &mut impl FnMut(&[u8])) {
    if buffer.is_empty() {
        return each(tail);
    }
    buffer.extend_from_slice(tail);
    each(buffer);
    buffer.clear();
    buffer.shrink_to(KEPT_CAPACITY);
}

/// A watch: one event a line.
#[derive(Default)]
pub struct Lines(Vec<u8>);

impl Lines {
    pub fn push(&mut self, mut chunk: &[u8], mut each: impl FnMut(&[u8])) {
        while let Some(end) = memchr::memchr(b'\n', chunk) {
            emit(&mut self.0, &chunk[..end], &mut each);
            chunk = &chunk[end + 1..];
        }
        self.0.extend_from_slice(chunk);
    }
}

/// The type and the object of one line. In the layout that servers use, the object is found without parsing it.
pub fn watch_event(line: &[u8]) -> Option<(Cow<'_, str>, &[u8])> {
    #[derive(Deserialize)]
    struct Event<'a> {
        r#type: String,
        #[serde(borrow)]
        object: &'a RawValue,
    }
    let as_servers_write_it = || {
        let rest = line.strip_prefix(br#"{"type":""#)?.strip_suffix(b"}")?;
        let (event_type, rest) = rest.split_at(memchr::memchr2(b'"', b'\\', rest)?);
        Some((str::from_utf8(event_type).ok()?.into(), rest.strip_prefix(br#"","object":"#)?))
    };
    as_servers_write_it().or_else(|| {
        let event: Event = serde_json::from_slice(line).ok()?;
        Some((event.r#type.into(), event.object.get().as_bytes()))
    })
}

/// A list: one object whose only array holds the items.
#[derive(Default)]
pub struct Items {
    /// The list with an empty array.
    pub envelope: Vec<u8>,
    item: Vec<u8>,
    depth: usize,
    in_array: bool,
    in_string: bool,
    escaped: bool,
}

impl Items {
    pub fn push(&mut self, chunk: &[u8], mut each: impl FnMut(&[u8])) {
        let mut item_start = 0;
        let mut next = 0;
        while next < chunk.len() {
            // Strings are most of a list.
            if self.in_array && self.in_string && !self.escaped {
                let Some(skipped) = memchr::memchr2(b'"', b'\\', &chunk[next..]) else { break };
                next += skipped;
            }
            let at = next;
            let byte = chunk[next];
            let was_in_array = self.in_array;
            next += 1;
            match (self.escaped, self.in_string, byte) {
                (true, ..) => self.escaped = false,
                (.., b'\\') => self.escaped = true,
                (.., b'"') => self.in_string = !self.in_string,
                (_, false, b'{' | b'[') => {
                    self.depth += 1;
                    self.in_array |= self.depth == 2 && byte == b'[';
                    if self.depth == 3 {
                        item_start = at;
                    }
                }
                (_, false, b'}' | b']') => {
                    self.depth = self.depth.saturating_sub(1);
                    self.in_array &= self.depth >= 2;
                    if self.in_array && self.depth == 2 {
                        emit(&mut self.item, &chunk[item_start..=at], &mut each);
                    }
                }
                _ => {}
            }
            if !(was_in_array && self.in_array) {
                self.envelope.push(byte);
            }
        }
        if self.in_array && self.depth > 2 {
            self.item.extend_from_slice(&chunk[item_start..]);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn an_event_is_read_in_any_layout() {
        for line in [r#"{"type":"ADDED","object":{"a":1}}"#, r#"{ "object": {"a":1}, "type": "ADDED" }"#] {
            assert_eq!(watch_event(line.as_bytes()), Some(("ADDED".into(), &br#"{"a":1}"#[..])));
        }
        assert_eq!(watch_event(b"<html>"), None);
    }

    #[test]
    fn objects_come_out_whole_wherever_the_chunks_end() {
        let items = [json!({"a": "}]\\\"{\n", "b": [{"c": []}]}), json!({}), json!({"é": "\\"})];
        let list =
            |items: &[Value]| json!({"a": {"b": {"c": "["}}, "items": items, "metadata": {"continue": "x"}});
        let watch: String = items.iter().map(|item| format!("{item}\n")).collect();
        for size in 1..200 {
            let (mut splitter, mut lines, mut found) = (Items::default(), Lines::default(), Vec::new());
            let mut collect = |bytes: &[u8]| found.push(serde_json::from_slice::<Value>(bytes).unwrap());
            list(&items).to_string().as_bytes().chunks(size).for_each(|c| splitter.push(c, &mut collect));
            watch.as_bytes().chunks(size).for_each(|chunk| lines.push(chunk, &mut collect));
            assert_eq!(found, [items.clone(), items.clone()].concat(), "chunks of {size}");
            assert_eq!(serde_json::from_slice::<Value>(&splitter.envelope).unwrap(), list(&[]));
        }
    }
}
