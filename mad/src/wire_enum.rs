//! The macro `wire_enum!`, which declares the enumerations of wire fields, such as reject reasons.
//! Each keeps the numbers that it does not know, so parsing one never fails.

/// Declares an enumeration of a wire field that keeps the numbers it does not know.
macro_rules! wire_enum {
    ($(#[$meta:meta])* $name:ident($raw:ty) { $($variant:ident = $value:literal => $words:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $(#[doc = concat!(stringify!($value), ": ", $words, ".")] $variant,)+
            /// A number that has no name here. It is sent on as it came.
            Unknown($raw),
        }

        impl From<$raw> for $name {
            fn from(raw: $raw) -> Self {
                match raw {
                    $($value => Self::$variant,)+
                    other => Self::Unknown(other),
                }
            }
        }

        impl From<$name> for $raw {
            fn from(value: $name) -> Self {
                match value {
                    $($name::$variant => $value,)+
                    $name::Unknown(other) => other,
                }
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                <$raw>::from(*self).serialize(to)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                <$raw>::deserialize(from).map(Self::from)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match self {
                    $(Self::$variant => f.pad($words),)+
                    Self::Unknown(other) => f.pad(&format!("unknown value {other}")),
                }
            }
        }
    };
}
