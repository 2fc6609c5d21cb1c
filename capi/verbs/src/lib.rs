//! `libibverbs.so.1` for the soft device, with the symbols and versions of rdma-core's.
//!
//! The device belongs to our `librdmacm.so.1`, which must be loaded too. The verbs that need it
//! are `forwarded` there.
//!
//! The other modules need no device. `names` and `rates` convert numbers, `host` answers questions
//! about sysfs and `fork`, and `absent` has stubs for every remaining symbol.

/// Exports functions under a symbol version. They may unwind, which is how a thread is cancelled.
macro_rules! export {
    ($version:literal $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)+) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result $body

        #[cfg(versioned)]
        std::arch::global_asm!(concat!(".symver ", stringify!($name), ", ", stringify!($name), "@@IBVERBS_", $version));
    )+};
}

/// Exports a symbol of this module under a version that is not its default one.
macro_rules! also_export {
    ($symbol:ident as $name:ident, $version:literal) => {
        also_export!($symbol as stringify!($name), $version);
    };
    ($symbol:ident as $name:expr, $version:expr) => {
        #[cfg(versioned)]
        std::arch::global_asm!(concat!(
            ".symver ",
            stringify!($symbol),
            ", ",
            $name,
            "@IBVERBS_",
            $version
        ));
    };
}

/// Exports a symbol under the private versions of rdma-core's releases from 24 to 65, but for the
/// default one, `PRIVATE_34`, which releases 34 to 56 have. `numbered` adds the version's number to
/// the name.
macro_rules! also_export_private {
    ($symbol:ident as $name:ident $($numbered:ident)?) => {
        also_export_private!(@each $symbol $name [$($numbered)?] "22" "25" "33" "57" "59" "64" "65");
    };
    (@each $symbol:ident $name:ident [] $($number:literal)+) => {$(
        also_export!($symbol as stringify!($name), concat!("PRIVATE_", $number));
    )+};
    (@each $symbol:ident $name:ident [numbered] $($number:literal)+) => {$(
        also_export!($symbol as concat!(stringify!($name), "_", $number), concat!("PRIVATE_", $number));
    )+};
}

/// Exports functions of rdma-core's private interface, under each of its versions.
macro_rules! export_private {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)+) => {$(
        export! { "PRIVATE_34" fn $name($($argument: $type),*) -> $result $body }
        also_export_private!($name as $name);
    )+};
}

mod absent;
mod forwarded;
mod host;
mod names;
mod rates;

/// Our librdmacm looks for this symbol, to tell our libibverbs from rdma-core's.
#[unsafe(no_mangle)]
pub static IBCM_SOFT_VERBS: u8 = 1;
