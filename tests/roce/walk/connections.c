/* Handshakes in which the library drives the queue pairs. */
#include "walk.h"

static void connect_and_part(const char *ip)
{
    Id *listener = listening(RDMA_PS_TCP, ip, PORT), *client = new_id(clients, "client", RDMA_PS_TCP);
    TRY(rdma_resolve_addr(client, NULL, at(ip, PORT), TIMEOUT));
    show_id(next(clients)), show_path(client), show_qp(with_qp(client));
    TRY(rdma_resolve_route(client, TIMEOUT));
    show_id(next(clients)), show_path(client);
    ConnParam asked = { DATA(56), .responder_resources = 8, .initiator_depth = 4, .flow_control = 1, .retry_count = 5, .rnr_retry_count = 3 };
    TRY(rdma_connect(client, &asked));
    Id *server = next(servers);
    show_id(server), show_path(server), show_qp(with_qp(server));
    SHOW(rdma_get_dst_port(server) == rdma_get_src_port(client)), SHOW(server->verbs == client->verbs);
    TRY(rdma_accept(server, &(ConnParam){ DATA(196), .responder_resources = 2, .initiator_depth = 1, .rnr_retry_count = 6 }));
    next(clients), next(servers);
    show_qp(client), show_qp(server);
    SHOW(query(client->qp).dest_qp_num == server->qp->qp_num), SHOW(query(client->qp).sq_psn == query(server->qp).rq_psn);
    end(listener);
    post(server, false), post(client, true);
    show_completion(server->recv_cq), show_completion(client->send_cq);

    TRY(rdma_disconnect(client));
    next(servers), show_state(client), show_state(server);
    TRY(rdma_disconnect(server));
    next(clients), show_state(server);
    TRY(rdma_disconnect(client));
    show_rest(clients);
    end(client), end(server);
}

SCENE(BOTH, connections)
{
    connect_and_part(own), connect_and_part(own6);

    Id *client = routed(RDMA_PS_TCP, PORT), *server;
    listening(RDMA_PS_TCP, "0.0.0.0", PORT);
    puts("with no parameters, and ended by a destroy");
    connect_pair(client, &server);
    show_qp(client), show_qp(server);
    end(server), next(clients), end(client);

    puts("with counts that are too large");
    client = with_qp(routed(RDMA_PS_TCP, PORT));
    TRY(rdma_connect(client, &(ConnParam){ .responder_resources = 200 }));
    TRY(rdma_connect(client, &(ConnParam){ .initiator_depth = 200 }));
    TRY(rdma_connect(client, &(ConnParam){ .responder_resources = RDMA_MAX_RESP_RES, .initiator_depth = 2, .retry_count = 9, .rnr_retry_count = 9 }));
    server = with_qp(next(servers));
    TRY(rdma_accept(server, &(ConnParam){ .responder_resources = 200 }));
    TRY(rdma_accept(server, &(ConnParam){ .responder_resources = RDMA_MAX_RESP_RES, .initiator_depth = RDMA_MAX_INIT_DEPTH, .rnr_retry_count = 9 }));
    next(clients), next(servers), show_qp(client), show_qp(server);
}

SCENE(BOTH, refusals)
{
    Id *listener = listening(RDMA_PS_TCP, own, PORT), *client, *server;
    puts("a closed port");
    MUST(rdma_connect(client = with_qp(routed(RDMA_PS_TCP, CLOSED_PORT)), NULL));
    next(clients), show_state(client);
    TRY(rdma_connect(client, NULL));
    TRY(rdma_disconnect(client));

    puts("a reject");
    MUST(rdma_connect(with_qp(routed(RDMA_PS_TCP, PORT)), NULL));
    TRY(rdma_reject(server = request(), pattern, 149));
    TRY(rdma_reject(server, pattern, 148));
    next(clients);
    TRY(rdma_reject(server, NULL, 0));
    TRY(rdma_accept(server, &(ConnParam){ .qp_num = 0xabcdef }));

    puts("a request that is destroyed");
    MUST(rdma_connect(with_qp(routed(RDMA_PS_TCP, PORT)), NULL));
    end(request()), next(clients);

    puts("an accept that fails");
    MUST(rdma_connect(with_qp(routed(RDMA_PS_TCP, PORT)), NULL));
    TRY(rdma_accept(server = with_qp(request()), &(ConnParam){ DATA(197) }));
    next(clients), show_state(server);

    puts("a client that gives up");
    MUST(rdma_connect(client = with_qp(routed(RDMA_PS_TCP, PORT)), NULL));
    server = with_qp(request());
    end(client), show_rest(servers);
    TRY(rdma_accept(server, NULL));
    show_rest(servers), show_rest(clients);

    puts("a client whose queue pair cannot follow");
    MUST(rdma_connect(client = with_qp(routed(RDMA_PS_TCP, PORT)), NULL));
    MUST(ibv_modify_qp(client->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
    MUST(rdma_accept(server = with_qp(request()), NULL));
    await(clients, RDMA_CM_EVENT_CONNECT_ERROR);
    show_rest(clients), end(client), next(servers), show_state(server);

    puts("a listener that goes with a request unread");
    MUST(rdma_connect(with_qp(routed(RDMA_PS_TCP, PORT)), NULL));
    show_rest(clients), end(listener), next(clients), show_rest(servers);

    puts("a destroy while resolving");
    clients = rdma_create_event_channel();
    MUST(rdma_resolve_addr(client = new_id(clients, "client", RDMA_PS_TCP), NULL, at("192.0.2.99", PORT), 10));
    end(client);
    MUST(rdma_resolve_addr(client = new_id(clients, "client", RDMA_PS_TCP), NULL, at(own, PORT), TIMEOUT));
    SHOW(is_readable(clients, TIMEOUT)), end(client), SHOW(is_readable(clients, 0));
    show_rest(clients);
}

/* All that takes seconds happens at once: the wait for a resent request covers the rest. */
SCENE(BOTH, delays)
{
    Channel *crowded = rdma_create_event_channel(), *closed = rdma_create_event_channel();
    Id *narrow = new_id(crowded, "narrow", RDMA_PS_TCP), *parted, *server;
    struct rdma_cm_event *event;
    listening(RDMA_PS_TCP, own, PORT);
    connect_pair(parted = routed(RDMA_PS_TCP, PORT), &server);
    MUST(rdma_disconnect(parted));
    await(servers, RDMA_CM_EVENT_DISCONNECTED);
    MUST(rdma_disconnect(server));
    await(clients, RDMA_CM_EVENT_DISCONNECTED);
    MUST(rdma_migrate_id(parted, closed));
    end(server);

    Id *patient = with_qp(routed(RDMA_PS_TCP, PORT)), *slow = with_qp(route(new_id(rdma_create_event_channel(), "slow", RDMA_PS_TCP), own, PORT));
    MUST(rdma_connect(patient, NULL));
    Id *slow_server = with_qp(request());
    MUST(rdma_connect(slow, NULL) || rdma_accept(with_qp(request()), NULL));

    MUST(rdma_bind_addr(narrow, at(own, OTHER_PORT)) || rdma_listen(narrow, 1));
    Id *first = with_qp(routed(RDMA_PS_TCP, OTHER_PORT)), *second = with_qp(routed(RDMA_PS_TCP, OTHER_PORT));
    MUST(rdma_connect(first, &(ConnParam){ DATA(1) }) || !is_readable(crowded, TIMEOUT));
    MUST(rdma_connect(second, &(ConnParam){ DATA(2) }));
    puts("a full backlog refuses nobody, and the resent request gets in");
    show_rest(clients), next(crowded), next(crowded);

    puts("a slow accept, and a slow client");
    show_rest(servers);
    TRY(rdma_accept(slow_server, NULL));
    next(clients), next(servers), next(slow->channel), next(servers);
    MUST(rdma_get_cm_event(closed, &event));
    show_event(event);
}
