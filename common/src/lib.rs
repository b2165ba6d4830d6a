//! The event and the filter, as the probes and userspace both see them.
#![no_std]
