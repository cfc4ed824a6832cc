//! Connect, accept and close through librdmacm, one connection after another.
//!
//! It is as cheap as `cmtime` makes it: all connections share an event channel, a protection domain
//! and a completion queue, and each has only the smallest queue pair, with no memory. `cmtime`
//! itself takes each step for a whole batch at once, and spins while it waits.

use std::io;
use std::ptr::null_mut;

use super::cm::{check, ibv_create_cq, made, rdma_accept, rdma_connect, rdma_disconnect};
use super::cm::{unexpected, Channel, Id, Opaque, CONNECT_REQUEST, DISCONNECTED, ESTABLISHED};
use super::End;

/// The completion queue that connections share, once the device is known.
struct Queue(Option<Opaque>);

impl Queue {
    fn add_pair(&mut self, id: &mut Id) -> io::Result<()> {
        // SAFETY: The device is open while an identifier is bound to it.
        let make = || made(unsafe { ibv_create_cq(id.verbs()?, 4, null_mut(), null_mut(), 0) });
        let queue = *self.0.insert(self.0.map_or_else(make, Ok)?);
        // SAFETY: All of an end's connections are on one device.
        unsafe { id.add_pair(queue, 1, 0) }
    }
}

/// The server closes first, as with sockets.
pub fn connect(end: &End) -> io::Result<()> {
    let (channel, mut queue, to) = (Channel::new()?, Queue(None), end.address.into());
    // librdmacm frees a device's default domain with its last identifier.
    let _keeper = channel.resolve(&to)?;
    end.time_each(|| {
        let mut id = channel.resolve(&to)?;
        queue.add_pair(&mut id)?;
        // SAFETY: The identifier is ours, and null asks for the default parameters.
        check(unsafe { rdma_connect(id.0, null_mut()) })?;
        channel.expect(ESTABLISHED)?;
        channel.expect(DISCONNECTED)?;
        // SAFETY: The identifier is ours.
        check(unsafe { rdma_disconnect(id.0) })
    })
}

pub fn accept(end: &End) -> io::Result<()> {
    let (channel, mut queue) = (Channel::new()?, Queue(None));
    let _listener = channel.listen(&end.address.into())?;
    // The next request can overtake the end of the last connection.
    let mut open: Vec<Id> = Vec::new();
    loop {
        let event = channel.next()?;
        match event.kind {
            CONNECT_REQUEST => {
                let mut id = Id(event.id, false);
                queue.add_pair(&mut id)?;
                // SAFETY: A request's identifier is ours, and null asks for the default parameters.
                check(unsafe { rdma_accept(id.0, null_mut()) })?;
                open.push(id);
            }
            // SAFETY: Events come only for identifiers that we have yet to destroy.
            ESTABLISHED => check(unsafe { rdma_disconnect(event.id) })?,
            DISCONNECTED => open.retain(|id| id.0 != event.id),
            _ => return Err(unexpected(event)),
        }
    }
}
