//! Formats a MAD as one line of JSON, from its `summary` and `fields`. No string needs escaping,
//! because a peer's bytes are written in hex.

use std::fmt::{self, Display, Formatter};

use crate::fields::{self, Fields, Value};
use crate::summary::{Hex, Summary};
use crate::{Captured, Conversation};

impl Conversation {
    /// The conversation's last MAD, as a JSON object with every field.
    pub fn last_as_json(&self) -> impl Display {
        Line(self)
    }
}

struct Line<'a>(&'a Conversation);

impl Display for Line<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (entry, conversation) = (self.0.entries.last().ok_or(fmt::Error)?, self.0.number);
        let Captured { frame, time, source, destination, observation, bytes } = &entry.captured;
        let content = self.0.content(entry);
        write!(f, r#"{{"frame":{frame},"#)?;
        if observation.file > 0 {
            write!(f, r#""file":{},"#, observation.file)?;
        }
        write!(f, r#""time":{time},"src":"{source}","dst":"{destination}","#)?;
        write!(f, r#""message":"{}","conversation":{conversation},"#, content.name())?;
        write!(f, r#""summary":"{}","fields":"#, Summary(&content, bytes))?;
        object(f, &fields::of(&content, bytes))?;
        f.write_str("}")
    }
}

fn object(f: &mut Formatter<'_>, fields: &Fields) -> fmt::Result {
    for (index, (name, value)) in fields.iter().enumerate() {
        f.write_str(if index == 0 { "{\"" } else { ",\"" })?;
        f.write_str(name)?;
        f.write_str("\":")?;
        match value {
            Value::Flag(flag) => flag.fmt(f),
            Value::Number(number) | Value::Id(number) => number.fmt(f),
            Value::Code(number, text) => write!(f, r#"{number},"{name}_text":"{text}""#),
            Value::Text(text) => write!(f, "\"{text}\""),
            Value::Bytes(bytes) => write!(f, "\"{}\"", Hex(bytes)),
            Value::Group(fields) => object(f, fields),
            Value::List(records) => {
                f.write_str("[")?;
                for (index, record) in records.iter().enumerate() {
                    f.write_str(if index == 0 { "" } else { "," })?;
                    object(f, record)?;
                }
                f.write_str("]")
            }
        }?;
    }
    f.write_str("}")
}
