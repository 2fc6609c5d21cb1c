// The least that any CM in userspace must do: three MADs a connection, through libibumad.
//
//   mads                        answers until it is killed
//   mads IP COUNT IN_FLIGHT     prints the rate as JSON
#include <arpa/inet.h>
#include <infiniband/umad.h>
#include <infiniband/umad_cm.h>
#include <infiniband/umad_types.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MUST(call) do { if (!(call)) { perror(#call); exit(1); } } while (0)

// A lab guest's IPv4 address follows its link-local one.
enum { IPV4_GID_INDEX = 1, MAD_SIZE = 256, PATIENCE_MS = 60000 };

static int port, agent;
static struct ib_user_mad *frame;

static void send_to_peer(uint16_t attribute) {
    static uint64_t transaction;
    *(struct umad_hdr *)umad_get_mad(frame) = (struct umad_hdr){
        .base_version = UMAD_BASE_VERSION, .mgmt_class = UMAD_CLASS_CM, .class_version = 2,
        .method = UMAD_METHOD_SEND, .tid = htobe64(++transaction), .attr_id = htons(attribute)};
    frame->addr.qpn = htonl(1);
    frame->addr.qkey = htonl(UMAD_QKEY);
    frame->addr.hop_limit = 64;
    frame->addr.traffic_class = frame->addr.flow_label = 0;
    MUST(!umad_send(port, agent, frame, MAD_SIZE, 0, 0));
}

// Leaves the sender's address in the frame.
static uint16_t receive(int patience) {
    int length = MAD_SIZE;
    MUST(umad_recv(port, frame, &length, patience) >= 0);
    return ntohs(((struct umad_hdr *)umad_get_mad(frame))->attr_id);
}

static void exchange(int count, int in_flight) {
    for (int begun = 0, done = 0; done < count; done++) {
        for (; begun < count && begun - done < in_flight; begun++)
            send_to_peer(UMAD_CM_ATTR_REQ);
        MUST(receive(PATIENCE_MS) == UMAD_CM_ATTR_REP);
        send_to_peer(UMAD_CM_ATTR_RTU);
    }
}

int main(int argc, char **argv) {
    MUST(argc == 1 || argc == 4);
    long methods[16 / sizeof(long)] = {1 << UMAD_METHOD_SEND};
    MUST((port = umad_open_port("rxe0", 1)) >= 0);
    MUST((agent = umad_register(port, UMAD_CLASS_CM, 2, 0, methods)) >= 0);
    MUST(frame = calloc(1, umad_size() + MAD_SIZE));
    if (argc == 1) {
        puts("listening");
        fflush(stdout);
        for (;;)
            if (receive(-1) == UMAD_CM_ATTR_REQ)
                send_to_peer(UMAD_CM_ATTR_REP);
    }
    frame->addr.grh_present = 1;
    frame->addr.gid_index = IPV4_GID_INDEX;
    frame->addr.gid[10] = frame->addr.gid[11] = 0xff;
    MUST(inet_pton(AF_INET, argv[1], &frame->addr.gid[12]) == 1);
    exchange(1, 1);
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    exchange(atoi(argv[2]), atoi(argv[3]));
    clock_gettime(CLOCK_MONOTONIC, &end);
    double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9;
    printf("{\"per_second\":%.2f}\n", atoi(argv[2]) / seconds);
}
