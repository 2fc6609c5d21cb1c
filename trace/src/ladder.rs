//! Draws a conversation.

use std::fmt::{self, Display, Formatter};

use crate::conversation::Kind;
use crate::fields::{self, Fields, Value};
use crate::summary::{Private, Summary};
use crate::{Conversation, Diagnosis, Endpoint};

const SHAFT: &str = "--------------------";
const MARGIN: &str = "                    ";

impl Diagnosis<'_> {
    /// A heading, and a line for each MAD: its frame, the milliseconds since the first, an arrow
    /// and its summary. The end that began is on the left.
    pub fn ladder(&self, with_fields: bool) -> impl Display {
        Ladder { diagnosis: self, with_fields }
    }
}

struct Ladder<'a> {
    diagnosis: &'a Diagnosis<'a>,
    with_fields: bool,
}

impl Display for Ladder<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Conversation { number, kind, ends: [left, right], entries, .. } =
            self.diagnosis.conversation;
        let start = entries[0].captured.time;
        write!(f, "#{number} ")?;
        match kind {
            Kind::Connection => f.write_str("connection"),
            Kind::Lookup => f.write_str("SIDR lookup"),
            Kind::Query => f.write_str("SA query"),
            Kind::Report => f.write_str("SA report"),
            Kind::Other(class) => write!(f, "management class {class:#04x}"),
        }?;
        let has_addresses = *left != Endpoint::Unknown;
        let has_times = has_addresses || self.diagnosis.is_timed();
        if has_addresses {
            write!(f, " {left} -> {right}")?;
        }
        if has_times {
            write!(f, ", at {start:.6} s")?;
        }
        f.write_str("\n")?;
        for (at, (entry, content)) in entries.iter().zip(&self.diagnosis.contents).enumerate() {
            let mad = &entry.captured;
            write!(f, "  frame {:<6}", mad.number())?;
            if has_times {
                let micros = mad.time.since(start).as_micros();
                write!(f, " {:>6}.{:03} ms", micros / 1000, micros % 1000)?;
            }
            let name = content.name();
            let [tail, head] =
                if entry.side == 0 { ["  |--- ", ">|  "] } else { ["  |<-- ", "-|  "] };
            let shaft = &SHAFT[name.len()..if *kind == Kind::Connection { 10 } else { 18 }];
            [tail, name, " ", shaft, head].into_iter().try_for_each(|part| f.write_str(part))?;
            if self.diagnosis.is_lost(at) {
                f.write_str("lost: ")?;
            }
            match entry.repeats.map(|index| entries[usize::from(index)].captured.number()) {
                Some(frame) => writeln!(f, "again, as in frame {frame}"),
                None => writeln!(f, "{}", Summary(content, &mad.bytes)),
            }?;
            if self.with_fields {
                list(f, &fields::of(content, &mad.bytes), 6)?;
            }
        }
        Ok(())
    }
}

fn list(f: &mut Formatter<'_>, fields: &Fields, depth: usize) -> fmt::Result {
    let margin = &MARGIN[..depth];
    fields.iter().try_for_each(|(name, value)| match value {
        Value::Flag(flag) => writeln!(f, "{margin}{name}: {flag}"),
        Value::Number(number) => writeln!(f, "{margin}{name}: {number}"),
        Value::Id(number) => writeln!(f, "{margin}{name}: {number:#x}"),
        Value::Code(number, text) => writeln!(f, "{margin}{name}: {number} ({text})"),
        Value::Text(text) => writeln!(f, "{margin}{name}: {text}"),
        Value::Bytes(bytes) => writeln!(f, "{margin}{name}: {}", Private(bytes)),
        Value::Group(fields) => {
            writeln!(f, "{margin}{name}:")?;
            list(f, fields, depth + 2)
        }
        Value::List(records) => records.iter().enumerate().try_for_each(|(index, record)| {
            writeln!(f, "{margin}{name}[{index}]:")?;
            list(f, record, depth + 2)
        }),
    })
}
