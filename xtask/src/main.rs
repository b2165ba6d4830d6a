//! podpath's chores, run as `cargo xtask NAME`. Each is a module with `Args` and `run`.

mod architecture;
mod bench;
mod build;
mod cluster;
mod debian;
mod demo;
mod deny;
mod dist;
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
#[command(about = "podpath's chores. Each installs what it lacks, and says so first.")]
#[command(after_help = "Set PODPATH_BIN to use that podpath instead of building one.")]
enum Chore {
    /// Trace the metrics-server incident on three nodes, apply the fix, and trace again
    Demo,
    /// Build a static podpath and print its path
    Build(build::Args),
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
    /// Measure podpath against its goals, as root
    Bench(bench::Args),
    /// Write a release to dist/: the static binary, a tarball, an image, an RPM and a krew manifest
    Dist(dist::Args),
    /// Check the dependencies' licences and sources
    Deny,
}

fn run(chore: Chore) -> Result<ExitCode> {
    match chore {
        Chore::Demo => demo::run(),
        Chore::Build(args) => build::run(args),
        Chore::Probes(args) => probes::run(args),
        Chore::Vm(args) => vm::run(args),
        Chore::Cluster(args) => cluster::run(args),
        Chore::Kernels(args) => kernels::run(args),
        Chore::Test(args) => test::run(args),
        Chore::Bench(args) => bench::run(args),
        Chore::Dist(args) => dist::run(args),
        Chore::Deny => deny::run(),
    }
}

fn main() -> ExitCode {
    run(Chore::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::from(2)
    })
}
