//! Formats the findings of `inlet check`, as a report to read or as an SQL script.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use crate::changelog::escape_control_chars;
use crate::connector::{Finding, Findings, Severity};
use crate::logging::redact_passwords;

/// Up to this many tables with the same finding get a line each.
const MAX_SEPARATE_FINDINGS: usize = 3;
const MAX_NAMES_SHOWN: usize = 5;

/// One finding, or the same finding for many tables.
pub struct Group<'a> {
    pub first: &'a Finding,
    /// All findings of the group, including the first.
    members: Vec<&'a Finding>,
}

/// Groups the findings, and keeps the order in which they first appear.
pub fn group(findings: &Findings) -> Vec<Group<'_>> {
    let mut similar: IndexMap<_, Vec<&Finding>> = IndexMap::new();
    for finding in &findings.all {
        let cause = finding.subject.as_ref().map_or(&finding.cause, |subject| &subject.plural_cause);
        similar.entry((cause, finding.is_problem(), finding.needs_decision)).or_default().push(finding);
    }
    let mut groups = Vec::new();
    for members in similar.into_values() {
        match members.first().copied().filter(|_| members.len() > MAX_SEPARATE_FINDINGS) {
            Some(first) => groups.push(Group { first, members }),
            None => groups.extend(members.into_iter().map(|first| Group { first, members: vec![first] })),
        }
    }
    groups
}

impl Group<'_> {
    fn label(&self) -> &'static str {
        match self.first.severity {
            Severity::Passed => "ok",
            Severity::Warning => "warning",
            Severity::Problem(_) => "problem",
        }
    }

    /// Returns the cause and the remedy. For a group of tables, the first table's remedy is shown as an example.
    fn summary(&self) -> (String, Option<String>) {
        let (count, remedy) = (self.members.len(), self.first.remedy.clone());
        let Some(subject) = self.first.subject.as_ref().filter(|_| count > 1) else {
            return (self.first.cause.clone(), remedy);
        };
        let names = self.members.iter().filter_map(|member| Some(member.subject.as_ref()?.name.as_str()));
        let mut names = Vec::from_iter(names.take(MAX_NAMES_SHOWN)).join(", ");
        if count > MAX_NAMES_SHOWN {
            names += &format!(" and {} more", count - MAX_NAMES_SHOWN);
        }
        let remedy =
            remedy.map(|remedy| format!("--script prints all {count} remedies; for {}, {remedy}", subject.name));
        (format!("{count} {}: {names}", subject.plural_cause), remedy)
    }
}

pub fn format_report(groups: &[Group]) -> String {
    let mut report = String::new();
    for group in groups {
        let (cause, remedy) = group.summary();
        report += &format!("{:<9}{}\n", group.label(), escape_control_chars(&cause));
        report.extend(remedy.map(|remedy| format!("{:9}help: {}\n", "", escape_control_chars(&remedy))));
    }
    redact_passwords(&report)
}

/// Returns a script with every remedy, those of problems first. A remedy that is not SQL is a comment.
pub fn format_script(groups: &[Group], source: &str, encoding_statement: Option<&str>) -> String {
    let mut script = comment(&format!("The remedies of `inlet check` for {source}"));
    if let Some(statement) = encoding_statement {
        script += &comment("Read them, run this script in that database as an administrator, and check again.");
        script += &format!("{statement};\n");
    }
    let problems = groups.iter().filter(|group| group.first.is_problem());
    let warnings = groups.iter().filter(|group| group.first.severity == Severity::Warning);
    let mut printed = BTreeSet::new();
    for group in problems.chain(warnings) {
        let help = |remedy: &String| comment(&format!("help: {remedy}"));
        script += &format!("\n{}", comment(&format!("{}: {}", group.label(), group.summary().0)));
        if group.first.needs_decision {
            script += &comment("Weigh this remedy first. To apply it, uncomment its statements.");
        }
        for (nth, member) in group.members.iter().enumerate() {
            if member.statements.is_empty() && group.members.len() > 1 {
                script += &comment(&member.cause);
            }
            // A remedy with statements may still name an alternative or a further step, which is shown once.
            let says_more = |remedy: &&String| !remedy.ends_with(&format!("run `{}`", member.statements.join("; ")));
            let is_shown = nth == 0 || member.statements.is_empty();
            script.extend(member.remedy.as_ref().filter(says_more).filter(|_| is_shown).map(help));
            for statement in &member.statements {
                if member.needs_decision {
                    script += &format!("-- {};\n", escape_control_chars(statement));
                } else if printed.insert(statement) {
                    script += &format!("{statement};\n");
                }
            }
        }
    }
    script
}

/// Formats `text` as an SQL comment. Control characters are escaped, because a line break in a name would end the
/// comment.
fn comment(text: &str) -> String {
    format!("-- {}\n", redact_passwords(&escape_control_chars(text)))
}
