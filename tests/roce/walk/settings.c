/* Where the host's settings, an interface or a listener decide. */
#include "walk.h"
#include <ifaddrs.h>
#include <net/if.h>

#define RANGE "/proc/sys/net/ipv4/ip_local_port_range"

static char usual_range[32];

static void set_range(const char *range)
{
    int file = open(RANGE, O_WRONLY);
    MUST(write(file, range, strlen(range)) < 0 || close(file));
}

static void restore_range(void)
{
    set_range(usual_range);
}

/* The channels are open, so the program is running when the range changes. */
SCENE(BOTH, port_range)
{
    enum { FIRST = 20000, COUNT = 16 };
    MUST(read(open(RANGE, O_RDONLY), usual_range, sizeof usual_range - 1) <= 0 || atexit(restore_range));
    set_range("20000 20015");
    Id *ids[COUNT];
    unsigned taken = 0;
    for (int place = 0; place < COUNT; place++) {
        MUST(rdma_bind_addr(ids[place] = new_id(clients, "id", RDMA_PS_TCP), at(place % 2 ? own : "0.0.0.0", 0)));
        taken |= 1u << ((ntohs(rdma_get_src_port(ids[place])) - FIRST) & 31);
    }
    SHOW(taken);
    TRY(rdma_bind_addr(new_id(clients, "id", RDMA_PS_TCP), at("0.0.0.0", 0)));
    TRY(rdma_bind_addr(new_id(clients, "id", RDMA_PS_TCP), at(own, 0)));
    TRY(rdma_resolve_addr(new_id(clients, "id", RDMA_PS_TCP), NULL, at(own, PORT), TIMEOUT));
    TRY(rdma_listen(new_id(clients, "id", RDMA_PS_TCP), 1));
    TRY(rdma_bind_addr(new_id(clients, "id", RDMA_PS_UDP), at(own, 0)));
}

/* The address of eth0, or with `of_bridge` that of the host at the other end of its link. */
static struct sockaddr *link_local(bool of_bridge, bool is_scoped, int port)
{
    struct sockaddr_in6 *address = (void *)at(of_bridge ? "fe80::ff:fe00:1" : "::", port);
    struct ifaddrs *all;
    MUST(getifaddrs(&all));
    for (struct ifaddrs *one = all; one && !of_bridge; one = one->ifa_next) {
        struct sockaddr_in6 *found = (void *)one->ifa_addr;
        if (found && found->sin6_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&found->sin6_addr) && !strcmp(one->ifa_name, "eth0"))
            address->sin6_addr = found->sin6_addr;
    }
    address->sin6_scope_id = is_scoped ? if_nametoindex("eth0") : 0;
    return (void *)address;
}

SCENE(BOTH, link_local_scopes)
{
    TRY(rdma_bind_addr(new_id(clients, "id", RDMA_PS_TCP), link_local(false, false, 0)));
    TRY(rdma_resolve_addr(new_id(clients, "id", RDMA_PS_TCP), link_local(false, false, 0), link_local(true, true, PORT), TIMEOUT));
    for (int number = 0; number < 8; number++) {
        bool to_bridge = number & 1, has_source = number & 2, is_scoped = number & 4;
        Id *id = new_id(clients, "id", RDMA_PS_TCP);
        printf("to_bridge=%d has_source=%d is_scoped=%d: ", to_bridge, has_source, is_scoped);
        MUST(rdma_resolve_addr(id, has_source ? link_local(false, true, 0) : NULL, link_local(to_bridge, is_scoped, PORT), TIMEOUT));
        struct rdma_cm_event *event = take(clients);
        struct rdma_addr *ends = &id->route.addr;
        printf("%s status=%d", rdma_event_str(event->event), event->status);
        printf(" own source=%d", !memcmp(&ends->src_sin6.sin6_addr, &((struct sockaddr_in6 *)link_local(false, true, 0))->sin6_addr, 16));
        printf(" peer's scope=%d\n", !!ends->dst_sin6.sin6_scope_id);
        MUST(rdma_ack_cm_event(event));
    }
}

SCENE(BOTH, listeners_ack_timeout)
{
    Id *client = routed(RDMA_PS_TCP, PORT), *server;
    MUST(OPTION(listening(RDMA_PS_TCP, own, PORT), ACK_TIMEOUT, uint8_t, 9));
    connect_pair(client, &server);
    SHOW(query(client->qp).timeout), SHOW(query(server->qp).timeout);
}

static void *connect_after_main(void *main_thread)
{
    Id *server;
    MUST(pthread_join((pthread_t)main_thread, NULL));
    listening(RDMA_PS_TCP, own, PORT);
    connect_pair(routed(RDMA_PS_TCP, PORT), &server);
    puts("the last thread ends");
    return NULL;
}

static void say_goodbye(void)
{
    puts("exit handlers run");
}

SCENE(BOTH, main_ends_first)
{
    MUST(atexit(say_goodbye) || pthread_create(&(pthread_t){ 0 }, NULL, connect_after_main, (void *)pthread_self()));
    pthread_exit(NULL);
}
