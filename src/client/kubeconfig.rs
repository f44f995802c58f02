//! Reads a kubeconfig as kubectl does, into kube's types.

use std::path::Path;

use kube::config::Kubeconfig;
use serde::Deserialize;
use serde_json::Value;
use serde_saphyr::UserMessageFormatter;

use crate::sync::printable;

/// The keys whose value is a path, which may be relative to the kubeconfig.
const FILE_KEYS: [&str; 4] = ["certificate-authority", "client-certificate", "client-key", "tokenFile"];

/// Adds one file's text to `merged`. The first file to set something wins. No error quotes a credential.
pub fn merge(mut merged: Kubeconfig, mut text: &[u8], directory: &Path) -> Result<Kubeconfig, String> {
    for document in serde_saphyr::read::<_, Value>(&mut text) {
        let mut document = document.map_err(|error| {
            let cause = error.without_snippet().render_with_formatter(&UserMessageFormatter);
            format!("is malformed: {}", printable(&cause))
        })?;
        normalize(&mut document, directory);
        let next = Kubeconfig::deserialize(document).map_err(
            |_| "has an entry with no name, or a value of the wrong type; see `kubectl config view`",
        )?;
        merged = merged.merge(next).map_err(|error| format!("does not fit the other files: {error}"))?;
    }
    Ok(merged)
}

/// To Go, a null, an empty string and an absent key are all the same. kube tells them apart, and refuses some.
fn normalize(value: &mut Value, directory: &Path) {
    if let Value::Array(items) = value {
        items.retain(|item| !item.is_null());
        items.iter_mut().for_each(|item| normalize(item, directory));
    }
    let Value::Object(members) = value else { return };
    members.retain(|key, value| {
        match (key.as_str(), &mut *value) {
            // kube cannot do without these keys.
            ("extension", _) | ("name" | "cluster" | "value", Value::String(_)) => {}
            (_, Value::Null) => return false,
            (_, Value::String(text)) if text.is_empty() => return false,
            (key, Value::String(text)) if key.ends_with("-data") => text.retain(|c| c != '\r' && c != '\n'),
            (key, Value::String(path))
                if FILE_KEYS.contains(&key) || (key == "command" && path.contains('/')) =>
            {
                *path = directory.join(&path).display().to_string();
            }
            _ => normalize(value, directory),
        }
        true
    });
}

/// Whoever can write a Secret must not get to run programs here, or to have our files sent to a server.
pub fn is_self_contained(kubeconfig: &Kubeconfig) -> bool {
    let mut users = kubeconfig.auth_infos.iter().filter_map(|named| named.auth_info.as_ref());
    named_files(kubeconfig).next().is_none()
        && users.all(|user| user.exec.is_none() && user.auth_provider.is_none())
}

pub fn named_files(kubeconfig: &Kubeconfig) -> impl Iterator<Item = &String> {
    let clusters = kubeconfig.clusters.iter().filter_map(|named| named.cluster.as_ref());
    let users = kubeconfig.auth_infos.iter().filter_map(|named| named.auth_info.as_ref());
    let of_users = users.flat_map(|user| [&user.client_certificate, &user.client_key, &user.token_file]);
    clusters.map(|cluster| &cluster.certificate_authority).chain(of_users).flatten()
}
