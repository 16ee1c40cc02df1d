//! Looks up a message header by name. `rdkafka` can only list all headers, and panics on a name that is not UTF-8.

use std::ffi::CStr;
use std::{ptr, slice};

use rdkafka::bindings::{rd_kafka_header_get_last, rd_kafka_message_headers};
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR as FOUND;

#[expect(unsafe_code, reason = "the lookup has no safe binding")]
pub fn value<'a>(message: &'a BorrowedMessage, name: &CStr) -> Option<&'a [u8]> {
    let (mut headers, mut value, mut length) = (ptr::null_mut(), ptr::null(), 0);
    // SAFETY: each call sets its results if it succeeds. They belong to the message, which outlives the slice.
    unsafe {
        let found = rd_kafka_message_headers(message.ptr(), &mut headers) == FOUND
            && rd_kafka_header_get_last(headers, name.as_ptr(), &mut value, &mut length) == FOUND;
        (found && !value.is_null()).then(|| slice::from_raw_parts(value.cast(), length))
    }
}
