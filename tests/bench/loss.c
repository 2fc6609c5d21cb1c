// Connects through librdmacm while the network loses MADs. A client prints a list of milliseconds.
//
//   loss serve PORT IP           until it is killed
//   loss first PORT IP COUNT     half a second apart: each, until both ends are established
//   loss paced PORT IP COUNT     one every few milliseconds, with no queue pairs: the 99th percentile
//   loss crowd PORT IP COUNT     all at once, until the last is established
//
// Each first connects to itself, unless COLD is set.
#include <arpa/inet.h>
#include <math.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench.h"

enum { RESOLVE_MS = 10000, PACE_MS = 5, APART_MS = 500, MOST = 4096 };

// A request's private data: what the client wants of the server. A word is its number plus 1.
struct wish { char queue_pair, word; };

static struct rdma_event_channel *channel;
static struct rdma_cm_id *ids[MOST];
static double began[MOST], took[MOST];

static struct rdma_cm_event next_event(struct wish *wish) {
    struct rdma_cm_event *event;
    MUST(!rdma_get_cm_event(channel, &event));
    struct rdma_cm_event copy = *event;
    if (wish && copy.event == RDMA_CM_EVENT_CONNECT_REQUEST)
        memcpy(wish, copy.param.conn.private_data, sizeof *wish);
    rdma_ack_cm_event(event);
    return copy;
}

static struct rdma_cm_id *expect(enum rdma_cm_event_type wanted) {
    struct rdma_cm_event event = next_event(NULL);
    if (event.event != wanted) {
        fprintf(stderr, "unexpected %s, status %d\n", rdma_event_str(event.event), event.status);
        exit(1);
    }
    return event.id;
}

static void add_queue_pair(struct rdma_cm_id *id) {
    struct ibv_qp_init_attr wanted = queue_pair_settings();
    MUST(!rdma_create_qp(id, domain, &wanted));
}

// The QPN counts only for an ID without a queue pair.
static struct rdma_conn_param terms(void) {
    static uint32_t qpn = 0x100000;
    return (struct rdma_conn_param){.retry_count = 7, .rnr_retry_count = 7, .qp_num = qpn++};
}

// A connection within this host. The emulator translates code when it first runs, which takes
// longer than a resend. This tells neither library anything about the other host.
static void rehearse(struct sockaddr_in here) {
    struct rdma_cm_id *listener, *id;
    here.sin_port = htons(ntohs(here.sin_port) + 20000);
    MUST(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
    MUST(!rdma_bind_addr(listener, (struct sockaddr *)&here) && !rdma_listen(listener, 1));
    open_device(listener->verbs);
    if (getenv("COLD"))
        return;
    MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    MUST(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&here, RESOLVE_MS));
    MUST(!rdma_resolve_route(expect(RDMA_CM_EVENT_ADDR_RESOLVED), RESOLVE_MS));
    add_queue_pair(expect(RDMA_CM_EVENT_ROUTE_RESOLVED));
    MUST(!rdma_connect(id, NULL));
    add_queue_pair(id = expect(RDMA_CM_EVENT_CONNECT_REQUEST));
    MUST(!rdma_accept(id, NULL));
    expect(RDMA_CM_EVENT_ESTABLISHED);
    expect(RDMA_CM_EVENT_ESTABLISHED);
}

static struct sockaddr_in source_for(struct sockaddr_in to) {
    struct sockaddr_in here;
    int udp = socket(AF_INET, SOCK_DGRAM, 0);
    MUST(!connect(udp, (struct sockaddr *)&to, sizeof to));
    MUST(!getsockname(udp, (struct sockaddr *)&here, &(socklen_t){sizeof here}));
    here.sin_port = to.sin_port;
    return here;
}

// The guests share no clock, so the server sends word by UDP when its end is established.
static void serve(struct sockaddr_in address) {
    struct rdma_cm_id *listener;
    int udp = socket(AF_INET, SOCK_DGRAM, 0);
    MUST(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
    MUST(!rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, 1024));
    puts("listening");
    fflush(stdout);
    for (struct wish wish = {0};;) {
        struct rdma_cm_event event = next_event(&wish);
        if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
            event.id->context = (void *)(long)wish.word;
            if (wish.queue_pair)
                add_queue_pair(event.id);
            struct rdma_conn_param accepted = terms();
            // It fails for a client that has left meanwhile. One that is still there will say so.
            rdma_accept(event.id, &accepted);
        } else if (event.event == RDMA_CM_EVENT_ESTABLISHED && event.id->context) {
            char word = (long)event.id->context;
            address.sin_addr = event.id->route.addr.dst_sin.sin_addr;
            MUST(sendto(udp, &word, 1, 0, (struct sockaddr *)&address, sizeof address) == 1);
        }
    }
}

static void prepare(struct sockaddr_in to, int count, struct wish wish) {
    for (long at = 0; at < count; at++) {
        MUST(!rdma_create_id(channel, &ids[at], (void *)at, RDMA_PS_TCP));
        MUST(!rdma_resolve_addr(ids[at], NULL, (struct sockaddr *)&to, RESOLVE_MS));
        MUST(!rdma_resolve_route(expect(RDMA_CM_EVENT_ADDR_RESOLVED), RESOLVE_MS));
        expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
        if (wish.queue_pair)
            add_queue_pair(ids[at]);
    }
}

static void ask(int at, struct wish wish) {
    struct rdma_conn_param asked = terms();
    asked.private_data = &wish;
    asked.private_data_len = sizeof wish;
    MUST(!rdma_connect(ids[at], &asked));
}

static void first(struct sockaddr_in to, int count) {
    struct sockaddr_in here = {.sin_family = AF_INET, .sin_port = to.sin_port};
    int udp = socket(AF_INET, SOCK_DGRAM, 0);
    MUST(!bind(udp, (struct sockaddr *)&here, sizeof here));
    prepare(to, count, (struct wish){.queue_pair = 1});
    for (int next = 0, ends = 0; ends < 2 * count;) {
        if (next < count && (!next || began[next - 1] + APART_MS <= now_ms())) {
            began[next] = now_ms();
            ask(next, (struct wish){.queue_pair = 1, .word = next + 1});
            next++;
        }
        struct pollfd news[] = {{.fd = channel->fd, .events = POLLIN}, {.fd = udp, .events = POLLIN}};
        if (poll(news, 2, APART_MS) < 1)
            continue;
        char word = 0;
        if (news[0].revents)
            word = 1 + (long)expect(RDMA_CM_EVENT_ESTABLISHED)->context;
        else
            MUST(recv(udp, &word, 1, 0) == 1 && word >= 1 && word <= count);
        took[word - 1] = now_ms() - began[word - 1];
        ends++;
    }
}

static double crowd(struct sockaddr_in to, int count) {
    struct wish wish = {.queue_pair = 1};
    prepare(to, count, wish);
    double start = now_ms();
    for (int at = 0; at < count; at++)
        ask(at, wish);
    for (int at = 0; at < count; at++)
        expect(RDMA_CM_EVENT_ESTABLISHED);
    double all = now_ms() - start;
    // The last RTUs are still to be sent, and counted.
    sleep(1);
    return all;
}

static int faster_than(double limit, int count) {
    int found = 0;
    for (int at = 0; at < count; at++)
        found += took[at] <= limit;
    return found;
}

// Each connect is timed from when it was due. It ends once those left must be the slowest 1%.
static double paced(struct sockaddr_in to, int count) {
    struct wish wish = {0};
    int wanted = (count * 99 + 99) / 100;
    prepare(to, count, wish);
    double start = now_ms();
    for (int at = 0; at < count; at++)
        began[at] = start + at * PACE_MS, took[at] = INFINITY;
    for (int next = 0; next < count || faster_than(now_ms() - began[count - 1], count) < wanted;) {
        if (next < count && began[next] <= now_ms())
            ask(next++, wish);
        struct pollfd events = {.fd = channel->fd, .events = POLLIN};
        int wait = next < count ? began[next] - now_ms() + 1 : 100;
        if (poll(&events, 1, wait < 0 ? 0 : wait) == 1) {
            struct rdma_cm_id *id = expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
            MUST(!rdma_establish(id));
            took[(long)id->context] = now_ms() - began[(long)id->context];
        }
    }
    qsort(took, count, sizeof *took, ascending);
    return took[wanted - 1];
}

int main(int argc, char **argv) {
    MUST(argc == 4 || argc == 5);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[2]))};
    int count = argc == 5 ? atoi(argv[4]) : 1;
    MUST(inet_pton(AF_INET, argv[3], &address.sin_addr) == 1 && count > 0 && count <= MOST);
    MUST(channel = rdma_create_event_channel());
    rehearse(source_for(address));
    if (!strcmp(argv[1], "serve"))
        serve(address);
    if (!strcmp(argv[1], "first")) {
        first(address, count);
        for (int at = 0; at < count; at++)
            printf("%c%.3f", at ? ',' : '[', took[at]);
        puts("]");
    } else {
        printf("[%.3f]\n", (strcmp(argv[1], "paced") ? crowd : paced)(address, count));
    }
    fflush(stdout);
    _exit(0);
}
