//! A trace that can't run: exit code 2, and one message with the cause and the remedy.

use anyhow::Result;
use podpath_lab::{Finished, Netns, Podpath, Scratch, Tools};
use podpath_tests::pair::{assert_refused, plain};
use podpath_tests::surroundings::Surroundings;

/// The duration only ends a trace that should not have started.
fn trace(podpath: &Podpath, args: &[&str]) -> Result<Finished> {
    podpath.run(Some(&Netns::new(&Tools::default())?), &[&["trace", "--duration", "1s"], args].concat())
}

#[test]
fn without_root() -> Result<()> {
    assert_refused(&trace(&Surroundings::host().unprivileged().podpath(), &[])?, &["root", "sudo"]);
    Ok(())
}

#[test]
fn as_root_of_a_user_namespace() -> Result<()> {
    let mapped = plain().through("unshare", &["--map-root-user"]);
    assert_refused(&trace(&mapped, &[])?, &["user namespace", "real root"]);
    Ok(())
}

#[test]
fn without_btf_and_no_file_is_left() -> Result<()> {
    let scratch = Scratch::new()?;
    let file = scratch.path().join("node.podpath");
    let blind = Surroundings::host().emptying("/sys/kernel/btf").podpath();
    assert_refused(&trace(&blind, &["-w", &file.to_string_lossy()])?, &["BTF", "CONFIG_DEBUG_INFO_BTF"]);
    assert!(!file.exists());
    let garbled = Surroundings::host().covering("/sys/kernel/btf/vmlinux", "no types here").podpath();
    assert_refused(&trace(&garbled, &[])?, &["BTF"]);
    Ok(())
}

#[test]
fn on_a_kernel_before_5_8() -> Result<()> {
    let old = Surroundings::host().emptying("/sys/kernel/btf").podpath().through("setarch", &["--uname-2.6"]);
    assert_refused(&trace(&old, &[])?, &["too old", "5.8", "podpath explain"]);
    Ok(())
}

#[test]
fn in_confidentiality_lockdown() -> Result<()> {
    let locked = Surroundings::container()
        .emptying("/sys/kernel")
        .file("/sys/kernel/security/lockdown", "none integrity [confidentiality]\n");
    assert_refused(&trace(&locked.podpath(), &[])?, &["lockdown=integrity"]);
    Ok(())
}

#[test]
fn with_a_bad_argument() -> Result<()> {
    for (args, words) in [
        (&["--to", "10.42.0.300"][..], &["10.42.0.300", "address"][..]),
        (&["--to", "10.42.0.0/33"], &["10.42.0.0/33", "range"]),
        (&["--to", "10.42.0.7:70000"], &["65535"]),
        (&["--to", "metrics-server:10250"], &["Names are not looked up"]),
        (&["--to", "fd00::7:10250"], &["[fd00::7]:53"]),
        (&["--to", ""], &["address"]),
        (&["--from", "10.42.0.7:80"], &["--port"]),
        (&["--from", "fd00::1", "--to", "10.42.0.7"], &["one family"]),
        (&["--port", "0"], &["1 to 65535"]),
        (&["--proto", "icmp", "--port", "53"], &["no ports"]),
        (&["--proto", "quic"], &["tcp, udp, icmp"]),
        (&["--max-size", "plenty"], &["1G"]),
        (&["-o", "yaml"], &["json"]),
        (&["-w", "/proc/no/such/folder.podpath"], &["/proc/no/such/folder.podpath", "-w"]),
        (&["-w", "/proc"], &["folder"]),
    ] {
        assert_refused(&trace(&plain(), args)?, words);
    }
    Ok(())
}
