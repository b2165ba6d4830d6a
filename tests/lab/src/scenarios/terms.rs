//! The ways to say a fact that has no JSON field, address or number, so that no scenario depends on one sentence.

pub const GONE: &str = "gone|deleted|removed|no longer|not exist*|no pod";
pub const IDLE: &str = "idle|quiet|inactiv*";
pub const KEEP_ALIVE: &str = "keep-alive*|keepalive*";
pub const NO_ANSWER: &str = "silen*|no answer|no reply|no response|not answer*|not repl*|not respond*|stopped answering|stopped responding";
pub const OVERLAPS: &str = "overlap*|contains|includes|inside|within";
pub const RETRANSMITTED: &str = "retransmi*|again|resent";
pub const STALE: &str = "stale|out of date|outdated";
pub const TUNNEL_ADDRESS: &str = "tunnel address|tunnel IP|<tunnel>";
pub const UNENCAPSULATED: &str = "outside the tunnel|without encapsulation|unencapsulated|not encapsulated";
