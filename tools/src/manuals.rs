//! Generates man pages and shell completions from a program's clap definition. Both programs call
//! [`write_if_asked`] before they parse their arguments.

use std::fs::{self, File};
use std::path::Path;
use std::{env, io, process};

use clap::{Command, Parser};
use clap_complete::Shell;
use clap_mangen::Man;

/// If `IBCM_WRITE_MANUALS` names a folder and the program has no arguments, writes the man pages
/// for `section` and the completions there, and exits.
pub fn write_if_asked<C: Parser>(section: u8) {
    let folder = env::var_os("IBCM_WRITE_MANUALS").filter(|_| env::args_os().len() == 1);
    let Some(folder) = folder else { return };
    if let Err(error) = write(C::command(), section, folder.as_ref()) {
        eprintln!("cannot write the manuals to {folder:?}: {error}");
        process::exit(1);
    }
    process::exit(0)
}

fn write(command: Command, section: u8, folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let name = command.get_name().to_owned();
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        clap_complete::generate_to(shell, &mut command.clone(), &name, folder)?;
    }
    let mut command = command.disable_help_subcommand(true);
    command.build();
    write_pages(&command, section, folder)
}

fn write_pages(command: &Command, section: u8, folder: &Path) -> io::Result<()> {
    let source = concat!("ibcm ", env!("CARGO_PKG_VERSION"));
    let page = Man::new(command.clone()).section(section.to_string()).source(source);
    page.render(&mut File::create(folder.join(page.get_filename()))?)?;
    command.get_subcommands().try_for_each(|command| write_pages(command, section, folder))
}
