//! Gives either library the name and the symbol versions of rdma-core's.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    let variable = |name| env::var(name).expect("cargo sets it");
    println!("cargo::rerun-if-changed=versions.map");
    println!("cargo::rustc-check-cfg=cfg(versioned)");
    let name = if variable("CARGO_PKG_NAME") == "ibcm-verbs" { "ibverbs" } else { "rdmacm" };
    // Our threads must outlast a dlclose.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,lib{name}.so.1,-z,nodelete");

    // GNU ld cannot join our version script with rustc's. The lld that rustup installs can.
    let sysroot = Command::new(variable("RUSTC")).args(["--print", "sysroot"]).output();
    let sysroot = String::from_utf8(sysroot.expect("rustc runs").stdout).expect("it is UTF-8");
    let lld = format!("{}/lib/rustlib/{}/bin/gcc-ld", sysroot.trim_end(), variable("HOST"));
    if !Path::new(&lld).exists() {
        return println!(
            "cargo::warning=this toolchain has no lld, so the symbols have no versions"
        );
    }
    println!("cargo::rustc-cfg=versioned");
    let script = format!("-Wl,--version-script={}/versions.map", variable("CARGO_MANIFEST_DIR"));
    for argument in [&format!("-B{lld}"), "-fuse-ld=lld", &script] {
        println!("cargo::rustc-cdylib-link-arg={argument}");
    }
}
