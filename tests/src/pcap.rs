//! Made-up TCP connections as pcap files, for sizes and layouts that the lab does not reach.

pub const ETHERNET: u32 = 1;
pub const RAW: u32 = 101;
pub const LINUX_SLL: u32 = 113;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

pub const SEGMENT: usize = 1460;
const START: u64 = 1_771_870_328_000_000;
/// Between two packets of a connection, and between two connections.
const STEP: u64 = 50;
const PORTS: u32 = 28_000;

/// Microseconds since the epoch, and the bytes.
pub type Frame = (u64, Vec<u8>);

pub fn pcap(link_type: u32, is_big_endian: bool, frames: impl IntoIterator<Item = Frame>) -> Vec<u8> {
    let version = if is_big_endian { 0x0002_0004 } else { 0x0004_0002 };
    let mut file = words([0xa1b2_c3d4, version, 0, 0, 1 << 18, link_type], is_big_endian);
    for frame in frames {
        file.extend(record(&frame, usize::MAX, is_big_endian));
    }
    file
}

pub fn record((time, frame): &Frame, snap_length: usize, is_big_endian: bool) -> Vec<u8> {
    let kept = &frame[..frame.len().min(snap_length)];
    let header = [time / 1_000_000, time % 1_000_000, kept.len() as u64, frame.len() as u64];
    [&words(header.map(|field| field as u32), is_big_endian), kept].concat()
}

fn words<const N: usize>(words: [u32; N], is_big_endian: bool) -> Vec<u8> {
    words.map(if is_big_endian { u32::to_be_bytes } else { u32::to_le_bytes }).concat()
}

/// Its frames are Ethernet, and have no checksums.
pub struct Connection {
    pub sport: u16,
    dport: u16,
    client: [u8; 4],
    time: u64,
    /// The server's, and the client's.
    next_seq: [u32; 2],
    ip_id: u16,
}

impl Connection {
    /// The number gives it its start, its client and its sequence numbers.
    pub fn new(number: u32, dport: u16) -> Self {
        Self {
            sport: 32_768 + (number % PORTS) as u16,
            dport,
            client: [10, 42, 1, 1 + (number / PORTS) as u8],
            time: START + u64::from(number) * STEP,
            next_seq: [number.wrapping_mul(0x85eb_ca6b), number.wrapping_mul(0x9e37_79b9) ^ u32::from(dport)],
            ip_id: number as u16,
        }
    }

    pub fn send(&mut self, from_client: bool, flags: u8, payload: usize) -> Frame {
        let mut ends = [([10, 42, 2, 1], self.dport), (self.client, self.sport)];
        let [mut seq, mut ack] = self.next_seq;
        if from_client {
            ends.reverse();
            (seq, ack) = (ack, seq);
        }
        self.next_seq[usize::from(from_client)] =
            seq.wrapping_add(payload as u32 + u32::from(flags & (SYN | FIN) != 0));
        (self.time, self.ip_id) = (self.time + STEP, self.ip_id.wrapping_add(1));
        let [(src, sport), (dst, dport)] = ends;
        let parts: [&[u8]; 12] = [
            &[2, 0, 0, 0, 0, dst[2], 2, 0, 0, 0, 0, src[2], 8, 0, 0x45, 0],
            &(40 + payload as u16).to_be_bytes(),
            &self.ip_id.to_be_bytes(),
            &[0x40, 0, 64, 6, 0, 0],
            &src,
            &dst,
            &sport.to_be_bytes(),
            &dport.to_be_bytes(),
            &seq.to_be_bytes(),
            &(if flags & ACK == 0 { 0 } else { ack }).to_be_bytes(),
            &[0x50, flags, 0xff, 0xff, 0, 0, 0, 0],
            &vec![b'x'; payload],
        ];
        (self.time, parts.concat())
    }

    /// The handshake and a request.
    pub fn open(&mut self) -> Vec<Frame> {
        let packets = [(true, SYN, 0), (false, SYN | ACK, 0), (true, ACK, 0), (true, ACK, 40)];
        packets.map(|(from_client, flags, payload)| self.send(from_client, flags, payload)).into()
    }

    /// So many bytes from the server, and their acknowledgement.
    pub fn answer(&mut self, bytes: usize) -> Vec<Frame> {
        let sizes = (0..bytes).step_by(SEGMENT).map(|sent| SEGMENT.min(bytes - sent));
        let mut frames: Vec<Frame> = sizes.map(|size| self.send(false, ACK, size)).collect();
        frames.push(self.send(true, ACK, 0));
        frames
    }

    pub fn close(&mut self) -> Vec<Frame> {
        vec![self.send(true, FIN | ACK, 0), self.send(false, FIN | ACK, 0), self.send(true, ACK, 0)]
    }

    /// A healthy connection with an answer of so many bytes.
    pub fn whole(&mut self, bytes: usize) -> Vec<Frame> {
        [self.open(), self.answer(bytes), self.close()].into_iter().flatten().collect()
    }
}
