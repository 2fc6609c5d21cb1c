//! The result of one of the doctor's checks: a fact, a warning or a fault, with the shell command
//! that fixes it. The doctor prints such commands and never runs them.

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
    pub fix: Option<Fix>,
}

/// Shell commands, each to be run if the one before it succeeded.
#[derive(Clone, Debug)]
pub struct Fix {
    commands: Vec<String>,
    needs_root: bool,
}

impl Fix {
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

    /// Puts `sudo` before each command, if this user needs it.
    pub fn add_sudo_for(&mut self, uid: u32) {
        if self.needs_root && uid != 0 {
            for command in &mut self.commands {
                command.insert_str(0, "sudo ");
            }
        }
    }
}

impl Display for Fix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.commands.join(" && "))
    }
}

impl Finding {
    pub fn fact(check: &'static str, text: impl Display) -> Self {
        Self { check, level: Level::Fact, text: printable(text), fix: None }
    }

    pub fn warning(check: &'static str, text: impl Display, fix: Fix) -> Self {
        Self { level: Level::Warning, fix: Some(fix), ..Self::fact(check, text) }
    }

    pub fn fault(check: &'static str, text: impl Display, fix: Fix) -> Self {
        Self { level: Level::Fault, ..Self::warning(check, text, fix) }
    }

    pub fn is_fault(&self) -> bool {
        self.level == Level::Fault
    }

    /// Makes a fault a warning.
    pub fn downgrade(&mut self) {
        if self.is_fault() {
            self.level = Level::Warning;
        }
    }

    pub fn to_json(&self) -> Value {
        json!({
            "check": self.check,
            "level": self.level.name(),
            "message": self.text,
            "mend": self.fix.as_ref().map(ToString::to_string),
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
        self.fix.iter().try_for_each(|fix| writeln!(f, "{:24}$ {fix}", ""))
    }
}

/// Escapes control characters, which the name of a process or an interface may contain.
pub fn printable(text: impl Display) -> String {
    let escape = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    text.to_string().chars().map(escape).collect()
}

/// Quotes text, if need be, as one word of a shell command.
pub fn shell_quote(text: impl Display) -> String {
    let text = text.to_string();
    if !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:%".contains(c)) {
        return text;
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
