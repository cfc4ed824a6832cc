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

#define AF_INET_SDP 27
#define PF_INET_SDP AF_INET_SDP
#define AF_INET6_SDP 28
#define PF_INET6_SDP AF_INET6_SDP

/* Options at level IPPROTO_TCP. Each is an int. */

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

#endif /* RDMA_SDP_SOCKET_H */
