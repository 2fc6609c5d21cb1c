// Connections a second through librdmacm, each with a queue pair on one shared completion queue.
//
//   connect PORT                        serves until it is killed
//   connect PORT IP COUNT IN_FLIGHT     prints rates, switches and percentiles as JSON
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench.h"

enum { RESOLVE_MS = 10000 };

static struct rdma_event_channel *channel;

// Its `id` and `event` outlive the acknowledgement.
static struct rdma_cm_event next_event(void) {
    struct rdma_cm_event *event;
    MUST(!rdma_get_cm_event(channel, &event));
    struct rdma_cm_event copy = *event;
    rdma_ack_cm_event(event);
    return copy;
}

static void give_up(struct rdma_cm_event event) {
    fprintf(stderr, "unexpected %s, status %d\n", rdma_event_str(event.event), event.status);
    exit(1);
}

static struct rdma_conn_param *with_queue_pair(struct rdma_cm_id *id) {
    static struct rdma_conn_param params = {
        .responder_resources = DEPTH, .initiator_depth = DEPTH, .retry_count = 7, .rnr_retry_count = 7};
    if (!domain)
        open_device(id->verbs);
    struct ibv_qp_init_attr wanted = queue_pair_settings();
    MUST(!rdma_create_qp(id, domain, &wanted));
    return &params;
}

static void destroy(struct rdma_cm_id *id) {
    rdma_disconnect(id);
    rdma_destroy_qp(id);
    MUST(!rdma_destroy_id(id));
}

static void serve(struct sockaddr *address) {
    struct rdma_cm_id *listener;
    MUST(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
    MUST(!rdma_bind_addr(listener, address) && !rdma_listen(listener, 1024));
    puts("listening");
    fflush(stdout);
    for (;;) {
        struct rdma_cm_event event = next_event();
        if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST)
            MUST(!rdma_accept(event.id, with_queue_pair(event.id)));
        else if (event.event == RDMA_CM_EVENT_DISCONNECTED)
            destroy(event.id);
        else if (event.event != RDMA_CM_EVENT_ESTABLISHED)
            give_up(event);
    }
}

// Leaves in `took_ms` how long each took.
static void connect_all(struct sockaddr *to, int count, int in_flight, struct rdma_cm_id **ids,
                        double *took_ms) {
    for (int begun = 0, done = 0; done < count;) {
        for (; begun < count && begun - done < in_flight; begun++) {
            took_ms[begun] = -now_ms();
            MUST(!rdma_create_id(channel, &ids[begun], &took_ms[begun], RDMA_PS_TCP));
            MUST(!rdma_resolve_addr(ids[begun], NULL, to, RESOLVE_MS));
        }
        struct rdma_cm_event event = next_event();
        if (event.event == RDMA_CM_EVENT_ADDR_RESOLVED) {
            MUST(!rdma_resolve_route(event.id, RESOLVE_MS));
        } else if (event.event == RDMA_CM_EVENT_ROUTE_RESOLVED) {
            MUST(!rdma_connect(event.id, with_queue_pair(event.id)));
        } else if (event.event == RDMA_CM_EVENT_ESTABLISHED) {
            *(double *)event.id->context += now_ms();
            done++;
        } else {
            give_up(event);
        }
    }
}

static void disconnect_all(int count, int in_flight, struct rdma_cm_id **ids) {
    for (int begun = 0, done = 0; done < count; done++) {
        for (; begun < count && begun - done < in_flight; begun++)
            MUST(!rdma_disconnect(ids[begun]));
        struct rdma_cm_event event = next_event();
        if (event.event != RDMA_CM_EVENT_DISCONNECTED)
            give_up(event);
        destroy(event.id);
    }
}

int main(int argc, char **argv) {
    MUST(argc == 2 || argc == 5);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[1]))};
    MUST(channel = rdma_create_event_channel());
    if (argc == 2)
        serve((struct sockaddr *)&address);
    int count = atoi(argv[3]), in_flight = atoi(argv[4]);
    MUST(inet_pton(AF_INET, argv[2], &address.sin_addr) == 1 && count > 0 && in_flight > 0);
    struct rdma_cm_id **ids = calloc(count + 1, sizeof *ids);
    double *took_ms = calloc(count + 1, sizeof *took_ms);
    MUST(ids && took_ms);

    // The first opens the devices and finds the neighbour, and is not counted.
    connect_all((struct sockaddr *)&address, 1, 1, ids + count, took_ms + count);
    long switches = context_switches();
    double start = now_ms();
    connect_all((struct sockaddr *)&address, count, in_flight, ids, took_ms);
    double rate = count * 1e3 / (now_ms() - start);
    start = now_ms();
    disconnect_all(count, in_flight, ids);
    double disconnect_rate = count * 1e3 / (now_ms() - start);
    switches = context_switches() - switches;
    disconnect_all(1, 1, ids + count);
    qsort(took_ms, count, sizeof *took_ms, ascending);
    printf("{\"per_second\":%.2f,\"disconnects\":%.2f,\"switches\":%.2f,"
           "\"connect_ms\":{\"p50\":%.3f,\"p99\":%.3f}}\n",
           rate, disconnect_rate, (double)switches / count,
           took_ms[(count - 1) / 2], took_ms[(count * 99 + 99) / 100 - 1]);
}
