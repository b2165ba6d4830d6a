//! The `podpath-agent` binary. It is a package of its own, so that `cargo install podpath` does not link it.

fn main() -> std::process::ExitCode {
    podpath::cli::agent_main()
}
