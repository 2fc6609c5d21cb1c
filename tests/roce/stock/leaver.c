/* leaver HOST PORT: connects, and returns from main with nothing closed. */
#include <rdma/rdma_cma.h>
#include <stdio.h>

int main(int count, char **arguments)
{
    struct rdma_addrinfo hints = {.ai_port_space = RDMA_PS_TCP}, *peer;
    struct ibv_qp_init_attr queue_pair = {.cap = {1, 1, 1, 1, 0}};
    struct rdma_cm_id *id;

    if (count != 3 || rdma_getaddrinfo(arguments[1], arguments[2], &hints, &peer) ||
        rdma_create_ep(&id, peer, NULL, &queue_pair) || rdma_connect(id, NULL)) {
        perror("leaver");
        return 1;
    }
    puts("connected");
    return 0;
}
