/* idler HOST PORT stay|leave: connects, and sends nothing. Then it prints the next event, or
 * returns from main at once with nothing closed. */
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <string.h>

int main(int count, char **arguments)
{
    struct rdma_addrinfo hints = {.ai_port_space = RDMA_PS_TCP}, *peer;
    struct ibv_qp_init_attr queue_pair = {.cap = {1, 1, 1, 1, 0}};
    struct rdma_cm_event *event;
    struct rdma_cm_id *id;

    if (count != 4 || rdma_getaddrinfo(arguments[1], arguments[2], &hints, &peer) ||
        rdma_create_ep(&id, peer, NULL, &queue_pair) || rdma_connect(id, NULL)) {
        perror("connect");
        return 1;
    }
    puts("connected");
    if (strcmp(arguments[3], "leave") == 0)
        return 0;
    fflush(stdout);
    if (rdma_get_cm_event(id->channel, &event)) {
        perror("rdma_get_cm_event");
        return 1;
    }
    puts(rdma_event_str(event->event));
    return 0;
}
