//! Keeps a static podpath from loading the host's NSS modules. They need the host's own glibc, and crash with another.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn use_built_in_sources() {
    use std::ffi::{c_char, c_int};

    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
    }
    // Only the last link makes podpath static, so no `cfg` tells. A static program has no loader.
    // SAFETY: it only reads the process's auxiliary vector.
    if unsafe { libc::getauxval(libc::AT_BASE) } != 0 {
        return;
    }
    for (database, sources) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: both are strings that end in NUL, and no lookup has begun yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn use_built_in_sources() {}
