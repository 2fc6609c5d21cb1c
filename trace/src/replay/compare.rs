//! Finds the first field in which a captured value differs from ours, and reports it as a
//! `Difference`. The replays of CM, SIDR and SA all compare through it.

use std::fmt::{Debug, Display};

use ibcm_mad::cm::CmMad;

use crate::replay::Difference;
use crate::replay::choices::low_half;
use crate::replay::report::{Outcome, Stop};

/// The frame in which a difference is reported.
pub(crate) struct Location {
    pub frame: u64,
    pub message: String,
}

impl Location {
    pub fn differs(&self, field: &str, trace: impl Display, ours: impl Display) -> Stop {
        Stop::Differs(Box::new(Difference {
            frame: self.frame,
            message: self.message.clone(),
            field: field.into(),
            trace: trace.to_string(),
            ours: ours.to_string(),
        }))
    }

    pub fn not_sent(&self, why: impl Display) -> Stop {
        self.differs("message", &self.message, format_args!("nothing to send {why}"))
    }

    /// Names the innermost field that differs, or else `name`. It goes by `Debug`, so that a field
    /// that is added to a message cannot be left out here.
    pub fn same<T: PartialEq + Debug>(&self, name: &str, trace: &T, ours: &T) -> Outcome {
        if trace == ours {
            return Ok(());
        }
        let (trace, ours) = (format!("{trace:#?}"), format!("{ours:#?}"));
        let mut path = Vec::new();
        for (trace, ours) in trace.lines().zip(ours.lines()) {
            let ((field, trace), (_, ours)) = (split(trace), split(ours));
            if trace != ours {
                let names: Vec<_> = path.into_iter().chain([field]).flatten().collect();
                let field = if names.is_empty() { name.into() } else { names.join(".") };
                return Err(self.differs(&field, bare(trace), bare(ours)));
            } else if trace.ends_with(['{', '(', '[']) {
                path.push(field);
            } else if trace.starts_with(['}', ')', ']']) {
                path.pop();
            }
        }
        Err(self.differs(name, trace, ours))
    }

    pub fn same_transaction(&self, trace: u64, ours: u64) -> Outcome {
        let [trace, ours] = [trace, ours].map(|id| format!("{:#010x}", low_half(id)));
        if trace == ours { Ok(()) } else { Err(self.differs("transaction_id", trace, ours)) }
    }

    pub fn same_mad(&self, trace: &CmMad, ours: &CmMad) -> Outcome {
        self.same("message", &trace.message, &ours.message)?;
        self.same("class_version", &trace.class_version, &ours.class_version)?;
        self.same_transaction(trace.transaction_id, ours.transaction_id)
    }
}

/// The field, if any, and the value in one line of `Debug` output.
fn split(line: &str) -> (Option<&str>, &str) {
    match line.trim().split_once(": ") {
        Some(("sender", value)) => (Some("sender_comm_id"), value),
        Some(("receiver", value)) => (Some("receiver_comm_id"), value),
        Some((field, value)) => (Some(field), value),
        None => (None, line.trim()),
    }
}

fn bare(value: &str) -> &str {
    value.trim_end_matches([',', '(', '{', ' '])
}
