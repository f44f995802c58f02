//! Decodes a hook's reply over a pod, as Go does: what the reply leaves out stays, and a list is merged into.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::model::{Condition, Pod, Records, Status};

#[derive(Deserialize)]
struct Reply<'a> {
    #[serde(borrow)]
    metadata: Option<Metadata<'a>>,
    #[serde(borrow)]
    status: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata<'a> {
    resource_version: Option<&'a str>,
}

struct Over<'a>(&'a mut Status);

impl<'de> Visitor<'de> for Over<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a status")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Self(status) = self;
        while let Some(key) = map.next_key()? {
            match key {
                "phase" => {
                    if let Some(phase) = map.next_value::<Option<String>>()? {
                        status.phase = Some(phase).filter(|phase| !phase.is_empty());
                    }
                }
                "startTime" => status.start_time = map.next_value()?,
                "conditions" => {
                    let mut new = map.next_value::<Option<Vec<Condition>>>()?.unwrap_or_default();
                    for (new, old) in
                        new.iter_mut().zip(&status.conditions).filter(|(new, _)| new.reason.is_empty())
                    {
                        new.reason.clone_from(&old.reason);
                    }
                    status.conditions = new;
                }
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }
}

/// Every reply that the simulation meets drops the `managedFields`.
pub fn decode_over(pod: &Pod, reply: Option<&str>) -> Pod {
    let mut pod = pod.with(Records::default(), pod.status.clone());
    let Some(Reply { metadata, status }) = reply.map(|reply| serde_json::from_str(reply).unwrap()) else {
        return pod;
    };
    if let Some(version) = metadata.and_then(|metadata| metadata.resource_version) {
        pod.version = version.parse().unwrap();
    }
    if let Some(status) = status {
        serde_json::Deserializer::from_str(status.get()).deserialize_map(Over(&mut pod.status)).unwrap();
    }
    pod
}
