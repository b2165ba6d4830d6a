//! Arguments, Ctrl-C and child processes on Windows.

use std::ffi::OsString;
use std::fs::Metadata;
use std::process::ExitCode;
use std::{io, panic, thread};

use futures::stream::{self, LocalBoxStream, StreamExt};
use tokio::process::Command;
use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close};
use windows_sys::Win32::System::Threading::CREATE_NEW_PROCESS_GROUP;

/// As on Linux. The parsers' limits on nesting count on it.
const STACK_SIZE: usize = 8 << 20;

/// cmd and PowerShell leave `*.podpath` to the program.
pub fn arguments() -> impl Iterator<Item = OsString> {
    wild::args_os()
}

/// The main thread has only 1 or 2 MiB.
pub fn with_large_stack(main: fn() -> ExitCode) -> ExitCode {
    match thread::Builder::new().name("main".into()).stack_size(STACK_SIZE).spawn(main) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)),
        Err(_) => main(),
    }
}

/// Ctrl-C, Ctrl-Break and the closing of the window. After the last, Windows leaves the process five seconds.
pub fn interrupts() -> io::Result<Vec<LocalBoxStream<'static, ()>>> {
    let (mut interrupt, mut stop, mut close) = (ctrl_c()?, ctrl_break()?, ctrl_close()?);
    Ok(vec![
        stream::poll_fn(move |context| interrupt.poll_recv(context)).boxed_local(),
        stream::poll_fn(move |context| stop.poll_recv(context)).boxed_local(),
        stream::poll_fn(move |context| close.poll_recv(context)).boxed_local(),
    ])
}

/// The program keeps the console, and Ctrl-C does not end it.
pub fn command_that_ignores_ctrl_c(program: &str) -> Command {
    let mut command = Command::new(program);
    command.creation_flags(CREATE_NEW_PROCESS_GROUP);
    command
}

/// There is no `/proc` to tell whether a process still runs.
pub fn process_scope() -> Option<String> {
    None
}

/// Windows loads a program's libraries from its folder, so whoever can write there controls podpath anyway.
pub fn is_strangers(_file: &Metadata, _program: Option<&Metadata>) -> bool {
    false
}
