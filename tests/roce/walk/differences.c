/* What the other scenes keep clear of: where ibcm differs on purpose. */
#include "walk.h"

static void show_mask(const char *name, Id *id, enum ibv_qp_state state)
{
    int mask;
    show_result(name, rdma_init_qp_attr(id, &(struct ibv_qp_attr){ .qp_state = state }, &mask) ?: mask);
}

SCENE(BOTH, differences)
{
    Id *client = routed(RDMA_PS_TCP, PORT), *server, *id;
    listening(RDMA_PS_TCP, own, PORT);
    show_mask("the mask for RTR before connecting", client, IBV_QPS_RTR);
    show_mask("the mask for RTS for datagrams", routed(RDMA_PS_UDP, PORT), IBV_QPS_RTS);
    connect_pair(client, &server);
    printf("P_Key: %x\n", client->route.addr.addr.ibaddr.pkey);

    MUST(rdma_connect(client = routed(RDMA_PS_TCP, PORT), &(ConnParam){ .qp_num = 0xabcdef }));
    MUST(rdma_accept(server = with_qp(request()), NULL));
    await(clients, RDMA_CM_EVENT_CONNECT_RESPONSE);
    server->context = "disconnected before the RTU";
    MUST(rdma_disconnect(server));
    settle();
    MUST(rdma_establish(client));
    settle();
    MUST(rdma_disconnect(client));
    next(servers), end(server);

    MUST(rdma_connect(client = with_qp(route(new_id(rdma_create_event_channel(), "client", RDMA_PS_TCP), own, PORT)), NULL));
    MUST(ibv_modify_qp(client->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
    MUST(rdma_accept(with_qp(request()), NULL));
    printf("CONNECT_ERROR's status: %d\n", take(client->channel)->status);

    Channel *channel = rdma_create_event_channel();
    MUST(rdma_resolve_addr(new_id(channel, "to loopback", RDMA_PS_TCP), NULL, at("127.0.0.1", PORT), TIMEOUT));
    id = next(channel);
    printf("loopback:"), show_address("peer", rdma_get_peer_addr(id)), putchar('\n');
    MUST(rdma_resolve_addr(new_id(channel, "from loopback", RDMA_PS_TCP), at("127.0.0.1", 0), at(own, PORT), TIMEOUT));
    next(channel);

    MUST(rdma_bind_addr(id = new_id(channel, "member", RDMA_PS_UDP), at(own6, 0)));
    show_result("an IPv6 group", rdma_join_multicast(id, at("ff0e::1234", 0), NULL));
}
