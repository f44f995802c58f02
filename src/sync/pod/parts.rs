//! A set of a condition's fields, as a record in `managedFields` names them.

use serde::{
    Deserialize, Serialize,
    de::{IgnoredAny, MapAccess},
};

use super::members::Members;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
    pub struct Parts: u8 {
        const TYPE = 1;
        const STATUS = 1 << 1;
        const REASON = 1 << 2;
        const MESSAGE = 1 << 3;
        const LAST_PROBE_TIME = 1 << 4;
        const LAST_TRANSITION_TIME = 1 << 5;
        const OBSERVED_GENERATION = 1 << 6;
        /// The condition's place in the list.
        const ENTRY = 1 << 7;
        const VALUE = Self::STATUS.bits() | Self::REASON.bits() | Self::MESSAGE.bits();
    }
}

impl Parts {
    /// Like [`Self::contains`], but ignores `observedGeneration`: a server that drops that field still records it.
    pub fn covers(self, other: Self) -> bool {
        (self | Self::OBSERVED_GENERATION).contains(other)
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
