//! The command line that hands one vcluster over, for `check` to print. No I/O.

use super::{fit::Target, image::ImageFlags};
use crate::cli::{flags::CommonFlags, lookup::label};

const VCLUSTERS_CHART: [&str; 3] = ["vcluster", "--repo", "https://charts.loft.sh"];

#[derive(Default)]
struct Words(Vec<String>);

impl Words {
    fn add(&mut self, words: &[&str]) {
        self.0.extend(words.iter().map(|word| quoted(word)));
    }

    fn add_flag(&mut self, flag: &str, value: Option<impl AsRef<str>>) {
        if let Some(value) = value {
            self.add(&[flag, value.as_ref()]);
        }
    }
}

fn quoted(word: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:@,+".contains(c)) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

pub struct HandOverCommand {
    pub line: String,
    /// The line also upgrades vcluster. Otherwise it only prints the values.
    pub runs_helm: bool,
}

impl Target<'_> {
    /// `None` unless `helm upgrade` with vcluster's own chart is the way to change this vcluster. It would replace a
    /// parent chart, which shows by `global` in the values, and Flux or Argo CD would undo it.
    fn helm_chart_version(&self) -> Option<String> {
        let metadata = &self.workload().ok()?.metadata;
        let release = metadata.annotations.as_ref()?.get("meta.helm.sh/release-name")?;
        let is_of_flux = !label(metadata, "helm.toolkit.fluxcd.io/name").is_empty();
        if *release != self.installation.vcluster || is_of_flux || self.values().ok()?.global.is_some() {
            return None;
        }
        Some(label(metadata, "chart").strip_prefix("vcluster-")?.replace('_', "+"))
    }

    /// With those of `check`'s flags that `plugin values` needs to come to the same result.
    pub fn command(&self, common: &CommonFlags, image: &ImageFlags) -> HandOverCommand {
        let namespace = self.installation.namespace.as_str();
        let kubeconfig = common.host.host_kubeconfig.as_ref().map(|path| path.to_string_lossy());
        let mut values = Words::default();
        values.add(&["pod-status-syncer", "plugin", "values", "-n", namespace]);
        values.add_flag("--vcluster-name", common.vcluster_name.as_ref());
        values.add_flag("--kubeconfig", kubeconfig.as_ref());
        values.add_flag("--context", common.host.host_context.as_ref());
        let placeholder = if self.image(image).is_none() { Some("IMAGE") } else { None };
        values.add_flag("--image", image.image.as_deref().or(placeholder));
        values.add_flag("--image-pull-secret", image.pull_secrets().map(|names| names.join(",")));
        // Beside a daemon the rules are the chart's.
        if self.daemon.is_none() {
            values.0.extend(common.rules.arguments().iter().map(|word| quoted(word)));
        }
        let Some(version) = self.helm_chart_version() else {
            return HandOverCommand { line: values.0.join(" "), runs_helm: false };
        };

        let mut helm = Words::default();
        helm.add(&["helm", "upgrade", &self.installation.vcluster]);
        helm.add(&VCLUSTERS_CHART);
        helm.add(&["--version", &version, "-n", namespace, "--reuse-values", "-f", "-"]);
        helm.add_flag("--kubeconfig", kubeconfig.as_ref());
        helm.add_flag("--kube-context", common.host.host_context.as_ref());
        HandOverCommand { line: format!("{} | {}", values.0.join(" "), helm.0.join(" ")), runs_helm: true }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_word_reaches_the_program_unchanged() {
        for (word, expected) in
            [("a/b:1", "a/b:1"), ("", "''"), ("a.io/*", "'a.io/*'"), ("it's $x", r"'it'\''s $x'")]
        {
            assert_eq!(super::quoted(word), expected);
        }
    }
}
