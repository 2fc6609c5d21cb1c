// What the programs that connect in the lab share, so that all make the same queue pair.
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MUST(call) do { if (!(call)) { perror(#call); exit(1); } } while (0)

enum { DEPTH = 16 };

static struct ibv_pd *domain;
static struct ibv_cq *completions;

static inline void open_device(struct ibv_context *device) {
    MUST(domain = ibv_alloc_pd(device));
    MUST(completions = ibv_create_cq(device, 2 * DEPTH, NULL, NULL, 0));
}

static inline struct ibv_qp_init_attr queue_pair_settings(void) {
    return (struct ibv_qp_init_attr){
        .send_cq = completions, .recv_cq = completions, .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1}};
}

static inline double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static inline int ascending(const void *one, const void *other) {
    return (*(double *)one > *(double *)other) - (*(double *)one < *(double *)other);
}

// Of all threads on this host, the kernel's too.
static inline long context_switches(void) {
    char line[256];
    long count = -1;
    FILE *totals = fopen("/proc/stat", "r");
    MUST(totals);
    while (fgets(line, sizeof line, totals) && sscanf(line, "ctxt %ld", &count) != 1)
        ;
    MUST(count >= 0 && !fclose(totals));
    return count;
}
