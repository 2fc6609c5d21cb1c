/* A channel's descriptor, and the threads that wait on it. */
#include "walk.h"
#include <sys/epoll.h>
#include <sys/syscall.h>

static Id *cause_event(void)
{
    Id *id = new_id(clients, "client", RDMA_PS_TCP);
    MUST(rdma_resolve_addr(id, NULL, at(own, PORT), TIMEOUT));
    return id;
}

SCENE(BOTH, descriptors)
{
    struct rdma_cm_event *event;
    struct epoll_event ready = { .events = EPOLLIN };
    int level = epoll_create1(0), edge = epoll_create1(0);
    MUST(epoll_ctl(level, EPOLL_CTL_ADD, clients->fd, &ready));
    MUST(epoll_ctl(edge, EPOLL_CTL_ADD, clients->fd, &(struct epoll_event){ .events = EPOLLIN | EPOLLET }));
    SHOW(fcntl(clients->fd, F_GETFD) & FD_CLOEXEC), SHOW(fcntl(clients->fd, F_GETFL) & O_NONBLOCK);
    MUST(fcntl(clients->fd, F_SETFL, O_NONBLOCK));
    for (int round = 0; round < 2; round++) {
        TRY(rdma_get_cm_event(clients, &event));
        SHOW(is_readable(clients, 0)), SHOW(epoll_wait(level, &ready, 1, 0));
        cause_event();
        SHOW(epoll_wait(edge, &ready, 1, TIMEOUT)), SHOW(epoll_wait(level, &ready, 1, 0));
        puts("a second event, while the first is unread");
        cause_event();
        SHOW(epoll_wait(edge, &ready, 1, TIMEOUT));
        next(clients), SHOW(is_readable(clients, TIMEOUT)), next(clients);
    }
}

SCENE(BOTH, migration)
{
    Id *id = cause_event();
    SHOW(is_readable(clients, TIMEOUT));
    TRY(rdma_migrate_id(id, servers));
    SHOW(id->channel == servers), SHOW(is_readable(clients, 0)), SHOW(is_readable(servers, 0));
    next(servers);
    TRY(rdma_migrate_id(id, servers));
    TRY(rdma_migrate_id(id, NULL));
    TRY(rdma_resolve_route(id, TIMEOUT));
    show_event(id->event);
    TRY(rdma_migrate_id(id, clients));
    SHOW(!id->event);

    puts("a listener and a request");
    Channel *third = rdma_create_event_channel();
    Id *listener = listening(RDMA_PS_TCP, own, PORT), *server;
    TRY(rdma_migrate_id(listener, third));
    MUST(rdma_connect(with_qp(id), NULL));
    TRY(rdma_migrate_id(server = with_qp(next(third)), servers));
    end(listener), rdma_destroy_event_channel(third);
    TRY(rdma_accept(server, NULL));
    next(clients), next(servers);
}

struct waiter {
    pthread_t thread;
    Id *to_destroy;
    _Atomic int task, is_done;
    int error;
};

static void *wait_in_library(void *argument)
{
    struct waiter *waiter = argument;
    struct rdma_cm_event *event;
    waiter->task = gettid();
    if (waiter->to_destroy)
        MUST(rdma_destroy_id(waiter->to_destroy));
    else
        waiter->error = rdma_get_cm_event(clients, &event) ? errno : rdma_ack_cm_event(event);
    waiter->is_done = true;
    return NULL;
}

/* Several looks in a row, since a thread also sleeps for a moment on a lock. */
static void await_sleep(struct waiter *waiter)
{
    for (int asleep = 0; asleep < 5 && !waiter->is_done; usleep(10000)) {
        char path[64], state = 0;
        sprintf(path, "/proc/self/task/%d/stat", waiter->task);
        FILE *file = fopen(path, "r");
        if (file)
            MUST(fscanf(file, "%*d %*s %c", &state) == 0 || fclose(file));
        asleep = state == 'S' ? asleep + 1 : 0;
    }
}

static struct waiter *start_waiter(Id *to_destroy)
{
    struct waiter *waiter = calloc(1, sizeof *waiter);
    waiter->to_destroy = to_destroy;
    MUST(pthread_create(&waiter->thread, NULL, wait_in_library, waiter));
    await_sleep(waiter);
    return waiter;
}

static void show_end(const char *name, struct waiter *waiter)
{
    void *result;
    MUST(pthread_join(waiter->thread, &result));
    printf("%s: %s\n", name, result == PTHREAD_CANCELED ? "cancelled" : waiter->error ? strerrorname_np(waiter->error) : "ok");
}

static void ignore(int signal)
{
    (void)signal;
}

SCENE(BOTH, threads)
{
    struct waiter *waiter = start_waiter(NULL), *other;
    MUST(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore }, NULL) || pthread_kill(waiter->thread, SIGUSR1));
    show_end("a signal", waiter);

    waiter = start_waiter(NULL);
    MUST(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore, .sa_flags = SA_RESTART }, NULL) || pthread_kill(waiter->thread, SIGUSR1));
    await_sleep(waiter), SHOW(waiter->is_done);
    cause_event(), show_end("a signal with SA_RESTART", waiter);

    MUST(pthread_cancel((waiter = start_waiter(NULL))->thread));
    show_end("pthread_cancel", waiter);
    cause_event(), next(clients);

    waiter = start_waiter(NULL), other = start_waiter(NULL);
    cause_event(), cause_event();
    show_end("one of two", waiter), show_end("the other", other), SHOW(is_readable(clients, 0));

    Id *id = cause_event();
    struct rdma_cm_event *held = take(clients);
    waiter = start_waiter(id);
    SHOW(waiter->is_done);
    TRY(rdma_ack_cm_event(held));
    show_end("a destroy that waited for it", waiter);
}

static void do_nothing(int signal) { (void)signal; }

/* A program's thread for asynchronous events counts on it. */
SCENE(BOTH, async_events_block)
{
    struct ibv_async_event event;
    struct ibv_context *verbs = routed(RDMA_PS_TCP, PORT)->verbs;
    SHOW(fcntl(verbs->async_fd, F_GETFL) & O_NONBLOCK);
    MUST(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = do_nothing }, NULL));
    ualarm(200000, 200000);
    FAILS(EINTR, ibv_get_async_event(verbs, &event));
    ualarm(0, 0);
}
