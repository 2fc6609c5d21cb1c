// The least that any CM in userspace must do: three MADs a connection, through umad.
//
//   mads BATCH PAIRS                        answers until it is killed
//   mads BATCH PAIRS IP COUNT IN_FLIGHT     prints the rate as JSON
//
// Each read and each write takes up to BATCH MADs, by readv and writev. Unless PAIRS is "none",
// each connection also takes a queue pair to RTS, and that many are made ahead, in INIT.
#include <arpa/inet.h>
#include <infiniband/umad.h>
#include <infiniband/umad_cm.h>
#include <infiniband/umad_types.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

#include "bench.h"

// A lab guest's IPv4 address follows its link-local one.
enum { IPV4_GID_INDEX = 1, MOST = 64, MOST_PAIRS = 4096 };

typedef struct { struct ib_user_mad header; struct umad_packet mad; } Frame;

static int descriptor, agent, batch, unsent;
static Frame received[MOST], outgoing[MOST];
static struct iovec to_read[MOST], to_write[MOST];

static bool has_pairs;
static struct ibv_qp *pairs[MOST_PAIRS];
static int made, claimed, readied;

static void make_pair(void) {
    if (!domain) {
        struct ibv_device **devices = ibv_get_device_list(NULL);
        struct ibv_context *device;
        MUST(devices && *devices && (device = ibv_open_device(*devices)));
        open_device(device);
    }
    struct ibv_qp_init_attr wanted = queue_pair_settings();
    MUST(made < MOST_PAIRS && (pairs[made] = ibv_create_qp(domain, &wanted)));
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1};
    MUST(!ibv_modify_qp(pairs[made++], &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
}

static void claim_pair(void) {
    if (has_pairs && claimed++ == made)
        make_pair();
}

// No packet follows, so the peer's number and PSN do not matter.
static void ready_to_receive(const ib_mad_addr_t *peer) {
    struct ibv_qp_attr path = {
        .qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = 2, .max_dest_rd_atomic = DEPTH,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = IPV4_GID_INDEX, .hop_limit = 64}}};
    memcpy(path.ah_attr.grh.dgid.raw, peer->gid, sizeof peer->gid);
    int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    MUST(!has_pairs || !ibv_modify_qp(pairs[readied], &path, mask));
}

static void ready_to_send(void) {
    struct ibv_qp_attr terms = {
        .qp_state = IBV_QPS_RTS, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7, .max_rd_atomic = DEPTH};
    int mask = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
               IBV_QP_MAX_QP_RD_ATOMIC;
    MUST(!has_pairs || !ibv_modify_qp(pairs[readied++], &terms, mask));
}

static void flush(void) {
    MUST(!unsent || writev(descriptor, to_write, unsent) == (ssize_t)(unsent * sizeof(Frame)));
    unsent = 0;
}

static void send_to(ib_mad_addr_t peer, uint16_t attribute) {
    static uint64_t transaction;
    peer.qpn = htonl(1);
    peer.qkey = htonl(UMAD_QKEY);
    peer.hop_limit = 64;
    peer.traffic_class = peer.flow_label = 0;
    outgoing[unsent].header = (struct ib_user_mad){.agent_id = agent, .addr = peer};
    outgoing[unsent].mad.mad_hdr = (struct umad_hdr){
        .base_version = UMAD_BASE_VERSION, .mgmt_class = UMAD_CLASS_CM, .class_version = 2,
        .method = UMAD_METHOD_SEND, .tid = htobe64(++transaction), .attr_id = htons(attribute)};
    if (++unsent == batch)
        flush();
}

// Answers each MAD that is `asked` with `answer`, and counts those.
static int answer_next(uint16_t asked, uint16_t answer) {
    flush();
    MUST(poll(&(struct pollfd){.fd = descriptor, .events = POLLIN}, 1, -1) == 1);
    ssize_t length = readv(descriptor, to_read, batch), count = 0;
    MUST(length > 0);
    for (Frame *frame = received; frame < received + length / sizeof(Frame); frame++)
        if (ntohs(frame->mad.mad_hdr.attr_id) == asked) {
            if (asked == UMAD_CM_ATTR_REQ)
                claim_pair();
            ready_to_receive(&frame->header.addr);
            // The earliest that is safe, so that the last transition overlaps the peer's work.
            send_to(frame->header.addr, answer);
            ready_to_send();
            count++;
        }
    return count;
}

static void exchange(ib_mad_addr_t peer, int count, int in_flight) {
    for (int begun = 0, done = 0; done < count;) {
        for (; begun < count && begun - done < in_flight; begun++) {
            claim_pair();
            send_to(peer, UMAD_CM_ATTR_REQ);
        }
        done += answer_next(UMAD_CM_ATTR_REP, UMAD_CM_ATTR_RTU);
    }
    flush();
}

int main(int argc, char **argv) {
    MUST((argc == 3 || argc == 6) && (batch = atoi(argv[1])) >= 1 && batch <= MOST);
    long methods[16 / sizeof(long)] = {1 << UMAD_METHOD_SEND};
    int port = umad_open_port("rxe0", 1);
    MUST(port >= 0 && (agent = umad_register(port, UMAD_CLASS_CM, 2, 0, methods)) >= 0);
    descriptor = umad_get_fd(port);
    for (int place = 0; place < MOST; place++) {
        to_read[place] = (struct iovec){&received[place], sizeof(Frame)};
        to_write[place] = (struct iovec){&outgoing[place], sizeof(Frame)};
    }
    has_pairs = strcmp(argv[2], "none") != 0;
    while (made < atoi(argv[2]))
        make_pair();
    if (argc == 3) {
        puts("listening");
        fflush(stdout);
        for (;;)
            answer_next(UMAD_CM_ATTR_REQ, UMAD_CM_ATTR_REP);
    }
    ib_mad_addr_t peer = {.grh_present = 1, .gid_index = IPV4_GID_INDEX, .gid[10] = 0xff, 0xff};
    MUST(inet_pton(AF_INET, argv[3], &peer.gid[12]) == 1);
    exchange(peer, 1, 1);
    double start = now_ms();
    exchange(peer, atoi(argv[4]), atoi(argv[5]));
    printf("{\"per_second\":%.2f}\n", atoi(argv[4]) * 1e3 / (now_ms() - start));
}
