/* The CM on soft devices: processes that share "this host", and librdmacm's newest functions. */
#include "verbs.h"

typedef struct rdma_cm_id Id;

static struct sockaddr *at(const char *ip, int port)
{
    struct rdma_addrinfo *found;
    char service[8];
    sprintf(service, "%d", port);
    MUST(rdma_getaddrinfo(ip, service, &(struct rdma_addrinfo){ .ai_flags = RAI_NUMERICHOST }, &found));
    return found->ai_dst_addr;
}

static Id *new_id(void)
{
    Id *id;
    MUST(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
    return id;
}

/* A port that no other scene has, in this process or another. */
static int free_port(void)
{
    return 1024 + getpid() % 30000;
}

static Id *routed(const char *ip, int port)
{
    Id *id = new_id();
    MUST(rdma_resolve_addr(id, NULL, at(ip, port), 1000) || rdma_resolve_route(id, 1000));
    MUST(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){ .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } }));
    return id;
}

/* Returns once a child listens. That accepts one client with its own process ID, and then waits. */
static pid_t server(const char *ip, int port)
{
    int ready[2];
    MUST(pipe(ready));
    pid_t child = fork(), own = getpid();
    if (child == 0) {
        Id *listener = new_id(), *client;
        alarm(60);
        MUST(rdma_bind_addr(listener, at(ip, port)) || rdma_listen(listener, 1) || write(ready[1], "", 1) != 1);
        MUST(rdma_get_request(listener, &client));
        MUST(rdma_accept(client, &(struct rdma_conn_param){ .private_data = &own, .private_data_len = sizeof own, .qp_num = 99 }));
        for (;;)
            pause();
    }
    CHECK(!close(ready[1]) && read(ready[0], &(char){ 0 }, 1) == 1);
    return child;
}

static void reaches_and_kills(Id *client, pid_t child)
{
    MUST(rdma_connect(client, NULL));
    CHECK(*(pid_t *)client->event->param.conn.private_data == child);
    CHECK(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(client->channel, &event) && event->event == RDMA_CM_EVENT_DISCONNECTED && !rdma_ack_cm_event(event));
}

SCENE(SOFT, a_port_has_one_process_and_is_free_once_that_has_died)
{
    int port = free_port();
    const char *ends[][2] = { { "0.0.0.0", "127.0.0.1" }, { "127.0.0.1", "127.0.0.1" }, { "::", "127.0.0.1" }, { "::1", "::1" }, { "0.0.0.0", "127.0.1.1" } };
    for (size_t place = 0; place < sizeof ends / sizeof *ends; place++) {
        pid_t child = server(ends[place][0], port);
        FAILS(EADDRINUSE, rdma_bind_addr(new_id(), at("0.0.0.0", port)));
        Id *client = routed(ends[place][1], port);
        reaches_and_kills(client, child);
        CHECK(!memcmp(rdma_get_peer_addr(client), at(ends[place][1], port), sizeof(struct sockaddr_in)));
    }
    FAILS(ECONNREFUSED, rdma_connect(routed("127.0.0.1", port), NULL));
    Id *own = new_id();
    MUST(rdma_bind_addr(own, at("127.0.0.1", port)));
    CHECK(own->verbs && !memcmp(rdma_get_local_addr(own), at("127.0.0.1", port), sizeof(struct sockaddr_in)));
    MUST(rdma_destroy_id(own));
    reaches_and_kills(routed("127.0.0.1", port), server("0.0.0.0", port));
}

SCENE(SOFT, a_listener_may_come_after_its_client_has_resolved_the_address)
{
    Id *client = routed("127.0.0.1", free_port());
    reaches_and_kills(client, server("0.0.0.0", free_port()));
}

SCENE(SOFT, a_server_sees_its_clients_address_and_its_death)
{
    int port = free_port(), shown[2], accepted[2];
    Id *listener = new_id(), *served;
    MUST(pipe(shown) || pipe(accepted) || rdma_bind_addr(listener, at("0.0.0.0", port)) || rdma_listen(listener, 1));
    struct sockaddr_in ends[2];
    if (fork() == 0) {
        Id *client = routed("127.0.0.1", port);
        MUST(rdma_connect(client, NULL));
        ends[0] = client->route.addr.src_sin, ends[1] = client->route.addr.dst_sin;
        _exit(write(shown[1], ends, sizeof ends) < 0 || read(accepted[0], &(char){ 0 }, 1) != 1);
    }
    MUST(rdma_get_request(listener, &served) || rdma_accept(served, &(struct rdma_conn_param){ .qp_num = 99 }));
    CHECK(write(accepted[1], "", 1) == 1 && read(shown[0], ends, sizeof ends) == sizeof ends);
    CHECK(!memcmp(&ends[0], rdma_get_peer_addr(served), sizeof *ends) && !memcmp(&ends[1], rdma_get_local_addr(served), sizeof *ends));
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(served->channel, &event) && event->event == RDMA_CM_EVENT_DISCONNECTED);
}

/* The installed headers are older than these. */
enum { ADDRINFO_RESOLVED = 16, USER = 18 };
#define NEWEST(name, ...) int (*name)(Id *, __VA_ARGS__) = dlvsym(RTLD_DEFAULT, #name, "RDMACM_1.4")

SCENE(SOFT, a_programs_own_events_keep_their_place)
{
    NEWEST(rdma_write_cm_event, int, int, uint64_t);
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_event *event;
    Id *id;
    MUST(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    FAILS(EINVAL, rdma_write_cm_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, 0));
    MUST(rdma_resolve_addr(id, NULL, at("127.0.0.1", 1), 1000) || rdma_write_cm_event(id, USER, -5, UINT64_MAX - 1));
    CHECK(!rdma_get_cm_event(channel, &event) && event->event == RDMA_CM_EVENT_ADDR_RESOLVED && !rdma_ack_cm_event(event));
    CHECK(is_readable(channel->fd, 0) && !rdma_get_cm_event(channel, &event) && !is_readable(channel->fd, 0));
    uint64_t argument;
    memcpy(&argument, &event->param, sizeof argument);
    CHECK(event->id == id && event->status == -5 && argument == UINT64_MAX - 1 && !strcmp(rdma_event_str(event->event), "RDMA_CM_EVENT_USER"));
}

SCENE(SOFT, a_name_is_resolved_with_an_event)
{
    NEWEST(rdma_resolve_addrinfo, const char *, const char *, struct rdma_addrinfo *);
    NEWEST(rdma_query_addrinfo, struct rdma_addrinfo **);
    Id *id = new_id();
    struct rdma_addrinfo *found;
    FAILS(ENOENT, rdma_query_addrinfo(id, &found));
    CHECK(rdma_resolve_addrinfo(id, "no number", "7", &(struct rdma_addrinfo){ .ai_flags = RAI_NUMERICHOST }) == -1);
    MUST(rdma_resolve_addrinfo(id, "127.0.0.1", "7", NULL));
    CHECK((int)id->event->event == ADDRINFO_RESOLVED);
    FAILS(EBUSY, rdma_resolve_addrinfo(id, "127.0.0.1", "8", NULL));
    CHECK(!rdma_query_addrinfo(id, &found) && !memcmp(found->ai_dst_addr, at("127.0.0.1", 7), sizeof(struct sockaddr_in)));
    rdma_freeaddrinfo(found);
    FAILS(ENOENT, rdma_query_addrinfo(id, &found));
}
