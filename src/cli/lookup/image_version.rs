//! What an image's name says about its release.

use std::fmt;

use crate::sync::text::printable;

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
