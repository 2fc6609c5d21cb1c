//! Embeds our C libraries in the program that depends on their packages. `cargo install` installs
//! only programs, so the libraries have to travel inside one.
//!
//! Cargo builds such a library before the program, but tells a build script neither when nor where.
//! A macro runs in the compiler, whose arguments name the folders of the dependencies.

use std::path::PathBuf;
use std::{env, fs};

use proc_macro::TokenStream;

/// Expands to the bytes of the library with this name, as in `library!("librdmacm")`. A build that
/// links no program, such as `cargo check`, has built no library either, and gets an empty slice.
#[proc_macro]
pub fn library(name: TokenStream) -> TokenStream {
    let name = name.to_string().trim_matches('"').to_owned();
    let arguments: Vec<String> = env::args().collect();
    let links = arguments.iter().any(|it| it.starts_with("--emit=") && it.contains("link"));
    let folders = arguments.iter().filter_map(|it| it.strip_prefix("dependency="));
    let files = folders.flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    // A package from a registry has a hash in its library's name.
    let is_named = |file: &PathBuf| {
        file.file_stem().and_then(|stem| stem.to_str()?.split('-').next()) == Some(&name)
    };
    let libraries =
        files.filter(|file| file.extension().is_some_and(|it| it == "so")).filter(is_named);
    let found = libraries.min_by_key(|file| file.as_os_str().len());
    let code = match found.filter(|_| links) {
        Some(file) => format!("include_bytes!({file:?})"),
        None => "&[]".to_owned(),
    };
    code.parse().expect("it is an expression")
}
