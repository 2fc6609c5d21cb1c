//! Checks that the default build cannot have, as they need libclang and the rdma-core headers.
//!
//! Run them with `cargo test --manifest-path tests/opt-in/Cargo.toml`.

use std::io::Write;
use std::process::{Command, Stdio};

/// Has the C compiler check that each constant expression has its value, given `header`.
///
/// # Panics
///
/// If one differs; the compiler names it.
pub fn assert_in_header(header: &str, facts: &[(String, usize)]) {
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("cc is installed");
    let mut source = compiler.stdin.take().unwrap();
    writeln!(source, "#include <stddef.h>\n#include <{header}>").unwrap();
    for (expression, value) in facts {
        writeln!(source, "_Static_assert({expression} == {value}, \"{expression}\");").unwrap();
    }
    drop(source);
    assert!(compiler.wait().unwrap().success(), "a declaration differs from {header}");
}
