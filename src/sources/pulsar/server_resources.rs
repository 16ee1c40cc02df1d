//! Identifies the cluster that a pipeline reads, and removes the pipeline's subscription.

use async_trait::async_trait;

use super::cluster::{Cluster, partition_url};
use super::{PulsarSource, partition};
use crate::changelog::SourceState;
use crate::connector::{ResourceOwner, ServerResources};
use crate::error::Result;

#[async_trait]
impl ServerResources for PulsarSource {
    fn kind_of_server(&self) -> &'static str {
        "Pulsar cluster"
    }

    /// The protocol has no cluster id, so this returns the advertised address of the first topic's broker.
    async fn server_id(&self) -> Result<String> {
        let (mut cluster, _deliveries) = Cluster::new(self.service.clone());
        let topics = cluster.topics(&self.config).await?;
        let broker = match topics.iter().find_map(|(topic, numbers)| Some(partition_url(topic, *numbers.first()?))) {
            Some(first) => cluster.advertised_broker(&first).await?,
            None => None,
        };
        Ok(broker.unwrap_or_else(|| self.service.url.to_string()))
    }

    fn retains_log(&self) -> bool {
        true
    }

    fn user_named_resource(&self) -> Option<String> {
        self.subscription.as_ref().map(|name| format!("the subscription {name}"))
    }

    async fn tear_down(&self, owner: &ResourceOwner, _: Option<&SourceState>, take_over: bool) -> Result<Vec<String>> {
        // A broker does not report whether a subscription existed before inlet subscribed to it.
        if let Some(name) = self.subscription.as_ref().filter(|_| !take_over) {
            return Ok(vec![format!(
                "left the subscription {name}, which inlet may not have created; `inlet teardown --take-over` removes it"
            )]);
        }
        let (mut cluster, _deliveries) = Cluster::new(self.service.clone());
        let (subscription, mut lines) = (self.subscription(&owner.identity), Vec::new());
        for (topic, numbers) in cluster.topics(&self.config).await? {
            for number in numbers {
                partition::unsubscribe(&mut cluster, partition_url(&topic, number), &subscription).await?;
            }
            lines.push(format!("removed the subscription {subscription} from {topic}"));
        }
        Ok(lines)
    }
}
