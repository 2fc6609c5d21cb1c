/* Programs that drive their queue pairs, or make unusual ones. */
#include "walk.h"

static void show_steps(Id *id)
{
    for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
        show_step(id, state);
}

static void show_ece(Id *id)
{
    struct ibv_ece ece = { 0 };
    TRY(rdma_get_remote_ece(id, &ece));
    printf("vendor=%x options=%x\n", ece.vendor_id, ece.options);
}

static void connect_numbers(uint32_t client_qp, uint32_t server_qp)
{
    Id *client = routed(RDMA_PS_TCP, PORT), *server;
    TRY(rdma_connect(client, &(ConnParam){ .qp_num = client_qp, .srq = 1 }));
    TRY(rdma_accept(server = next(servers), &(ConnParam){ .qp_num = server_qp, .srq = 1 }));
    next(clients);
    TRY(rdma_establish(client));
    next(servers);
    TRY(rdma_disconnect(server));
    next(clients), end(client), next(servers), end(server);
}

SCENE(BOTH, own_queue_pairs)
{
    listening(RDMA_PS_TCP, own, PORT);
    Id *client = routed(RDMA_PS_TCP, PORT), *server;
    struct ibv_qp *qp = own_qp(client, IBV_QPT_RC);
    show_step(client, IBV_QPS_INIT);
    TRY(rdma_connect(client, &(ConnParam){ .qp_num = qp->qp_num, .responder_resources = 4, .initiator_depth = 2, .retry_count = 7 }));
    show_steps(server = next(servers));
    post(with_qp(server), false);
    TRY(rdma_accept(server, NULL));
    show_steps(next(clients)), show_step(client, IBV_QPS_ERR);

    puts("data before the RTU");
    drive(client, qp);
    Id sender = { .qp = qp };
    post(&sender, false), post(&sender, true), show_completion(server->recv_cq);
    post(server, true), show_completion(server->send_cq);
    TRY(rdma_notify(server, IBV_EVENT_PATH_MIG_ERR));
    TRY(rdma_notify(server, IBV_EVENT_COMM_EST));
    next(servers);
    TRY(rdma_notify(server, IBV_EVENT_COMM_EST));
    TRY(rdma_establish(client));
    TRY(rdma_establish(client));
    TRY(rdma_establish(server));
    show_rest(servers), show_rest(clients);

    puts("a response that is refused");
    MUST(rdma_connect(client = routed(RDMA_PS_TCP, PORT), &(ConnParam){ .qp_num = 0xabcd01 }));
    MUST(rdma_accept(server = with_qp(request()), NULL));
    TRY(rdma_reject(next(clients), pattern, 3));
    next(servers), show_state(server), show_rest(clients);

    puts("numbers with no queue pair, and those of datagram queue pairs");
    connect_numbers(0xabcd02, 0xabcd03);
    connect_numbers(own_qp(client, IBV_QPT_UD)->qp_num, own_qp(client, IBV_QPT_UD)->qp_num);
}

SCENE(BOTH, vendor_options)
{
    listening(RDMA_PS_TCP, own, PORT);
    Id *client = routed(RDMA_PS_TCP, PORT), *server;
    TRY(rdma_set_local_ece(client, &(struct ibv_ece){ 0 }));
    TRY(rdma_set_local_ece(client, &(struct ibv_ece){ 0x123456, 7, 1 }));
    TRY(rdma_set_local_ece(client, &(struct ibv_ece){ 0x123456, 0xf00f, 0 }));
    MUST(rdma_connect(client, &(ConnParam){ .qp_num = 0xabcd01 }));
    show_ece(server = request());
    TRY(rdma_set_local_ece(server, &(struct ibv_ece){ 0x123456, 0x000f, 0 }));
    MUST(rdma_accept(server, &(ConnParam){ .qp_num = 0xabcd02 }));
    show_ece(next(clients));

    MUST(rdma_connect(client = with_qp(routed(RDMA_PS_TCP, PORT)), NULL));
    show_ece(client), show_ece(server = request());
    TRY(rdma_set_local_ece(client, &(struct ibv_ece){ 0x123456, 1, 0 }));
    TRY(rdma_reject_ece(server, pattern, 4));
    next(clients);
}

static void show_queues(Id *id)
{
    printf("%s has qp=%d srq=%d send_cq=%d/%d recv_cq=%d/%d\n", (char *)id->context, !!id->qp, !!id->srq,
        !!id->send_cq, !!id->send_cq_channel, !!id->recv_cq, !!id->recv_cq_channel);
}

SCENE(BOTH, queues)
{
    listening(RDMA_PS_TCP, own, PORT);
    Id *client = routed(RDMA_PS_TCP, PORT), *server;
    struct ibv_pd *domain = ibv_alloc_pd(client->verbs);
    struct ibv_qp_init_attr_ex extended = { .cap = { 2, 2, 1, 1, 0 }, .qp_type = IBV_QPT_RC, .sq_sig_all = 1, .pd = domain,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_SEND };
    TRY(rdma_create_qp_ex(client, &extended));
    show_queues(client), SHOW(client->pd == domain), SHOW(!ibv_qp_to_qp_ex(client->qp));
    SHOW(extended.send_cq == client->send_cq), SHOW(client->send_cq->cq_context == client), SHOW(extended.cap.max_send_wr);
    TRY(rdma_create_qp(client, NULL, sizes(IBV_QPT_RC)));
    MUST(rdma_connect(client, NULL));

    struct ibv_srq_init_attr shared = { .attr = { .max_wr = 4, .max_sge = 1 } };
    struct ibv_recv_wr receive = { 0 }, *bad;
    TRY(rdma_create_srq(server = request(), NULL, &shared));
    show_queues(server), SHOW(shared.attr.max_wr);
    show_queues(with_qp(server)), SHOW(server->qp->srq == server->srq);
    MUST(ibv_post_srq_recv(server->srq, &receive, &bad) || rdma_accept(server, NULL));
    next(clients), next(servers);
    post(client, true), show_completion(server->recv_cq);
    rdma_destroy_qp(server), show_queues(server);
    rdma_destroy_srq(server), show_queues(server);

    struct ibv_srq_init_attr_ex typed = { .attr = shared.attr };
    TRY(rdma_create_srq_ex(server, &typed));
    typed.comp_mask = IBV_SRQ_INIT_ATTR_TYPE;
    TRY(rdma_create_srq_ex(server, &typed));
    show_queues(server);

    Id *other = routed(RDMA_PS_TCP, PORT);
    struct ibv_qp_init_attr *huge = sizes(IBV_QPT_RC);
    huge->cap.max_send_sge = 1000;
    TRY(rdma_create_qp(other, NULL, huge));
    TRY(rdma_create_qp(other, ibv_alloc_pd(ibv_open_device(other->verbs->device)), sizes(IBV_QPT_RC)));
    show_queues(other);
}

/* rxe has no XRC, so the numbers name no queue pair. */
static void connect_as(enum ibv_qp_type client_type, enum ibv_qp_type server_type, int port)
{
    struct rdma_addrinfo passive = { .ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_IB, .ai_qp_type = server_type,
        .ai_src_addr = at(own, port), .ai_src_len = sizeof(struct sockaddr_in) };
    struct rdma_addrinfo active = { .ai_port_space = RDMA_PS_IB, .ai_qp_type = client_type,
        .ai_dst_addr = at(own, port), .ai_dst_len = sizeof(struct sockaddr_in) };
    Id *listener, *client, *server;
    MUST(rdma_create_ep(&listener, &passive, NULL, NULL) || rdma_create_ep(&client, &active, NULL, NULL));
    listener->context = "listener", client->context = "client";
    MUST(rdma_migrate_id(listener, servers) || rdma_migrate_id(client, clients) || rdma_listen(listener, 1));
    MUST(rdma_connect(client, &(ConnParam){ .qp_num = 0xab0000 + port, .responder_resources = 2, .initiator_depth = 4, .retry_count = 5, .rnr_retry_count = 3 }));
    show_id(server = next(servers)), show_steps(server);
    MUST(rdma_accept(server, &(ConnParam){ .qp_num = 0xac0000 + port, .responder_resources = 2, .initiator_depth = 1, .rnr_retry_count = 6 }));
    show_steps(next(clients));
    MUST(rdma_establish(client));
    next(servers);
}

SCENE(BOTH, other_transports)
{
    connect_as(IBV_QPT_UC, IBV_QPT_UC, PORT);
    connect_as(IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV, OTHER_PORT);
}
