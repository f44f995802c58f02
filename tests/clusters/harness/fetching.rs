//! How tests and the demo get their servers, tried against a local download site.

use std::{collections::BTreeMap, fs, sync::Arc};

use axum::{Router, http::Uri};
use http::StatusCode;

use crate::{
    scene::*,
    support::{
        binaries::{CONTROLLER_MANAGER, Sources},
        envtest::{Upstream, platform, sha512},
        process::scratch,
    },
};

fn archive(content: &str) -> Vec<u8> {
    let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for name in ["etcd", "kube-apiserver"] {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        tar.append_data(&mut header, format!("controller-tools/envtest/{name}"), content.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap().finish().unwrap()
}

/// The site has a newer 1.34 than the pinned one, and the archive of 1.30 has been tampered with.
async fn download_site() -> Upstream {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, (os, arch)) = (format!("http://{}", listener.local_addr().unwrap()), platform());
    let (mut files, mut releases) = (BTreeMap::new(), json!({}));
    for (version, served) in [("v1.34.9", "v1.34.9"), ("v1.34.1", "v1.34.1"), ("v1.30.0", "tampered")] {
        let entry = json!({"hash": sha512(&archive(version)), "selfLink": format!("{url}/{version}.tar.gz")});
        releases[version] = json!({format!("envtest-{version}-{os}-{arch}.tar.gz"): entry});
        files.insert(format!("/{version}.tar.gz"), archive(served));
    }
    let program = format!("/v1.34.1/bin/{os}/{arch}/{CONTROLLER_MANAGER}");
    files.insert(format!("{program}.sha512"), sha512(b"manager").into());
    files.insert(program, b"manager".into());
    files.insert(
        "/index.yaml".into(),
        serde_saphyr::to_string(&json!({"releases": releases})).unwrap().into(),
    );
    let files = Arc::new(files);
    let site = Router::new()
        .fallback(async move |uri: Uri| files.get(uri.path()).cloned().ok_or(StatusCode::NOT_FOUND));
    tokio::spawn(axum::serve(listener, site).into_future());
    Upstream { index: format!("{url}/index.yaml"), releases: url }
}

#[tokio::test(flavor = "multi_thread")]
async fn installed_programs_win_and_downloads_are_verified_and_cached() {
    let (installed, cache) = (scratch(), scratch());
    fs::write(installed.path().join("etcd"), "installed").unwrap();
    let mut sources = Sources {
        installed: vec![installed.path().into()],
        cache: cache.path().into(),
        conda: Some("false".into()),
        upstream: download_site().await,
    };
    let content =
        |sources: &Sources, program| fs::read_to_string(sources.find(program, None).unwrap()).unwrap();
    assert_eq!(content(&sources, "etcd"), "installed");
    assert_eq!(content(&sources, "kube-apiserver"), "v1.34.1");
    assert_eq!(content(&sources, CONTROLLER_MANAGER), "manager");

    let error = sources.find("kube-apiserver", Some("1.30")).unwrap_err();
    assert!(format!("{error:#}").contains("checksum") && !cache.path().join("1.30").exists(), "{error:#}");

    sources.upstream.index.push_str(".gone");
    assert_eq!(content(&sources, "kube-apiserver"), "v1.34.1");
}
