//! The `Context` that `main` passes to every command. It holds the global options, opens stacks and
//! shuts them down on a signal, and prints as text or JSON: results on standard output, and notices
//! on standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use ibcm::{Builder, Listener, Options, Stack, Target};
use ibcm_sys::Mutex;
use serde_json::{Value, json};

use crate::global::GlobalOptions;
use crate::{Failure, Result};

pub struct Context {
    global: GlobalOptions,
    /// The stacks opened so far, or `None` after `stop`.
    stacks: Mutex<Option<Vec<Stack>>>,
}

impl Context {
    pub fn new(global: GlobalOptions) -> Self {
        Self { global, stacks: Mutex::new(Some(Vec::new())) }
    }

    /// Opens the device that the user named.
    pub fn open(&self) -> Result<Stack> {
        self.open_with(self.builder())
    }

    /// A builder with the global options.
    pub fn builder(&self) -> Builder {
        let builder = Stack::builder();
        let builder = if self.global.roce_v1 { builder.prefer_roce_v1(true) } else { builder };
        let builder = self.global.hosts.iter().fold(builder, Builder::hosts);
        let builder = self.global.addresses.iter().copied().fold(builder, Builder::address);
        let builder = self.global.socket.iter().fold(builder, Builder::socket);
        let builder = if self.global.beside_kernel { builder.beside_kernel(true) } else { builder };
        let builder = if self.global.own_class { builder.own_class(true) } else { builder };
        self.global.device.iter().cloned().fold(builder, Builder::devices)
    }

    /// Opens a stack that [`stop`](Self::stop) shuts down.
    pub fn open_with(&self, builder: Builder) -> Result<Stack> {
        let stack = self.global.capture.iter().fold(builder, Builder::capture).open()?;
        self.stacks.lock().as_mut().ok_or(Failure::Interrupted)?.push(stack.clone());
        Ok(stack)
    }

    /// Listens, and prints the address. With `--device soft` or port 0, the user cannot know it
    /// beforehand.
    pub fn listen(&self, address: &Target, options: &Options) -> Result<Listener> {
        Ok(self.listen_on_stack(address, options)?.1)
    }

    pub fn listen_on_stack(
        &self,
        address: &Target,
        options: &Options,
    ) -> Result<(Stack, Listener)> {
        let stack = self.open()?;
        let listener = stack.listen_with(address, options)?;
        // The library would wait for a port to become usable. A command fails at once if none is.
        let obstacles: Option<Vec<_>> =
            stack.ports().into_iter().map(|port| port.obstacle).collect();
        if let Some(obstacle) = obstacles.into_iter().flatten().next() {
            return Err(ibcm::Error::from(obstacle).into());
        }
        let mut addresses: Vec<_> = listener.addresses().iter().map(ToString::to_string).collect();
        if addresses.is_empty() {
            addresses.push(listener.local_address().to_string());
        }
        self.notice(
            format!("listening on {}", addresses.join(", ")),
            json!({ "listening": addresses }),
        );
        Ok((stack, listener))
    }

    /// Shuts down every stack, which disconnects from the peers and ends every blocked call.
    pub fn stop(&self) {
        self.stacks.lock().take().iter().flatten().for_each(Stack::shut_down);
    }

    pub fn is_stopped(&self) -> bool {
        self.stacks.lock().is_none()
    }

    pub fn global(&self) -> &GlobalOptions {
        &self.global
    }

    /// Where the broker is looked for.
    pub fn socket(&self) -> PathBuf {
        self.global.socket.clone().unwrap_or_else(ibcm_broker::socket_path)
    }

    pub fn wants_json(&self) -> bool {
        self.global.json
    }

    /// Prints a result in the form that the user asked for.
    pub fn result(&self, text: impl Display, json: Value) -> Result<()> {
        if self.wants_json() { print(json) } else { print(text) }
    }

    /// Prints a line of progress. With `--json` it prints nothing, as the result has the figures.
    pub fn line(&self, text: impl Display) -> Result<()> {
        if self.wants_json() { Ok(()) } else { print(text) }
    }

    /// Prints a notice on standard error. A failure to write it does not stop the command.
    pub fn notice(&self, text: impl Display, json: Value) {
        let line = if self.wants_json() { format!("{json}\n") } else { format!("{text}\n") };
        let _ = io::stderr().write_all(line.as_bytes());
    }

    pub fn warn(&self, text: impl Display) {
        self.notice(format!("ibcmctl: warning: {text}"), json!({ "warning": text.to_string() }));
    }

    pub fn fail(&self, failure: &Failure) -> ExitCode {
        if !matches!(failure, Failure::InResult) {
            self.notice(format!("ibcmctl: {failure}"), json!({ "error": failure.to_json() }));
        }
        ExitCode::FAILURE
    }
}

fn print(line: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{line}").map_err(|cause| Failure::Terminal("print the result", cause))
}
