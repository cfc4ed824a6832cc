//! The cheapest ping-pong on raw verbs that we can write, for a program that sleeps when it waits.
//!
//! Sends are inline, one in sixteen is signalled, and only a message that arrives wakes the program.
//! There are no credits, since one message is under way, and nothing is copied out of the buffer.

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::ptr::{null, null_mut};

use super::cm::{check, ibv_create_cq, made, rdma_accept, rdma_connect, Channel, Id, Opaque};
use super::cm::{CONNECT_REQUEST, ESTABLISHED};
use super::stream::linger;
use super::{End, SMALL};

const DEPTH: u32 = 31;
const SIGNAL_EVERY: u64 = 16;

const IBV_ACCESS_LOCAL_WRITE: c_int = 1;
const IBV_WR_SEND: c_int = 2;
const IBV_SEND_SIGNALED: c_uint = 2;
const IBV_SEND_SOLICITED: c_uint = 4;
const IBV_SEND_INLINE: c_uint = 8;
const IBV_WC_RECV: c_int = 128;

type Post<T> = unsafe extern "C" fn(Opaque, *const T, *mut *const T) -> c_int;

/// The start of `struct ibv_context`. The library's header calls these from inline functions.
#[repr(C)]
#[derive(Clone, Copy)]
struct Context {
    _device_and_earlier: [Opaque; 12],
    poll_cq: unsafe extern "C" fn(Opaque, c_int, *mut Completion) -> c_int,
    req_notify_cq: unsafe extern "C" fn(Opaque, c_int) -> c_int,
    _between: [Opaque; 12],
    post_send: Post<Send>,
    post_recv: Post<Request>,
}

/// The start of `struct ibv_qp`.
#[repr(C)]
struct Pair {
    _contexts: [Opaque; 2],
    domain: Opaque,
}

/// The start of `struct ibv_mr`.
#[repr(C)]
struct Region {
    _earlier: [usize; 4],
    _handle: u32,
    local_key: u32,
}

/// `struct ibv_sge`.
#[repr(C)]
struct Entry {
    address: u64,
    length: u32,
    key: u32,
}

/// `struct ibv_recv_wr`.
#[repr(C)]
struct Request {
    id: u64,
    next: *const Request,
    entries: *const Entry,
    count: c_int,
}

/// `struct ibv_send_wr`.
#[repr(C)]
struct Send {
    id: u64,
    next: *const Send,
    entries: *const Entry,
    count: c_int,
    opcode: c_int,
    flags: c_uint,
    rest: [u32; 23],
}

/// `struct ibv_wc`.
#[repr(C)]
#[derive(Default)]
struct Completion {
    _id: u64,
    status: c_int,
    opcode: c_int,
    _rest: [u32; 8],
}

#[link(name = "ibverbs")]
extern "C" {
    fn ibv_create_comp_channel(verbs: Opaque) -> Opaque;
    fn ibv_get_cq_event(channel: Opaque, queue: *mut Opaque, context: *mut Opaque) -> c_int;
    fn ibv_reg_mr(domain: Opaque, at: *mut c_void, len: usize, access: c_int) -> Opaque;
}

/// The calls of a context return their error's number.
fn check_errno(result: c_int) -> io::Result<()> {
    (result == 0).then_some(()).ok_or_else(|| io::Error::from_raw_os_error(result))
}

/// One end. Of its parts only the queue pair is ever destroyed.
struct Endpoint {
    id: Id,
    pair: Opaque,
    context: Context,
    events: Opaque,
    queue: Opaque,
    buffer: Entry,
    is_armed: bool,
    sent: u64,
}

impl Endpoint {
    fn new(mut id: Id) -> io::Result<Self> {
        let (verbs, memory) = (id.verbs()?, Box::into_raw(Box::new([0u8; SMALL])));
        // SAFETY: The device is open while an identifier is bound to it.
        let context = unsafe { *verbs.cast::<Context>() };
        // SAFETY: As above.
        let events = made(unsafe { ibv_create_comp_channel(verbs) })?;
        // SAFETY: As above, and the channel is that device's.
        let queue =
            made(unsafe { ibv_create_cq(verbs, 2 * DEPTH as c_int, null_mut(), events, 0) })?;
        // SAFETY: So is the queue.
        unsafe { id.add_pair(queue, DEPTH, SMALL as u32) }?;
        // SAFETY: The identifier is ours.
        let pair = unsafe { (*id.0).pair };
        // SAFETY: It has just been given that queue pair.
        let domain = unsafe { (*pair.cast::<Pair>()).domain };
        // SAFETY: The memory is so long, and is never freed.
        let region =
            made(unsafe { ibv_reg_mr(domain, memory.cast(), SMALL, IBV_ACCESS_LOCAL_WRITE) })?;
        // SAFETY: The region has just been made.
        let key = unsafe { (*region.cast::<Region>()).local_key };
        let buffer = Entry { address: memory as u64, length: SMALL as u32, key };
        let this = Self { id, pair, context, events, queue, buffer, is_armed: false, sent: 0 };
        this.post_receive().map(|()| this)
    }

    fn post_receive(&self) -> io::Result<()> {
        let request = Request { id: 0, next: null(), entries: &self.buffer, count: 1 };
        // SAFETY: The request is whole, and names registered memory.
        check_errno(unsafe { (self.context.post_recv)(self.pair, &request, &mut null()) })
    }

    fn send(&mut self) -> io::Result<()> {
        self.sent += 1;
        let signal = if self.sent % SIGNAL_EVERY == 0 { IBV_SEND_SIGNALED } else { 0 };
        let request = Send {
            id: 0,
            next: null(),
            entries: &self.buffer,
            count: 1,
            opcode: IBV_WR_SEND,
            flags: IBV_SEND_INLINE | IBV_SEND_SOLICITED | signal,
            rest: [0; 23],
        };
        // SAFETY: The request is whole, and its bytes are read during the call.
        check_errno(unsafe { (self.context.post_send)(self.pair, &request, &mut null()) })
    }

    fn receive(&mut self) -> io::Result<()> {
        loop {
            let mut done = Completion::default();
            // SAFETY: The queue is ours, and there is room for one completion.
            match unsafe { (self.context.poll_cq)(self.queue, 1, &mut done) } {
                1 if done.status == 0 && done.opcode == IBV_WC_RECV => return self.post_receive(),
                1 if done.status == 0 => {}
                0 if self.is_armed => {
                    // SAFETY: The channel is ours, and both places are writable. The event needs no
                    // acknowledgement, since the queue is never destroyed.
                    check(unsafe {
                        ibv_get_cq_event(self.events, &mut null_mut(), &mut null_mut())
                    })?;
                    self.is_armed = false;
                }
                0 => {
                    // SAFETY: The queue is ours.
                    check_errno(unsafe { (self.context.req_notify_cq)(self.queue, 1) })?;
                    self.is_armed = true;
                }
                _ => {
                    return Err(io::Error::other(format!("a completion's status, {}", done.status)))
                }
            }
        }
    }
}

pub fn ping(end: &End) -> io::Result<()> {
    let channel = Channel::new()?;
    let mut endpoint = Endpoint::new(channel.resolve(&end.address.into())?)?;
    // SAFETY: The identifier is ours, and null asks for the default parameters.
    check(unsafe { rdma_connect(endpoint.id.0, null_mut()) })?;
    channel.expect(ESTABLISHED)?;
    end.time_each(|| endpoint.send().and_then(|()| endpoint.receive()))
}

pub fn echo(end: &End) -> io::Result<()> {
    let channel = Channel::new()?;
    let _listener = channel.listen(&end.address.into())?;
    let mut endpoint = Endpoint::new(Id(channel.expect(CONNECT_REQUEST)?.id, false))?;
    // SAFETY: A request's identifier is ours, and null asks for the default parameters.
    check(unsafe { rdma_accept(endpoint.id.0, null_mut()) })?;
    channel.expect(ESTABLISHED)?;
    for _ in 0..end.warm_up_count() + end.count {
        endpoint.receive().and_then(|()| endpoint.send())?;
    }
    linger()
}
