//! A server that sends as many bytes as it is asked for, after as long as it is asked to wait.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use podpath_lab::{Lab, patience};
use socket2::SockRef;

pub const PORT: u16 = 8090;

/// It serves in the pod `web` until it is dropped.
pub struct FileServer {
    listener: Arc<TcpListener>,
    pub address: SocketAddr,
}

impl FileServer {
    pub fn start(lab: &Lab) -> Result<Self> {
        let address = SocketAddr::new(lab.ip("web")?, PORT);
        let listener = Arc::new(lab.at("web")?.enter(|| Ok(TcpListener::bind(address)?))?);
        SockRef::from(&*listener).listen(1024)?;
        let accepting = Arc::clone(&listener);
        thread::spawn(move || {
            for stream in accepting.incoming().map_while(Result::ok) {
                thread::spawn(|| answer(stream));
            }
        });
        Ok(Self { listener, address })
    }
}

impl Drop for FileServer {
    fn drop(&mut self) {
        SockRef::from(&*self.listener).shutdown(std::net::Shutdown::Both).ok();
    }
}

fn answer(mut stream: TcpStream) -> io::Result<()> {
    stream.set_read_timeout(Some(patience()))?;
    stream.set_write_timeout(Some(patience()))?;
    let mut request = [[0; 8]; 2];
    stream.read_exact(request.as_flattened_mut())?;
    let [mut left, wait_ms] = request.map(u64::from_be_bytes);
    thread::sleep(Duration::from_millis(wait_ms));
    let filler = vec![b'x'; 65_536];
    while left > 0 {
        left -= stream.write(&filler[..left.min(65_536) as usize])? as u64;
    }
    Ok(())
}

/// Connects from the calling thread's namespace, and sends the request.
pub fn ask(server: SocketAddr, size: u64, wait_ms: u64, timeout: Duration) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect_timeout(&server, timeout)?;
    stream.set_read_timeout(Some(timeout))?;
    stream.write_all([size, wait_ms].map(u64::to_be_bytes).as_flattened())?;
    Ok(stream)
}

pub fn read(mut stream: &TcpStream, size: u64) -> io::Result<()> {
    stream.read_exact(&mut vec![0; size as usize])
}
