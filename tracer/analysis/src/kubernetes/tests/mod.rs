mod saved_forms;
mod semantics;
