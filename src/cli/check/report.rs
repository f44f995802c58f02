//! What `check` prints of one vcluster. The JSON and YAML shapes here are a public interface.

use serde::Serialize;

use super::{
    conditions::Usage,
    finding::{Checked, Finding, Outcome},
};
use crate::{
    cli::output::table,
    sync::{Json, Owner, Rules},
};

const PODS_SHOWN: usize = 20;

#[derive(Serialize)]
pub struct NamedFinding {
    check: &'static str,
    #[serde(flatten)]
    pub finding: Finding,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub safe: bool,
    pub conditions: Vec<Usage>,
    pub findings: Vec<NamedFinding>,
    /// The rules to set, in the chart or in the plugin's `config`. `None` unless the conditions and the rules could be read.
    pub values: Option<Rules>,
    /// Guards the host's gates, and gives vcluster the plugin's values. `None` if neither is due.
    pub command: Option<String>,
    /// Stands above the command.
    #[serde(skip)]
    pub command_does: String,
    /// The rules in force once the command has run.
    #[serde(skip)]
    pub rules_afterwards: Option<Rules>,
}

fn effect(owner: Owner) -> &'static str {
    match owner {
        Owner::BuiltIn | Owner::Disruption | Owner::HostShared => "goes up",
        Owner::HostGate => "goes up, its status alone",
        Owner::Leaked => "is removed from the virtual pod",
        Owner::Reserved | Owner::Undecided | Owner::Refused => "is copied neither way",
        Owner::Tenant => "goes down",
        Owner::Withdrawn | Owner::Revoked => "is removed from the host pod",
        Owner::HostOnly => "stays on the host",
    }
}

fn cells(usage: &Usage) -> [String; 5] {
    let writers = usage.writers.iter().cloned().collect::<Vec<_>>().join(",");
    let gate = match usage.gate_on {
        0 => "no".to_owned(),
        pods if pods == usage.pods => "yes".to_owned(),
        pods => format!("on {pods}"),
    };
    let effects = usage.owners.iter().map(|(owner, pods)| match *pods == usage.pods {
        true => effect(*owner).to_owned(),
        false => format!("{} on {pods}", effect(*owner)),
    });
    let writers = if writers.is_empty() { "<none>".to_owned() } else { writers };
    [usage.r#type.clone(), writers, usage.pods.to_string(), gate, effects.collect::<Vec<_>>().join("; ")]
}

impl Report {
    pub fn add(&mut self, check: &'static str, checked: Checked) {
        let findings = checked.unwrap_or_else(|cause| vec![Finding::unchecked(cause)]);
        self.findings.extend(findings.into_iter().map(|finding| NamedFinding { check, finding }));
    }

    pub fn finding_table(&self, is_shown: fn(&Finding) -> bool) -> String {
        let mut rows = Vec::new();
        for NamedFinding { check, finding } in self.findings.iter().filter(|named| is_shown(&named.finding)) {
            let result: &str = finding.result.into();
            rows.push([*check, result, &finding.message].map(str::to_owned));
            let pods = finding.pods.iter().take(PODS_SHOWN);
            let mut details = pods.map(|pod| format!("pod: {pod}")).collect::<Vec<_>>();
            if finding.pods.len() > PODS_SHOWN {
                details.push("... and more, which -o json lists".to_owned());
            }
            details.extend(finding.hint.iter().map(|hint| format!("cure: {hint}")));
            rows.extend(details.into_iter().map(|detail| [String::new(), String::new(), detail]));
        }
        table(["CHECK", "RESULT", "FINDING"], rows)
    }

    pub fn conclude(&mut self) {
        self.safe = self.findings.iter().all(|named| named.finding.result == Outcome::Ok);
    }

    pub fn tables(&self) -> String {
        let mut text = String::new();
        if !self.conditions.is_empty() {
            let header = ["CONDITION", "WRITTEN-BY", "PODS", "GATE", "WITH-THESE-RULES"];
            text = table(header, self.conditions.iter().map(cells)) + "\n";
        }
        text += &self.finding_table(|_| true);
        text += if self.safe { "\nThis is safe.\n" } else { "\nThis needs attention.\n" };
        if let Some(values) = &self.values
            && self.values != self.rules_afterwards
        {
            text += "\nThese rules are not in force yet. To use them, set these values in the chart, or with no chart in the plugin's config:\n";
            text += &format!("hostConditions: {}\n", Json::of(&values.host_conditions).text());
            text += &format!("reservedConditions: {}\n", Json::of(&values.reserved_conditions).text());
            if !values.tenant_conditions.is_empty() {
                text += &format!("tenantConditions: {}\n", Json::of(&values.tenant_conditions).text());
            }
            text += if values.upward_only { "upwardOnly: true\n" } else { "" };
        }
        text + &self.command_text()
    }

    pub fn command_text(&self) -> String {
        let Some(command) = &self.command else { return String::new() };
        format!("\n{}:\n{command}\n", self.command_does)
    }
}
