//! Windows 10 or later.

mod process;
mod socket;

pub use self::process::*;
pub use self::socket::*;
