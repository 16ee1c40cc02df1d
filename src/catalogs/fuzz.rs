//! The fuzz target for the addresses of catalogs.

use super::address::CatalogAddress;
use crate::fuzz::{Target, owned_samples};

/// The lake stores an address as it prints, so that text must parse to the same address.
pub const CATALOG_ADDRESSES: Target = Target {
    samples: || {
        owned_samples(&[
            "thrift://one,[::1]:9084,delta=thrift://one:9083?database-suffix=_delta",
            "hudi=glue://123456789012?region=eu-west-1&endpoint=http://127.0.0.1:1",
            "https://host/api/?warehouse=a%2Cb&prefix=p&login=eu&scope=x:y&oauth2-server-uri=https://login/token",
            "iceberg=http://host:8181?sigv4=true&signing-name=glue&allow-http=true",
        ])
    },
    parse: |text| {
        for address in CatalogAddress::parse_list(&String::from_utf8_lossy(text)).ok()? {
            assert_eq!(CatalogAddress::parse(&address.to_string()), Ok(address));
        }
        Some(())
    },
};
