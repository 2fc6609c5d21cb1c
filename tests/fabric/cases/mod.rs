//! The tests under OpenSM. They run twice: alone, and as clients of brokers.

mod addresses;
mod beside_kernel;
mod capture;
mod changes;
mod groups;
pub mod harness;
mod lookups;
mod neighbours;
mod partitions;
mod paths;
mod situations;

/// The shared helpers tell the two suites apart by the program's name.
#[test]
fn the_suite_has_the_form_of_host_that_it_is_for() {
    assert_eq!(ibcm_tests::is_brokered_suite(), crate::IS_BROKERED);
}
