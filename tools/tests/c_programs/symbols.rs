//! Whatever was linked against the system's libraries can be loaded on ours.

use std::collections::BTreeSet;

use crate::programs::Program;

/// Its soname, and each `NAME@VERSION` that it defines, with `@@` for the default version.
fn interface(library: &str) -> (String, BTreeSet<String>) {
    let script =
        format!("objdump -p {library} | grep SONAME; nm --dynamic --defined-only {library}");
    let output = Program::start("soft", &format!("sh -c '{script}'")).succeed();
    // Those of type A are the versions themselves, which only GNU ld lists.
    let defined = output.lines().filter(|line| !line.contains(" A "));
    let mut names = defined.map(|line| line.rsplit(' ').next().unwrap().to_owned());
    (names.next().unwrap(), names.collect())
}

#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn our_symbols_and_versions_cover_those_of_the_installed_libraries() {
    for (soname, preloaded, known, newer) in [
        (
            "librdmacm.so.1",
            "${LD_PRELOAD%:*}",
            "rdma_connect@@RDMACM_1.0",
            "repoll_wait@@RDMACM_1.5",
        ),
        (
            "libibverbs.so.1",
            "${LD_PRELOAD#*:}",
            "ibv_reg_mr@IBVERBS_1.0",
            "verbs_set_ops@IBVERBS_PRIVATE_59",
        ),
    ] {
        let (our_name, ours) = interface(preloaded);
        let (their_name, theirs) = interface(&format!("$(cc -print-file-name={soname})"));
        assert_eq!([our_name, their_name], [soname; 2]);
        assert!(theirs.contains(known) && ours.contains(newer), "{theirs:?}");
        let missing: Vec<_> = theirs.difference(&ours).collect();
        assert!(missing.is_empty(), "we lack {missing:?}");
    }
}
