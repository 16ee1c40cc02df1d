//! Identifies the cluster that a pipeline reads, and removes the pipeline's consumer group.

use std::time::Duration;

use async_trait::async_trait;
use rdkafka::consumer::Consumer;

use super::brokers::Brokers;
use super::{KafkaSource, admin, default_group_id};
use crate::changelog::SourceState;
use crate::connector::{ResourceOwner, ServerResources};
use crate::environment::Job;
use crate::error::Result;

const TIMEOUT: Duration = Duration::from_secs(5);

#[async_trait]
impl ServerResources for KafkaSource {
    fn kind_of_server(&self) -> &'static str {
        "Kafka cluster"
    }

    async fn server_id(&self) -> Result<String> {
        let Self { properties, config } = self.clone();
        let client = properties.login_config().await?;
        Job::spawn(async move {
            let brokers = Brokers::connect(client, &properties)?;
            // The client learns the cluster's id from its first metadata response.
            brokers.topics(&config)?;
            Ok(brokers.consumer.client().fetch_cluster_id(TIMEOUT).unwrap_or_else(|| properties.servers.clone()))
        })
        .await
    }

    fn user_named_resource(&self) -> Option<String> {
        self.properties.config().get("group.id").map(|group| format!("the consumer group {group}"))
    }

    /// Deletes only the pipeline's own group. A group that the user has named is always kept. That does no harm,
    /// because a consumer group does not make the brokers retain messages.
    async fn tear_down(&self, owner: &ResourceOwner, _: Option<&SourceState>, _: bool) -> Result<Vec<String>> {
        self.topics().await?;
        let group = default_group_id(&owner.identity);
        let was_there = admin::delete_group(&self.properties, &group).await?;
        Ok(Vec::from_iter(was_there.then(|| format!("deleted the consumer group {group}"))))
    }
}
