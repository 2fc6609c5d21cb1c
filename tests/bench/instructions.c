/*
 * instructions BATCH ROUNDS: the loop of tests/opt-in/src/bin/instructions.rs, in plain C.
 * What stays the same in a request is filled in once.
 */

#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

enum { DEPTH = 64, SIZE = 64, MOST = 16 };

static char buffers[DEPTH][SIZE];

static inline __attribute__((always_inline)) long run(struct ibv_qp *pair, struct ibv_cq *completions,
						      uint32_t key, int batch, long rounds)
{
	struct ibv_sge segments[MOST];
	struct ibv_send_wr requests[MOST], *refused;
	struct ibv_wc done[MOST];
	unsigned long posted = 0, finished = 0;

	for (int at = 0; at < batch; at++) {
		segments[at].lkey = key;
		requests[at] = (struct ibv_send_wr){
			.next = at + 1 < batch ? &requests[at + 1] : NULL,
			.sg_list = &segments[at],
			.num_sge = 1,
			.opcode = IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED,
		};
	}
	for (long round = 0; round < rounds; round++) {
		for (int at = 0; at < batch; at++) {
			char *buffer = buffers[posted % DEPTH];

			if (posted - finished == DEPTH)
				exit(1);
			buffer[0] = round;
			segments[at].addr = (uintptr_t)buffer;
			segments[at].length = SIZE;
			requests[at].wr_id = posted++;
		}
		if (ibv_post_send(pair, requests, &refused))
			exit(1);
		int count = ibv_poll_cq(completions, MOST, done);
		if (count < 0)
			exit(1);
		for (int at = 0; at < count; at++)
			if (done[at].status != IBV_WC_SUCCESS)
				exit(1);
		finished += count;
	}
	return finished;
}

int main(int count, char **words)
{
	int batch = count == 3 ? atoi(words[1]) : 0;

	if (batch != 1 && batch != MOST) {
		fprintf(stderr, "usage: instructions 1|16 ROUNDS\n");
		return 2;
	}
	struct ibv_device **devices = ibv_get_device_list(NULL);
	if (!devices || !devices[0] || strcmp(ibv_get_device_name(devices[0]), "idle0")) {
		fprintf(stderr, "this is not the libibverbs of instructions-provider.c\n");
		return 1;
	}
	struct ibv_context *context = ibv_open_device(devices[0]);
	struct ibv_pd *domain = ibv_alloc_pd(context);
	uint32_t key = (ibv_reg_mr)(domain, buffers, sizeof(buffers), 0)->lkey;
	struct ibv_cq *completions = ibv_create_cq(context, DEPTH, NULL, NULL, 0);
	struct ibv_qp *pair = ibv_create_qp(domain, &(struct ibv_qp_init_attr){ .qp_type = IBV_QPT_RC });
	long rounds = atol(words[2]);

	printf("%ld\n", batch == 1 ? run(pair, completions, key, 1, rounds) :
				     run(pair, completions, key, MOST, rounds));
	return 0;
}
