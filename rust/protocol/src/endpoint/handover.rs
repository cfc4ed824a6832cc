// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Moving the stream from one link's endpoint to another's.
//!
//! Bytes that were posted are not kept. So the owner may go on with a stream only if the peer's
//! [`Stream::rcv_nxt`] equals our [`Stream::snd_nxt`], and the other way round. Each link carries
//! its own DisConn, so a direction that has ended says so again.

use super::super::call::Turn;
use super::super::error::Failure;
use super::super::invariant::invariant;
use super::super::link::Link;
use super::super::stream::Stream;
use super::super::wire::HEADER_LEN;
use super::Endpoint;

impl<L: Link> Endpoint<L> {
    /// Whether the stream has all that the program has written or may read, and nothing else needs
    /// this link: no call, zero-copy transfer or mapping. A failure discards the unsent bytes, so
    /// after one this is false.
    pub fn can_release_stream(&self) -> bool {
        self.close.failure.is_none()
            && (self.send_turn, self.recv_turn) == (Turn::Free, Turn::Free)
            && self.zcopy_send.is_empty()
            && !(self.pipeline.is_writing() || self.sink.is_open() || self.sink.is_reading())
            && self.sink_avail.is_at_rest()
            && self.mappings.is_empty()
            && self.extents.is_empty()
    }

    /// Takes the endpoint apart. The link is the owner's to destroy, and the stream comes with it
    /// if [`Self::can_release_stream`].
    pub fn into_stream(self) -> (Option<Stream<L>>, L) {
        let is_whole = self.can_release_stream();
        let Self { mut stream, link, .. } = self;
        // Only a segment that is cut for the present peer may be filled further.
        stream.tx.seal(false);
        stream.tx.forget_in_flight();
        stream.rx.hide(0);
        (is_whole.then_some(stream), link)
    }

    /// Goes on with the stream of an earlier link, which it takes out of `stream`. This must come
    /// before [`Self::establish`], and after any [`Self::expect_switch`].
    ///
    /// The stream stays where it is if its buffers are not of this endpoint's sizes, or until it
    /// has room for the messages that the first credits allow.
    pub fn adopt(&mut self, stream: &mut Option<Stream<L>>) {
        let sizes = [self.config.small_buffer, self.config.large_buffer];
        let Some(stream) = stream.take_if(|stream| {
            !self.established
                && stream.rx.free_slots() >= self.posted.count().into()
                && stream.buffer_sizes().all(|size| sizes.contains(&size))
        }) else {
            return;
        };
        stream.buffer_sizes().for_each(|size| self.pool.adopt(size));
        if !stream.tx.is_empty() {
            self.switch.mark_used();
        }
        self.news.readable = !stream.rx.is_empty();
        (self.stream, self.close.since) = (stream, self.now);
        self.review_memory();
    }

    /// Sends the front of a segment that is too long for the peer's buffers on this link.
    #[cold]
    pub(super) fn send_part(&mut self) -> Result<bool, Failure> {
        if !self.credits.allows_payload() {
            return Ok(false);
        }
        let Some(mut buffer) = self.take_send_buffer() else {
            self.clocks.short_of_memory.get_or_insert(self.now);
            return Ok(false);
        };
        let limit = self.peer_buffers.size().min(buffer.len());
        let place = buffer.get_mut(HEADER_LEN..limit).unwrap_or_default();
        let payload = place.len();
        let split = self.stream.tx.split_off(place);
        invariant!(split.is_some())?;
        self.peer_buffers.grow(&self.config, &self.peer);
        self.post_data(buffer, payload, false).map(|()| true)
    }
}
