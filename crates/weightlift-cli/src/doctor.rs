//! `weightlift doctor`.

use std::fmt;

use serde::Serialize;
use weightlift::Result;
use weightlift::internal::{Finding, diagnose};

use crate::args::DoctorArgs;
use crate::hints;

/// The result of `doctor`.
#[derive(Serialize)]
pub(crate) struct Diagnosis {
    findings: Vec<Finding>,
}

pub(crate) fn run(args: &DoctorArgs) -> Result<Diagnosis> {
    let mut findings = diagnose(args.source.as_deref(), &args.open.options()?);
    for finding in &mut findings {
        finding.detail = hints::reword(&finding.detail);
        finding.fix = finding.fix.as_deref().map(hints::reword);
    }
    Ok(Diagnosis { findings })
}

impl Diagnosis {
    pub(crate) fn has_errors(&self) -> bool {
        self.findings.iter().any(|finding| finding.status == "error")
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indent = format!("\n{:21}", "");
        for Finding { topic, status, detail, fix } in &self.findings {
            let fix = fix.as_ref().map(|fix| format!("{indent}fix: {fix}")).unwrap_or_default();
            writeln!(f, "{status:<8}{topic:<13}{}{fix}", detail.replace('\n', &indent))?;
        }
        Ok(())
    }
}
