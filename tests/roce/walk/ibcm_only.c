/* What crashes Linux's library, and what only ours promises. These scenes check themselves. */
#include "walk.h"
#include <dirent.h>
#include <rdma/rsocket.h>

#define INVALID(call) FAILS(EINVAL, call)

SCENE(IBCM_ONLY, null_pointers)
{
    struct rdma_cm_event *event;
    struct rdma_addrinfo *found;
    struct ibv_qp_attr attributes = { .qp_state = IBV_QPS_INIT };
    struct ibv_srq_init_attr shared = { 0 };
    struct ibv_ece ece = { 1, 1, 0 };
    struct sockaddr *address = at(own, PORT);
    int mask;
    Id *idle = new_id(clients = rdma_create_event_channel(), "idle", RDMA_PS_TCP), *id = routed(RDMA_PS_TCP, PORT), *made;

    INVALID(rdma_create_id(clients, NULL, NULL, RDMA_PS_TCP)), INVALID(rdma_destroy_id(NULL));
    INVALID(rdma_get_cm_event(NULL, &event)), INVALID(rdma_migrate_id(NULL, clients));
    INVALID(rdma_bind_addr(NULL, address)), INVALID(rdma_listen(NULL, 1));
    INVALID(rdma_resolve_addr(NULL, NULL, address, 1)), INVALID(rdma_resolve_route(NULL, 1));
    INVALID(rdma_connect(NULL, NULL)), INVALID(rdma_accept(NULL, NULL)), INVALID(rdma_establish(NULL));
    INVALID(rdma_reject(NULL, NULL, 0)), INVALID(rdma_reject_ece(NULL, NULL, 0));
    INVALID(rdma_notify(NULL, IBV_EVENT_COMM_EST)), INVALID(rdma_disconnect(NULL));
    INVALID(rdma_join_multicast(NULL, address, NULL)), INVALID(rdma_leave_multicast(NULL, address));
    INVALID(rdma_join_multicast_ex(id, NULL, NULL)), INVALID(OPTION(NULL, TOS, uint8_t, 1));
    INVALID(rdma_set_local_ece(NULL, &ece)), INVALID(rdma_get_remote_ece(NULL, &ece));
    INVALID(rdma_create_qp(NULL, NULL, sizes(IBV_QPT_RC))), INVALID(rdma_create_qp(id, NULL, NULL));
    INVALID(rdma_create_qp_ex(id, NULL)), INVALID(rdma_create_srq_ex(id, NULL));
    INVALID(rdma_create_srq(NULL, NULL, &shared)), INVALID(rdma_create_srq(id, NULL, NULL));
    INVALID(rdma_init_qp_attr(NULL, &attributes, &mask)), INVALID(rdma_init_qp_attr(id, NULL, &mask));
    INVALID(rdma_init_qp_attr(id, &attributes, NULL)), INVALID(rdma_getaddrinfo(own, "1", NULL, NULL));
    MUST(rdma_getaddrinfo(own, "1", NULL, &found));
    INVALID(rdma_create_ep(NULL, found, NULL, NULL)), INVALID(rdma_create_ep(&made, NULL, NULL, NULL));
    INVALID(rdma_get_request(NULL, &made)), INVALID(rdma_get_request(new_id(NULL, "", RDMA_PS_TCP), NULL));
    rdma_destroy_event_channel(NULL), rdma_destroy_ep(NULL), rdma_free_devices(NULL);
    rdma_destroy_qp(NULL), rdma_destroy_qp(id), rdma_destroy_srq(NULL), rdma_destroy_srq(id);
    MUST(rdma_get_src_port(NULL) || rdma_get_dst_port(NULL));

    /* These need a device. */
    INVALID(rdma_resolve_route(idle, 1));
    INVALID(rdma_connect(idle, NULL)), INVALID(rdma_accept(idle, NULL)), INVALID(rdma_disconnect(idle));
    INVALID(rdma_create_qp(idle, NULL, sizes(IBV_QPT_RC))), INVALID(rdma_create_srq(idle, NULL, &shared));
}

/* On Linux the request is lost, and rdma_get_cm_event hangs. */
SCENE(IBCM_ONLY, listener_migrates_with_a_request)
{
    Channel *third = rdma_create_event_channel();
    clients = rdma_create_event_channel(), servers = rdma_create_event_channel();
    Id *listener = listening(RDMA_PS_TCP, own, PORT);
    MUST(rdma_connect(with_qp(routed(RDMA_PS_TCP, PORT)), NULL) || !is_readable(servers, TIMEOUT));
    MUST(rdma_migrate_id(listener, third) || is_readable(servers, 0));
    MUST(rdma_accept(with_qp(take(third)->id), NULL));
    await(clients, RDMA_CM_EVENT_ESTABLISHED), await(third, RDMA_CM_EVENT_ESTABLISHED);
}

/* On Linux the reply is then lost, and the exit takes over a minute. */
SCENE(IBCM_ONLY, establishing_too_soon)
{
    clients = rdma_create_event_channel(), servers = rdma_create_event_channel();
    Id *client = routed(RDMA_PS_TCP, PORT);
    listening(RDMA_PS_TCP, own, PORT);
    MUST(rdma_connect(client, &(ConnParam){ .qp_num = 0xabcdef }));
    INVALID(rdma_establish(client));
    MUST(rdma_accept(with_qp(request()), NULL));
    await(clients, RDMA_CM_EVENT_CONNECT_RESPONSE);
}

SCENE(IBCM_ONLY, rsockets)
{
    char byte;
    int ends[2];
    fd_set readable;
    FAILS(ENOSYS, rsocket(AF_INET, SOCK_STREAM, 0)), FAILS(ENOSYS, rclose(99));
    FAILS(ENOSYS, rrecv(99, &byte, 1, 0)), FAILS(ENOSYS, riomap(99, &byte, 1, 0, 0, 0));
    MUST(pipe(ends));
    struct pollfd watched = { .fd = ends[0], .events = POLLIN };
    MUST(rpoll(&watched, 1, 0) != 0 || write(ends[1], "", 1) != 1 || rpoll(&watched, 1, -1) != 1);
    FD_ZERO(&readable);
    FD_SET(ends[0], &readable);
    MUST(rselect(ends[0] + 1, &readable, NULL, NULL, NULL) != 1);
}

SCENE(IBCM_ONLY, signals)
{
    const unsigned long wanted = 1 << (SIGINT - 1) | 1 << (SIGTERM - 1) | 1 << (SIGALRM - 1) | 1 << (SIGUSR1 - 1) | 1 << (SIGCHLD - 1);
    Id *server;
    int others = 0;
    clients = rdma_create_event_channel(), servers = rdma_create_event_channel();
    listening(RDMA_PS_TCP, own, PORT), connect_pair(routed(RDMA_PS_TCP, PORT), &server);
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) {
        char line[300];
        unsigned long blocked;
        bool is_main = atoi(task->d_name) == getpid();
        sprintf(line, "/proc/self/task/%s/status", task->d_name);
        FILE *status = atoi(task->d_name) ? fopen(line, "r") : NULL;
        while (status && fgets(line, sizeof line, status))
            if (sscanf(line, "SigBlk: %lx", &blocked) == 1)
                others += !is_main, MUST((blocked & wanted) != (is_main ? 0 : wanted));
    }
    MUST(others == 0);
}

enum { THREADS = 8, ROUNDS = 5 };
static pthread_barrier_t start;

static void *make_and_destroy(void *verbs)
{
    pthread_barrier_wait(&start);
    for (int round = 0; round < ROUNDS; round++) {
        Channel *channel = round % 2 ? NULL : rdma_create_event_channel();
        Id *id = new_id(channel, "id", RDMA_PS_TCP);
        MUST(rdma_bind_addr(id, at(own, 0)) || rdma_resolve_addr(id, NULL, at(own, PORT), TIMEOUT));
        verbs = id->verbs;
        end(id);
        if (channel)
            rdma_destroy_event_channel(channel);
    }
    return verbs;
}

SCENE(IBCM_ONLY, first_use_by_many_threads)
{
    pthread_t threads[THREADS];
    void *verbs;
    MUST(pthread_barrier_init(&start, NULL, THREADS));
    for (int place = 0; place < THREADS; place++)
        MUST(pthread_create(&threads[place], NULL, make_and_destroy, NULL));
    for (int place = 0; place < THREADS; place++)
        MUST(pthread_join(threads[place], &verbs) || verbs != rdma_get_devices(NULL)[0]);
}

SCENE(ON_REQUEST, no_device)
{
    Id *id;
    int count = 1;
    FAILS(ENODEV, rdma_create_event_channel() ? 0 : -1);
    FAILS(ENODEV, rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
    FAILS(ENODEV, rdma_get_devices(&count) ? 0 : -1);
    MUST(count);
}

/* It never ends. */
SCENE(ON_REQUEST, forgotten_acknowledgement)
{
    Id *id = new_id(clients = rdma_create_event_channel(), "id", RDMA_PS_TCP);
    INVALID(rdma_disconnect(id));
    MUST(rdma_resolve_addr(id, NULL, at(own, PORT), TIMEOUT));
    printf("destroying %p\n", (void *)take(clients)->id);
    rdma_destroy_id(id);
}
