#![no_main]

inlet_fuzz::target!(CATALOG_ADDRESSES);
