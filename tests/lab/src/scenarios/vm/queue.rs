//! A reader of netfilter's queue 0. It holds packets back, so that a race is no matter of luck.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use socket2::{Domain, Socket, Type};

use crate::{Netns, long_timeout};

/// The sizes of `nlmsghdr`, `nfgenmsg` and `nlattr`.
const NETLINK_HEADER: usize = 16;
const NETFILTER_HEADER: usize = 4;
const ATTRIBUTE_HEADER: usize = 4;

pub(super) struct Queue(Socket);

impl Queue {
    pub fn open(netns: &Netns) -> Result<Self> {
        let (domain, protocol) = (Domain::from(libc::AF_NETLINK), libc::NETLINK_NETFILTER.into());
        let queue = Self(netns.enter(|| Ok(Socket::new(domain, Type::RAW, Some(protocol))?))?);
        queue.0.set_read_timeout(Some(long_timeout()))?;
        queue.send(libc::NFQNL_MSG_CONFIG, libc::NFQA_CFG_CMD, &[libc::NFQNL_CFG_CMD_BIND as u8, 0, 0, 0])?;
        let error = queue.receive()?.get(NETLINK_HEADER..NETLINK_HEADER + 4).map(<[u8]>::to_vec);
        ensure!(error.as_deref() == Some(&[0; 4]), "the kernel refuses a reader for netfilter's queue");
        queue.send(
            libc::NFQNL_MSG_CONFIG,
            libc::NFQA_CFG_PARAMS,
            &[0, 0, 0, 0, libc::NFQNL_COPY_META as u8],
        )?;
        queue.receive()?;
        Ok(queue)
    }

    /// Waits for so many packets, and lets them all go on. Later ones pass the queue by.
    pub fn release_together(self, packets: u32) -> Result<()> {
        for _ in 0..packets {
            self.receive()?;
        }
        // Packets are numbered from 1, and this verdict is for all up to a number.
        let verdict = [(libc::NF_ACCEPT as u32).to_be_bytes(), packets.to_be_bytes()].concat();
        self.send(libc::NFQNL_MSG_VERDICT_BATCH, libc::NFQA_VERDICT_HDR, &verdict)
    }

    /// A message with one attribute. The kernel acknowledges it.
    fn send(&self, kind: i32, attribute: i32, value: &[u8]) -> Result<()> {
        let attribute_length = ATTRIBUTE_HEADER + value.len();
        let length = (NETLINK_HEADER + NETFILTER_HEADER + attribute_length).next_multiple_of(4);
        let mut message = u32::try_from(length)?.to_ne_bytes().to_vec();
        for field in [libc::NFNL_SUBSYS_QUEUE << 8 | kind, libc::NLM_F_REQUEST | libc::NLM_F_ACK] {
            message.extend(u16::try_from(field)?.to_ne_bytes());
        }
        message.resize(NETLINK_HEADER + NETFILTER_HEADER, 0);
        message.extend(u16::try_from(attribute_length)?.to_ne_bytes());
        message.extend(u16::try_from(attribute)?.to_ne_bytes());
        message.extend(value);
        message.resize(length, 0);
        self.0.send(&message).map(drop).context("cannot write to netfilter's queue")
    }

    fn receive(&self) -> Result<Vec<u8>> {
        let mut message = vec![0; 4096];
        let length = (&self.0).read(&mut message).context("nothing came from netfilter's queue")?;
        message.truncate(length);
        Ok(message)
    }
}
