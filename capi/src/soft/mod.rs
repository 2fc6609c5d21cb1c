//! The verbs of the soft device, for C programs.
//!
//! A process has one soft device, which serves both its verbs and its CM. So the verbs are here,
//! each as `ibcm_` and its name, and our `libibverbs.so.1` exports them under their own names.
//! What the C headers reach by inline functions is in the tables of each context and object.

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
