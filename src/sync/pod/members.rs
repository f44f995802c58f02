//! Reads a JSON object's members in one pass, without building a map.

use std::{borrow::Cow, fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};

/// A type that is filled one member at a time.
pub trait Members<'de>: Default {
    /// Must take the member's value from `map`.
    fn read<A: MapAccess<'de>>(&mut self, key: &str, map: &mut A) -> Result<(), A::Error>;
}

/// Makes a [`Members`] deserializable.
#[derive(Default)]
pub struct ByMember<T>(pub T);

#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

struct MemberVisitor<T>(PhantomData<T>);

impl<'de, T: Members<'de>> Visitor<'de> for MemberVisitor<T> {
    type Value = ByMember<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<ByMember<T>, A::Error> {
        let mut members = T::default();
        while let Some(Key(key)) = map.next_key()? {
            members.read(&key, &mut map)?;
        }
        Ok(ByMember(members))
    }
}

impl<'de, T: Members<'de>> Deserialize<'de> for ByMember<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(MemberVisitor(PhantomData))
    }
}
