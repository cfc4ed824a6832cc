/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * The Sockets Direct Protocol's user interface. See sdp's Documentation/sockets.md.
 *
 *	int fd = socket(AF_INET_SDP, SOCK_STREAM, 0);
 *
 * Addresses are ordinary sockaddr_in and sockaddr_in6.
 */
#ifndef RDMA_SDP_SOCKET_H
#define RDMA_SDP_SOCKET_H

#include <linux/types.h>

#define AF_INET_SDP 27
#define PF_INET_SDP AF_INET_SDP
#define AF_INET6_SDP 28
#define PF_INET6_SDP AF_INET6_SDP

/*
 * socket(AF_INET_SDP, SOCK_DGRAM, 0) is a UDP socket that uses RDMA where it
 * can. Its longest datagram is this many bytes shorter than UDP's. See
 * Documentation/datagrams.md.
 */
#define SDP_DGRAM_HEADER 8

/* Options of stream sockets, at level IPPROTO_TCP. Each is an int. */

/*
 * A blocking send of more than this many bytes is not copied: 0 for never, or
 * SDP_ZCOPY_THRESH_MIN to SDP_ZCOPY_THRESH_MAX. Reads as -1 until it is set,
 * and the module parameter sdp_zcopy_thresh applies until then.
 */
#define SDP_ZCOPY_THRESH 80
#define SDP_ZCOPY_THRESH_MIN 4096
#define SDP_ZCOPY_THRESH_MAX 1048576

/* Read only: the result of the last bind(), as 0 or a negative errno. */
#define SDP_LAST_BIND_ERR 81

/*
 * A TCP socket that is unconnected or listening asks for the upgrade with
 *
 *	setsockopt(fd, IPPROTO_TCP, TCP_ULP, "sdp", 3);
 *
 * and may then choose its mode, before connect() or listen().
 */
#define SDP_MODE 82
#define SDP_MODE_AUTO 0		/* use RDMA while busy, except on loopback */
#define SDP_MODE_STRICT 1	/* no payload on TCP: upgrade at once, or fail */
#define SDP_MODE_NATIVE 2	/* connect or listen natively */
#define SDP_MODE_BOTH 3		/* as AUTO, and native where TCP is not on offer */
#define SDP_MODE_TCP 4		/* never upgrade */

/* Read only: a struct sdp_status, cut to the length given. It grows at its end. */
#define SDP_STATUS 83

struct sdp_status {
	__u32 transport;	/* SDP_TRANSPORT_* */
	__u32 reason;		/* SDP_REASON_*: why it is on TCP, or why a strict connect failed */
	__u64 tcp_sent;		/* bytes, by the path that they took */
	__u64 tcp_received;
	__u64 bcopy_sent;
	__u64 bcopy_received;
	__u64 zcopy_sent;
	__u64 zcopy_received;
	__u64 staged_received;
	__u64 staged_sent;
	__u64 placed_sent;	/* by sdp_iowrite() */
};

#define SDP_TRANSPORT_TCP 0
#define SDP_TRANSPORT_UPGRADED 1
#define SDP_TRANSPORT_NATIVE 2

#define SDP_REASON_NONE 0
#define SDP_REASON_YOUNG 1		/* not yet busy */
#define SDP_REASON_PENDING 2		/* the upgrade is under way */
#define SDP_REASON_UNASKED 3		/* accepted, and the client has not asked */
#define SDP_REASON_LOOPBACK 4
#define SDP_REASON_DISABLED 5		/* by the parameter `upgrade` or SDP_MODE_TCP */
#define SDP_REASON_NO_DEVICE 6		/* no RDMA device behind the route */
#define SDP_REASON_UNRESOLVED 7		/* RDMA address or route resolution failed */
#define SDP_REASON_PEER_SILENT 8
#define SDP_REASON_PEER_WITHOUT_SDP 9
#define SDP_REASON_PEER_REFUSED 10	/* the peer's module did not match the connection */
#define SDP_REASON_PEER_REMEMBERED 11	/* the peer failed lately, and was not tried */
#define SDP_REASON_NO_RESOURCES 12
#define SDP_REASON_SECURED 13		/* under IPsec, TCP authentication or a filter */
#define SDP_REASON_CLOSING 14		/* half closed first */
#define SDP_REASON_PROBE_FAILED 15	/* full-size packets do not pass */
#define SDP_REASON_DIVERTED 16		/* its packets take a tunnel, NAT or another route than RDMA's */
#define SDP_REASON_DIRECT_READER 17	/* something reads TCP's queue without recv() */
#define SDP_REASON_PORT_TAKEN 18	/* another socket has iWARP's port for upgrades */
#define SDP_REASON_LINK_FAILED 19	/* it has left RDMA, whose device reported a failure */
#define SDP_REASON_LINK_STALLED 20	/* it has left RDMA, which went silent or crawled */
#define SDP_REASON_PEER_LEFT 21		/* it has followed its peer back to TCP */
#define SDP_REASON_TCP_SILENT 22	/* it has left RDMA, since TCP's own packets no longer pass */
#define SDP_REASON_IDLE 23		/* it has given its queue pair back */
#define SDP_REASON_SOCKET_OPTION 24	/* the program uses something that only TCP can do */
#define SDP_REASON_REQUESTED 25		/* by SDP_MOVE */
#define SDP_REASON_DRAINED 26		/* a device at either end is out of service */
#define SDP_REASON_DEVICE_FAILED 27	/* the device has refused to make a connection */

/*
 * Write only: an SDP_TRANSPORT_*. A stream in auto mode begins to move there,
 * whatever its traffic. Only the side that connected can ask for
 * SDP_TRANSPORT_UPGRADED. SDP_STATUS shows the outcome.
 */
#define SDP_MOVE 84

/* The ioctls behind <rdma/sdp_iomap.h>. Each takes a struct sdp_iorange. */
#define SDP_IOC_MAP 0x89E0
#define SDP_IOC_UNMAP 0x89E1
#define SDP_IOC_WRITE 0x89E2	/* returns the count */

struct sdp_iorange {
	__s64 offset;		/* SDP_IOC_MAP chooses one for -1, and writes it back */
	__u64 address;
	__u64 length;
	__u32 protection;	/* for SDP_IOC_MAP: 0 or SDP_IOMAP_WRITE */
	__u32 flags;		/* for SDP_IOC_WRITE: MSG_DONTWAIT, MSG_NOSIGNAL, MSG_MORE */
};

#define SDP_IOMAP_WRITE 2	/* PROT_WRITE */
/* The most mappings of one socket. One counts once for each MiB, or part of one. */
#define SDP_IOMAP_MAX 1024

#endif /* RDMA_SDP_SOCKET_H */
