//! Limits how much librdkafka reads ahead, so that a backlog stays within the memory budget.
//!
//! librdkafka has one fetch in flight for each broker, and decompresses each answer at once, however full its queue is.
//! Messages of change data often compress a hundred times, so the answers must be far smaller than the budget.

use rdkafka::ClientConfig;

use crate::units::MIB;

/// The budget divided by this number is the size of the fetches from all brokers together.
const FETCHES_PER_BUDGET: usize = 1024;
/// A broker sends at least one whole batch of messages, so a lower limit would save little.
const MIN_FETCH_BYTES: usize = 32 * 1024;
const MAX_BYTES: usize = 16 * MIB;
/// librdkafka counts only the values of its queued messages, and needs several hundred more bytes for each.
const BUDGET_PER_QUEUED_MESSAGE: usize = 8192;
const MAX_QUEUED_MESSAGES: usize = 100_000;

/// Adds the limits for a consumer that fetches from `brokers` brokers. The user's own limits are kept.
pub fn with_limits(mut client: ClientConfig, memory: usize, brokers: usize) -> ClientConfig {
    let fetch_bytes = (memory / FETCHES_PER_BUDGET / brokers.max(1)).clamp(MIN_FETCH_BYTES, MAX_BYTES);
    if client.get("fetch.max.bytes").is_none() {
        // librdkafka refuses a fetch size below `message.max.bytes`, which does not limit what a consumer can read.
        client.set("fetch.max.bytes", fetch_bytes.to_string()).set("message.max.bytes", fetch_bytes.to_string());
    }
    for (key, value) in [
        ("queued.max.messages.kbytes", (memory / 32).min(MAX_BYTES) / 1024),
        ("queued.min.messages", (memory / BUDGET_PER_QUEUED_MESSAGE).min(MAX_QUEUED_MESSAGES)),
    ] {
        if client.get(key).is_none() {
            client.set(key, value.to_string());
        }
    }
    client
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_brokers_share_one_limit_unless_the_user_sets_another() {
        let fetch_bytes =
            |client, brokers| with_limits(client, 512 * MIB, brokers).get("fetch.max.bytes").unwrap().to_owned();
        assert_eq!(
            [0, 1, 4, 100].map(|count| fetch_bytes(ClientConfig::new(), count)),
            ["524288", "524288", "131072", "32768"]
        );
        assert_eq!(fetch_bytes(ClientConfig::new().set("fetch.max.bytes", "9000000").clone(), 4), "9000000");
    }
}
