/* Steps that many scenes take. */
#include "verbs.h"

struct ibv_context *context;
struct ibv_pd *pd;
struct ibv_mr *mr;
unsigned char *memory;

void open_device(void)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    CHECK(list && list[0] && (context = ibv_open_device(list[0])) && (pd = ibv_alloc_pd(context)));
    ibv_free_device_list(list);
    memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int place = 0; place < SIZE / 2; place++)
        memory[place] = place % 251 + 1;
    CHECK(mr = ibv_reg_mr(pd, memory, SIZE, ALL_RIGHTS | IBV_ACCESS_MW_BIND));
}

/* By the first GID that is an IPv4 address. */
struct ibv_ah_attr own_address(void)
{
    struct ibv_ah_attr address = { .is_global = 1, .port_num = 1, .grh.hop_limit = 9 };
    for (;; address.grh.sgid_index++) {
        MUST(ibv_query_gid(context, 1, address.grh.sgid_index, &address.grh.dgid));
        if (IN6_IS_ADDR_V4MAPPED((struct in6_addr *)&address.grh.dgid))
            return address;
    }
}

struct ibv_cq *new_cq(struct ibv_comp_channel *channel)
{
    struct ibv_cq *cq = ibv_create_cq(context, 4 * DEPTH, "context", channel, 0);
    CHECK(cq);
    return cq;
}

struct ibv_qp_init_attr usual(void)
{
    return (struct ibv_qp_init_attr){ .send_cq = new_cq(NULL), .recv_cq = new_cq(NULL), .qp_type = IBV_QPT_RC, .cap = { DEPTH, DEPTH, 2, 2, 64 } };
}

/* The PSN has more than 24 bits, as those of many programs do. */
enum { PSN = 0x7123456 };

void to_rtr(struct ibv_qp *qp, struct ibv_qp *peer)
{
    CHECK(qp && peer);
    struct ibv_qp_attr wanted = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL_RIGHTS };
    MUST(ibv_modify_qp(qp, &wanted, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    wanted = (struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num, .rq_psn = PSN,
                                   .max_dest_rd_atomic = 4, .min_rnr_timer = 1, .ah_attr = own_address() };
    MUST(ibv_modify_qp(qp, &wanted, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
}

void to_rts(struct ibv_qp *qp)
{
    struct ibv_qp_attr wanted = { .qp_state = IBV_QPS_RTS, .timeout = 17, .retry_cnt = 6, .rnr_retry = 7, .sq_psn = PSN, .max_rd_atomic = 4 };
    MUST(ibv_modify_qp(qp, &wanted, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

Pair join(struct ibv_qp *a, struct ibv_qp *b)
{
    to_rtr(a, b), to_rtr(b, a), to_rts(a), to_rts(b);
    return (Pair){ a, b };
}

Pair new_pair(void)
{
    struct ibv_qp_init_attr a = usual(), b = usual();
    return join(ibv_create_qp(pd, &a), ibv_create_qp(pd, &b));
}

struct ibv_sge *part(size_t offset, uint32_t length)
{
    struct ibv_sge *buffer = malloc(sizeof *buffer);
    *buffer = (struct ibv_sge){ (uintptr_t)memory + offset, length, mr->lkey };
    return buffer;
}

void post(struct ibv_qp *qp, struct ibv_send_wr request)
{
    struct ibv_send_wr *refused;
    request.num_sge = !!request.sg_list;
    MUST(ibv_post_send(qp, &request, &refused));
}

void post_receive(struct ibv_qp *qp, uint64_t id)
{
    struct ibv_recv_wr request = { .wr_id = id, .sg_list = part(SIZE / 2, 256), .num_sge = 1 }, *refused;
    MUST(qp->srq ? ibv_post_srq_recv(qp->srq, &request, &refused) : ibv_post_recv(qp, &request, &refused));
}

void send_message(struct ibv_qp *qp, int flags)
{
    post(qp, (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .sg_list = part(0, 10), .send_flags = flags });
}

struct ibv_wc completion(struct ibv_cq *cq)
{
    struct ibv_wc done;
    int count;
    while ((count = ibv_poll_cq(cq, 1, &done)) == 0)
        usleep(100);
    CHECK(count == 1);
    return done;
}

int write_to(struct ibv_qp *qp, uint64_t address, uint32_t key, uint32_t length)
{
    post(qp, (struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE, .sg_list = part(0, length), .send_flags = IBV_SEND_SIGNALED, .wr.rdma = { address, key } });
    return completion(qp->send_cq).status;
}

bool is_empty(struct ibv_cq *cq)
{
    return ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 }) == 0;
}

bool is_readable(int descriptor, int milliseconds)
{
    return poll(&(struct pollfd){ .fd = descriptor, .events = POLLIN }, 1, milliseconds) == 1;
}

void expect_event(enum ibv_event_type type, void *object)
{
    struct ibv_async_event event;
    MUST(ibv_get_async_event(context, &event));
    CHECK(event.event_type == type && event.element.qp == object);
    ibv_ack_async_event(&event);
}

void succeeds(pid_t child)
{
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}
