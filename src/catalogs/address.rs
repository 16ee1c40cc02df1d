//! Parses and prints `[FORMAT=]URL`, by which users name a catalog. Such a text holds no secret, so it may be logged
//! and stored in the lake.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use url::Url;

use crate::changelog::TableId;
use crate::error::closest_match;
use crate::settings::choice;
use crate::units::parse_flag;

const DEFAULT_THRIFT_PORT: u16 = 9083;
const DATABASE_SUFFIX: &str = "database-suffix";
/// The options that decide where an entry is. The others only say how to reach it.
const PLACE_OPTIONS: [&str; 5] = [DATABASE_SUFFIX, "endpoint", "prefix", "region", "warehouse"];
const RESERVED_IN_OPTIONS: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'&').add(b'#').add(b',');

/// The table format in which an entry presents its table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Paimon,
    Iceberg,
    Delta,
    Hudi,
}

impl Format {
    const ALL: [Self; 4] = [Self::Paimon, Self::Iceberg, Self::Delta, Self::Hudi];

    pub fn name(self) -> &'static str {
        match self {
            Self::Paimon => "paimon",
            Self::Iceberg => "iceberg",
            Self::Delta => "delta",
            Self::Hudi => "hudi",
        }
    }

    /// The view that a table needs for this format.
    pub fn view(self) -> Option<&'static str> {
        (self != Self::Paimon).then(|| self.name())
    }

    /// Whether any commit may change an entry. An Iceberg entry names the current metadata, and a Hudi entry lists the
    /// partitions. Readers of the other formats find both in the table's folder.
    pub fn follows_commits(self) -> bool {
        matches!(self, Self::Iceberg | Self::Hudi)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Hive,
    Glue,
    IcebergRest,
}

impl Protocol {
    fn options(self) -> &'static [&'static str] {
        match self {
            Self::Hive => &[DATABASE_SUFFIX],
            Self::Glue => &[DATABASE_SUFFIX, "region", "endpoint"],
            Self::IcebergRest => &[
                DATABASE_SUFFIX,
                "warehouse",
                "prefix",
                "login",
                "scope",
                "oauth2-server-uri",
                "sigv4",
                "signing-name",
                "region",
                "allow-http",
            ],
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct CatalogAddress {
    pub format: Format,
    pub protocol: Protocol,
    /// The URL without its options.
    pub base: String,
    options: BTreeMap<String, String>,
}

impl CatalogAddress {
    /// No error repeats the URL, because a user may have put a secret into it.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (start, rest) = text.trim().split_once("://").ok_or(
            "write thrift://host:9083 for a Hive metastore, glue:// for AWS Glue, or the http(s):// URL of an Iceberg \
             REST catalog",
        )?;
        let (format, scheme) = start.split_once('=').map_or((None, start), |(format, scheme)| (Some(format), scheme));
        let format = format.map(choice(&Format::ALL.map(|format| (format.name(), format)))).transpose()?;
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (place, scheme) = (place.trim_end_matches('/'), scheme.to_ascii_lowercase());
        if place.split('/').next().is_some_and(|authority| authority.contains('@')) {
            return Err("a catalog's URL takes no login; set INLET_CATALOG_TOKEN or INLET_CATALOG_CREDENTIAL".into());
        }
        let (protocol, base) = match scheme.as_str() {
            "thrift" => (Protocol::Hive, format!("thrift://{}", normalize_hosts(place)?)),
            "glue" if place.bytes().all(|byte| byte.is_ascii_digit()) => (Protocol::Glue, format!("glue://{place}")),
            "glue" => return Err("glue:// takes an AWS account's id or nothing; a region goes in ?region=".into()),
            "http" | "https" => {
                let url = parse_http_url(&format!("{scheme}://{place}"))?;
                (Protocol::IcebergRest, url.as_str().trim_end_matches('/').to_owned())
            }
            _ => return Err("a catalog's URL starts with thrift://, glue://, http:// or https://".into()),
        };
        let format = format.unwrap_or(if protocol == Protocol::Hive { Format::Paimon } else { Format::Iceberg });
        if protocol == Protocol::IcebergRest && format != Format::Iceberg {
            return Err(format!("an Iceberg REST catalog cannot list {} tables", format.name()));
        }
        let options = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| parse_option(protocol, pair));
        Ok(Self { format, protocol, base, options: options.collect::<Result<_, _>>()? })
    }

    /// Parses catalogs that commas separate. An item that is only a host is a further server of the metastore before it.
    pub fn parse_list(list: &str) -> Result<Vec<Self>, String> {
        let mut texts = Vec::<String>::new();
        for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            match texts.last_mut() {
                Some(last) if !item.contains("://") && last.contains("thrift://") => *last = format!("{last},{item}"),
                _ => texts.push(item.to_owned()),
            }
        }
        let all = texts.iter().map(|text| Self::parse(text)).collect::<Result<Vec<_>, _>>()?;
        for (index, address) in all.iter().enumerate() {
            if all[..index].iter().any(|earlier| earlier.place() == address.place()) {
                let (base, format) = (&address.base, address.format.name());
                return Err(format!("{base} would get each table twice; add ?{DATABASE_SUFFIX}=_{format} to one"));
            }
        }
        Ok(all)
    }

    pub fn option(&self, name: &str) -> Option<&str> {
        self.options.get(name).map(String::as_str)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.option(name).is_some_and(|text| parse_flag(text) == Ok(true))
    }

    /// What follows `://`, without the options.
    pub fn authority(&self) -> &str {
        self.base.split_once("://").map_or("", |(_, rest)| rest)
    }

    /// A text that is the same for all addresses that lead to the same entries.
    pub fn place(&self) -> String {
        let options = PLACE_OPTIONS.iter().filter_map(|name| Some((*name, self.option(name)?)));
        with_options(&self.base, options)
    }

    /// Whether both addresses send the same secrets to the same servers, in the same way.
    pub fn is_reached_like(&self, other: &Self) -> bool {
        let [own, others] =
            [self, other].map(|address| address.options.iter().filter(|(name, _)| name.as_str() != DATABASE_SUFFIX));
        self.base == other.base && own.eq(others)
    }

    /// The name of a lake table's entry. Hive and Glue have only lower-case names.
    pub fn entry_name(&self, table: &TableId) -> TableId {
        let database = format!("{}{}", table.database, self.option(DATABASE_SUFFIX).unwrap_or_default());
        match self.protocol {
            Protocol::IcebergRest => TableId::new(database, &table.table),
            Protocol::Hive | Protocol::Glue => TableId::new(database.to_lowercase(), table.table.to_lowercase()),
        }
    }
}

impl Display for CatalogAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = self.options.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        write!(f, "{}={}", self.format.name(), with_options(&self.base, options))
    }
}

/// Appends options to a URL.
pub fn with_options<'a>(url: &str, options: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    options.into_iter().fold(url.to_owned(), |url, (name, value)| {
        let separator = if url.contains('?') { '&' } else { '?' };
        format!("{url}{separator}{name}={}", utf8_percent_encode(value, RESERVED_IN_OPTIONS))
    })
}

fn normalize_hosts(list: &str) -> Result<String, String> {
    let normalize = |server: &str| {
        let url = Url::parse(&format!("thrift://{server}")).ok().filter(|url| url.path().is_empty())?;
        Some(format!(
            "{}:{}",
            url.host_str().filter(|host| !host.is_empty())?,
            url.port().unwrap_or(DEFAULT_THRIFT_PORT)
        ))
    };
    let servers: Option<Vec<_>> = list.split(',').map(normalize).collect();
    Ok(servers.ok_or("write a metastore as thrift://host:9083")?.join(","))
}

fn parse_http_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).map_err(|error| format!("a URL is not valid: {error}"))?;
    let has_login = !url.username().is_empty() || url.password().is_some();
    match matches!(url.scheme(), "http" | "https") && !has_login && url.fragment().is_none() {
        true => Ok(url),
        false => Err("write http(s)://host/path, without a login or a `#`".into()),
    }
}

fn parse_option(protocol: Protocol, pair: &str) -> Result<(String, String), String> {
    let (name, value) = pair.split_once('=').ok_or("write a catalog's options as ?name=value&name=value")?;
    let (value, known) = (percent_decode_str(value).decode_utf8_lossy().into_owned(), protocol.options());
    let is_word = |extra: char| !value.is_empty() && value.chars().all(|c| c.is_ascii_alphanumeric() || c == extra);
    match name {
        "token" => return Err("a token does not belong in a URL; set INLET_CATALOG_TOKEN".into()),
        "credential" => return Err("a credential does not belong in a URL; set INLET_CATALOG_CREDENTIAL".into()),
        _ if !known.contains(&name) => {
            return Err(match closest_match(name, known.iter().copied()) {
                Some(similar) => format!("this catalog has no option `{name}`; did you mean `{similar}`?"),
                None => format!("this catalog has no option `{name}`; it takes {}", known.join(", ")),
            });
        }
        "sigv4" | "allow-http" => drop(parse_flag(&value)?),
        "endpoint" | "oauth2-server-uri" => drop(parse_http_url(&value)?),
        "region" | "signing-name" if !is_word('-') => return Err(format!("`{name}` takes letters, digits and `-`")),
        "login" if !is_word('_') => return Err("`login` takes letters, digits and `_`".into()),
        _ => {}
    }
    Ok((name.to_owned(), value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_prints_in_a_form_that_parses_to_itself() {
        for (text, printed) in [
            ("thrift://hms", "paimon=thrift://hms:9083"),
            ("Delta=thrift://a:1,[::1]/?database-suffix=_d", "delta=thrift://a:1,[::1]:9083?database-suffix=_d"),
            ("glue://", "iceberg=glue://"),
            ("hudi=glue://123?endpoint=http://127.0.0.1:1", "hudi=glue://123?endpoint=http://127.0.0.1:1"),
            ("HTTPS://Host/api/?warehouse=a%2Cb c&scope=x:y", "iceberg=https://host/api?scope=x:y&warehouse=a%2Cb%20c"),
        ] {
            let parsed = CatalogAddress::parse_list(text).unwrap();
            assert_eq!(Vec::from_iter(parsed.iter().map(ToString::to_string)), [printed]);
            assert_eq!(CatalogAddress::parse_list(printed).unwrap(), parsed);
        }
    }

    #[test]
    fn only_the_format_and_the_suffix_do_not_decide_where_secrets_go() {
        let is_like = |one: &str, other: &str| {
            CatalogAddress::parse(one).unwrap().is_reached_like(&CatalogAddress::parse(other).unwrap())
        };
        assert!(is_like("glue://?region=a", "delta=glue://?database-suffix=_d&region=a"));
        assert!(!is_like("glue://", "glue://?endpoint=https://b"));
        for other in ["http://a", "https://a/b", "https://a?oauth2-server-uri=https://b", "https://a?login=b"] {
            assert!(!is_like("https://a", other), "{other}");
        }
    }

    #[test]
    fn a_wrong_address_is_refused_without_repeating_a_secret() {
        for (text, expected) in [
            ("hms:9083", "write thrift://"),
            ("thrift://", "write a metastore"),
            ("thrift://a:port", "write a metastore"),
            ("orc=thrift://a", "`orc` is not supported"),
            ("delta=https://a", "cannot list delta"),
            ("glue://eu-west-1", "?region="),
            ("glue://?region=a/b", "letters, digits"),
            ("https://me:sesame@a", "takes no login"),
            ("https://a?token=sesame", "INLET_CATALOG_TOKEN"),
            ("https://a?oauth2-server-uri=https://me:sesame@b", "without a login"),
            ("https://a?warehous=sesame", "did you mean `warehouse`"),
            ("thrift://a,iceberg=thrift://a:9083", "?database-suffix=_iceberg"),
        ] {
            let error = CatalogAddress::parse_list(text).unwrap_err();
            assert!(error.contains(expected) && !error.contains("sesame"), "{text}: {error}");
        }
    }
}
