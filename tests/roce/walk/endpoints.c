/* rdma_getaddrinfo, endpoints and synchronous IDs. */
#include "walk.h"
#include <infiniband/ib.h>

#define LOOK_UP(node, service, ...) look_up(#node " " #service " " #__VA_ARGS__, node, service, &(struct rdma_addrinfo){ __VA_ARGS__ })

static void look_up(const char *question, const char *node, const char *service, struct rdma_addrinfo *hints)
{
    struct rdma_addrinfo *found;
    int result = rdma_getaddrinfo(node, service, hints, &found);
    show_result(question, result);
    if (result)
        return;
    FIELD(*found, ai_flags), FIELD(*found, ai_family), FIELD(*found, ai_qp_type), FIELD(*found, ai_port_space);
    FIELD(*found, ai_src_len), FIELD(*found, ai_dst_len), FIELD(*found, ai_route_len), FIELD(*found, ai_connect_len);
    show_address("source", found->ai_src_addr), show_address("peer", found->ai_dst_addr);
    printf(" more=%d\n", !!found->ai_next);
    rdma_freeaddrinfo(found);
}

SCENE(BOTH, address_information)
{
    look_up("no hints", own, "7001", NULL);
    look_up("nothing", NULL, NULL, NULL);
    LOOK_UP(own, "7001", .ai_port_space = RDMA_PS_TCP);
    LOOK_UP(own6, "7001", .ai_port_space = RDMA_PS_UDP);
    LOOK_UP(own, NULL, .ai_qp_type = IBV_QPT_UD);
    LOOK_UP(own, "7001", .ai_port_space = RDMA_PS_IB, .ai_qp_type = IBV_QPT_XRC_SEND);
    LOOK_UP(own, "7001", .ai_port_space = RDMA_PS_UDP, .ai_qp_type = IBV_QPT_RC);
    LOOK_UP(own, "7001", .ai_port_space = RDMA_PS_IPOIB);
    LOOK_UP(NULL, "7001", .ai_flags = RAI_PASSIVE);
    LOOK_UP(NULL, "7001", .ai_flags = RAI_PASSIVE, .ai_family = AF_INET6);
    LOOK_UP(NULL, "7001", .ai_flags = RAI_PASSIVE | RAI_FAMILY, .ai_family = AF_INET6);
    LOOK_UP(own, "7001", .ai_flags = RAI_NOROUTE | RAI_NUMERICHOST);
    LOOK_UP(own, "7001", .ai_family = AF_INET6);
    LOOK_UP("nowhere", "7001", .ai_flags = RAI_NUMERICHOST);
    LOOK_UP(own6, "7001", .ai_flags = RAI_NUMERICHOST | RAI_FAMILY, .ai_family = AF_IB, .ai_port_space = RDMA_PS_TCP);
    LOOK_UP(own6, NULL, .ai_flags = RAI_NUMERICHOST | RAI_FAMILY | RAI_PASSIVE, .ai_family = AF_IB, .ai_port_space = RDMA_PS_IB);
    LOOK_UP(NULL, "7001", .ai_flags = RAI_NUMERICHOST | RAI_FAMILY | RAI_PASSIVE, .ai_family = AF_IB, .ai_port_space = RDMA_PS_IB);
    LOOK_UP(own, "7001", .ai_src_addr = at(own, 0), .ai_src_len = 16);
    LOOK_UP(NULL, NULL, .ai_dst_addr = at(own, PORT), .ai_dst_len = 16, .ai_port_space = RDMA_PS_TCP);
}

static Id *endpoint(char *name, int flags, const char *port)
{
    struct rdma_addrinfo *found, hints = { .ai_flags = flags, .ai_port_space = RDMA_PS_TCP };
    Id *id;
    MUST(rdma_getaddrinfo(own, port, &hints, &found) || rdma_create_ep(&id, found, NULL, sizes(0)));
    rdma_freeaddrinfo(found);
    id->context = name;
    show_id(id), SHOW(!id->qp), SHOW(!id->event), SHOW(!id->channel);
    return id;
}

static void *call(void *client)
{
    MUST(rdma_connect(client, &(ConnParam){ DATA(9) }));
    return NULL;
}

SCENE(BOTH, endpoints)
{
    Id *listener = endpoint("listener", RAI_PASSIVE, "7001"), *client = endpoint("client", 0, "7001"), *server;
    pthread_t caller;
    MUST(rdma_listen(listener, 1) || pthread_create(&caller, NULL, call, client));
    TRY(rdma_get_request(listener, &server));
    server->context = "server";
    show_event(server->event), show_state(server), SHOW(server->channel == listener->channel), SHOW(!listener->event);
    TRY(rdma_accept(server, &(ConnParam){ DATA(7) }));
    MUST(pthread_join(caller, NULL));
    show_event(server->event), show_event(client->event), show_qp(client), show_qp(server);
    MUST(rdma_migrate_id(client, clients) || rdma_disconnect(client));
    TRY(rdma_disconnect(server));
    show_event(server->event), next(clients);
    rdma_destroy_ep(client), rdma_destroy_ep(server), rdma_destroy_ep(listener);

    TRY(rdma_connect(client = endpoint("refused", 0, "7001"), NULL));
    show_event(client->event);
    TRY(rdma_get_request(listening(RDMA_PS_TCP, own, PORT), &server));
    struct rdma_addrinfo foreign = { .ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP, .ai_qp_type = IBV_QPT_RC,
        .ai_src_addr = at("192.0.2.99", PORT), .ai_src_len = 16 };
    TRY(rdma_create_ep(&server, &foreign, NULL, NULL));

    Id *id = new_id(NULL, "synchronous", RDMA_PS_UDP);
    TRY(rdma_migrate_id(id, NULL));
    TRY(rdma_resolve_addr(id, NULL, at(own, CLOSED_PORT), TIMEOUT));
    show_event(id->event);
    TRY(rdma_join_multicast(id, at("239.1.2.3", 0), "synchronous"));
    show_event(id->event);
    TRY(rdma_resolve_route(id, TIMEOUT));
    show_event(id->event);
    TRY(rdma_connect(id, NULL));
    show_event(id->event);
    TRY(rdma_destroy_id(id));
}
