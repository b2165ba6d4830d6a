//! The kernel's BTF and a node's rulesets take tens of MiB for a moment, and glibc would keep them.

pub fn release_free_pages() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Call it before any thread starts. Once glibc has freed one large buffer, it takes the next ones from its heaps, one
/// for each thread, where a dump of rules leaves holes that are never returned.
pub fn keep_compact() {
    #[cfg(target_env = "gnu")]
    // SAFETY: they only change how later allocations are made.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
