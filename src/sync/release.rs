//! What an image's name says about its release, and which releases of vcluster are supported.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use k8s_openapi::api::core::v1::{Container, PodSpec};

use crate::sync::printable;

/// Minor versions of 0.x, as in docs/reference/support.md.
const SUPPORTED: RangeInclusive<u32> = 29..=37;

/// vcluster's own container. A sidecar may stand before it.
pub fn vclusters_container(pod: &PodSpec) -> Option<&Container> {
    pod.containers.iter().find(|container| container.name == "syncer").or(pod.containers.first())
}

#[derive(Clone, Debug, PartialEq, derive_more::Display)]
#[display("{text}")]
pub struct VclusterVersion {
    text: String,
    /// Major and minor.
    pub number: (u32, u32),
}

impl VclusterVersion {
    pub fn of_pod(pod: &PodSpec) -> Option<Self> {
        ImageVersion::of(vclusters_container(pod)?.image.as_ref()?)?.tag?.parse().ok()
    }

    /// What is wrong with this version, and what to do about that. `None` if it is supported.
    pub fn problem(&self) -> Option<(String, String)> {
        let (oldest, newest) = SUPPORTED.into_inner();
        match self.number {
            (0, minor) if SUPPORTED.contains(&minor) => None,
            (0, minor) if minor < oldest => Some((
                format!("vcluster {self} is not supported"),
                format!("upgrade it to v0.{oldest} or later"),
            )),
            _ => Some((
                format!("vcluster {self} is newer than v0.{newest}, the last that this release knows"),
                "try the plugin on a vcluster of that version that does not matter".to_owned(),
            )),
        }
    }
}

impl FromStr for VclusterVersion {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut numbers = text.trim_start_matches('v').split('.').map(str::parse);
        match (numbers.next(), numbers.next()) {
            // A build from source calls itself 0.0.1.
            (Some(Ok(major)), Some(Ok(minor))) if (major, minor) != (0, 0) => {
                Ok(Self { text: printable(text), number: (major, minor) })
            }
            _ => Err("write a version such as 0.36.1"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ImageVersion<'a> {
    pub tag: Option<&'a str>,
    digest: Option<&'a str>,
}

impl<'a> ImageVersion<'a> {
    /// `None` for an image with neither a tag nor a digest.
    pub fn of(image: &'a str) -> Option<Self> {
        let (name, digest) =
            image.split_once('@').map_or((image, None), |(name, digest)| (name, Some(digest)));
        // A colon before the last slash is a registry's port.
        let tag = name.rsplit('/').next()?.split_once(':').map(|(_, tag)| tag);
        tag.or(digest).map(|_| Self { tag, digest })
    }

    /// False if one has only a tag, and the other only a digest.
    pub fn differs_from(&self, other: &Self) -> bool {
        self.digest.zip(other.digest).or(self.tag.zip(other.tag)).is_some_and(|(one, other)| one != other)
    }
}

/// The tag, or else the start of the digest.
impl fmt::Display for ImageVersion<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tag {
            Some(tag) => f.write_str(&printable(tag)),
            None => write!(f, "{:.19}", printable(self.digest.unwrap_or_default())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_like_is_compared_with_like() {
        assert_eq!(ImageVersion::of("registry:5000/syncer"), None);
        for (one, other, differs) in [
            ("a:5000/s:1", "mirror/s:1", false),
            ("s:1", "s:2", true),
            ("s:1", "s@sha256:a", false),
            ("s:1@sha256:a", "s:1@sha256:b", true),
            ("s:1@sha256:a", "s:2", true),
        ] {
            let [one, other] = [one, other].map(|image| ImageVersion::of(image).unwrap());
            assert_eq!(one.differs_from(&other), differs, "{one} {other}");
        }
    }
}
