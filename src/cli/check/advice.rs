//! What `check` finds in the census of condition types, and the rules that it advises.

use super::{
    conditions::{Census, MAX_TYPES, Usage},
    finding::Finding,
};
use crate::sync::{
    Owner, Rules,
    plan::{Pattern, Rule},
    printable,
};

/// Whether a pattern spans domains, like `*.io/*`. A pattern within one domain is less likely to match by chance.
fn spans_domains(pattern: &str) -> bool {
    pattern.split('/').next().is_some_and(|domain| domain.contains(['*', '?']))
}

fn count_of_pods(count: usize) -> String {
    if count == 1 { "1 pod".to_owned() } else { format!("{count} pods") }
}

pub struct Advice<'a> {
    census: &'a Census,
    rules: &'a Rules,
    /// Some pods or types were left out, and one of them may need a rule that seems to be of no use.
    is_partial: bool,
    pub findings: Vec<Finding>,
    /// The rules that would settle the findings.
    pub advised: Rules,
    /// Gates that the host injects, and that no rule guards. Only this advice is safe to follow unread.
    pub unguarded: Vec<Pattern>,
}

impl<'a> Advice<'a> {
    /// `skipped` counts the pods that are not in the census.
    pub fn of(census: &'a Census, rules: &'a Rules, skipped: i64) -> Self {
        let is_partial = census.overflowed || skipped > 0;
        let advised = rules.clone();
        let mut advice = Self { census, rules, is_partial, findings: vec![], advised, unguarded: vec![] };
        for (type_, usage) in &census.types {
            advice.find_affected_pods(usage);
            advice.find_stuck_gates(type_, usage);
            match rules.rule_for(type_) {
                None if usage.contested.count > 0 && !usage.injected => advice.find_two_writers(type_, usage),
                None if usage.by_host && census.awaited_by_jobs.contains_key(type_) => {}
                None => advice.propose_guard(type_, usage),
                Some(Rule::Tenant) => advice.find_exposed_guard(type_, usage),
                Some(Rule::Host | Rule::Reserved) => {}
            }
            advice.find_what_tenants_stop_seeing(usage);
        }
        for (type_, job) in &census.awaited_by_jobs {
            advice.find_blind_job(type_, job);
        }
        let findings = &mut advice.findings;
        if census.overflowed {
            let cause = format!("there are over {MAX_TYPES} condition types, and the rest were left out");
            findings.push(Finding::unchecked(cause));
        }
        if skipped > 0 {
            let cause =
                format!("pods that are too large, or cannot be decoded, were left out: {skipped} in all");
            findings.push(Finding::unchecked(cause));
        }
        if findings.is_empty() && census.types.is_empty() {
            findings.push(Finding::ok("no pod has a condition yet"));
        } else if findings.is_empty() {
            findings.push(Finding::ok(format!("the rules suit all {} condition types", census.types.len())));
        }
        advice
    }

    fn find_affected_pods(&mut self, Usage { r#type: shown, forged, changing_hands, .. }: &Usage) {
        if forged.count > 0 {
            let pods = count_of_pods(forged.count);
            let finding = Finding::attention(
                format!(
                    "the host holds a tenant's value of {shown} on {pods}, though that type is kept for the host"
                ),
                "a writer with these rules removes that value where the pod's managedFields show it; recreate any \
                 pod that is still listed then",
            );
            self.findings.push(Finding { pods: forged.names.clone(), ..finding });
        }
        if changing_hands.count > 0 {
            let pods = count_of_pods(changing_hands.count);
            let message = format!(
                "{shown} changes hands on {pods}: it has the tenant's value there, but a host controller has \
                 written it too, or may have, so it no longer follows the tenant"
            );
            let hint = "if the type is the tenants', add it to tenantConditions; if it is the host's, recreate those pods";
            self.findings
                .push(Finding { pods: changing_hands.names.clone(), ..Finding::attention(message, hint) });
        }
    }

    fn find_stuck_gates(&mut self, type_: &str, usage: &Usage) {
        let shown = &usage.r#type;
        let stuck = usage.blocked + if usage.is_the_hosts() { 0 } else { usage.unset };
        if stuck == 0 {
            return;
        }
        let stuck = count_of_pods(stuck);
        let rule = self.rules.rule_for(type_);
        let patterns = match rule {
            Some(Rule::Host) => &self.rules.host_conditions,
            Some(Rule::Reserved) => &self.rules.reserved_conditions,
            Some(Rule::Tenant) | None => &Vec::new(),
        };
        let matching = patterns.iter().filter(|pattern| pattern.matches(type_)).cloned().map(String::from);
        let pattern = matching.min_by_key(|pattern| spans_domains(pattern));

        // One tenant's pod must not talk the operator out of a guard.
        if let Some(pattern) = &pattern
            && (usage.is_the_hosts() || !spans_domains(pattern))
        {
            self.findings.push(Finding::attention(
                format!("the readiness gate {shown} is declared on {stuck}, but the rule {pattern} keeps it for the host, and no host controller has set it there"),
                "if that type is the host's, keep the rule: those pods wait for its controller, and a tenant who wants \
                 a gate of its own needs another name; otherwise narrow the rule",
            ));
            return;
        }
        let is_allow_list = rule == Some(Rule::Reserved)
            && (pattern.as_deref() == Some("*") || !self.rules.tenant_conditions.is_empty());
        let hint = if self.is_partial {
            "keep the rules until check can count all pods and types: one that it left out may need them"
        } else if pattern.is_none() {
            self.advised.upward_only = false;
            "switch that off, which takes rights on pods/status"
        } else if is_allow_list {
            self.advised.tenant_conditions.extend(type_.parse::<Pattern>());
            "if that type is the tenant's, add it to tenantConditions, as in the values below"
        } else {
            narrow(&mut self.advised.host_conditions, type_, self.census);
            narrow(&mut self.advised.reserved_conditions, type_, self.census);
            "narrow it to the host's own types: those in the values below, and any that no pod has now"
        };
        let cause = pattern.map_or("upwardOnly".to_owned(), |pattern| format!("the rule {pattern}"));
        let message = format!(
            "{cause} keeps tenants from setting the readiness gate {shown}, which would leave {stuck} unready"
        );
        self.findings.push(Finding::attention(message, hint));
    }

    /// To reserve such a gate would also hide the host's value, so the operator in the vcluster would get nowhere.
    fn find_two_writers(&mut self, type_: &str, Usage { r#type: shown, contested, .. }: &Usage) {
        let pods = count_of_pods(contested.count);
        let finding = Finding::attention(
            format!(
                "the same operator writes the readiness gate {shown} on the host and in the vcluster, on {pods}; the \
                 host's value wins, and the other is undone"
            ),
            "if the operator in the vcluster is to decide, add the type to tenantConditions, as in the values below, \
             and keep the host's operator off these pods; if the type guards the host, remove the tenant's operator",
        );
        self.findings.push(Finding { pods: contested.names.clone(), ..finding });
        self.advised.tenant_conditions.extend(type_.parse::<Pattern>());
    }

    /// The Job controller reads the virtual pod, which lacks the host's conditions.
    fn find_blind_job(&mut self, type_: &str, job: &str) {
        let rule = self.rules.rule_for(type_);
        let usage = self.census.types.get(type_);
        let names = format!("the podFailurePolicy of the Job {} names {}", printable(job), printable(type_));
        match (rule, usage.map(|usage| usage.by_host)) {
            (Some(Rule::Host), _) => {}
            (_, Some(true)) => {
                self.findings.push(Finding::attention(
                    format!("{names}, which the host writes and tenants do not see, so that rule never matches"),
                    "if tenants may read that condition, add it to hostConditions",
                ));
                // One tenant's Job must not talk the operator out of a rule.
                self.advised.host_conditions.extend(type_.parse().ok().filter(|_| rule.is_none()));
            }
            (_, Some(false)) => {}
            (_, None) => self.findings.push(Finding::ok(format!(
                "{names}, which no pod has now; if a host controller writes it, as Kueue does, add it to hostConditions"
            ))),
        }
    }

    /// A rule that names the exact type is deliberate. A glob may have caught the type by chance.
    fn find_exposed_guard(&mut self, type_: &str, usage: &Usage) {
        let shown = &usage.r#type;
        let Ok(exact) = type_.parse::<Pattern>() else { return };
        if usage.is_the_hosts() && !self.rules.tenant_conditions.contains(&exact) {
            self.findings.push(Finding::attention(
                format!("tenantConditions lets a tenant overrule {shown}, which the host writes or injects"),
                "reserve it, as in the values below; or name this very type in tenantConditions",
            ));
            self.advised.reserved_conditions.push(exact);
        }
    }

    /// Proposes to reserve a type of the host's that no rule names.
    fn propose_guard(&mut self, type_: &str, usage: &Usage) {
        let shown = &usage.r#type;
        let count = |owner| usage.owners.get(&owner).copied().unwrap_or(0);
        if usage.injected {
            self.findings.push(Finding::attention(
                format!(
                    "no rule guards {shown}, though the host injects it as a readiness gate, so a tenant who \
                     declares that gate can pass it until its controller first writes"
                ),
                "put it in hostConditions, which also lets tenants see why their pods wait, or else reserve it",
            ));
            self.unguarded.extend(type_.parse::<Pattern>());
            self.advised.host_conditions.extend(type_.parse::<Pattern>());
        } else if usage.by_host {
            let mut message = format!(
                "{shown} is the host's once its controller has written it; to keep a tenant from setting it before that, \
                 reserve it, as in the values below"
            );
            if count(Owner::HostGate) > 0 {
                message += "; tenants who declare the gate then no longer see its status";
            }
            if count(Owner::Tenant) > 0 {
                message += &format!("; on {} it is the tenant's now", count_of_pods(count(Owner::Tenant)));
            }
            self.findings.push(Finding::ok(message));
            self.advised.reserved_conditions.extend(type_.parse::<Pattern>());
        }
    }

    fn find_what_tenants_stop_seeing(&mut self, Usage { r#type: shown, owners, .. }: &Usage) {
        if let Some(pods) = owners.get(&Owner::Leaked) {
            self.findings.push(Finding::ok(format!(
                "tenants see the host's {shown} on {}, and will not any more; put it in hostConditions if they rely on it",
                count_of_pods(*pods)
            )));
        }
    }
}

/// Replaces each pattern that matches a tenant's gate by the host's types that the pattern matched.
fn narrow(patterns: &mut Vec<Pattern>, gate: &str, census: &Census) {
    let wide: Vec<_> = patterns.extract_if(.., |pattern| pattern.matches(gate)).collect();
    for (type_, usage) in &census.types {
        if usage.is_the_hosts() && wide.iter().any(|pattern| pattern.matches(type_)) {
            patterns.extend(type_.parse::<Pattern>());
        }
    }
}
