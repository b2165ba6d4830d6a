//! A wire between the nodes that delays, loses and reorders packets, and counts what it does.
//!
//! A veth carries unsegmented packets with no delay, and not every kernel has netem. So the fabric sends its
//! traffic into TUN devices, and a thread writes each packet back when it is due. The devices offer no offloads,
//! so the kernel segments each packet and fills in its checksums first.

mod conditions;
mod devices;
mod lane;
mod middlebox;
mod packet;
mod relay;

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use anyhow::{Context, Result, bail};

pub use self::conditions::Conditions;
use self::devices::Tap;
pub use self::lane::Counts;
use self::middlebox::Connections;
pub use self::middlebox::{Middlebox, Toward};
pub use self::packet::{Header, Packet};
use self::relay::Network;
use crate::timeouts::wait_until;
use crate::{Cluster, Netns};

/// Made by [`Lab::wire`](crate::Lab::wire). All its settings can be changed while traffic passes.
pub struct Wire {
    network: Arc<Mutex<Network>>,
    taps: Arc<[Tap]>,
    /// The thread ends when this is closed.
    running: Option<(UnixStream, JoinHandle<()>)>,
}

impl Wire {
    pub(crate) fn install(cluster: &Cluster, fabric: &Netns) -> Result<Self> {
        let taps: Arc<[Tap]> = devices::install(cluster, fabric)?.into();
        let network = Arc::new(Mutex::new(Network::new(cluster.nodes.clone())));
        let (stop, stopped) = UnixStream::pair()?;
        let (shared, devices) = (Arc::clone(&network), Arc::clone(&taps));
        let thread = std::thread::Builder::new().name("wire".into()).spawn(move || {
            if let Err(error) = relay::run(&devices, &shared, &stopped) {
                lock(&shared).failure = Some(format!("{error:#}"));
            }
        });
        Ok(Self { network, taps, running: Some((stop, thread.context("cannot start the wire's thread")?)) })
    }

    /// Restarts the random choices. Each direction between two nodes has a sequence of its own.
    pub fn seed(&self, seed: u64) {
        lock(&self.network).seed(seed);
    }

    /// For every direction between any two nodes.
    pub fn set(&self, conditions: Conditions) {
        lock(&self.network).lanes.iter_mut().for_each(|lane| lane.set(conditions.clone()));
    }

    /// For one direction. A packet goes to the node that has its destination as its address or in its pods' range.
    pub fn set_from_to(&self, from: &str, to: &str, conditions: Conditions) -> Result<()> {
        lock(&self.network).lane_named(from, to)?.set(conditions);
        Ok(())
    }

    /// A new middlebox takes up the connections that it finds.
    pub fn set_middlebox(&self, middlebox: Option<Middlebox>) {
        lock(&self.network).middlebox = middlebox.map(Connections::new);
    }

    pub fn counts(&self, from: &str, to: &str) -> Result<Counts> {
        Ok(self.working()?.lane_named(from, to)?.counts)
    }

    pub fn reset_counts(&self) {
        lock(&self.network).lanes.iter_mut().for_each(|lane| lane.counts = Counts::default());
    }

    /// Waits until the wire holds no packet, and none waits to be read.
    pub fn drain(&self) -> Result<()> {
        wait_until("the wire to deliver its packets", || {
            // The thread moves packets only while it has this lock.
            let network = self.working()?;
            Ok(network.is_empty() && !relay::has_unread(&self.taps)?)
        })
    }

    fn working(&self) -> Result<MutexGuard<'_, Network>> {
        let network = lock(&self.network);
        if let Some(failure) = &network.failure {
            bail!("the wire has stopped: {failure}");
        }
        Ok(network)
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            // A child between fork and exec may hold a copy, so closing is not enough.
            stop.shutdown(std::net::Shutdown::Both).ok();
            thread.join().ok();
        }
    }
}

fn lock(network: &Mutex<Network>) -> MutexGuard<'_, Network> {
    network.lock().unwrap_or_else(PoisonError::into_inner)
}
