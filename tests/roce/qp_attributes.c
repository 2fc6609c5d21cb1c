/* Makes one connection through the kernel's CM, prints its queue pair's attributes, and holds it.
 *
 *   qp_attributes connect|accept IP PORT RESPONDER_RESOURCES INITIATOR_DEPTH RETRIES RNR_RETRIES
 */
#include <err.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(call) ((call) ? err(1, "%s", #call) : (void)0)
#define SHOW(field) printf("%s=%u ", #field, (unsigned)qp.field)

static void show(struct ibv_qp *queue_pair)
{
    struct ibv_qp_attr qp;
    struct ibv_qp_init_attr sizes;
    int all = (IBV_QP_DEST_QPN << 1) - 1;
    MUST(ibv_query_qp(queue_pair, &qp, all, &sizes));
    SHOW(qp_state);
    SHOW(port_num);
    SHOW(pkey_index);
    SHOW(qp_access_flags);
    SHOW(path_mtu);
    SHOW(max_dest_rd_atomic);
    SHOW(max_rd_atomic);
    SHOW(min_rnr_timer);
    SHOW(timeout);
    SHOW(retry_cnt);
    SHOW(rnr_retry);
    SHOW(ah_attr.sl);
    SHOW(ah_attr.grh.hop_limit);
    SHOW(ah_attr.grh.traffic_class);
    SHOW(rq_psn);
    SHOW(sq_psn);
    putchar('\n');
}

int main(int count, char **arguments)
{
    if (count != 8)
        errx(2, "give a role, an address, a port and four parameters");
    setlinebuf(stdout);
    int accepts = strcmp(arguments[1], "accept") == 0;
    struct rdma_conn_param parameters = {
        .responder_resources = atoi(arguments[4]),
        .initiator_depth = atoi(arguments[5]),
        .retry_count = atoi(arguments[6]),
        .rnr_retry_count = atoi(arguments[7]),
    };
    struct rdma_addrinfo *address, hints = {
        .ai_flags = accepts ? RAI_PASSIVE : 0,
        .ai_port_space = RDMA_PS_TCP,
    };
    struct ibv_qp_init_attr sizes = { .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
    struct rdma_cm_id *id;
    MUST(rdma_getaddrinfo(arguments[2], arguments[3], &hints, &address));
    MUST(rdma_create_ep(&id, address, NULL, &sizes));

    if (accepts) {
        MUST(rdma_listen(id, 1));
        puts("ready");
        MUST(rdma_get_request(id, &id));
        MUST(rdma_accept(id, &parameters));
    } else {
        puts("ready");
        MUST(rdma_connect(id, &parameters));
    }
    show(id->qp);
    pause();
}
