//! The devices' qdiscs, with their rate limits and drop counts.

use std::io;

use netlink_packet_route::tc::TcMessage;

use super::netlink::{self, Netlink, attribute, bytes_at};
use podpath_recording::{IfIndex, Queue};

/// The size of `tcmsg`.
pub const TC_HEADER: usize = 20;
const TC_H_ROOT: u32 = u32::MAX;
const TCA_TBF_PARMS: u16 = 1;
const TCA_TBF_RATE64: u16 = 4;
const TCA_HTB_PARMS: u16 = 1;
const TCA_HTB_CEIL64: u16 = 7;
/// TBF gives its bucket as the time that it takes to fill, in ticks of this length.
const TICK_NANOS: u128 = 64;
/// These hold no packet, or only add up their children.
const WITHOUT_QUEUE: [&str; 4] = ["noqueue", "ingress", "clsact", "mq"];

/// All of the namespace's. A kernel without traffic control has none.
pub fn qdiscs(netlink: &mut Netlink) -> io::Result<Vec<Queue>> {
    match netlink.dump(libc::RTM_GETQDISC, &netlink::encode(&TcMessage::default())) {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(Vec::new()),
        bodies => Ok(bodies?.iter().filter_map(|body| queue(body)).collect()),
    }
}

/// Those of the qdiscs and their classes that limit a rate or have dropped a packet. A NIC can have hundreds of others.
pub fn notable(netlink: &mut Netlink, qdiscs: &[Queue]) -> io::Result<Vec<Queue>> {
    let mut queues = qdiscs.to_vec();
    let mut with_classes: Vec<_> = qdiscs.iter().filter(|it| it.kind == "htb").map(|it| it.device).collect();
    with_classes.dedup();
    for device in with_classes {
        let request = netlink::encode(&TcMessage::with_index(device.0.cast_signed()));
        queues.extend(netlink.dump(libc::RTM_GETTCLASS, &request)?.iter().filter_map(|body| queue(body)));
    }
    queues.retain(|it| !WITHOUT_QUEUE.contains(&it.kind.as_str()) && (it.rate.is_some() || it.drops > 0));
    Ok(queues)
}

fn queue(body: &[u8]) -> Option<Queue> {
    let number = |bytes: &[u8], offset| bytes_at(bytes, offset).map(u32::from_ne_bytes);
    let options = attribute(body, TC_HEADER, libc::TCA_OPTIONS).unwrap_or_default();
    let rate = |parameters: &[u8], offset, wide| {
        let wide = attribute(options, 0, wide).and_then(|rate| bytes_at(rate, 0)).map(u64::from_ne_bytes);
        wide.or(number(parameters, offset).map(u64::from))
    };
    let mut queue = Queue {
        device: IfIndex(number(body, 4)?),
        kind: netlink::text(attribute(body, TC_HEADER, libc::TCA_KIND)?),
        handle: number(body, 8)?,
        parent: number(body, 12).filter(|&parent| parent != TC_H_ROOT),
        drops: attribute(body, TC_HEADER, libc::TCA_STATS).and_then(|stats| number(stats, 12)).unwrap_or(0),
        ..Queue::default()
    };
    match queue.kind.as_str() {
        "tbf" => {
            let parameters = attribute(options, 0, TCA_TBF_PARMS)?;
            queue.rate = rate(parameters, 8, TCA_TBF_RATE64);
            queue.limit = number(parameters, 24);
            let bytes = u128::from(queue.rate?) * u128::from(number(parameters, 28)?) * TICK_NANOS;
            queue.burst = u64::try_from(bytes.div_ceil(1_000_000_000)).ok();
        }
        "htb" => {
            queue.rate = attribute(options, 0, TCA_HTB_PARMS).and_then(|it| rate(it, 20, TCA_HTB_CEIL64))
        }
        _ => {}
    }
    Some(queue)
}
