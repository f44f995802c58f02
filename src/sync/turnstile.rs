//! Limits on costly work in one direction, so that it never takes every worker or all memory.

use tokio::sync::{Semaphore, SemaphorePermit, TryAcquireError};

#[derive(Clone, Copy)]
pub enum Costly {
    /// A write that only finds out whether the server stores a field. One pod finds out for all.
    Trial,
    /// A write for a huge pod, which is in memory several times over meanwhile.
    Huge,
    /// A write whose last attempt kept a worker waiting for seconds.
    Slow,
    /// Reads from the host, on a worker that is meant for the virtual cluster.
    Claims,
}

pub struct Turnstiles([Semaphore; 4]);

impl Turnstiles {
    pub fn new(workers: u16) -> Self {
        let quarter = usize::from(workers).div_ceil(4);
        Self([1, 1, quarter, quarter].map(Semaphore::new))
    }

    /// Never waits: a worker that cannot enter moves on to the next pod.
    pub fn enter(&self, work: Costly) -> Result<SemaphorePermit<'_>, TryAcquireError> {
        self.0[work as usize].try_acquire()
    }
}
