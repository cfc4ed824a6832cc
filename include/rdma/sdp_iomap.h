/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * Direct placement on an SDP socket: rsockets' riomap(), riounmap() and riowrite().
 * See sdp's Documentation/zero-copy.md. Each returns -1 and sets errno if it fails.
 */
#ifndef RDMA_SDP_IOMAP_H
#define RDMA_SDP_IOMAP_H

#include <errno.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/types.h>

#include <rdma/sdp_socket.h>

static inline int sdp_ioctl_(int socket, unsigned long command, struct sdp_iorange *range)
{
	int result = ioctl(socket, command, range);

	/* A socket that is not SDP's does not know the command. */
	if (result < 0 && errno == ENOTTY)
		errno = EOPNOTSUPP;
	return result;
}

/*
 * With PROT_WRITE, lets the peer write to the buffer at the offset, or at a free one for -1, and
 * returns that. With PROT_NONE, only readies it as a source for sdp_iowrite(). flags is not used.
 */
static inline off_t sdp_iomap(int socket, void *buf, size_t len, int prot, int flags, off_t offset)
{
	struct sdp_iorange range = { offset, (uintptr_t)buf, len, (__u32)prot, 0 };

	(void)flags;
	return sdp_ioctl_(socket, SDP_IOC_MAP, &range) < 0 ? -1 : range.offset;
}

/* Ends the mapping of just this buffer. When it returns, the peer cannot reach it. */
static inline int sdp_iounmap(int socket, void *buf, size_t len)
{
	struct sdp_iorange range = { 0, (uintptr_t)buf, len, 0, 0 };

	return sdp_ioctl_(socket, SDP_IOC_UNMAP, &range);
}

/*
 * Writes to the peer's mapping, and returns the count as send() does. The bytes are in place once
 * the peer has received anything that was sent afterwards.
 */
static inline ssize_t sdp_iowrite(int socket, const void *buf, size_t count, off_t offset, int flags)
{
	struct sdp_iorange range = { offset, (uintptr_t)buf, count, 0, (__u32)flags };

	return sdp_ioctl_(socket, SDP_IOC_WRITE, &range);
}

#endif /* RDMA_SDP_IOMAP_H */
