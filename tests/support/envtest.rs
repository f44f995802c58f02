//! Downloads from the Kubernetes project, and keeps nothing whose checksum does not match.

use std::{
    collections::BTreeMap,
    env::consts::{ARCH, OS},
    fs::{self, Permissions},
    io::Read,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use sha2::{Digest, Sha512};

use super::binaries::{pinned, progress};

pub struct Upstream {
    /// The list of envtest archives and their checksums.
    pub index: String,
    /// Single programs: the archives have no controller manager.
    pub releases: String,
}

#[derive(Deserialize)]
struct Index {
    releases: BTreeMap<String, BTreeMap<String, Archive>>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Archive {
    hash: String,
    self_link: String,
}

pub fn platform() -> (&'static str, &'static str) {
    let arch = match ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    (if OS == "macos" { "darwin" } else { OS }, arch)
}

pub fn sha512(bytes: &[u8]) -> String {
    Sha512::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// With curl, which knows this machine's proxies and certificates, and shows progress.
fn download(url: &str) -> Result<Vec<u8>> {
    progress(&format!("Downloading {url}"));
    let mut curl = Command::new("curl");
    curl.args(["--fail", "--location", "--progress-bar", "--connect-timeout", "30", url]);
    let output = curl.stderr(Stdio::inherit()).output().context("cannot run curl")?;
    ensure!(output.status.success(), "cannot get {url}");
    Ok(output.stdout)
}

fn download_verified(url: &str, expected: &str) -> Result<Vec<u8>> {
    let bytes = download(url)?;
    ensure!(sha512(&bytes) == expected, "the checksum of {url} does not match");
    Ok(bytes)
}

fn save_program(bin: &Path, name: &Path, mut content: impl Read) -> Result<()> {
    fs::create_dir_all(bin)?;
    let mut file = tempfile::NamedTempFile::new_in(bin)?;
    std::io::copy(&mut content, &mut file)?;
    file.as_file().set_permissions(Permissions::from_mode(0o755))?;
    file.persist(bin.join(name.file_name().context("an archive entry has no name")?))?;
    Ok(())
}

impl Upstream {
    pub fn official() -> Self {
        Self {
            index: "https://raw.githubusercontent.com/kubernetes-sigs/controller-tools/HEAD/envtest-releases.yaml".into(),
            releases: "https://dl.k8s.io/release".into(),
        }
    }

    fn archive(&self, minor: &str) -> Result<Archive> {
        let index: Index = serde_saphyr::from_str(&String::from_utf8(download(&self.index)?)?)?;
        let (version, (os, arch)) = (pinned(minor).envtest, platform());
        let name = format!("envtest-{version}-{os}-{arch}.tar.gz");
        let archive = index.releases.get(version).and_then(|archives| archives.get(&name));
        archive.cloned().with_context(|| format!("there is no archive {name}"))
    }

    pub fn fetch_archive(&self, minor: &str, bin: &Path) -> Result<()> {
        let archive = self.archive(minor)?;
        let bytes = download_verified(&archive.self_link, &archive.hash)?;
        for entry in tar::Archive::new(flate2::read::GzDecoder::new(&bytes[..])).entries()? {
            let entry = entry?;
            if entry.header().entry_type().is_file() {
                let name = entry.path()?.into_owned();
                save_program(bin, &name, entry)?;
            }
        }
        Ok(())
    }

    pub fn fetch_program(&self, minor: &str, program: &str, bin: &Path) -> Result<()> {
        let (version, (os, arch)) = (pinned(minor).envtest, platform());
        let url = format!("{}/{version}/bin/{os}/{arch}/{program}", self.releases);
        let checksum = String::from_utf8(download(&format!("{url}.sha512"))?)?;
        let bytes = download_verified(&url, checksum.split_whitespace().next().unwrap_or_default())?;
        save_program(bin, Path::new(program), &bytes[..])
    }
}
