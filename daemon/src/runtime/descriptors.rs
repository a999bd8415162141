//! Descriptors over a unix stream socket.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{self, RecvFlags, SendFlags};

const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(8));

/// Sends all of `bytes`. The descriptors go with the first.
pub(super) fn send(
    mut socket: &UnixStream,
    bytes: &[u8],
    descriptors: &[BorrowedFd],
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = net::SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        assert!(control.push(net::SendAncillaryMessage::ScmRights(descriptors)));
    }
    let bytes_slice = [IoSlice::new(bytes)];
    let sent =
        retry_on_intr(|| net::sendmsg(socket, &bytes_slice, &mut control, SendFlags::empty()))?;
    socket.write_all(&bytes[sent..])
}

/// Fills `bytes`, and returns the descriptors that came with the first.
pub(super) fn receive(mut socket: &UnixStream, bytes: &mut [u8]) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = net::RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::empty())
    })?;
    let mut descriptors = Vec::new();
    for part in control.drain() {
        if let net::RecvAncillaryMessage::ScmRights(part) = part {
            descriptors.extend(part);
        }
    }
    descriptors.iter().try_for_each(|it| fcntl_setfd(it, FdFlags::CLOEXEC))?;
    socket.read_exact(&mut bytes[received.bytes..]).map(|()| descriptors)
}

/// Whether a peer that is not expected to send anything has hung up.
pub(super) fn has_hung_up(socket: &UnixStream) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}
