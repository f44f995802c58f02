//! A pod at rest: one compressed allocation, which is what keeps a pair under 4 KiB.

use super::Pod;

#[derive(Debug)]
pub struct Packed(Box<[u8]>);

impl Packed {
    pub fn new(pod: &Pod) -> Self {
        let plain = postcard::to_extend(pod, Vec::with_capacity(4096)).unwrap_or_default();
        // Copied rather than shrunk in place, which would leave a hole behind every pod.
        Self(lz4_flex::compress_prepend_size(&plain).as_slice().into())
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub fn unpacked_bytes(&self) -> usize {
        lz4_flex::block::uncompressed_size(&self.0).map_or(0, |(bytes, _)| bytes)
    }

    /// `None` would take a bug in a codec. The pod then counts as missing, and is not acted on.
    pub fn unpack(&self) -> Option<Pod> {
        postcard::from_bytes(&lz4_flex::decompress_size_prepended(&self.0).ok()?).ok()
    }
}
