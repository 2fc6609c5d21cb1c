//! Whatever was linked against the system's librdmacm can be loaded on ours.

use std::collections::BTreeSet;
use std::env;

use crate::harness::BRIDGE;

/// Its soname, and each `NAME@VERSION` that it defines, with `@@` for the default version.
fn interface(library: &str) -> (String, BTreeSet<String>) {
    let soname = BRIDGE.run(format!("objdump -p {library} | sed -n 's/^ *SONAME *//p'"));
    let symbols = BRIDGE.run(format!("nm --dynamic --defined-only {library}"));
    // Those of type A are the versions themselves, which only GNU ld lists.
    let defined = symbols.lines().filter(|line| !line.contains(" A "));
    (soname, defined.map(|line| line.rsplit(' ').next().unwrap().to_owned()).collect())
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn our_symbols_and_versions_cover_those_of_the_installed_library() {
    let built = env::current_exe().unwrap().with_file_name("librdmacm.so");
    let (our_name, ours) = interface(&format!("'{}'", built.display()));
    let (their_name, theirs) = interface("$(cc -print-file-name=librdmacm.so.1)");
    assert_eq!(our_name, their_name);
    assert!(theirs.contains("rdma_connect@@RDMACM_1.0"), "{theirs:?}");
    let missing: Vec<_> = theirs.difference(&ours).collect();
    assert!(missing.is_empty(), "we lack {missing:?}");
}
