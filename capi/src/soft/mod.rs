//! The verbs of the soft device, for C programs.
//!
//! A process has one soft device, which serves both its verbs and its CM, so the verbs live in this
//! library. Each is exported with the prefix `ibcm_`, and our `libibverbs.so.1` forwards to it. The
//! verbs that `verbs.h` defines inline are reached through function tables in each context and
//! object.
//!
//! `device`, `opening` and `context` lead to an `ibv_context`, and `object` is the base of
//! everything that is made on one. The remaining modules mostly hold one kind of object or call.

/// Exports functions for our `libibverbs.so.1` to call. They may unwind, as those of `export` do.
macro_rules! verbs {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)+) => {$(
        #[unsafe(export_name = concat!("ibcm_", stringify!($name)))]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) $(-> $result)? $body
    )+};
}

/// A function's address, for one of the ABI's tables.
macro_rules! address_of {
    ($function:expr) => {
        ($function as *const ()).expose_provenance()
    };
}

mod abi;
mod addresses;
mod async_events;
mod batch;
mod builders;
mod completions;
mod context;
pub mod device;
mod events;
mod memory;
mod object;
mod opening;
mod polling;
mod posting;
mod queries;
mod queue_pair;
mod shared_receives;
