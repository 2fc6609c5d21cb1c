// The least that any CM in userspace must do: five MADs a connection, through umad.
//
//   mads WAY PAIRS                        answers until it is killed
//   mads WAY PAIRS IP COUNT IN_FLIGHT     prints the rates and the context switches as JSON
//
// Each connection takes a queue pair to RTS, and PAIRS of them are made ahead, in INIT. WAY is
// "direct", or "relayed" for another process that passes each MAD on, as a broker must.
#include <arpa/inet.h>
#include <infiniband/umad.h>
#include <infiniband/umad_cm.h>
#include <infiniband/umad_types.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "bench.h"

// A lab guest's IPv4 address follows its link-local one.
enum { IPV4_GID_INDEX = 1, MAX_PAIRS = 4096 };

typedef struct { struct ib_user_mad header; struct umad_packet mad; } Frame;

static int descriptor, agent;
static struct ibv_qp *pairs[MAX_PAIRS];
static int made, claimed, readied, flushed, destroyed;

static void make_pair(void) {
    if (!domain) {
        struct ibv_device **devices = ibv_get_device_list(NULL);
        struct ibv_context *device;
        MUST(devices && *devices && (device = ibv_open_device(*devices)));
        open_device(device);
    }
    struct ibv_qp_init_attr wanted = queue_pair_settings();
    MUST(made < MAX_PAIRS && (pairs[made] = ibv_create_qp(domain, &wanted)));
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1};
    MUST(!ibv_modify_qp(pairs[made++], &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
}

static void claim_pair(void) {
    if (claimed++ == made)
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
    MUST(!ibv_modify_qp(pairs[readied], &path, mask));
}

static void ready_to_send(void) {
    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_RTS, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7, .max_rd_atomic = DEPTH};
    int mask = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
               IBV_QP_MAX_QP_RD_ATOMIC;
    MUST(!ibv_modify_qp(pairs[readied++], &attributes, mask));
}

static void send_to(ib_mad_addr_t peer, uint16_t attribute) {
    static uint64_t transaction;
    peer.qpn = htonl(1);
    peer.qkey = htonl(UMAD_QKEY);
    peer.hop_limit = 64;
    peer.traffic_class = peer.flow_label = 0;
    Frame frame = {
        .header = {.agent_id = agent, .addr = peer},
        .mad.mad_hdr = {.base_version = UMAD_BASE_VERSION, .mgmt_class = UMAD_CLASS_CM, .class_version = 2,
                        .method = UMAD_METHOD_SEND, .tid = htobe64(++transaction), .attr_id = htons(attribute)}};
    MUST(write(descriptor, &frame, sizeof frame) == sizeof frame);
}

static void flush_pair(void) {
    MUST(!ibv_modify_qp(pairs[flushed++], &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
}

// Waits for a MAD, and does what it calls for. Returns 1 for a REP or DREP.
static int answer_next(void) {
    Frame frame;
    MUST(poll(&(struct pollfd){.fd = descriptor, .events = POLLIN}, 1, -1) == 1);
    MUST(read(descriptor, &frame, sizeof frame) == sizeof frame);
    uint16_t kind = ntohs(frame.mad.mad_hdr.attr_id);
    if (kind == UMAD_CM_ATTR_REQ)
        claim_pair();
    if (kind == UMAD_CM_ATTR_REQ || kind == UMAD_CM_ATTR_REP) {
        ready_to_receive(&frame.header.addr);
        // The earliest that is safe, so that the last transition overlaps the peer's work.
        send_to(frame.header.addr, kind == UMAD_CM_ATTR_REQ ? UMAD_CM_ATTR_REP : UMAD_CM_ATTR_RTU);
        ready_to_send();
    }
    if (kind == UMAD_CM_ATTR_DREQ) {
        flush_pair();
        send_to(frame.header.addr, UMAD_CM_ATTR_DREP);
    }
    if (kind == UMAD_CM_ATTR_DREQ || kind == UMAD_CM_ATTR_DREP)
        MUST(!ibv_destroy_qp(pairs[destroyed++]));
    return kind == UMAD_CM_ATTR_REP || kind == UMAD_CM_ATTR_DREP;
}

// Sends `count` REQs or DREQs, and returns how many were answered in a second.
static double exchange(ib_mad_addr_t peer, uint16_t kind, int count, int in_flight) {
    double start = now_ms();
    for (int begun = 0, done = 0; done < count; done += answer_next())
        for (; begun < count && begun - done < in_flight; begun++) {
            kind == UMAD_CM_ATTR_REQ ? claim_pair() : flush_pair();
            send_to(peer, kind);
        }
    return count * 1e3 / (now_ms() - start);
}

// Leaves the port to a child, which copies frames both ways until its parent is gone.
static void start_relay(void) {
    int ends[2];
    MUST(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    pid_t child = fork();
    MUST(child >= 0);
    close(ends[child != 0]);
    if (child) {
        close(descriptor);
        descriptor = ends[0];
        return;
    }
    struct pollfd sides[2] = {{.fd = descriptor, .events = POLLIN}, {.fd = ends[1], .events = POLLIN}};
    for (Frame frame; poll(sides, 2, -1) > 0;)
        for (int side = 0; side < 2; side++)
            if (sides[side].revents && (read(sides[side].fd, &frame, sizeof frame) != sizeof frame ||
                                        write(sides[!side].fd, &frame, sizeof frame) != sizeof frame))
                _exit(0);
    _exit(1);
}

int main(int argc, char **argv) {
    MUST(argc == 3 || argc == 6);
    long methods[16 / sizeof(long)] = {1 << UMAD_METHOD_SEND};
    int port = umad_open_port("rxe0", 1);
    MUST(port >= 0 && (agent = umad_register(port, UMAD_CLASS_CM, 2, 0, methods)) >= 0);
    descriptor = umad_get_fd(port);
    if (!strcmp(argv[1], "relayed"))
        start_relay();
    while (made < atoi(argv[2]))
        make_pair();
    if (argc == 3) {
        puts("listening");
        fflush(stdout);
        for (;;)
            answer_next();
    }
    ib_mad_addr_t peer = {.grh_present = 1, .gid_index = IPV4_GID_INDEX, .gid[10] = 0xff, 0xff};
    MUST(inet_pton(AF_INET, argv[3], &peer.gid[12]) == 1);
    int count = atoi(argv[4]), in_flight = atoi(argv[5]);
    exchange(peer, UMAD_CM_ATTR_REQ, 1, 1);
    long switches = context_switches();
    double connects = exchange(peer, UMAD_CM_ATTR_REQ, count, in_flight);
    double disconnects = exchange(peer, UMAD_CM_ATTR_DREQ, count, in_flight);
    printf("{\"per_second\":%.2f,\"disconnects\":%.2f,\"switches\":%.2f}\n", connects, disconnects,
           (double)(context_switches() - switches) / count);
}
