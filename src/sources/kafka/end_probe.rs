//! Asks the brokers for the partitions' end offsets, on a separate thread. A broker answers the requests of a
//! connection in order, so this request waits behind a long-polling fetch. The reader must not block on it.

use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use rdkafka::Offset;
use rdkafka::consumer::Consumer;

use super::brokers::{Brokers, PartitionId, partition_list};
use crate::environment::Millis;
use crate::error::Result;
use crate::sources::queue::END_PROBE_INTERVAL;

/// The client drops a connection on which a request has timed out. So this timeout is as long as the default timeout of
/// a fetch.
const TIMEOUT: Duration = Duration::from_secs(60);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct PartitionEnd {
    pub partition: PartitionId,
    pub offset: i64,
    pub asked_at: Millis,
}

pub struct EndProbe {
    answer: Option<Receiver<Vec<PartitionEnd>>>,
    last_asked: Instant,
}

impl Default for EndProbe {
    fn default() -> Self {
        Self { answer: None, last_asked: Instant::now() }
    }
}

impl EndProbe {
    pub fn is_due(&self) -> bool {
        self.answer.is_none() && self.last_asked.elapsed() >= END_PROBE_INTERVAL
    }

    /// Starts a request in the background. If it fails, no end offsets are returned, so the reported lag grows. The
    /// consumer reports the error itself.
    pub fn ask(&mut self, brokers: &Brokers, partitions: &[PartitionId], now: Millis) -> Result<()> {
        let asked = partition_list(partitions.iter().map(|(topic, number)| (topic.as_str(), *number, Offset::End)))?;
        let consumer = brokers.consumer.clone();
        let (sender, answer) = channel();
        let request = move || {
            let offsets = consumer.offsets_for_times(asked, TIMEOUT).unwrap_or_default();
            drop(consumer);
            let ends = offsets.elements().into_iter().filter_map(|end| {
                let (Offset::Offset(offset), Ok(())) = (end.offset(), end.error()) else { return None };
                Some(PartitionEnd { partition: (end.topic().to_owned(), end.partition()), offset, asked_at: now })
            });
            // Sending fails only if the source has ended.
            let _ = sender.send(Vec::from_iter(ends));
        };
        self.last_asked = Instant::now();
        self.answer = std::thread::Builder::new().spawn(request).ok().map(|_| answer);
        Ok(())
    }

    /// Returns the answer to the last request, or nothing if it has not arrived.
    pub fn take_answer(&mut self) -> Vec<PartitionEnd> {
        let Some(Ok(ends)) = self.answer.as_ref().map(Receiver::try_recv) else { return Vec::new() };
        self.answer = None;
        ends
    }
}

impl Drop for EndProbe {
    /// Waits for the request, so that the consumer is normally closed by the time that the source has ended.
    fn drop(&mut self) {
        drop(self.answer.take().map(|answer| answer.recv_timeout(CLOSE_TIMEOUT)));
    }
}
