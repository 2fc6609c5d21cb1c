/* Queue pairs and their queues. */
#include "verbs.h"

SCENE(ANY, sends_and_receives_complete_on_their_own_queues)
{
    open_device();
    struct ibv_qp_init_attr a = usual(), b = usual();
    a.sq_sig_all = 1;
    Pair pair = join(ibv_create_qp(pd, &a), ibv_create_qp(pd, &b));
    post_receive(pair.a, 1), post_receive(pair.b, 2), post_receive(pair.a, 3);
    send_message(pair.b, 0);
    struct ibv_wc done = completion(a.recv_cq);
    CHECK(done.wr_id == 1 && done.opcode == IBV_WC_RECV && done.byte_len == 10 && done.qp_num == pair.a->qp_num);
    send_message(pair.a, 0);
    CHECK(completion(a.send_cq).opcode == IBV_WC_SEND && completion(b.recv_cq).wr_id == 2 && is_empty(b.send_cq));
    MUST(ibv_modify_qp(pair.a, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
    done = completion(a.recv_cq);
    CHECK(done.wr_id == 3 && done.status == IBV_WC_WR_FLUSH_ERR && is_empty(a.send_cq));
}

SCENE(SOFT, a_reset_or_a_destroy_takes_the_queue_pairs_completions)
{
    open_device();
    Pair pair = new_pair();
    struct ibv_cq *of_b = pair.b->recv_cq;
    for (int end = 0; end < 2; end++) {
        post_receive(end ? pair.b : pair.a, 0);
        MUST(ibv_modify_qp(end ? pair.b : pair.a, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
    }
    MUST(ibv_modify_qp(pair.a, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RESET }, IBV_QP_STATE) || ibv_destroy_qp(pair.b));
    CHECK(is_empty(pair.a->recv_cq) && is_empty(of_b));
}

SCENE(ANY, what_is_in_use_cannot_be_destroyed)
{
    open_device();
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    struct ibv_srq *shared = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } });
    struct ibv_cq *cq = new_cq(channel);
    struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){ .send_cq = cq, .recv_cq = cq, .srq = shared, .qp_type = IBV_QPT_RC, .cap = { 1, 0, 1, 0, 0 } });
    CHECK(qp && channel->refcnt == 1);
    CHECK(ibv_dealloc_pd(pd) == EBUSY && ibv_destroy_cq(cq) == EBUSY && ibv_destroy_srq(shared) == EBUSY && ibv_destroy_comp_channel(channel) == EBUSY);
    MUST(ibv_destroy_qp(qp) || ibv_destroy_srq(shared) || ibv_destroy_cq(cq) || ibv_destroy_comp_channel(channel));
    MUST(ibv_dereg_mr(mr) || ibv_dealloc_pd(pd) || ibv_close_device(context));
}

SCENE(ANY, a_post_names_the_request_that_it_refuses)
{
    open_device();
    for (int signals_all = 0; signals_all < 2; signals_all++) {
        struct ibv_qp_init_attr a = usual(), b = usual();
        a.sq_sig_all = signals_all;
        Pair pair = join(ibv_create_qp(pd, &a), ibv_create_qp(pd, &b));
        struct ibv_sge many[40] = { 0 };
        struct ibv_send_wr second = { .opcode = IBV_WR_SEND, .sg_list = many, .num_sge = 40 }, *refused;
        struct ibv_send_wr first = { .opcode = IBV_WR_SEND, .next = &second };
        post_receive(pair.b, 7);
        CHECK(ibv_post_send(pair.a, &first, &refused) && refused == &second);
        CHECK(completion(b.recv_cq).wr_id == 7);
    }
}

SCENE(ANY, a_datagram_is_answered_from_its_completion)
{
    enum { QKEY = 0x1234 };
    open_device();
    struct ibv_qp *ends[2];
    for (int end = 0; end < 2; end++) {
        struct ibv_qp_init_attr wanted = usual();
        wanted.qp_type = IBV_QPT_UD;
        CHECK(ends[end] = ibv_create_qp(pd, &wanted));
        MUST(ibv_modify_qp(ends[end], &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY }, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
        MUST(ibv_modify_qp(ends[end], &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR }, IBV_QP_STATE));
        MUST(ibv_modify_qp(ends[end], &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS }, IBV_QP_STATE | IBV_QP_SQ_PSN));
        post_receive(ends[end], end);
    }
    struct ibv_ah_attr there = own_address(), back;
    post(ends[0], (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .sg_list = part(0, 10), .wr.ud = { ibv_create_ah(pd, &there), ends[1]->qp_num, QKEY } });
    struct ibv_wc done = completion(ends[1]->recv_cq);
    struct ibv_grh *header = (void *)(memory + SIZE / 2);
    CHECK(done.byte_len == 50 && done.src_qp == ends[0]->qp_num && !memcmp(header + 1, memory, 10));
    MUST(ibv_init_ah_from_wc(context, 1, &done, header, &back));
    CHECK(back.is_global && !memcmp(&back.grh.dgid, &there.grh.dgid, 16));
    post(ends[1], (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .wr.ud = { ibv_create_ah_from_wc(pd, &done, header, 1), done.src_qp, QKEY } });
    CHECK(completion(ends[0]->recv_cq).byte_len == 40);
}

static struct ibv_qp *extended_qp(struct ibv_cq *receives, uint64_t operations)
{
    return ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
        .send_cq = new_cq(NULL), .recv_cq = receives, .qp_type = IBV_QPT_RC, .cap = { DEPTH, DEPTH, 2, 2, 64 }, .pd = pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = operations });
}

SCENE(SOFT, the_extended_post_is_all_or_nothing)
{
    open_device();
    struct ibv_cq_ex *cq = ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){ .cqe = 64, .wc_flags = IBV_WC_STANDARD_FLAGS });
    Pair pair = join(extended_qp(new_cq(NULL), IBV_QP_EX_WITH_SEND_WITH_IMM), extended_qp(ibv_cq_ex_to_cq(cq), IBV_QP_EX_WITH_SEND));
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(pair.a);
    CHECK(qp && !ibv_qp_to_qp_ex(new_pair().a));
    post_receive(pair.b, 9), post_receive(pair.b, 10);
    ibv_wr_start(qp), ibv_wr_send_imm(qp, 1), ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)memory, 1), ibv_wr_abort(qp);
    ibv_wr_start(qp);
    for (int count = 0; count < 4 * DEPTH; count++)
        ibv_wr_send_imm(qp, 2), ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)memory, 1);
    CHECK(ibv_wr_complete(qp));

    char text[] = "inline";
    ibv_wr_start(qp), ibv_wr_send_imm(qp, 3), ibv_wr_set_inline_data(qp, text, sizeof text);
    text[0] = '?';
    MUST(ibv_wr_complete(qp));
    while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }) == ENOENT)
        usleep(100);
    CHECK(cq->wr_id == 9 && cq->status == IBV_WC_SUCCESS && ibv_wc_read_opcode(cq) == IBV_WC_RECV && ibv_wc_read_qp_num(cq) == pair.b->qp_num);
    CHECK(ibv_wc_read_imm_data(cq) == 3 && ibv_wc_read_byte_len(cq) == sizeof text && ibv_wc_read_wc_flags(cq) & IBV_WC_WITH_IMM);
    CHECK(!strcmp((char *)memory + SIZE / 2, "inline") && ibv_next_poll(cq) == ENOENT);
    ibv_end_poll(cq);
}

enum { THREADS = 4, EACH = 500 };

/* Each thread has one request out at a time, and any thread may take its completion. */
static void *add_to_word(void *qp)
{
    static _Atomic int numbers, completed[THREADS];
    int own = numbers++;
    for (int count = 1; count <= EACH; count++) {
        post(qp, (struct ibv_send_wr){ .wr_id = own, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .sg_list = part(8 * own, 8), .send_flags = IBV_SEND_SIGNALED,
                                       .wr.atomic = { (uintptr_t)memory + SIZE / 2, 1, 0, mr->rkey } });
        for (struct ibv_wc done; completed[own] < count; sched_yield())
            if (ibv_poll_cq(((struct ibv_qp *)qp)->send_cq, 1, &done) == 1)
                MUST(done.status), completed[done.wr_id]++;
    }
    return NULL;
}

SCENE(ANY, threads_share_a_queue_pair_and_its_queue)
{
    open_device();
    pthread_t threads[THREADS];
    struct ibv_qp *qp = new_pair().a;
    for (int place = 0; place < THREADS; place++)
        MUST(pthread_create(&threads[place], NULL, add_to_word, qp));
    for (int place = 0; place < THREADS; place++)
        MUST(pthread_join(threads[place], NULL));
    CHECK(*(uint64_t *)(memory + SIZE / 2) == THREADS * EACH);
}

SCENE(SOFT, what_it_lacks_is_refused_and_not_advertised)
{
    open_device();
    struct ibv_device_attr_ex all;
    MUST(ibv_query_device_ex(context, NULL, &all));
    CHECK(!(all.orig_attr.device_cap_flags & (IBV_DEVICE_XRC | IBV_DEVICE_SRQ_RESIZE)) && all.phys_port_cnt_ex == 1);
    CHECK(!all.odp_caps.general_caps && !all.max_dm_size && !all.completion_timestamp_mask);
    struct ibv_qp_init_attr wanted = usual();
    wanted.qp_type = IBV_QPT_UC;
    REFUSES(EOPNOTSUPP, ibv_create_qp(pd, &wanted));
    REFUSES(EOPNOTSUPP, extended_qp(new_cq(NULL), IBV_QP_EX_WITH_TSO));
    REFUSES(EOPNOTSUPP, ibv_reg_mr(pd, memory, 1, IBV_ACCESS_ON_DEMAND));
    REFUSES(EOPNOTSUPP, ibv_reg_dmabuf_mr(pd, 0, 1, 0, 0, 0));
    REFUSES(EOPNOTSUPP, ibv_open_xrcd(context, &(struct ibv_xrcd_init_attr){ 0 }));
    REFUSES(EOPNOTSUPP, ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){ 0 }));
    REFUSES(EOPNOTSUPP, ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){ .cqe = 1, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP }));
    CHECK(ibv_modify_qp(new_pair().a, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_SQD }, IBV_QP_STATE) == EOPNOTSUPP);
}
