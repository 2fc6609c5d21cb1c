/* Steps that many scenes take. They print nothing, unless they say so. */
#include "walk.h"

struct sockaddr *at(const char *ip, int port)
{
    struct sockaddr_in6 *v6 = calloc(1, sizeof *v6);
    struct sockaddr_in *v4 = (void *)v6;
    v4->sin_family = strchr(ip, ':') ? AF_INET6 : AF_INET;
    v4->sin_port = htons(port);
    MUST(inet_pton(v4->sin_family, ip, strchr(ip, ':') ? (void *)&v6->sin6_addr : (void *)&v4->sin_addr) != 1);
    return (void *)v6;
}

bool is_readable(Channel *channel, int milliseconds)
{
    return poll(&(struct pollfd){ .fd = channel->fd, .events = POLLIN }, 1, milliseconds) == 1;
}

/* The end of a time-wait may come at any moment, so it is passed over. */
static struct rdma_cm_event *take_within(Channel *channel, int milliseconds)
{
    struct rdma_cm_event *event;
    while (is_readable(channel, milliseconds)) {
        MUST(rdma_get_cm_event(channel, &event));
        if (event->event != RDMA_CM_EVENT_TIMEWAIT_EXIT)
            return event;
        MUST(rdma_ack_cm_event(event));
    }
    return NULL;
}

struct rdma_cm_event *take(Channel *channel)
{
    struct rdma_cm_event *event = take_within(channel, TIMEOUT);
    if (!event)
        errx(1, "no event came");
    if (event->listen_id) {
        MUST(event->id->context != event->listen_id->context || event->id->channel != channel);
        event->id->context = "server";
    }
    return event;
}

void await(Channel *channel, enum rdma_cm_event_type kind)
{
    struct rdma_cm_event *event = take(channel);
    if (event->event != kind)
        show_event(event), errx(1, "that is no %s", rdma_event_str(kind));
    MUST(rdma_ack_cm_event(event));
}

/* Prints the next event, and gives its ID. */
Id *next(Channel *channel)
{
    struct rdma_cm_event *event = take(channel);
    Id *id = event->id;
    show_event(event);
    MUST(rdma_ack_cm_event(event));
    return id;
}

/* Lets messages arrive that cause no event: a later request is refused only after them. */
void settle(void)
{
    Id *probe = route(new_id(rdma_create_event_channel(), "probe", RDMA_PS_TCP), own, CLOSED_PORT);
    MUST(rdma_connect(probe, &(ConnParam){ .qp_num = 0xfffff0 }));
    await(probe->channel, RDMA_CM_EVENT_REJECTED);
    end(probe);
    usleep(20000);
}

/* Prints the events that are left, which as a rule is none. */
void show_rest(Channel *channel)
{
    settle();
    for (struct rdma_cm_event *event; (event = take_within(channel, 0)); rdma_ack_cm_event(event))
        show_event(event);
    printf("the %s have no more events\n", channel == clients ? "clients" : "servers");
}

Id *new_id(Channel *channel, char *name, enum rdma_port_space space)
{
    Id *id;
    MUST(rdma_create_id(channel, &id, name, space));
    return id;
}

Id *listening(enum rdma_port_space space, const char *ip, int port)
{
    Id *id = new_id(servers, "listener", space);
    MUST(rdma_bind_addr(id, at(ip, port)) || rdma_listen(id, 8));
    return id;
}

Id *route(Id *id, const char *ip, int port)
{
    MUST(rdma_resolve_addr(id, NULL, at(ip, port), TIMEOUT));
    await(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    MUST(rdma_resolve_route(id, TIMEOUT));
    await(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    return id;
}

Id *routed(enum rdma_port_space space, int port)
{
    return route(new_id(clients, "client", space), own, port);
}

struct ibv_qp_init_attr *sizes(enum ibv_qp_type type)
{
    struct ibv_qp_init_attr *wanted = malloc(sizeof *wanted);
    *wanted = (struct ibv_qp_init_attr){ .cap = { 2, 2, 1, 1, 0 }, .qp_type = type, .sq_sig_all = 1 };
    return wanted;
}

Id *with_qp(Id *id)
{
    MUST(rdma_create_qp(id, NULL, sizes(id->qp_type)));
    return id;
}

Id *request(void)
{
    struct rdma_cm_event *event = take(servers);
    Id *id = event->id;
    MUST(event->event != RDMA_CM_EVENT_CONNECT_REQUEST || rdma_ack_cm_event(event));
    return id;
}

/* Gives both ends a queue pair. */
void connect_pair(Id *client, Id **server)
{
    MUST(rdma_connect(with_qp(client), NULL));
    MUST(rdma_accept(*server = with_qp(request()), NULL));
    await(clients, RDMA_CM_EVENT_ESTABLISHED);
    await(servers, RDMA_CM_EVENT_ESTABLISHED);
}

/* One of which the ID knows nothing. */
struct ibv_qp *own_qp(Id *id, enum ibv_qp_type type)
{
    struct ibv_qp_init_attr *wanted = sizes(type);
    wanted->send_cq = wanted->recv_cq = ibv_create_cq(id->verbs, 4, NULL, NULL, 0);
    struct ibv_qp *qp = ibv_create_qp(id->pd, wanted);
    MUST(!qp);
    return qp;
}

void drive(Id *id, struct ibv_qp *qp)
{
    for (int mask, state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr attributes = { .qp_state = state };
        MUST(rdma_init_qp_attr(id, &attributes, &mask) || ibv_modify_qp(qp, &attributes, mask));
    }
}

/* An empty send, or a receive for one. */
void post(Id *id, bool sends)
{
    struct ibv_send_wr send = { .opcode = IBV_WR_SEND }, *bad_send;
    struct ibv_recv_wr receive = { 0 }, *bad_receive;
    MUST(sends ? ibv_post_send(id->qp, &send, &bad_send) : ibv_post_recv(id->qp, &receive, &bad_receive));
}

void show_completion(struct ibv_cq *queue)
{
    struct ibv_wc done;
    while (ibv_poll_cq(queue, 1, &done) == 0)
        usleep(1000);
    printf("completion: %s\n", ibv_wc_status_str(done.status));
}

/* An empty message each way. */
void exchange(Id *client, Id *server)
{
    post(client, false), post(server, false), post(client, true), post(server, true);
    struct ibv_cq *queues[] = { client->send_cq, server->send_cq, client->recv_cq, server->recv_cq };
    for (int place = 0; place < 4; place++) {
        struct ibv_wc done;
        while (ibv_poll_cq(queues[place], 1, &done) == 0)
            usleep(1000);
        MUST(done.status);
    }
}

void end(Id *id)
{
    if (id->qp)
        rdma_destroy_qp(id);
    MUST(rdma_destroy_id(id));
}
