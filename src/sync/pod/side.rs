//! The two clusters.

use derive_more::Display;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Display, strum::IntoStaticStr,
)]
#[display(rename_all = "lowercase")]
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

/// One value for each cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PerSide<T>([T; 2]);

impl<T> PerSide<T> {
    pub fn new(make: impl FnMut(Side) -> T) -> Self {
        Self(Side::BOTH.map(make))
    }

    pub fn of(virtual_side: T, host_side: T) -> Self {
        Self([virtual_side, host_side])
    }
}

impl<T> std::ops::Index<Side> for PerSide<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        &self.0[side as usize]
    }
}

impl<T> std::ops::IndexMut<Side> for PerSide<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        &mut self.0[side as usize]
    }
}
