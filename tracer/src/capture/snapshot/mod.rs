//! Reads the state of the node and of its pods, and changes none of it.
