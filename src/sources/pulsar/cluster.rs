//! Finds topics, and the broker that serves each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pulsar::message::proto::command_lookup_topic_response::LookupType;
use pulsar::message::proto::{AuthData, CommandGetTopicsOfNamespace, CommandLookupTopic};
use tokio::sync::mpsc;
use url::Url;

use super::connection::{Connection, Deliveries, Delivery, broker_error, command};
use super::descriptor::KEYS;
use crate::error::{Error, Result};
use crate::settings::{Block, Password, is_loopback, refused_password_error};
use crate::sources::queue::QueueConfig;
use crate::sources::tls::{Tls, TlsMode};

const PERSISTENT_PREFIX: &str = "persistent://";
const PARTITION_INFIX: &str = "-partition-";
const MAX_REDIRECTS: usize = 20;

pub struct ServiceConfig {
    pub url: Url,
    pub tls: Tls,
    /// The namespace in which the topic pattern is matched. It is also the default for topic names without a namespace.
    namespace: String,
    token: Password,
}

impl ServiceConfig {
    pub fn parse(block: &mut Block) -> Result<Self> {
        let url = block.required("service-url", |text| {
            let plain = |url: &Url| url.has_host() && url.username().is_empty() && url.password().is_none();
            let url = Url::parse(text.trim_end_matches('/'))
                .ok()
                .filter(|url| matches!(url.scheme(), "pulsar" | "pulsar+ssl") && plain(url));
            url.ok_or_else(|| "it is not like pulsar://host:6650 or pulsar+ssl://host:6651".to_owned())
        })?;
        if url.scheme() == "pulsar" {
            ["ssl.ca", "ssl.cert"]
                .iter()
                .try_for_each(|key| block.reject_key(key, "it needs a pulsar+ssl:// address"))?;
            if !block
                .settings
                .iter()
                .any(|setting| setting.key == "ssl.mode" && setting.value.eq_ignore_ascii_case("disable"))
            {
                block.reject_key("ssl.mode", "it needs a pulsar+ssl:// address, unless it is `disable`")?;
            }
        }
        let token = Password::parse(block, KEYS, "token")?;
        Ok(Self {
            url,
            tls: Tls::parse(block, KEYS, None)?,
            namespace: KEYS.text(block, "namespace"),
            token: block.text("token-file").map_or(token, |path| Password::File(path.into())),
        })
    }

    /// Refuses an address without TLS, unless the user has allowed it. Every connection is checked, because a topic
    /// lookup can return any address.
    pub fn check_encryption(&self, url: &Url) -> Result<()> {
        if url.scheme() == "pulsar+ssl" {
            return Ok(());
        }
        if self.url.scheme() == "pulsar+ssl" {
            return Err(Error::setup(format!("Pulsar refers inlet to {url}, which has no TLS"))
                .help("have the broker advertise a pulsar+ssl:// address"));
        }
        let has_token =
            self.token.is_renewable() || matches!(&self.token, Password::Fixed(token) if !token.0.is_empty());
        if has_token && self.tls.mode != TlsMode::Disable && !url.host_str().is_some_and(is_loopback) {
            return Err(Error::usage(format!("{url} has no TLS, so the token would be sent in the clear"))
                .help("use the broker's pulsar+ssl:// address; or set ssl.mode=disable, to send it unencrypted"));
        }
        Ok(())
    }

    /// The error for a broker that has refused the token.
    pub fn refusal(&self, message: &str) -> Error {
        refused_password_error(format!("Pulsar refuses: {message}"), self.token.is_renewable()).help("check the token")
    }

    /// Returns the credentials to log in with. The token is read on every call, because it may have been renewed.
    pub async fn credentials(&self) -> Result<AuthData> {
        let token = self.token.read(&[]).await?.map(|token| token.0);
        let method = if token.is_some() { Some("token") } else { self.tls.client_identity.as_ref().map(|_| "tls") };
        Ok(AuthData {
            auth_method_name: method.map(String::from),
            auth_data: Some(token.unwrap_or_default().trim().into()),
        })
    }

    /// Returns a topic's name in the form `tenant/namespace/topic`.
    pub fn full_name(&self, topic: &str) -> Result<String> {
        let name = topic.strip_prefix(PERSISTENT_PREFIX).unwrap_or(topic);
        match name.split('/').count() {
            1 => Ok(format!("{}/{name}", self.namespace)),
            3 if !name.contains("://") => Ok(name.to_owned()),
            _ => Err(Error::usage(format!("`{topic}` is not a persistent topic"))
                .help("write topic, or tenant/namespace/topic")),
        }
    }
}

/// Returns the URL of a partition. The partition number -1 stands for a topic that is not partitioned.
pub fn partition_url(topic: &str, partition: i32) -> String {
    if partition < 0 {
        format!("{PERSISTENT_PREFIX}{topic}")
    } else {
        format!("{PERSISTENT_PREFIX}{topic}{PARTITION_INFIX}{partition}")
    }
}

pub fn local_name(topic: &str) -> &str {
    topic.rsplit('/').next().unwrap_or(topic)
}

pub struct Cluster {
    service: Arc<ServiceConfig>,
    /// The open connections. Each is keyed by its address and, for a proxy, by the broker behind the proxy.
    connections: BTreeMap<(Url, Option<Url>), Arc<Connection>>,
    deliveries: Deliveries,
}

impl Cluster {
    pub fn new(service: Arc<ServiceConfig>) -> (Self, mpsc::UnboundedReceiver<Delivery>) {
        let (deliveries, delivered) = Deliveries::channel();
        (Self { service, connections: BTreeMap::new(), deliveries }, delivered)
    }

    async fn connection(&mut self, url: Url, proxied_broker: Option<Url>) -> Result<Arc<Connection>> {
        let endpoint = (url, proxied_broker);
        if let Some(open) = self.connections.get(&endpoint) {
            return Ok(open.clone());
        }
        let opened =
            Arc::new(Connection::open(&self.service, &endpoint.0, endpoint.1.as_ref(), self.deliveries.clone()).await?);
        self.connections.insert(endpoint, opened.clone());
        Ok(opened)
    }

    /// Returns the configured topics that exist, by full name, with their partitions. The topics are listed and not
    /// looked up, because a lookup can create a topic.
    pub async fn topics(&mut self, config: &QueueConfig) -> Result<BTreeMap<String, BTreeSet<i32>>> {
        let named = config.topics.iter().map(|topic| self.service.full_name(topic)).collect::<Result<Vec<_>>>()?;
        let of_pattern = config.pattern.as_ref().map(|_| self.service.namespace.clone());
        let namespaces = named.iter().filter_map(|name| Some(name.rsplit_once('/')?.0.to_owned())).chain(of_pattern);
        let mut topics = BTreeMap::<_, BTreeSet<_>>::new();
        for namespace in BTreeSet::from_iter(namespaces) {
            let list = |request_id| command!(GetTopicsOfNamespace, get_topics_of_namespace: CommandGetTopicsOfNamespace { request_id, namespace, ..Default::default() });
            let answer = self.connection(self.service.url.clone(), None).await?.request(list).await?;
            for listed in answer.get_topics_of_namespace_response.into_iter().flat_map(|response| response.topics) {
                let name = listed.trim_start_matches(PERSISTENT_PREFIX);
                let parts =
                    name.rsplit_once(PARTITION_INFIX).and_then(|(topic, number)| Some((topic, number.parse().ok()?)));
                let (topic, partition) = parts.unwrap_or((name, -1));
                if config.matches_pattern(local_name(topic))
                    || named.iter().any(|wanted| wanted == topic || wanted == name)
                {
                    topics.entry(topic.to_owned()).or_default().insert(partition);
                }
            }
        }
        Ok(topics)
    }

    /// Asks which broker serves a topic, and returns the address that this broker advertises. `address` is the topic's
    /// URL, as [`partition_url`] returns it.
    pub async fn advertised_broker(&mut self, address: &str) -> Result<Option<String>> {
        let look_up = |request_id| command!(Lookup, lookup_topic: CommandLookupTopic { topic: address.into(), request_id, ..Default::default() });
        let answer = self.connection(self.service.url.clone(), None).await?.request(look_up).await?;
        Ok(answer
            .lookup_topic_response
            .and_then(|response| response.broker_service_url.or(response.broker_service_url_tls)))
    }

    /// Connects to the broker that serves the topic with the URL `address`, following the redirects of the lookup.
    pub async fn connect_to_owner(&mut self, address: &str) -> Result<Arc<Connection>> {
        let (mut connection, mut authoritative) = (self.connection(self.service.url.clone(), None).await?, None);
        for _ in 0..MAX_REDIRECTS {
            let look_up = |request_id| command!(Lookup, lookup_topic: CommandLookupTopic { topic: address.into(), request_id, authoritative, ..Default::default() });
            let answer = connection.request(look_up).await?.lookup_topic_response.unwrap_or_default();
            if answer.response() == LookupType::Failed {
                return Err(broker_error(answer.error, answer.message()));
            }
            let advertised = if self.service.url.scheme() == "pulsar" {
                answer.broker_service_url()
            } else {
                answer.broker_service_url_tls()
            };
            // A proxy may terminate TLS, in which case the broker behind it has only an address without TLS.
            let advertised = if advertised.is_empty() && answer.proxy_through_service_url() {
                answer.broker_service_url()
            } else {
                advertised
            };
            let no_address =
                |_| Error::setup(format!("the broker of {address} has no {} address", self.service.url.scheme()));
            let broker =
                Url::parse(advertised).map_err(|error| no_address(error).help("check the scheme of the address"))?;
            connection = match answer.proxy_through_service_url() {
                true => self.connection(self.service.url.clone(), Some(broker)).await?,
                false => self.connection(broker, None).await?,
            };
            if answer.response() == LookupType::Connect {
                return Ok(connection);
            }
            authoritative = answer.authoritative;
        }
        Err(broker_error(None, &format!("no broker takes {address}")))
    }
}
