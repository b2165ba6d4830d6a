//! Each macro turns a list of items into code that compiles only while the items have that shape.

use std::marker::PhantomData;

/// A value for code that is compiled and never run.
pub fn any<T>() -> T {
    unreachable!("this code is only compiled")
}

pub fn type_of<T>(_: &T) -> PhantomData<T> {
    PhantomData
}

/// Constants, with their values where those are given.
macro_rules! constants {
    ($($name:path: $type:ty $(= $value:expr)?;)*) => {
        $(const _: $type = $name;)*

        #[test]
        fn constants_keep_their_values() {
            $($(assert_eq!($name, $value, stringify!($name));)?)*
        }
    };
}

/// Structs whose fields are all public. A literal names every field, so a new one is a break too.
macro_rules! structs {
    ($($name:ident { $($field:tt: $type:ty),* $(,)? })*) => {
        $(#[allow(clippy::init_numbered_fields)]
        const _: fn() = || {
            let _ = $name { $($field: $crate::macros::any::<$type>()),* };
        };)*
    };
}

/// The public fields of structs that also have private ones.
macro_rules! fields {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(const _: fn(&$name) = |it| {
            $(let _: std::marker::PhantomData<$type> = $crate::macros::type_of(&it.$field);)*
        };)*
    };
}

/// Enums. The match is exhaustive, so a new variant is a break too.
macro_rules! enums {
    ($($name:ident {
        $($variant:ident $(($($item:ty),*))? $({ $($field:ident: $type:ty),* })?),* $(,)?
    })*) => {
        $(const _: fn($name) = |it| {
            $(let _ = $name::$variant
                $(($($crate::macros::any::<$item>()),*))?
                $({ $($field: $crate::macros::any::<$type>()),* })?;)*
            match it {
                $($name::$variant { .. } => {})*
            }
        };)*
    };
}

/// The traits that each type implements. A trait stands for its supertraits too.
macro_rules! traits {
    ($($type:ty: $($trait:path),*;)*) => {
        $(const _: fn() = {
            fn implements<T: $($trait +)*>() {}
            implements::<$type>
        };)*
    };
}

/// Free functions. Generic parameters stand in square brackets.
macro_rules! functions {
    ($($signatures:tt)*) => {
        callers!([] $($signatures)*);
    };
}

/// Inherent methods by type, with `this` for `self`.
macro_rules! methods {
    ($($owner:ident { $($signatures:tt)* })*) => {
        $(callers!([$owner] $($signatures)*);)*
    };
}

/// For each signature, a function that has it and calls the item of that name.
macro_rules! callers {
    ($owner:tt) => {};
    ($owner:tt const fn $($rest:tt)*) => {
        callers!(@[const] $owner $($rest)*);
    };
    ($owner:tt fn $($rest:tt)*) => {
        callers!(@[] $owner $($rest)*);
    };
    (
        @[$($const:tt)?] [$($owner:ident)?]
        $name:ident $([$($generics:tt)*])? ($($argument:ident: $type:ty),*) $(-> $result:ty)?;
        $($rest:tt)*
    ) => {
        const _: () = {
            #[allow(dead_code)]
            $($const)? fn caller $(<$($generics)*>)? ($($argument: $type),*) $(-> $result)? {
                $($owner::)? $name($($argument),*)
            }
        };
        callers!([$($owner)?] $($rest)*);
    };
}
