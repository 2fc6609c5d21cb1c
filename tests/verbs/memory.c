/* Regions and windows, and what a peer cannot do to them. */
#include "verbs.h"

#define HALF ((uintptr_t)memory + SIZE / 2)

static bool is_untouched(void)
{
    static const unsigned char zeros[SIZE / 2];
    return !memcmp(memory + SIZE / 2, zeros, sizeof zeros);
}

SCENE(ANY, a_region_is_at_any_address_under_any_iova)
{
    open_device();
    /* Linux wants the same offset in a page. */
    const uint64_t iova = 0x7000000000 + 3;
    struct ibv_mr *odd = ibv_reg_mr_iova(pd, memory + SIZE / 2 + 3, 5000, iova, ALL_RIGHTS);
    CHECK(odd && odd->addr == memory + SIZE / 2 + 3 && odd->length == 5000);
    Pair pair = new_pair();
    MUST(write_to(pair.a, iova + 1, odd->rkey, 4999));
    CHECK(!memcmp(memory + SIZE / 2 + 4, memory, 4999) && !memory[SIZE / 2 + 3] && !memory[SIZE / 2 + 5003]);

    uint64_t *word = (uint64_t *)(memory + SIZE / 2 + 8), before = *word;
    post(pair.a, (struct ibv_send_wr){ .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .sg_list = &(struct ibv_sge){ iova + 101, 8, odd->lkey },
                                       .send_flags = IBV_SEND_SIGNALED, .wr.atomic = { iova + 5, 7, 0, odd->rkey } });
    CHECK(completion(pair.a->send_cq).status == IBV_WC_SUCCESS && *word == before + 7 && word[12] == before);
    CHECK(write_to(pair.a, (uintptr_t)odd->addr, odd->rkey, 1) == IBV_WC_REM_ACCESS_ERR);
}

SCENE(ANY, memory_that_is_not_there_cannot_be_registered)
{
    open_device();
    char *pages = mmap(NULL, 1 << 17, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST(munmap(pages + (1 << 16), 1 << 16));
    REFUSES(EFAULT, ibv_reg_mr(pd, pages, (1 << 16) + 1, 0));
    REFUSES(EFAULT, ibv_reg_mr(pd, pages, 1, IBV_ACCESS_LOCAL_WRITE));
    REFUSES(EFAULT, ibv_reg_mr(pd, NULL, 1, 0));
    REFUSES(EINVAL, ibv_reg_mr(pd, memory, 1, IBV_ACCESS_REMOTE_WRITE));
    REFUSES(EINVAL, ibv_reg_mr(pd, memory, SIZE_MAX, 0));
    CHECK(ibv_reg_mr(pd, pages, 1 << 16, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING));
}

SCENE(ANY, a_bad_key_address_or_length_is_an_access_error)
{
    open_device();
    struct ibv_mr *small = ibv_reg_mr(pd, (void *)HALF, 100, ALL_RIGHTS), *readable = ibv_reg_mr(pd, (void *)HALF, 100, IBV_ACCESS_REMOTE_READ);
    struct ibv_mr *foreign = ibv_reg_mr(ibv_alloc_pd(context), (void *)HALF, 100, ALL_RIGHTS), *gone = ibv_reg_mr(pd, (void *)HALF, 100, ALL_RIGHTS);
    const struct { uint64_t address; uint32_t key, length; } cases[] = {
        { HALF, small->rkey ^ 1, 8 }, { HALF - 1, small->rkey, 8 }, { HALF, small->rkey, 101 }, { 0, small->rkey, 8 },
        { HALF, readable->rkey, 8 }, { HALF, foreign->rkey, 8 }, { HALF, gone->rkey, 8 },
    };
    MUST(ibv_dereg_mr(gone));
    for (size_t place = 0; place < sizeof cases / sizeof *cases; place++)
        CHECK(write_to(new_pair().a, cases[place].address, cases[place].key, cases[place].length) == IBV_WC_REM_ACCESS_ERR);
    CHECK(is_untouched());
}

SCENE(SOFT, the_responder_hears_of_an_access_error)
{
    open_device();
    Pair pair = new_pair();
    CHECK(write_to(pair.a, UINT64_MAX - 3, mr->rkey, 8) == IBV_WC_REM_ACCESS_ERR);
    expect_event(IBV_EVENT_QP_ACCESS_ERR, pair.b);
    struct ibv_qp_attr found;
    MUST(ibv_query_qp(pair.b, &found, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
    CHECK(found.qp_state == IBV_QPS_ERR && pair.b->state == IBV_QPS_ERR);
}

SCENE(ANY, a_window_of_type_1_serves_its_domain_until_it_is_bound_again)
{
    open_device();
    Pair pair = new_pair();
    struct ibv_mw *window = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
    struct ibv_mw_bind wanted = { 5, IBV_SEND_SIGNALED, { mr, HALF, 100, IBV_ACCESS_REMOTE_WRITE } };
    MUST(ibv_bind_mw(pair.b, window, &wanted));
    struct ibv_wc done = completion(pair.b->send_cq);
    CHECK(done.status == IBV_WC_SUCCESS && done.opcode == IBV_WC_BIND_MW && done.wr_id == 5);
    uint32_t first = window->rkey;
    MUST(write_to(new_pair().a, HALF, first, 100));
    CHECK(ibv_dereg_mr(mr));
    MUST(ibv_bind_mw(pair.b, window, &wanted) || completion(pair.b->send_cq).status);
    MUST(write_to(pair.a, HALF, window->rkey, 100));
    CHECK(write_to(pair.a, HALF, first, 100) == IBV_WC_REM_ACCESS_ERR);
    MUST(ibv_dealloc_mw(window));
}

SCENE(ANY, a_window_of_type_2_serves_until_the_peer_invalidates_it)
{
    open_device();
    Pair pair = new_pair();
    struct ibv_mw *window = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
    uint32_t key = ibv_inc_rkey(window->rkey);
    post(pair.b, (struct ibv_send_wr){ .opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED,
                                       .bind_mw = { window, key, { mr, HALF, 100, IBV_ACCESS_REMOTE_WRITE } } });
    MUST(completion(pair.b->send_cq).status || write_to(pair.a, HALF, key, 100));
    post_receive(pair.b, 0);
    post(pair.a, (struct ibv_send_wr){ .opcode = IBV_WR_SEND_WITH_INV, .invalidate_rkey = key });
    CHECK(completion(pair.b->recv_cq).invalidated_rkey == key);
    CHECK(write_to(pair.a, HALF, key, 100) == IBV_WC_REM_ACCESS_ERR);
}

SCENE(SOFT, closing_a_context_takes_its_memory_from_the_peer)
{
    open_device();
    struct ibv_context *closed = context;
    struct ibv_qp_init_attr wanted = usual();
    struct ibv_qp *target = ibv_create_qp(pd, &wanted);
    uint64_t address = HALF;
    uint32_t key = mr->rkey;
    open_device();
    wanted = usual();
    struct ibv_qp *writer = join(ibv_create_qp(pd, &wanted), target).a;
    MUST(write_to(writer, address, key, 8));
    int events = closed->async_fd;
    MUST(ibv_close_device(closed) || munmap((void *)address, SIZE / 2));
    FAILS(EBADF, fcntl(events, F_GETFD));
    CHECK(write_to(writer, address, key, 8) == IBV_WC_RETRY_EXC_ERR);
}

/* Today's ibv_rc_pingpong needs these, which are newer than the installed headers. */
SCENE(SOFT, a_buffer_from_the_library_can_be_registered)
{
    void *(*allocate)(struct ibv_pd *, size_t, void **) = dlvsym(RTLD_DEFAULT, "ibv_alloc_buf", "IBVERBS_1.17"), *buffer;
    struct ibv_mr *(*register_it)(struct ibv_pd *, void *, void *, size_t, int) = dlvsym(RTLD_DEFAULT, "ibv_reg_buf_mr", "IBVERBS_1.17");
    void (*release)(void *) = dlvsym(RTLD_DEFAULT, "ibv_free_buf", "IBVERBS_1.17");
    open_device();
    char *start = allocate(pd, 100, &buffer);
    struct ibv_mr *region = register_it(pd, buffer, start, 100, ALL_RIGHTS);
    CHECK(region && !write_to(new_pair().a, (uintptr_t)start, region->rkey, 100) && !memcmp(start, memory, 100) && !ibv_dereg_mr(region));
    release(buffer);
}
