//! The two clusters.

use enum_map::{Enum, EnumMap};
use strum::{Display, IntoStaticStr};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Enum, Display, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Side {
    Virtual,
    #[default]
    Host,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Virtual, Self::Host];

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn other(self) -> Self {
        match self {
            Self::Virtual => Self::Host,
            Self::Host => Self::Virtual,
        }
    }

    /// The direction of a write to this side.
    pub fn direction(self) -> &'static str {
        match self {
            Self::Virtual => "up",
            Self::Host => "down",
        }
    }
}

pub type PerSide<T> = EnumMap<Side, T>;
