//! The requests to Kafka's admin API that `check`, `teardown` and the reader make.

use std::time::Duration;

use rdkafka::admin::{OwnedResourceSpecifier, ResourceSpecifier};
use rdkafka::error::RDKafkaErrorCode as Code;

use crate::connector::{Finding, Findings};
use crate::error::Result;
use crate::kafka_client::{Admin, Properties};

const MIN_ADVISED_RETENTION: Duration = Duration::from_secs(3 * 86_400);
const COMPACTION_LAG: &str = "min.compaction.lag.ms";

/// Adds findings on how long the topics keep their messages. Skips a topic whose configuration the user may not read.
pub async fn advise_on_retention(
    properties: &Properties,
    topics: impl Iterator<Item = &String>,
    findings: &mut Findings,
) -> Result<()> {
    let Admin { client, options, .. } = Admin::connect(properties).await?;
    let requested = Vec::from_iter(topics.map(|topic| ResourceSpecifier::Topic(topic)));
    let described = client.describe_configs(&requested, &options);
    for resource in described.await.into_iter().flatten().flatten() {
        let OwnedResourceSpecifier::Topic(topic) = &resource.specifier else { continue };
        let setting = |name: &str| resource.get(name).and_then(|entry| entry.value.as_deref());
        let duration = |name: &str| setting(name).and_then(|millis| millis.parse().ok()).map(Duration::from_millis);
        let raise = |name: &str| {
            let servers = &properties.servers;
            format!(
                "run `kafka-configs.sh --bootstrap-server {servers} --alter --topic {topic} --add-config {name}=604800000`"
            )
        };
        let policy = setting("cleanup.policy").unwrap_or("delete");
        if policy.contains("compact") && duration(COMPACTION_LAG) < Some(MIN_ADVISED_RETENTION) {
            let cause = format!("{topic} is compacted, so a pipeline that falls behind can miss deletes");
            let plural_cause = "topics are compacted, so a pipeline that falls behind can miss deletes";
            findings.add(Finding::warning(cause, raise(COMPACTION_LAG)).about_table(topic, plural_cause));
        }
        let Some(retention) = duration("retention.ms").filter(|_| policy.contains("delete")) else { continue };
        let text = format!("{topic} keeps its messages for {}", humantime::format_duration(retention));
        match retention < MIN_ADVISED_RETENTION {
            true => findings.add(
                Finding::warning(format!("{text}; a longer stop loses some"), raise("retention.ms"))
                    .about_table(topic, "topics keep their messages so briefly that a stop can lose some"),
            ),
            false => findings.pass(text),
        }
    }
    Ok(())
}

/// Returns false for a topic whose configuration the user may not read.
pub async fn is_compacted(properties: &Properties, topic: &str) -> Result<bool> {
    Ok(Admin::connect(properties).await?.compacted_topics(&[topic]).await?.contains(topic))
}

/// Deletes a consumer group, and returns whether it existed.
pub async fn delete_group(properties: &Properties, group: &str) -> Result<bool> {
    let Admin { client, options, errors } = Admin::connect(properties).await?;
    match client.delete_groups(&[group], &options).await.map_err(|error| errors.explain(&error))?.pop() {
        Some(Ok(_)) => Ok(true),
        None | Some(Err((_, Code::GroupIdNotFound))) => Ok(false),
        Some(Err((_, code))) => Err(errors.to_error(code, &format!("cannot delete the group {group}: {code}"))),
    }
}
