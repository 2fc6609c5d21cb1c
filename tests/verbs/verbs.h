/* What the scenes share. Each checks itself, on the first device, with queue pairs that are
 * connected to each other. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : err(1, "%s:%d: %s", __FILE__, __LINE__, #holds))
#define MUST(call) CHECK(!(call))
#define FAILS(code, call) (errno = 0, CHECK((call) == -1 && errno == code))
#define REFUSES(code, call) (errno = 0, CHECK(!(call) && errno == code))

enum { SIZE = 16384, DEPTH = 16 };
enum { ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

extern struct ibv_context *context;
extern struct ibv_pd *pd;
/* SIZE bytes with all rights, and with the right to bind windows. */
extern struct ibv_mr *mr;
extern unsigned char *memory;

typedef struct { struct ibv_qp *a, *b; } Pair;

void open_device(void);
struct ibv_ah_attr own_address(void);
struct ibv_cq *new_cq(struct ibv_comp_channel *channel);
/* For an RC queue pair with two completion queues of its own. */
struct ibv_qp_init_attr usual(void);
void to_rtr(struct ibv_qp *qp, struct ibv_qp *peer);
void to_rts(struct ibv_qp *qp);
Pair join(struct ibv_qp *a, struct ibv_qp *b);
Pair new_pair(void);
struct ibv_sge *part(size_t offset, uint32_t length);
void post(struct ibv_qp *qp, struct ibv_send_wr request);
void post_receive(struct ibv_qp *qp, uint64_t id);
void send_message(struct ibv_qp *qp, int flags);
struct ibv_wc completion(struct ibv_cq *cq);
/* Writes the first bytes of our memory, and gives the status. */
int write_to(struct ibv_qp *qp, uint64_t address, uint32_t key, uint32_t length);
bool is_empty(struct ibv_cq *cq);
bool is_readable(int descriptor, int milliseconds);
void expect_event(enum ibv_event_type type, void *object);
void succeeds(pid_t child);

/* Those for ANY device pass on Linux's rxe too. */
enum audience { ANY, SOFT };
void add_scene(const char *name, enum audience audience, void (*play)(void));
#define SCENE(audience, name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_scene(#name, audience, name); } \
    static void name(void)
