//! One namespace, or all of them.

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Namespace(String),
    All,
}

impl Scope {
    /// The inverse of [`Self::name`].
    pub fn named(name: &str) -> Self {
        if name == "*" { Self::All } else { Self::Namespace(name.to_owned()) }
    }

    pub fn name(&self) -> &str {
        self.namespace().unwrap_or("*")
    }

    pub fn namespace(&self) -> Option<&str> {
        match self {
            Self::Namespace(namespace) => Some(namespace),
            Self::All => None,
        }
    }

    pub fn is_within(&self, watched: &[Self]) -> bool {
        watched.contains(self) || watched.contains(&Self::All)
    }
}
