//! The RPM, laid out as SUSE does it. The binary is static, so the package requires nothing.

use std::fs;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use super::archive::Entry;
use super::{DESCRIPTION, LICENSE, SUMMARY, VERSION};
use crate::architecture::Architecture;
use crate::install::{self, Package};
use crate::process::Run;

pub fn build(files: &[Entry], architecture: Architecture) -> Result<Entry> {
    let machine = architecture.machine();
    install::system(&[Package::new("rpmbuild", "rpm", "rpm-build")])?;
    let top = TempDir::new()?;
    let top = top.path();
    for file in files {
        file.installed().write(&top.join("tree"))?;
    }
    fs::write(top.join("podpath.spec"), spec())?;
    Command::new("rpmbuild")
        .args(["-bb", "--quiet", "--target", machine, "--define"])
        .arg(format!("_topdir {}", top.display()))
        // Debian's rpm would otherwise make a package database in the user's home.
        .arg("--dbpath")
        .arg(top.join("database"))
        .arg(top.join("podpath.spec"))
        .read()?;
    let name = format!("podpath-{VERSION}-1.{machine}.rpm");
    let bytes = fs::read(top.join("RPMS").join(machine).join(&name))?;
    Ok(Entry::file(name, bytes))
}

fn spec() -> String {
    let description = DESCRIPTION.join("\n");
    format!(
        "\
# The binary goes in as it is, in a payload that every SLES 15 can unpack.
%global __os_install_post %{{nil}}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _buildhost localhost

Name: podpath
Version: {VERSION}
Release: 1
Summary: {SUMMARY}
License: {LICENSE}
Group: Productivity/Networking/Diagnostic
AutoReqProv: no

%description
{description}

%install
cp -a %{{_topdir}}/tree/. %{{buildroot}}
ln -s podpath %{{buildroot}}/usr/bin/kubectl-podpath
gzip -n %{{buildroot}}/usr/share/man/man1/*

%files
%defattr(-,root,root,0755)
/usr/bin/*
/usr/lib/podpath
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/man/man1/*
%doc /usr/share/doc/packages/podpath
%license /usr/share/licenses/podpath
"
    )
}
