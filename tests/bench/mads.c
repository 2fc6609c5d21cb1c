// The least that any CM in userspace must do: three MADs a connection, through umad.
//
//   mads BATCH                        answers until it is killed
//   mads BATCH IP COUNT IN_FLIGHT     prints the rate as JSON
//
// Each read and each write takes up to BATCH MADs, by readv and writev.
#include <arpa/inet.h>
#include <infiniband/umad.h>
#include <infiniband/umad_cm.h>
#include <infiniband/umad_types.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <time.h>

#define MUST(call) do { if (!(call)) { perror(#call); exit(1); } } while (0)

// A lab guest's IPv4 address follows its link-local one.
enum { IPV4_GID_INDEX = 1, MOST = 64 };

typedef struct { struct ib_user_mad header; struct umad_packet mad; } Frame;

static int descriptor, agent, batch, unsent;
static Frame received[MOST], outgoing[MOST];
static struct iovec to_read[MOST], to_write[MOST];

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
            send_to(frame->header.addr, answer);
            count++;
        }
    return count;
}

static void exchange(ib_mad_addr_t peer, int count, int in_flight) {
    for (int begun = 0, done = 0; done < count;) {
        for (; begun < count && begun - done < in_flight; begun++)
            send_to(peer, UMAD_CM_ATTR_REQ);
        done += answer_next(UMAD_CM_ATTR_REP, UMAD_CM_ATTR_RTU);
    }
    flush();
}

int main(int argc, char **argv) {
    MUST((argc == 2 || argc == 5) && (batch = atoi(argv[1])) >= 1 && batch <= MOST);
    long methods[16 / sizeof(long)] = {1 << UMAD_METHOD_SEND};
    int port = umad_open_port("rxe0", 1);
    MUST(port >= 0 && (agent = umad_register(port, UMAD_CLASS_CM, 2, 0, methods)) >= 0);
    descriptor = umad_get_fd(port);
    for (int place = 0; place < MOST; place++) {
        to_read[place] = (struct iovec){&received[place], sizeof(Frame)};
        to_write[place] = (struct iovec){&outgoing[place], sizeof(Frame)};
    }
    if (argc == 2) {
        puts("listening");
        fflush(stdout);
        for (;;)
            answer_next(UMAD_CM_ATTR_REQ, UMAD_CM_ATTR_REP);
    }
    ib_mad_addr_t peer = {.grh_present = 1, .gid_index = IPV4_GID_INDEX, .gid[10] = 0xff, 0xff};
    MUST(inet_pton(AF_INET, argv[2], &peer.gid[12]) == 1);
    exchange(peer, 1, 1);
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    exchange(peer, atoi(argv[3]), atoi(argv[4]));
    clock_gettime(CLOCK_MONOTONIC, &end);
    double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9;
    printf("{\"per_second\":%.2f}\n", atoi(argv[3]) / seconds);
}
