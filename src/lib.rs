//! Keeps pod status true between a virtual Kubernetes cluster and its host.
#![allow(dead_code, unused_imports)]
mod cluster;
mod duration;
mod plan;
mod pod;
mod text;
