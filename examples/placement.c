// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Direct placement: the client puts a text straight into the server's memory.
 *
 *	cc -I include -o placement examples/placement.c
 *	placement ADDRESS PORT		the server
 *	placement ADDRESS PORT TEXT	the client
 */
#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rdma/sdp_iomap.h>

static void serve(int listener, const struct sockaddr_in *address)
{
	static char board[4096];
	uint64_t offset;
	char done;
	int fd;

	if (bind(listener, (const struct sockaddr *)address, sizeof(*address)) || listen(listener, 1))
		err(1, "listen");
	fd = accept(listener, NULL, NULL);
	if (fd < 0)
		err(1, "accept");

	/* The last byte stays zero. */
	offset = sdp_iomap(fd, board, sizeof(board) - 1, PROT_WRITE, 0, -1);
	if (offset == (uint64_t)-1)
		err(1, "sdp_iomap");
	offset = htobe64(offset);
	if (send(fd, &offset, sizeof(offset), 0) != sizeof(offset) || recv(fd, &done, 1, 0) != 1)
		errx(1, "the client has gone");
	if (sdp_iounmap(fd, board, sizeof(board) - 1))
		err(1, "sdp_iounmap");
	puts(board);
}

static void post(int fd, const struct sockaddr_in *address, const char *text)
{
	uint64_t offset;

	if (connect(fd, (const struct sockaddr *)address, sizeof(*address)))
		err(1, "connect");
	/* Once this has arrived, so has the mapping. */
	if (recv(fd, &offset, sizeof(offset), MSG_WAITALL) != sizeof(offset))
		errx(1, "the server has gone");
	if (sdp_iowrite(fd, text, strlen(text), be64toh(offset), 0) < 0)
		err(1, "sdp_iowrite");
	/* And once this has, so has the text. */
	if (send(fd, "", 1, 0) != 1)
		err(1, "send");
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	int fd;

	if (argc < 3 || argc > 4 || inet_pton(AF_INET, argv[1], &address.sin_addr) != 1)
		errx(2, "usage: placement ADDRESS PORT [TEXT]");
	address.sin_port = htons(atoi(argv[2]));
	fd = socket(AF_INET_SDP, SOCK_STREAM, 0);
	if (fd < 0)
		err(1, "socket");
	if (argc == 3)
		serve(fd, &address);
	else
		post(fd, &address, argv[3]);
	return 0;
}
