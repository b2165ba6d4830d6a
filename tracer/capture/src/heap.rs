//! The kernel's BTF and a node's rulesets take tens of MiB for a moment, and glibc would keep them.

pub fn release_free_pages() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}
