//! Reads pcap and pcapng files as podpath's records.
