//! `plugin`: the commands that put the plugin into a vcluster.

use std::{path::PathBuf, process::ExitCode};

use clap::{Args, Subcommand};

use super::{Fatal, block_on, flags::RuleFlags, print, serve_in_vcluster};
use crate::{
    leadership::{FALLBACK_FLAG, PLUGIN_NAME},
    plugin,
    sync::pod::Json,
};

#[derive(Subcommand)]
pub enum Plugin {
    /// Copy this binary to DIR/plugin
    Install {
        dir: PathBuf,

        /// Have the plugin sync pod status itself while no daemon does
        #[arg(long)]
        fallback: bool,
    },
    /// Print the Helm values for vcluster that install the plugin, for use without our chart
    Values(Values),
    /// Run the fallback; only the plugin starts this
    #[command(hide = true)]
    Fallback,
    /// Run the spare; only the plugin starts this
    #[command(hide = true)]
    Spare,
}

#[derive(Args)]
pub struct Values {
    /// This program's image, as vcluster's nodes can pull it
    #[arg(long, value_parser = image)]
    image: String,

    #[command(flatten)]
    rules: RuleFlags,
}

fn image(text: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_./:@[]".contains(c);
    let valid =
        text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[') && text.chars().all(allowed);
    valid
        .then(|| text.to_owned())
        .ok_or("write an image such as registry.example.com/pod-status-syncer:0.3.0")
}

impl Plugin {
    pub fn execute(self) -> Result<ExitCode, Fatal> {
        match self {
            Self::Install { dir, fallback } => plugin::install(&dir, fallback).map_err(|error| {
                format!("cannot install into {}: {error}; give a writable directory", dir.display())
            })?,
            Self::Values(values) => print(values.yaml().as_bytes())?,
            Self::Fallback => {
                return block_on(async { plugin::fallback::run().await.map(|()| ExitCode::SUCCESS) });
            }
            Self::Spare => return serve_in_vcluster(plugin::serve_as_spare()),
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Values {
    /// The values name no vcluster, so that all vclusters on a platform can share them.
    fn yaml(&self) -> String {
        let rules = self.rules.over(Default::default());
        let [image, host, reserved] =
            [Json::of(&self.image), Json::of(&rules.host_conditions), Json::of(&rules.reserved_conditions)];
        let (image, host, reserved) = (image.text(), host.text(), reserved.text());
        let tenant = match rules.tenant_conditions.is_empty() {
            true => String::new(),
            false => format!("      tenantConditions: {}\n", Json::of(&rules.tenant_conditions).text()),
        };
        let upward_only = if rules.upward_only { "      upwardOnly: true\n" } else { "" };
        format!(
            r#"plugins:
  {PLUGIN_NAME}:
    image: {image}
    imagePullPolicy: IfNotPresent
    command: [/pod-status-syncer]
    args: [plugin, install, /plugins/{PLUGIN_NAME}, {FALLBACK_FLAG}]
    resources:
      requests: {{cpu: 10m, memory: 16Mi}}
      limits: {{cpu: 500m, memory: 64Mi}}
    securityContext:
      runAsNonRoot: true
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {{drop: [ALL]}}
      seccompProfile: {{type: RuntimeDefault}}
    config:
      hostConditions: {host}
      reservedConditions: {reserved}
{tenant}{upward_only}    rbac:
      role:
        extraRules:
          - {{apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, get, list, watch, update]}}
"#
        )
    }
}
