//! podpath's development tasks, run as `cargo xtask NAME`. Each is a module with `Args` and `run`.

mod architecture;
mod bench;
mod build;
mod cluster;
mod cross;
mod debian;
mod demo;
mod deny;
mod dist;
mod firewalls;
mod install;
mod kernels;
mod probes;
mod process;
mod test;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
#[command(about = "podpath's development tasks. Each installs what it lacks, and says so first.")]
#[command(
    after_help = "Set PODPATH_BIN to use that podpath, and the agents beside it, instead of building them."
)]
enum Task {
    /// Trace the metrics-server incident on three nodes, apply the fix, and trace again
    Demo,
    /// Build a static podpath with its agent beside it, and print its path
    Build(build::Args),
    /// Type-check podpath for macOS and Windows
    Cross(cross::Args),
    /// Rebuild the BPF object from tracer-ebpf/ and common/
    Probes(probes::Args),
    /// Run a command on one of Debian's kernels, under emulation
    Vm(vm::Args),
    /// Start a real Kubernetes cluster of three nodes, in namespaces with no way out
    Cluster(cluster::Args),
    /// Run `podpath verify` on all of those kernels, and print a table
    Kernels(kernels::Args),
    /// Run every test, as root
    Test(test::Args),
    /// Run the benchmark, as root
    Bench(bench::Args),
    /// Write a release to dist/: the static binary, its agent, a tarball, an image, an RPM and a krew manifest
    Dist(dist::Args),
    /// Check the dependencies' licences and sources
    Deny,
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Demo => demo::run(),
        Task::Build(args) => build::run(args),
        Task::Cross(args) => cross::run(args),
        Task::Probes(args) => probes::run(args),
        Task::Vm(args) => vm::run(args),
        Task::Cluster(args) => cluster::run(args),
        Task::Kernels(args) => kernels::run(args),
        Task::Test(args) => test::run(args),
        Task::Bench(args) => bench::run(args),
        Task::Dist(args) => dist::run(args),
        Task::Deny => deny::run(),
    }
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::from(2)
    })
}
