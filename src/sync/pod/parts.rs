//! A set of a condition's fields, as a record in `managedFields` names them.

use std::ops::{BitOr, BitOrAssign};

use serde::{
    Deserialize, Serialize,
    de::{IgnoredAny, MapAccess},
};

use super::members::Members;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Parts(u8);

impl Parts {
    pub const TYPE: Self = Self(1);
    pub const STATUS: Self = Self(1 << 1);
    pub const REASON: Self = Self(1 << 2);
    pub const MESSAGE: Self = Self(1 << 3);
    pub const LAST_PROBE_TIME: Self = Self(1 << 4);
    pub const LAST_TRANSITION_TIME: Self = Self(1 << 5);
    pub const OBSERVED_GENERATION: Self = Self(1 << 6);
    /// The condition's place in the list.
    pub const ENTRY: Self = Self(1 << 7);
    pub const VALUE: Self = Self(Self::STATUS.0 | Self::REASON.0 | Self::MESSAGE.0);

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Like [`Self::contains`], but ignores `observedGeneration`: a server that drops that field still records it.
    pub fn covers(self, other: Self) -> bool {
        (self | Self::OBSERVED_GENERATION).contains(other)
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl BitOr for Parts {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Parts {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl<'de> Members<'de> for Parts {
    fn read<A: MapAccess<'de>>(&mut self, key: &str, map: &mut A) -> Result<(), A::Error> {
        map.next_value::<IgnoredAny>()?;
        *self |= match key {
            "." => Self::ENTRY,
            "f:type" => Self::TYPE,
            "f:status" => Self::STATUS,
            "f:reason" => Self::REASON,
            "f:message" => Self::MESSAGE,
            "f:lastProbeTime" => Self::LAST_PROBE_TIME,
            "f:lastTransitionTime" => Self::LAST_TRANSITION_TIME,
            "f:observedGeneration" => Self::OBSERVED_GENERATION,
            _ => Self::default(),
        };
        Ok(())
    }
}
