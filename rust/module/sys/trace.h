/* SPDX-License-Identifier: GPL-2.0 */
/* Tracepoints, which can only be defined in C. */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM sdp

#if !defined(SDP_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define SDP_TRACE_H

#include <linux/tracepoint.h>

DECLARE_EVENT_CLASS(sdp_message,
	TP_PROTO(u64 id, const char *name, u32 len, u16 bufs, u32 mseq, u32 ack),
	TP_ARGS(id, name, len, bufs, mseq, ack),
	TP_STRUCT__entry(
		__field(u64, id) __string(name, name) __field(u32, len)
		__field(u16, bufs) __field(u32, mseq) __field(u32, ack)
	),
	TP_fast_assign(
		__entry->id = id; __assign_str(name); __entry->len = len;
		__entry->bufs = bufs; __entry->mseq = mseq; __entry->ack = ack;
	),
	TP_printk("connection=%llu %s len=%u bufs=%u mseq=%u ack=%u", __entry->id,
		  __get_str(name), __entry->len, __entry->bufs, __entry->mseq, __entry->ack)
);

DEFINE_EVENT(sdp_message, sdp_send,
	TP_PROTO(u64 id, const char *name, u32 len, u16 bufs, u32 mseq, u32 ack),
	TP_ARGS(id, name, len, bufs, mseq, ack));

DEFINE_EVENT(sdp_message, sdp_receive,
	TP_PROTO(u64 id, const char *name, u32 len, u16 bufs, u32 mseq, u32 ack),
	TP_ARGS(id, name, len, bufs, mseq, ack));

TRACE_EVENT(sdp_state,
	TP_PROTO(u64 id, const char *from, const char *to, int error),
	TP_ARGS(id, from, to, error),
	TP_STRUCT__entry(__field(u64, id) __string(from, from) __string(to, to) __field(int, error)),
	TP_fast_assign(__entry->id = id; __assign_str(from); __assign_str(to); __entry->error = error;),
	TP_printk("connection=%llu %s -> %s error=%d", __entry->id,
		  __get_str(from), __get_str(to), __entry->error)
);

TRACE_EVENT(sdp_move,
	TP_PROTO(u64 id, u64 inode, const char *to, const char *cause),
	TP_ARGS(id, inode, to, cause),
	TP_STRUCT__entry(__field(u64, id) __field(u64, inode) __string(to, to) __string(cause, cause)),
	TP_fast_assign(__entry->id = id; __entry->inode = inode; __assign_str(to); __assign_str(cause);),
	TP_printk("connection=%llu inode=%llu to=%s cause=%s", __entry->id, __entry->inode,
		  __get_str(to), __get_str(cause))
);

TRACE_EVENT(sdp_failure,
	TP_PROTO(u64 id, const char *cause, int code),
	TP_ARGS(id, cause, code),
	TP_STRUCT__entry(__field(u64, id) __string(cause, cause) __field(int, code)),
	TP_fast_assign(__entry->id = id; __assign_str(cause); __entry->code = code;),
	TP_printk("connection=%llu %s=%d", __entry->id, __get_str(cause), __entry->code)
);

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#define TRACE_INCLUDE_FILE trace
#include <trace/define_trace.h>
