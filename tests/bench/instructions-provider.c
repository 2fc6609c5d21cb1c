/* A libibverbs whose one device does nothing: each signalled send completes as it is posted. */

#include <infiniband/verbs.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#undef ibv_query_port
#undef ibv_reg_mr

#define DEPTH 256

static uint64_t finished[DEPTH];
static uint8_t oldest, newest;

static int post_send(struct ibv_qp *, struct ibv_send_wr *request, struct ibv_send_wr **)
{
	uint8_t at = newest;

	for (; request; request = request->next)
		if (request->send_flags & IBV_SEND_SIGNALED)
			finished[at++] = request->wr_id;
	newest = at;
	return 0;
}

static int poll_cq(struct ibv_cq *, int room, struct ibv_wc *into)
{
	uint8_t at = oldest;
	int count = 0;

	for (; count < room && at != newest; count++) {
		into[count].wr_id = finished[at++];
		into[count].status = IBV_WC_SUCCESS;
	}
	oldest = at;
	return count;
}

static int post_recv(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **) { return 0; }
static int arm(struct ibv_cq *, int) { return 0; }

static struct ibv_device device = { .name = "idle0" }, *devices[] = { &device, NULL };
static struct ibv_context context = {
	.device = &device,
	.ops = { .post_send = post_send, .post_recv = post_recv, .poll_cq = poll_cq, .req_notify_cq = arm },
};
static struct ibv_pd domain = { .context = &context };
static struct ibv_mr region = { .context = &context, .lkey = 1 };
static struct ibv_comp_channel channel = { .context = &context };
static struct ibv_cq completions = { .context = &context };
static struct ibv_qp pair = { .context = &context, .qp_num = 2, .qp_type = IBV_QPT_RC };

struct ibv_device **ibv_get_device_list(int *count)
{
	if (count)
		*count = 1;
	return devices;
}

int ibv_query_device(struct ibv_context *, struct ibv_device_attr *limits)
{
	*limits = (struct ibv_device_attr){ .max_qp_wr = DEPTH - 1, .max_cqe = DEPTH - 1, .max_sge = 1 };
	return 0;
}

int ibv_query_port(struct ibv_context *, uint8_t, struct _compat_ibv_port_attr *port)
{
	((struct ibv_port_attr *)port)->state = IBV_PORT_ACTIVE;
	return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *)
{
	channel.fd = eventfd(0, EFD_CLOEXEC);
	return &channel;
}

#define GIVES(value, declaration) declaration { return value; }

GIVES(device.name, const char *ibv_get_device_name(struct ibv_device *))
GIVES(&context, struct ibv_context *ibv_open_device(struct ibv_device *))
GIVES(&domain, struct ibv_pd *ibv_alloc_pd(struct ibv_context *))
GIVES(&region, struct ibv_mr *ibv_reg_mr(struct ibv_pd *, void *, size_t, int))
GIVES(&completions, struct ibv_cq *ibv_create_cq(struct ibv_context *, int, void *, struct ibv_comp_channel *, int))
GIVES(&pair, struct ibv_qp *ibv_create_qp(struct ibv_pd *, struct ibv_qp_init_attr *))
GIVES(0, int ibv_modify_qp(struct ibv_qp *, struct ibv_qp_attr *, int))
GIVES(0, ssize_t _ibv_query_gid_table(struct ibv_context *, struct ibv_gid_entry *, size_t, uint32_t, size_t))
GIVES(0, int ibv_close_device(struct ibv_context *))
GIVES(0, int ibv_dealloc_pd(struct ibv_pd *))
GIVES(0, int ibv_dereg_mr(struct ibv_mr *))
GIVES(0, int ibv_destroy_comp_channel(struct ibv_comp_channel *))
GIVES(0, int ibv_destroy_cq(struct ibv_cq *))
GIVES(0, int ibv_destroy_qp(struct ibv_qp *))
GIVES(, void ibv_free_device_list(struct ibv_device **))

/* These need only exist. */
#define UNUSED(name) void unused_##name(void) __asm__(#name); void unused_##name(void) { abort(); }

UNUSED(ibv_ack_async_event)
UNUSED(ibv_ack_cq_events)
UNUSED(ibv_attach_mcast)
UNUSED(ibv_create_ah)
UNUSED(ibv_create_srq)
UNUSED(ibv_destroy_ah)
UNUSED(ibv_destroy_srq)
UNUSED(ibv_detach_mcast)
UNUSED(ibv_get_async_event)
UNUSED(ibv_get_cq_event)
UNUSED(ibv_query_qp)
