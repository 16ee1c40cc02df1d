//! Finds out whether the bytes written to stdout have been read. A successful write only shows that they are in the
//! pipe.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

use crate::error::{Error, Result};

const MIN_PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSE: Duration = Duration::from_millis(50);

/// Stdout when it is connected to another program. Some programs give their children a socket instead of a pipe.
pub struct Pipe {
    file: File,
    is_socket: bool,
}

pub enum Stdout {
    Pipe(Pipe),
    File(File),
    /// A device, such as a terminal.
    Device,
}

pub fn delivery_error(error: std::io::Error) -> Error {
    Error::setup(format!("cannot tell whether the changes were delivered: {error}")).help("check where stdout leads")
}

impl Stdout {
    pub fn inspect() -> Result<Self> {
        let file = File::from(std::io::stdout().as_fd().try_clone_to_owned().map_err(delivery_error)?);
        let kind = file.metadata().map_err(delivery_error)?.file_type();
        Ok(if kind.is_fifo() || kind.is_socket() {
            Self::Pipe(Pipe { file, is_socket: kind.is_socket() })
        } else if kind.is_file() {
            Self::File(file)
        } else {
            Self::Device
        })
    }
}

impl Pipe {
    /// Waits until the reader has taken all that was written. Returns false if it has gone without doing so.
    pub async fn wait_until_read(&self) -> bool {
        let mut pause = MIN_PAUSE;
        while self.has_reader() && self.unread_bytes() > 0 {
            tokio::time::sleep(pause).await;
            pause = MAX_PAUSE.min(2 * pause);
        }
        // A pipe keeps the unread bytes of a reader that has gone, but a socket discards them.
        self.unread_bytes() == 0 && (!self.is_socket || self.has_reader())
    }

    #[expect(unsafe_code, reason = "the standard library has no `poll`")]
    pub fn has_reader(&self) -> bool {
        let mut polled = libc::pollfd { fd: self.file.as_raw_fd(), events: libc::POLLOUT, revents: 0 };
        // SAFETY: the pointer is to one `pollfd`, which outlives the call.
        unsafe { libc::poll(&mut polled, 1, 0) };
        polled.revents & (libc::POLLERR | libc::POLLHUP) == 0
    }

    /// The number of bytes that the reader has not read yet. It is zero if the operating system does not report it.
    #[expect(unsafe_code, reason = "the standard library has no `ioctl`")]
    fn unread_bytes(&self) -> libc::c_int {
        let request = if self.is_socket { libc::TIOCOUTQ } else { libc::FIONREAD };
        let mut count: libc::c_int = 0;
        // SAFETY: both requests write one `int`, to a variable that outlives the call.
        unsafe { libc::ioctl(self.file.as_raw_fd(), request, &mut count) };
        count
    }
}
