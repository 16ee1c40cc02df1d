#![no_main]

inlet_fuzz::target!(MESSAGE_SEQUENCES);
