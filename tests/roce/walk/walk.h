/* What the scenes share. An ID's context is its name. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct rdma_cm_id Id;
typedef struct rdma_event_channel Channel;
typedef struct rdma_conn_param ConnParam;

#define MUST(call) ((call) ? err(1, "%s:%d: %s", __func__, __LINE__, #call) : (void)0)
#define FAILS(code, call) (errno = 0, (call) == -1 && errno == code ? (void)0 : err(1, "%s is not -1 with %s", #call, #code))
/* Prints the call, and "ok" or its errno. */
#define TRY(call) (errno = 0, show_result(#call, (call)))
#define SHOW(value) printf("%s = %ld\n", #value, (long)(value))
#define FIELD(of, field) printf(" %s=%u", #field, (unsigned)(of).field)
#define OPTION(id, name, type, value) \
    rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_##name, &(type){ value }, sizeof(type))
#define DATA(length) .private_data = pattern, .private_data_len = length

/* Milliseconds. It only turns a hang into a failure. */
enum { TIMEOUT = 30000 };
/* Outside the range from which ports are picked. */
enum { PORT = 7001, OTHER_PORT, CLOSED_PORT };

/* This host's addresses on the RDMA port. */
extern const char *own, *own6;
/* Each side has its channel, so that no order between the two shows. */
extern Channel *clients, *servers;
extern unsigned char pattern[255];

/* report.c */
void show_result(const char *call, long result);
void show_address(const char *name, const struct sockaddr *address);
void show_id(Id *id);
void show_path(Id *id);
void show_event(const struct rdma_cm_event *event);
void show_attributes(const struct ibv_qp_attr *attributes);
void show_qp(Id *id);
void show_state(Id *id);
void show_step(Id *id, enum ibv_qp_state state);
struct ibv_qp_attr query(struct ibv_qp *qp);

/* steps.c */
struct sockaddr *at(const char *ip, int port);
bool is_readable(Channel *channel, int milliseconds);
struct rdma_cm_event *take(Channel *channel);
void await(Channel *channel, enum rdma_cm_event_type kind);
Id *next(Channel *channel);
void settle(void);
void show_rest(Channel *channel);
Id *new_id(Channel *channel, char *name, enum rdma_port_space space);
Id *listening(enum rdma_port_space space, const char *ip, int port);
Id *route(Id *id, const char *ip, int port);
Id *routed(enum rdma_port_space space, int port);
struct ibv_qp_init_attr *sizes(enum ibv_qp_type type);
Id *with_qp(Id *id);
Id *request(void);
void connect_pair(Id *client, Id **server);
struct ibv_qp *own_qp(Id *id, enum ibv_qp_type type);
void drive(Id *id, struct ibv_qp *qp);
void post(Id *id, bool sends);
void show_completion(struct ibv_cq *queue);
void exchange(Id *client, Id *server);
void end(Id *id);

/* Scenes run in the order of their names, each in a process of its own. */
enum audience { BOTH, IBCM_ONLY, ON_REQUEST };
void add_scene(const char *name, enum audience audience, void (*play)(void));
#define SCENE(audience, name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_scene(#name, audience, name); } \
    static void name(void)
