//! What the daemon writes to pods, on sound servers and on faulty ones.

pub mod concurrency;
pub mod fields;
pub mod generations;
pub mod latency;
pub mod outages;
pub mod overload;
pub mod ownership;
pub mod random_faults;
pub mod refresher;
pub mod skew;
pub mod unpaired;
