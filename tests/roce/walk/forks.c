/* What a child of fork has, and what it can start. The scene checks itself. */
#include "walk.h"
#include <dirent.h>
#include <sys/wait.h>

static void *churn(void *unused)
{
    for (;; sched_yield()) {
        Id *id = new_id(clients, "churn", RDMA_PS_TCP);
        MUST(rdma_bind_addr(id, at(own, 0)));
        rdma_free_devices(rdma_get_devices(NULL));
        /* With IBCM_LOG, it takes the log's locks too. */
        rdma_resolve_route(id, 1);
        end(id);
        usleep(20000);
    }
    return unused;
}

static void require_no_device_node(void)
{
    DIR *all = opendir("/proc/self/fd");
    for (struct dirent *one; (one = readdir(all));) {
        char file[300] = "";
        if (readlinkat(dirfd(all), one->d_name, file, sizeof file - 1) > 0 && strstr(file, "/dev/infiniband"))
            errx(1, "the child has %s", file);
    }
}

/* On the inherited channels. */
static void start_anew(int port)
{
    Id *server, *client;
    listening(RDMA_PS_TCP, own, port);
    connect_pair(client = route(new_id(clients, "client", RDMA_PS_TCP), own, port), &server);
    exchange(client, server);
}

static void be_a_child(Id *listener, Id *client, Id *server)
{
    struct rdma_cm_event *event;
    alarm(TIMEOUT / 1000);
    require_no_device_node();
    FAILS(EINVAL, rdma_disconnect(client)), FAILS(EINVAL, rdma_listen(listener, 1));
    FAILS(EINVAL, rdma_get_cm_event(servers, &event));
    end(client), rdma_destroy_ep(server), end(listener);
    if (getenv("IBCM_SOCKET")) {
        start_anew(OTHER_PORT + getpid() % 1000);
    } else {
        Id *id = new_id(servers, "listener", RDMA_PS_TCP);
        FAILS(EBUSY, rdma_bind_addr(id, at(own, OTHER_PORT)));
    }
    rdma_destroy_event_channel(clients), rdma_destroy_event_channel(servers);
    exit(0);
}

SCENE(ON_REQUEST, forks)
{
    pthread_t thread;
    int status;
    pid_t parent = getpid();
    clients = rdma_create_event_channel(), servers = rdma_create_event_channel();
    Id *listener = listening(RDMA_PS_TCP, own, PORT), *client = routed(RDMA_PS_TCP, PORT), *server;
    connect_pair(client, &server);
    MUST(pthread_create(&thread, NULL, churn, NULL));
    for (int round = 0; round < 3; round++) {
        if (fork() == 0)
            be_a_child(listener, client, server);
        MUST(wait(&status) < 0 || status);
    }
    exchange(client, server);
    MUST(is_readable(clients, 0) || is_readable(servers, 0));

    MUST(daemon(1, 1));
    alarm(TIMEOUT / 1000);
    while (getppid() == parent)
        usleep(10000);
    /* A broker takes a moment to notice the exit. */
    Id *probe = new_id(NULL, "probe", RDMA_PS_TCP);
    while (rdma_bind_addr(probe, at(own, PORT)))
        usleep(10000);
    end(probe);
    start_anew(PORT);
    puts("the daemon serves");
}
