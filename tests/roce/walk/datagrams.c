/* Lookups and multicast. */
#include "walk.h"

SCENE(BOTH, lookups)
{
    listening(RDMA_PS_UDP, own, PORT);
    Id *client = with_qp(routed(RDMA_PS_UDP, PORT)), *server;
    show_id(client), show_qp(client), show_step(client, IBV_QPS_INIT);
    TRY(rdma_connect(client, &(ConnParam){ DATA(180) }));
    show_id(server = next(servers)), show_qp(with_qp(server));
    TRY(rdma_accept(server, &(ConnParam){ DATA(136) }));
    next(clients), show_rest(servers);
    TRY(rdma_disconnect(client));
    show_state(client);

    MUST(rdma_connect(routed(RDMA_PS_UDP, PORT), NULL));
    TRY(rdma_accept(request(), &(ConnParam){ .qp_num = 0xabcdef }));
    next(clients);
    MUST(rdma_connect(routed(RDMA_PS_UDP, PORT), NULL));
    TRY(rdma_reject(server = request(), pattern, 137));
    TRY(rdma_reject(server, pattern, 5));
    next(clients);
    MUST(rdma_connect(routed(RDMA_PS_UDP, PORT), NULL));
    end(request()), next(clients);
    MUST(rdma_connect(routed(RDMA_PS_UDP, CLOSED_PORT), NULL));
    next(clients);
    TRY(rdma_connect(routed(RDMA_PS_UDP, PORT), &(ConnParam){ DATA(181) }));
}

static Id *member(const char *ip)
{
    Id *id = new_id(clients, "member", RDMA_PS_UDP);
    MUST(rdma_bind_addr(id, at(ip, 0)));
    return id;
}

/* Detaching succeeds only if the library has attached the queue pair. */
static void show_join(void)
{
    struct rdma_cm_event *event = take(clients);
    union ibv_gid *gid = &event->param.ud.ah_attr.grh.dgid;
    show_event(event);
    bool is_attached = ibv_detach_mcast(event->id->qp, gid, 0) == 0;
    SHOW(is_attached);
    MUST((is_attached && ibv_attach_mcast(event->id->qp, gid, 0)) || rdma_ack_cm_event(event));
}

SCENE(BOTH, multicast)
{
    struct sockaddr *group = at("239.1.2.3", 0);
    Id *id = with_qp(member(own)), *sender = with_qp(member(own));
    TRY(rdma_join_multicast(new_id(clients, "unbound", RDMA_PS_UDP), group, NULL));
    TRY(rdma_join_multicast(member("0.0.0.0"), group, NULL));
    TRY(rdma_join_multicast(routed(RDMA_PS_TCP, PORT), group, NULL));
    TRY(rdma_leave_multicast(id, group));
    TRY(rdma_join_multicast(id, group, "first"));
    show_join();
    TRY(rdma_leave_multicast(id, group));
    TRY(rdma_leave_multicast(id, group));
    TRY(ibv_destroy_qp(id->qp));
    id->qp = NULL;

    struct rdma_cm_join_mc_attr_ex wish = { RDMA_CM_JOIN_MC_ATTR_ADDRESS, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, group };
    TRY(rdma_join_multicast_ex(sender, &wish, "no flags"));
    wish.comp_mask = 0xff;
    TRY(rdma_join_multicast_ex(sender, &wish, "unknown bits"));
    wish.comp_mask = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
    TRY(rdma_join_multicast_ex(sender, &wish, "send only"));
    show_join();

    puts("after resolving the group's address");
    Id *resolved = new_id(clients, "resolved", RDMA_PS_UDP);
    TRY(rdma_resolve_addr(resolved, at(own, 0), group, TIMEOUT));
    show_id(next(clients));
    TRY(rdma_join_multicast(resolved, group, "resolved"));
    next(clients);

    puts("one group, three times");
    MUST(rdma_join_multicast(resolved, group, "second") || rdma_join_multicast(resolved, group, "third"));
    next(clients), next(clients);
    for (int leave = 0; leave < 4; leave++)
        TRY(rdma_leave_multicast(resolved, group));

    puts("leaving and destroying cancel a join");
    MUST(rdma_join_multicast(id, group, "left") || rdma_leave_multicast(id, group));
    SHOW(is_readable(clients, 0));
    MUST(rdma_join_multicast(id, group, "destroyed"));
    end(id), show_rest(clients);
}
