/* Calls out of order and bad arguments, where Linux's library survives them. */
#include "walk.h"

#define NUMBER &(ConnParam){ .qp_num = 0xabcdef }

/* It leaves out the calls that the state allows, and those that crash Linux's library. */
static void misuse(const char *state, Id *id, bool is_bound, bool may_route, bool may_connect)
{
    printf("-- %s\n", state);
    if (is_bound)
        TRY(rdma_bind_addr(id, at(own, 0)));
    if (!may_route && id->verbs)
        TRY(rdma_resolve_route(id, TIMEOUT));
    if (!may_connect && id->verbs)
        TRY(rdma_connect(id, NUMBER));
    TRY(rdma_reject(id, NULL, 0));
    TRY(rdma_establish(id));
    TRY(rdma_notify(id, IBV_EVENT_COMM_EST));
}

static void misuse_past_binding(Id *id)
{
    TRY(rdma_listen(id, 1));
    TRY(rdma_resolve_addr(id, NULL, at(own, PORT), TIMEOUT));
}

SCENE(BOTH, calls_out_of_order)
{
    Id *id = new_id(clients, "id", RDMA_PS_TCP), *server;
    misuse("idle", id, false, false, false);
    show_step(id, IBV_QPS_INIT);
    MUST(rdma_bind_addr(id, at(own, 0)));
    misuse("bound", id, true, false, false);
    show_step(id, IBV_QPS_INIT);
    show_qp(with_qp(id)), rdma_destroy_qp(id);
    TRY(rdma_accept(id, NUMBER));
    TRY(rdma_disconnect(id));
    MUST(rdma_resolve_addr(id, NULL, at(own, PORT), TIMEOUT));
    await(clients, RDMA_CM_EVENT_ADDR_RESOLVED);
    misuse("address resolved", id, true, true, false), misuse_past_binding(id);
    TRY(rdma_resolve_route(id, 0));
    MUST(rdma_resolve_route(id, TIMEOUT));
    await(clients, RDMA_CM_EVENT_ROUTE_RESOLVED);
    misuse("route resolved", id, true, false, true), misuse_past_binding(id);
    TRY(rdma_accept(id, NUMBER));
    TRY(rdma_disconnect(id));

    Id *listener = listening(RDMA_PS_TCP, own, PORT);
    puts("-- listening");
    misuse_past_binding(listener);
    TRY(rdma_connect(listener, NUMBER));
    TRY(rdma_disconnect(listener));
    connect_pair(id, &server);
    misuse("connected", id, true, false, false), misuse_past_binding(id);
    show_rest(clients), show_rest(servers);
    TRY(rdma_accept(server, NULL));
    show_state(server);
}

SCENE(BOTH, bad_arguments)
{
    struct rdma_cm_event *event;
    struct sockaddr_storage strange = { .ss_family = AF_UNIX };
    Id *id = new_id(clients, "id", RDMA_PS_TCP), *other;
    TRY(rdma_get_cm_event(clients, NULL));
    TRY(rdma_ack_cm_event(NULL));
    TRY(rdma_create_id(clients, &other, NULL, 0x7777));
    TRY(rdma_bind_addr(id, NULL));
    TRY(rdma_bind_addr(id, (struct sockaddr *)&strange));
    TRY(rdma_resolve_addr(id, NULL, NULL, TIMEOUT));
    TRY(rdma_resolve_addr(id, NULL, (struct sockaddr *)&strange, TIMEOUT));
    TRY(rdma_resolve_addr(id, at(own6, 0), at(own, PORT), TIMEOUT));
    TRY(rdma_join_multicast(id, NULL, NULL));
    TRY(rdma_leave_multicast(id, NULL));
    TRY(rdma_set_local_ece(id, NULL));
    TRY(rdma_get_remote_ece(id, NULL));
    rdma_freeaddrinfo(NULL);
    for (int kind = 0; kind <= RDMA_CM_EVENT_TIMEWAIT_EXIT; kind++)
        puts(rdma_event_str(kind));
    puts(rdma_event_str(100));

    listening(RDMA_PS_TCP, own, PORT);
    TRY(rdma_connect(id = with_qp(routed(RDMA_PS_TCP, PORT)), &(ConnParam){ DATA(57) }));
    TRY(rdma_connect(with_qp(routed(RDMA_PS_TCP, PORT)), &(ConnParam){ DATA(255) }));
    show_state(id), show_rest(servers);
    TRY(rdma_connect(with_qp(routed(RDMA_PS_TCP, PORT)), &(ConnParam){ .private_data_len = 20 }));
    show_event(event = take(servers));
    TRY(rdma_reject(event->id, NULL, 20));
    next(clients);
}
