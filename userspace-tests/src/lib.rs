//! What runs inside a guest: the test harness, its fixtures and the suites.

/// Declares an enum, and `ALL`: its variants in order.
macro_rules! listed {
    ($(#[$meta:meta])* pub enum $name:ident { $($(#[$doc:meta])* $variant:ident,)+ }) => {
        $(#[$meta])*
        pub enum $name { $($(#[$doc])* $variant,)+ }

        impl $name {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant,)+];
        }
    };
}

pub mod fixture;
pub mod harness;
pub mod suites;
pub mod testbed;

pub use harness::Registry;
pub use sdp_abi as abi;
