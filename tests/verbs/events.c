/* Completion channels and asynchronous events. */
#include "verbs.h"
#include <sys/epoll.h>

static struct ibv_comp_channel *channel;

/* The receives of its second end notify the channel. */
static Pair notifying_pair(void)
{
    open_device();
    struct ibv_qp_init_attr a = usual(), b = usual();
    b.recv_cq = new_cq(channel = ibv_create_comp_channel(context));
    return join(ibv_create_qp(pd, &a), ibv_create_qp(pd, &b));
}

static void deliver(Pair pair, int flags)
{
    post_receive(pair.b, 0), send_message(pair.a, IBV_SEND_SIGNALED | flags);
    MUST(completion(pair.a->send_cq).status || completion(pair.b->recv_cq).status);
}

static struct ibv_cq *notified(void)
{
    struct ibv_cq *cq;
    void *its_context;
    if (ibv_get_cq_event(channel, &cq, &its_context))
        return NULL;
    CHECK(its_context == cq->cq_context);
    return cq;
}

SCENE(ANY, each_arming_gives_one_event_and_one_edge)
{
    Pair pair = notifying_pair();
    int set = epoll_create1(0);
    struct epoll_event ready = { .events = EPOLLIN | EPOLLET };
    MUST(fcntl(channel->fd, F_SETFL, O_NONBLOCK) || epoll_ctl(set, EPOLL_CTL_ADD, channel->fd, &ready));
    deliver(pair, 0);
    REFUSES(EAGAIN, notified());
    for (int count = 0; count < 2; count++) {
        MUST(ibv_req_notify_cq(pair.b->recv_cq, 0));
        deliver(pair, 0), deliver(pair, 0);
        CHECK(epoll_wait(set, &ready, 1, -1) == 1 && epoll_wait(set, &ready, 1, 0) == 0);
    }
    CHECK(notified() == pair.b->recv_cq && is_readable(channel->fd, 0) && notified() && !is_readable(channel->fd, 0));
    REFUSES(EAGAIN, notified());
}

SCENE(ANY, a_queue_can_be_armed_for_solicited_messages_only)
{
    Pair pair = notifying_pair();
    MUST(ibv_req_notify_cq(pair.b->recv_cq, 1));
    deliver(pair, 0);
    CHECK(!is_readable(channel->fd, 0));
    deliver(pair, IBV_SEND_SOLICITED);
    CHECK(notified());
}

static void *await_event(void *unused)
{
    (void)unused;
    return notified() ?: (void *)(intptr_t)errno;
}

static void ignore(int signal)
{
    (void)signal;
}

SCENE(ANY, a_wait_ends_by_an_event_a_signal_or_a_cancellation)
{
    Pair pair = notifying_pair();
    pthread_t threads[2];
    void *result;
    MUST(pthread_create(threads, NULL, await_event, NULL) || usleep(20000) || pthread_cancel(*threads) || pthread_join(*threads, &result));
    CHECK(result == PTHREAD_CANCELED);

    MUST(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore }, NULL) || pthread_create(threads, NULL, await_event, NULL));
    while (pthread_tryjoin_np(*threads, &result))
        pthread_kill(*threads, SIGUSR1), usleep(10000);
    CHECK(result == (void *)EINTR);

    for (int place = 0; place < 2; place++)
        MUST(pthread_create(&threads[place], NULL, await_event, NULL) || usleep(20000));
    for (int place = 0; place < 2; place++)
        MUST(ibv_req_notify_cq(pair.b->recv_cq, 0)), deliver(pair, 0);
    for (int place = 0; place < 2; place++)
        CHECK(!pthread_join(threads[place], &result) && result == pair.b->recv_cq);
}

static _Atomic bool is_acknowledged;

static void *acknowledge_late(void *cq)
{
    usleep(50000);
    is_acknowledged = true;
    ibv_ack_cq_events(cq, 1);
    return NULL;
}

SCENE(ANY, a_destroy_waits_for_events_that_were_read_and_drops_the_others)
{
    Pair pair = notifying_pair();
    for (int count = 0; count < 2; count++)
        MUST(ibv_req_notify_cq(pair.b->recv_cq, 0)), deliver(pair, 0);
    struct ibv_cq *cq = notified();
    MUST(ibv_destroy_qp(pair.b) || pthread_create(&(pthread_t){ 0 }, NULL, acknowledge_late, cq) || ibv_destroy_cq(cq));
    CHECK(is_acknowledged && !is_readable(channel->fd, 0));
}

static struct ibv_srq *shared;

static Pair sharing_pair(void)
{
    open_device();
    struct ibv_qp_init_attr a = usual(), b = usual();
    b.srq = shared = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 8, 1, 0 } });
    return join(ibv_create_qp(pd, &a), ibv_create_qp(pd, &b));
}

SCENE(SOFT, a_shared_queue_may_be_of_another_domain)
{
    open_device();
    struct ibv_qp_init_attr a = usual(), b = usual();
    b.srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 8, 1, 0 } });
    Pair pair = join(ibv_create_qp(pd, &a), ibv_create_qp(ibv_alloc_pd(context), &b));
    post_receive(pair.b, 0), send_message(pair.a, 0);
    MUST(completion(b.recv_cq).status);
}

SCENE(ANY, a_shared_queue_reports_its_limit_once)
{
    Pair pair = sharing_pair();
    for (int count = 0; count < 3; count++)
        post_receive(pair.b, count);
    struct ibv_srq_attr found = { .srq_limit = 2 };
    MUST(ibv_modify_srq(shared, &found, IBV_SRQ_LIMIT));
    for (int left = 2; left >= 0; left--) {
        send_message(pair.a, 0);
        MUST(completion(pair.b->recv_cq).status);
        if (left == 1)
            expect_event(IBV_EVENT_SRQ_LIMIT_REACHED, shared);
        MUST(ibv_query_srq(shared, &found));
        CHECK(!is_readable(context->async_fd, 0) && found.srq_limit == (left == 2 ? 2u : 0));
    }
}

SCENE(SOFT, a_queue_pair_reports_its_first_packet_and_its_last_shared_receive)
{
    struct ibv_qp *sharer = sharing_pair().b;
    MUST(ibv_modify_qp(sharer, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
    expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, sharer);

    struct ibv_qp_init_attr wanted = usual();
    struct ibv_qp *a = ibv_create_qp(pd, &wanted), *b = ibv_create_qp(pd, &wanted);
    to_rtr(a, b), to_rtr(b, a), to_rts(a);
    for (int count = 0; count < 2; count++)
        MUST(write_to(a, (uintptr_t)memory + SIZE / 2, mr->rkey, 8));
    expect_event(IBV_EVENT_COMM_EST, b);
    CHECK(!is_readable(context->async_fd, 0));
}

SCENE(ANY, an_overrun_is_reported)
{
    open_device();
    struct ibv_qp_init_attr a = usual(), b = usual();
    a.send_cq = ibv_create_cq(context, 1, NULL, NULL, 0);
    Pair pair = join(ibv_create_qp(pd, &a), ibv_create_qp(pd, &b));
    for (int count = 0; count <= a.send_cq->cqe; count++)
        post_receive(pair.b, 0), send_message(pair.a, IBV_SEND_SIGNALED);
    expect_event(IBV_EVENT_CQ_ERR, a.send_cq);
}
