/* Loading the library, forking, and ending. */
#include "verbs.h"
#include <infiniband/efadv.h>
#include <infiniband/mlx5dv.h>

SCENE(ANY, it_is_found_by_dlopen_and_vendors_libraries_decline_it)
{
    open_device();
    void *library = dlopen("libibverbs.so.1", RTLD_NOW);
    CHECK(library && dlvsym(library, "ibv_open_device", "IBVERBS_1.1") == (void *)ibv_open_device);
    CHECK(dlsym(library, "ibv_open_device") == (void *)ibv_open_device && dlvsym(library, "ibv_open_device", "IBVERBS_1.0"));
    CHECK(dlopen("libibverbs.so", RTLD_NOW) == library && dlopen("librdmacm.so", RTLD_NOW) == dlopen("librdmacm.so.1", RTLD_NOW));
    CHECK(!mlx5dv_is_supported(context->device));
    CHECK(efadv_query_device(context, &(struct efadv_device_attr){ 0 }, sizeof(struct efadv_device_attr)) == EOPNOTSUPP);
}

SCENE(ANY, names_and_rates_are_those_of_rdma_core)
{
    CHECK(!strcmp(ibv_wc_status_str(IBV_WC_RETRY_EXC_ERR), "transport retry counter exceeded") && !strcmp(ibv_wc_status_str(-1), "unknown"));
    CHECK(!strcmp(ibv_event_type_str(IBV_EVENT_GID_CHANGE), "GID table change") && !strcmp(ibv_port_state_str(IBV_PORT_ACTIVE), "active"));
    CHECK(!strcmp(ibv_node_type_str(IBV_NODE_RNIC), "iWARP NIC") && !strcmp(ibv_node_type_str(IBV_NODE_UNKNOWN), "unknown"));
    CHECK(ibv_rate_to_mult(IBV_RATE_40_GBPS) == 16 && mult_to_ibv_rate(12) == IBV_RATE_30_GBPS && mult_to_ibv_rate(-1) == IBV_RATE_MAX);
    CHECK(ibv_rate_to_mbps(IBV_RATE_100_GBPS) == 103125 && mbps_to_ibv_rate(637500) == IBV_RATE_600_GBPS && ibv_rate_to_mbps(IBV_RATE_MAX) == -1);
}

SCENE(SOFT, a_child_loses_what_it_inherits_and_gets_a_device_of_its_own)
{
    open_device();
    Pair pair = new_pair();
    union ibv_gid parents = own_address().grh.dgid;
    pid_t child = fork();
    if (child == 0) {
        struct ibv_send_wr *refused;
        CHECK(ibv_post_send(pair.a, &(struct ibv_send_wr){ 0 }, &refused) == EINVAL && ibv_poll_cq(pair.a->send_cq, 1, &(struct ibv_wc){ 0 }) < 0);
        MUST(ibv_destroy_qp(pair.a) || ibv_dereg_mr(mr) || ibv_close_device(context));
        open_device();
        CHECK(own_address().grh.dgid.global.interface_id != parents.global.interface_id);
        exit(write_to(new_pair().a, (uintptr_t)memory + SIZE / 2, mr->rkey, 8));
    }
    succeeds(child);
    MUST(write_to(pair.a, (uintptr_t)memory + SIZE / 2, mr->rkey, 8));
}

static int witness[2];

static void *work_after_main(void *main_thread)
{
    MUST(pthread_join((pthread_t)main_thread, NULL) || usleep(50000));
    MUST(write_to(new_pair().a, (uintptr_t)memory + SIZE / 2, mr->rkey, 8));
    CHECK(write(witness[1], "", 1) == 1);
    return NULL;
}

SCENE(ANY, a_process_ends_with_its_last_thread)
{
    MUST(pipe(witness));
    pid_t child = fork();
    if (child == 0) {
        open_device();
        MUST(pthread_create(&(pthread_t){ 0 }, NULL, work_after_main, (void *)pthread_self()));
        pthread_exit(NULL);
    }
    succeeds(child);
    CHECK(is_readable(witness[0], 0));
}
