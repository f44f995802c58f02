//! `list`: one line a vcluster. The JSON and YAML shapes here are a public interface.

use std::process::ExitCode;

use clap::{Args, builder::BoolishValueParser};
use serde::Serialize;

use super::{Fatal, flags::HostFlags, output::OutputFlag, table::table, values};
use crate::{
    client::{Scope, retry_if_throttled},
    inspect::{overview, overview::Row},
    sync::health::State,
};

#[derive(Args)]
pub struct List {
    /// The namespace to look in; by default the context's
    #[arg(short, long, value_name = "NAME", value_parser = values::namespace)]
    namespace: Option<String>,

    /// Look in every namespace
    #[arg(short = 'A', long, value_parser = BoolishValueParser::new())]
    all_namespaces: bool,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    host: HostFlags,
}

#[derive(Serialize)]
struct Report {
    vclusters: Vec<Row>,
}

/// As kubectl shows an age.
fn age(seconds: i64) -> String {
    let mut units = [("d", 86_400), ("h", 3600), ("m", 60)].into_iter();
    let (unit, length) = units.find(|(_, length)| seconds >= 2 * length).unwrap_or(("s", 1));
    format!("{}{unit}", seconds.max(0) / length)
}

impl List {
    pub async fn execute(self) -> Result<ExitCode, Fatal> {
        let host = self.host.open().await?;
        let namespace = self.namespace.unwrap_or_else(|| host.namespace.clone());
        let scope = if self.all_namespaces { Scope::All } else { Scope::Namespace(namespace) };
        let (vclusters, now) = retry_if_throttled(async || overview::rows(&host, &scope).await).await?;
        let cells = |row: &Row| {
            let since = row.since.map(|since| age(now.as_second() - since.as_second()));
            let [writer, since] =
                [row.writer.clone(), since].map(|cell| cell.unwrap_or_else(|| "<none>".to_owned()));
            let [handover, state] = [row.handover.into(), row.state.into()].map(|name: &str| name.to_owned());
            [row.namespace.clone(), row.name.clone(), handover, state, writer, since]
        };
        let text = match &scope {
            Scope::Namespace(name) if vclusters.is_empty() => {
                format!("No vcluster in the namespace {name}. Try -A.\n")
            }
            _ => table(
                ["NAMESPACE", "NAME", "HAND-OVER", "STATE", "WRITER", "SINCE"],
                vclusters.iter().map(cells),
            )?,
        };
        let none_frozen = vclusters.iter().all(|row| row.state != State::Frozen);
        self.output.show(&Report { vclusters }, text, none_frozen)
    }
}
