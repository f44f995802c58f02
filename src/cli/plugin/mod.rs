//! `plugin`: the commands that put the plugin into a vcluster.

mod admission;
pub mod fit;
pub mod image;
mod trial;
mod values;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::{Args, Subcommand};

use self::{image::ImageFlags, values::HelmValues};
use super::{
    Error, Result,
    flags::{HostFlags, RuleFlags},
    lookup::Vcluster,
    output::print,
};
use crate::sync::{Rules, parse};

#[derive(Subcommand)]
pub enum Plugin {
    /// Copy this binary to DIR/plugin
    Install {
        dir: PathBuf,

        /// Have the plugin write any status that no daemon has written within 2 s
        #[arg(long)]
        fallback: bool,
    },
    /// Print the Helm values that put the plugin into a vcluster. Exits 0, 1 if none would start there, 2 on error
    Values(Box<ValuesCommand>),
    /// Serve the vcluster that has this process ID; only the plugin starts this
    #[command(hide = true)]
    Serve { vcluster: i32 },
}

#[derive(Args)]
pub struct ValuesCommand {
    /// The vcluster's namespace on the host. The values are fitted to that vcluster, and tried by a dry run;
    /// without this flag, no cluster is read
    #[arg(short, long, value_name = "NAME", value_parser = parse::namespace)]
    namespace: Option<String>,

    /// The vcluster's name, if its namespace has several. Without -n, it limits the rights to that vcluster's Lease
    #[arg(long, value_name = "NAME", value_parser = parse::vcluster_name)]
    vcluster_name: Option<String>,

    #[command(flatten)]
    image: ImageFlags,

    /// Do not start a pod to prove an image that nothing has run where vcluster runs
    #[arg(long)]
    skip_image_trial: bool,

    #[command(flatten)]
    rules: RuleFlags,

    #[command(flatten)]
    host: HostFlags,
}

impl ValuesCommand {
    pub async fn execute(&self) -> Result<ExitCode> {
        let values = match &self.namespace {
            Some(namespace) => self.fitted(namespace).await,
            None => self.for_any_vcluster(),
        };
        match values {
            Ok(values) => {
                for warning in &values.warnings {
                    writeln!(io::stderr(), "warning: {warning}")?;
                }
                print(values.yaml()?.as_bytes())?;
                Ok(ExitCode::SUCCESS)
            }
            Err(error @ Error::Unfit { .. }) => {
                writeln!(io::stderr(), "error: {error}")?;
                Ok(ExitCode::FAILURE)
            }
            Err(error) => Err(error),
        }
    }

    fn for_any_vcluster(&self) -> Result<HelmValues> {
        let image =
            self.image.image.as_ref().ok_or("give --image, or -n to take it from a release of the chart")?;
        let mut values = HelmValues::new(image);
        values.plugin.set_rules(&self.rules.over(Rules::default()));
        values.plugin.switch_fallback_on();
        values.plugin.grant_lease(self.vcluster_name.as_deref());
        if self.vcluster_name.is_none() {
            let warning = "with vcluster's namespace sync, these rights would reach every Lease of the host; \
                           for such a vcluster, give --vcluster-name";
            values.warnings.push(warning.to_owned());
        }
        values.add_pull_secrets(&self.image.pull_secrets().unwrap_or_default(), &Default::default());
        Ok(values)
    }

    async fn fitted(&self, namespace: &str) -> Result<HelmValues> {
        let host = self.host.open().await?;
        let mut vcluster =
            Vcluster::read(&host, &self.host, namespace, self.vcluster_name.as_deref(), false).await?;
        vcluster.find_daemon().await?;
        let image = image::chosen_image(&vcluster, &self.image)
            .ok_or("no release of the chart names an image; install the chart first, or give --image")?;
        let mut values = fit::fit(&vcluster, image, &self.image, &self.rules).await?;
        match (values.is_image_proven, self.skip_image_trial) {
            (true, _) => {}
            (false, false) => {
                writeln!(io::stderr(), "trying {image} in a short-lived pod").ok();
                trial::run_trial(&vcluster, &values, image).await?;
            }
            (false, true) => {
                values
                    .warnings
                    .push(format!("no pod has run {image}; if vcluster's cannot, vcluster will not start"));
                values.warnings.extend(values.tried_as_caller.take());
            }
        }
        Ok(values)
    }
}
