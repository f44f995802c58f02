//! A pod in the cache: one compressed allocation, which keeps the memory for each pair small.

use lz4_flex::block;

use super::Pod;

/// Text that most pods have once, so that compression could not otherwise shorten it. The dictionary saves a third of a
/// typical pod. Packed pods never leave the process, so it may change.
const DICTIONARY: &str = concat!(
    r#"{"waiting":{"reason":"ContainerCreating"}}{"terminated":{"exitCode":0,"reason":"Completed","finishedAt":"#,
    "ContainersNotReadyPodCompletedcontainers with unready status: [BestEffortGuaranteedSucceededPending",
    "PodReadyToStartContainersInitializedContainersReadyPodScheduledFalseTrue",
    "initContainerStatusescontainerStatuses",
    r#"[{"name":"","state":{"running":{"startedAt":"20Z"}},"lastState":{},"ready":true,"restartCount":0,"#,
    r#""image":"docker.io/library/registry.","imageID":"@sha256:","containerID":"containerd://","started":true,"#,
    r#""allocatedResources":{"cpu":"100m","memory":"Mi"},"resources":{"limits":{"memory":"Mi"},"requests":{"cpu":""#,
    r#""volumeMounts":[{"name":"kube-api-access-","mountPath":"/var/run/secrets/kubernetes.io/serviceaccount","#,
    r#""readOnly":true,"recursiveReadOnly":"Disabled"}],"user":{"linux":{"uid":0,"gid":0,"supplementalGroups":[0]}}}]"#,
    "\x06hostIP\x07hostIPs[{\"ip\":\"10.\x12observedGeneration\x011\x05phase\x09\"Running\"",
    "\x05podIP\x06podIPs\x08qosClass\x0b\"Burstable\"\x09startTime\x16\"20",
);

#[derive(Debug)]
pub struct Packed(Box<[u8]>);

impl Packed {
    pub fn new(pod: &Pod) -> Self {
        let plain = postcard::to_extend(pod, Vec::with_capacity(4096)).unwrap_or_default();
        // Copied rather than shrunk in place, which would leave a hole behind every pod.
        Self(block::compress_prepend_size_with_dict(&plain, DICTIONARY.as_bytes()).as_slice().into())
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub fn unpacked_bytes(&self) -> usize {
        block::uncompressed_size(&self.0).map_or(0, |(bytes, _)| bytes)
    }

    /// `None` only after a bug in a codec. The pod then counts as missing, and is not acted on.
    pub fn unpack(&self) -> Option<Pod> {
        let plain = block::decompress_size_prepended_with_dict(&self.0, DICTIONARY.as_bytes()).ok()?;
        postcard::from_bytes(&plain).ok()
    }
}
