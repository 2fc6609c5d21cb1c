/* One thread's call against another's, and calls at the edges of a process's life. */
#include "walk.h"
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/time.h>

/* Microseconds in which another thread mostly gets to its wait. A scene passes either way. */
enum { A_WHILE = 100000 };

static void ignore(int signal)
{
    (void)signal;
}

static void *read_until_interrupted(void *channel)
{
    struct rdma_cm_event *event;
    FAILS(EINTR, rdma_get_cm_event(channel, &event));
    return NULL;
}

static void *sleep_for_ever(void *nothing)
{
    for (;;)
        pause();
    return nothing;
}

static volatile sig_atomic_t went_elsewhere;
static pthread_t main_thread;

static void on_alarm(int signal)
{
    (void)signal;
    if (!pthread_equal(pthread_self(), main_thread)) {
        went_elsewhere = 1;
        pthread_kill(main_thread, SIGALRM);
    }
}

SCENE(IBCM_ONLY, a_signal_for_the_process_interrupts_the_main_thread)
{
    pthread_t other;
    Channel *channel = rdma_create_event_channel();
    main_thread = pthread_self();
    MUST(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = on_alarm }, NULL));
    MUST(pthread_create(&other, NULL, sleep_for_ever, NULL));
    /* The second time, the emulator has translated the code, and the wait begins well in time. */
    for (int round = 0; round < 2; round++) {
        MUST(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 200000 }, { 0, 10000 } }, NULL));
        read_until_interrupted(channel);
    }
    MUST(setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL));
    MUST(went_elsewhere);
}

SCENE(IBCM_ONLY, channel_destroyed_under_a_reader)
{
    enum { BLOCKS = 512, PER_SIZE = 16 };
    static const char zeros[BLOCKS];
    char *blocks[BLOCKS];
    pthread_t reader;
    Channel *channel = rdma_create_event_channel();
    int descriptor = channel->fd;
    MUST(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore }, NULL));
    MUST(pthread_create(&reader, NULL, read_until_interrupted, channel));
    usleep(A_WHILE);
    rdma_destroy_event_channel(channel);
    /* If its memory was freed, one of these has it now. */
    for (int place = 0; place < BLOCKS; place++) {
        size_t size = place / PER_SIZE * 16 + 8;
        explicit_bzero(blocks[place] = malloc(size), size);
    }
    while (pthread_tryjoin_np(reader, NULL))
        pthread_kill(reader, SIGUSR1), usleep(1000);
    for (int place = 0; place < BLOCKS; place++)
        MUST(memcmp(blocks[place], zeros, place / PER_SIZE * 16 + 8));
    FAILS(EBADF, fcntl(descriptor, F_GETFD));
}

static void *acknowledge_one(void *channel)
{
    MUST(rdma_ack_cm_event(take(channel)));
    return NULL;
}

/* The reader moves the queue pair when the REP arrives. */
SCENE(IBCM_ONLY, queue_pair_destroyed_under_a_reply)
{
    clients = rdma_create_event_channel(), servers = rdma_create_event_channel();
    listening(RDMA_PS_TCP, own, PORT);
    for (int round = 0; round < 200; round++) {
        pthread_t reader;
        struct rdma_cm_event *event;
        Id *client = new_id(clients, "client", RDMA_PS_TCP), *server;
        MUST(rdma_resolve_addr(client, NULL, at(own, PORT), TIMEOUT)), acknowledge_one(clients);
        MUST(rdma_resolve_route(client, TIMEOUT)), acknowledge_one(clients);
        MUST(rdma_create_qp(client, NULL, sizes(IBV_QPT_RC)) || rdma_connect(client, NULL));
        server = (event = take(servers))->id;
        MUST(rdma_ack_cm_event(event) || rdma_create_qp(server, NULL, sizes(IBV_QPT_RC)) || rdma_accept(server, NULL));
        MUST(pthread_create(&reader, NULL, acknowledge_one, clients));
        if (round % 40)
            usleep(round % 40 * (round % 40) * 3);
        rdma_destroy_qp(client);
        MUST(pthread_join(reader, NULL));
        rdma_destroy_qp(server);
        MUST(rdma_destroy_id(server) || rdma_destroy_id(client));
    }
}

static sem_t may_acknowledge;

static void *hold_an_event(void *channel)
{
    struct rdma_cm_event *event;
    MUST(rdma_get_cm_event(channel, &event) || sem_wait(&may_acknowledge) || rdma_ack_cm_event(event));
    return NULL;
}

SCENE(IBCM_ONLY, migrating_waits_for_no_event_of_the_new_channel)
{
    clients = rdma_create_event_channel(), servers = rdma_create_event_channel();
    MUST(sem_init(&may_acknowledge, 0, 0));
    for (int round = 0; round < 20; round++) {
        pthread_t reader;
        Id *id = new_id(clients, "id", RDMA_PS_TCP);
        MUST(pthread_create(&reader, NULL, hold_an_event, servers));
        MUST(rdma_resolve_addr(id, NULL, at(own, PORT), TIMEOUT) || !is_readable(clients, TIMEOUT));
        MUST(rdma_migrate_id(id, servers) || sem_post(&may_acknowledge) || pthread_join(reader, NULL));
        end(id);
    }
}

static atomic_bool is_acknowledging;

static void *acknowledge_late(void *event)
{
    usleep(A_WHILE);
    is_acknowledging = true;
    MUST(rdma_ack_cm_event(event));
    return NULL;
}

SCENE(IBCM_ONLY, leaving_settles_the_events_of_its_join)
{
    pthread_t late;
    struct sockaddr *group = at("239.1.2.3", 0);
    Id *id = new_id(clients = rdma_create_event_channel(), "member", RDMA_PS_UDP);
    MUST(rdma_bind_addr(id, at(own, 0)) || rdma_join_multicast(id, group, "first"));
    struct rdma_cm_event *first = take(clients);
    MUST(rdma_join_multicast(id, group, "second") || rdma_leave_multicast(id, group) || is_readable(clients, 0));
    MUST(pthread_create(&late, NULL, acknowledge_late, first));
    MUST(rdma_leave_multicast(id, group) || !is_acknowledging || pthread_join(late, NULL));
}

SCENE(IBCM_ONLY, context_outlasts_a_lack_of_descriptors)
{
    struct ibv_context **list = rdma_get_devices(NULL), *context = list[0];
    int descriptor = context->cmd_fd, last = -1;
    rdma_free_devices(list);
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 256, 256 }));
    for (int copy; (copy = dup(1)) >= 0;)
        last = copy;
    rdma_free_devices(rdma_get_devices(NULL));
    MUST(fcntl(descriptor, F_GETFD) < 0);
    for (int copy = last; copy > last - 16; copy--)
        close(copy);
    MUST(rdma_get_devices(NULL)[0] != context || !ibv_alloc_pd(context));
}

static void *find_nothing(void *channel)
{
    struct rdma_cm_event *event;
    bool is_quiet = !is_readable(channel, 0) && rdma_get_cm_event(channel, &event) == -1 && errno == EAGAIN;
    return is_quiet ? channel : NULL;
}

/* Streams are flushed after every library's destructors. */
static ssize_t after_shutdown(void *channel, const char *bytes, size_t length)
{
    pthread_t reader;
    void *found = NULL;
    (void)bytes, (void)length;
    _exit(pthread_create(&reader, NULL, find_nothing, channel) || pthread_join(reader, &found) || !found);
}

SCENE(IBCM_ONLY, exit_wakes_and_parks_no_reader)
{
    Channel *channel = rdma_create_event_channel();
    MUST(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    fputc(0, fopencookie(channel, "w", (cookie_io_functions_t){ .write = after_shutdown }));
    exit(1);
}

static Id *idle, *connected;

static void part_at_exit(void)
{
    FAILS(EINVAL, rdma_disconnect(idle));
    MUST(rdma_disconnect(connected));
    await(servers, RDMA_CM_EVENT_DISCONNECTED);
    puts("parted");
}

/* The thread's own storage is gone by then. */
SCENE(ON_REQUEST, calls_at_exit)
{
    Id *server;
    clients = rdma_create_event_channel(), servers = rdma_create_event_channel();
    idle = new_id(clients, "idle", RDMA_PS_TCP);
    listening(RDMA_PS_TCP, own, PORT), connect_pair(connected = routed(RDMA_PS_TCP, PORT), &server);
    MUST(atexit(part_at_exit));
}
