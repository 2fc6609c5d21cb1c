//! One thing that was found, and the command that mends it.

use std::fmt::{self, Display};

use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Fact,
    /// Worth a look, but ibcm can run.
    Warning,
    Fault,
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub text: String,
    pub mend: Option<Mend>,
}

/// Shell commands, each to be run if the one before it succeeded.
#[derive(Clone, Debug)]
pub struct Mend {
    commands: Vec<String>,
    needs_root: bool,
}

impl Mend {
    pub fn as_root(command: impl Display) -> Self {
        Self { needs_root: true, ..Self::as_user(command) }
    }

    pub fn as_user(command: impl Display) -> Self {
        Self { commands: vec![printable(command)], needs_root: false }
    }

    pub fn then(mut self, command: impl Display) -> Self {
        self.commands.push(printable(command));
        self
    }

    /// Words it for this user.
    pub fn privileged_as(&mut self, uid: u32) {
        if self.needs_root && uid != 0 {
            self.commands.iter_mut().for_each(|command| command.insert_str(0, "sudo "));
        }
    }
}

impl Display for Mend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.commands.join(" && "))
    }
}

impl Finding {
    pub fn fact(check: &'static str, text: impl Display) -> Self {
        Self { check, level: Level::Fact, text: printable(text), mend: None }
    }

    pub fn warning(check: &'static str, text: impl Display, mend: Mend) -> Self {
        Self { level: Level::Warning, mend: Some(mend), ..Self::fact(check, text) }
    }

    pub fn fault(check: &'static str, text: impl Display, mend: Mend) -> Self {
        Self { level: Level::Fault, ..Self::warning(check, text, mend) }
    }

    pub fn is_fault(&self) -> bool {
        self.level == Level::Fault
    }

    /// Makes a fault a warning.
    pub fn excuse(&mut self) {
        if self.is_fault() {
            self.level = Level::Warning;
        }
    }

    pub fn to_json(&self) -> Value {
        json!({
            "check": self.check,
            "level": self.level.name(),
            "message": self.text,
            "mend": self.mend.as_ref().map(ToString::to_string),
        })
    }
}

impl Level {
    fn name(self) -> &'static str {
        match self {
            Self::Fact => "ok",
            Self::Warning => "warning",
            Self::Fault => "fault",
        }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  {:<8} {:<12} {}", self.level.name(), self.check, self.text)?;
        self.mend.iter().try_for_each(|mend| writeln!(f, "{:24}$ {mend}", ""))
    }
}

/// Processes and interfaces can have any name.
pub fn printable(text: impl Display) -> String {
    let escape = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    text.to_string().chars().map(escape).collect()
}

/// One word of a shell command.
pub fn word(text: impl Display) -> String {
    let text = text.to_string();
    if !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:%".contains(c)) {
        return text;
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
