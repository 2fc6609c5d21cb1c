//! Draws a conversation.

use std::fmt::{self, Display, Formatter};

use crate::content::Content;
use crate::conversation::Kind;
use crate::fields::{self, Fields, Value};
use crate::summary::{Private, Summary};
use crate::{Conversation, Endpoint};

const SHAFT: &str = "--------------------";
const MARGIN: &str = "                    ";

impl Conversation {
    /// A heading, and a line for each MAD: its frame, the milliseconds since the first, an arrow
    /// and its summary. The end that began is on the left.
    pub fn ladder(&self, with_fields: bool) -> impl Display {
        Ladder { conversation: self, with_fields }
    }
}

struct Ladder<'a> {
    conversation: &'a Conversation,
    with_fields: bool,
}

impl Display for Ladder<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Conversation { number, kind, ends: [left, right], entries, .. } = self.conversation;
        let start = entries[0].captured.time;
        write!(f, "#{number} ")?;
        match kind {
            Kind::Connection => f.write_str("connection"),
            Kind::Lookup => f.write_str("SIDR lookup"),
            Kind::Query => f.write_str("SA query"),
            Kind::Report => f.write_str("SA report"),
            Kind::Other(class) => write!(f, "management class {class:#04x}"),
        }?;
        let has_times = *left != Endpoint::Unknown;
        if has_times {
            write!(f, " {left} -> {right}, at {}.{:06} s", start.as_secs(), start.subsec_micros())?;
        }
        f.write_str("\n")?;
        for entry in entries {
            let (mad, content) = (&entry.captured, Content::of(&entry.captured.bytes));
            write!(f, "  frame {:<6}", mad.frame)?;
            if has_times {
                let micros = mad.time.saturating_sub(start).as_micros();
                write!(f, " {:>6}.{:03} ms", micros / 1000, micros % 1000)?;
            }
            let name = content.name();
            let [tail, head] =
                if entry.side == 0 { ["  |--- ", ">|  "] } else { ["  |<-- ", "-|  "] };
            let shaft = &SHAFT[name.len()..if *kind == Kind::Connection { 10 } else { 18 }];
            [tail, name, " ", shaft, head].into_iter().try_for_each(|part| f.write_str(part))?;
            match entry.repeats.map(|index| entries[usize::from(index)].captured.frame) {
                Some(frame) => writeln!(f, "again, as in frame {frame}"),
                None => writeln!(f, "{}", Summary(&content, &mad.bytes)),
            }?;
            if self.with_fields {
                list(f, &fields::of(&content, &mad.bytes), 6)?;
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
