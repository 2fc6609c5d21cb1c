/* Devices and addresses that come and go. The scenes check themselves, and need the
 * interfaces that changes.rs makes. */
#include "walk.h"

#define SPARE "198.51.100.21"
#define SECOND "198.51.100.22"
#define THIRD "198.51.100.23"
#define PLUGGED "203.0.113.1"
#define ADD_DEVICE "rdma link add rxe5 type rxe netdev spare"
#define UNTIL(condition) while (!(condition)) usleep(20000)

static int device_count(void)
{
    int count;
    rdma_free_devices(rdma_get_devices(&count));
    return count;
}

static bool is_usable(const char *ip)
{
    Id *probe = new_id(NULL, "probe", RDMA_PS_TCP);
    bool resolves = !rdma_resolve_addr(probe, at(ip, 0), at(ip, PORT), TIMEOUT);
    end(probe);
    return resolves;
}

typedef struct { Id *client, *server; } Pair;

static Pair pair_at(const char *ip, int port)
{
    Pair pair = { route(new_id(clients, "client", RDMA_PS_TCP), ip, port), NULL };
    connect_pair(pair.client, &pair.server);
    exchange(pair.client, pair.server);
    return pair;
}

/* Leaves no event behind. */
static void part(Pair pair)
{
    MUST(rdma_disconnect(pair.client));
    await(servers, RDMA_CM_EVENT_DISCONNECTED);
    end(pair.server);
    await(clients, RDMA_CM_EVENT_DISCONNECTED);
    end(pair.client);
}

static void expect(Id *id, enum rdma_cm_event_type kind)
{
    struct rdma_cm_event *event = take(id->channel);
    if (event->id != id || event->event != kind || event->status)
        show_event(event), errx(1, "that is not the %s's %s", (char *)id->context, rdma_event_str(kind));
    MUST(rdma_ack_cm_event(event));
}

static void expect_of_all(Id *listener, Pair pair, enum rdma_cm_event_type kind)
{
    expect(listener, kind), expect(pair.server, kind), expect(pair.client, kind);
}

SCENE(ON_REQUEST, changes)
{
    clients = rdma_create_event_channel(), servers = rdma_create_event_channel();
    listening(RDMA_PS_TCP, "0.0.0.0", PORT);
    Pair steady = pair_at(own, PORT);
    MUST(device_count() != 1);

    puts("a device comes, and an address comes and goes");
    MUST(system(ADD_DEVICE " && ip address add " SECOND "/32 dev spare"));
    UNTIL(device_count() == 2 && is_usable(SECOND));
    Id *listener = listening(RDMA_PS_TCP, SECOND, OTHER_PORT);
    Pair pair = pair_at(SECOND, PORT);
    __be64 guid = ibv_get_device_guid(listener->verbs->device);
    MUST(system("ip address delete " SECOND "/32 dev spare"));
    expect_of_all(listener, pair, RDMA_CM_EVENT_ADDR_CHANGE);
    end(listener), end(pair.client), end(pair.server);

    puts("the bond fails over");
    listener = listening(RDMA_PS_TCP, SPARE, OTHER_PORT);
    pair = pair_at(SPARE, OTHER_PORT);
    MUST(system("ip link set spare type bond active_slave standby"));
    expect_of_all(listener, pair, RDMA_CM_EVENT_ADDR_CHANGE);
    /* The kernel makes the bond's GIDs anew, and is done when a later one is there. */
    MUST(system("ip address add " THIRD "/32 dev spare"));
    UNTIL(is_usable(THIRD));
    end(pair.client), end(pair.server);
    pair = pair_at(SPARE, OTHER_PORT);

    puts("the device goes");
    FILE *deletion = popen("rdma link delete rxe5", "r");
    expect_of_all(listener, pair, RDMA_CM_EVENT_DEVICE_REMOVAL);
    FAILS(ENODEV, rdma_listen(listener, 1)), FAILS(ENODEV, rdma_connect(pair.client, NULL));
    MUST(rdma_disconnect(pair.client));
    exchange(steady.client, steady.server);
    end(listener), end(pair.client), end(pair.server);
    /* This lookup closes the context, for which rxe waits. */
    MUST(device_count() != 1 || pclose(deletion));

    puts("it comes back");
    MUST(system(ADD_DEVICE));
    UNTIL(device_count() == 2 && is_usable(SPARE));
    listener = listening(RDMA_PS_TCP, SPARE, OTHER_PORT);
    MUST(ibv_get_device_guid(listener->verbs->device) != guid);
    /* rxe repeats its QPNs, which old connections must not make stale. */
    part(pair_at(SPARE, OTHER_PORT)), part(pair_at(SPARE, PORT));

    puts("a port goes down and up");
    MUST(system("rdma link add rxe6 type rxe netdev plugged"));
    UNTIL(is_usable(PLUGGED));
    listening(RDMA_PS_TCP, PLUGGED, OTHER_PORT);
    MUST(system("ip link set plugged carrier off"));
    UNTIL(!is_usable(PLUGGED));
    exchange(steady.client, steady.server);
    MUST(system("ip link set plugged carrier on"));
    UNTIL(is_usable(PLUGGED));
    part(pair_at(PLUGGED, OTHER_PORT)), part(steady);
}

/* The nodes of rxe5 are missing. */
SCENE(ON_REQUEST, one_device_of_two)
{
    struct ibv_context **devices = rdma_get_devices(NULL);
    MUST(!devices || !devices[0] || devices[1] || strcmp(devices[0]->device->name, "rxe0"));
    clients = rdma_create_event_channel(), servers = rdma_create_event_channel();
    listening(RDMA_PS_TCP, "0.0.0.0", PORT);
    part(pair_at(own, PORT));
    MUST(is_usable(SPARE));
}

SCENE(ON_REQUEST, address_of_another_namespace)
{
    Id *id = new_id(rdma_create_event_channel(), "id", RDMA_PS_TCP);
    FAILS(EADDRNOTAVAIL, rdma_bind_addr(id, at(own, PORT)));
    FAILS(EADDRNOTAVAIL, rdma_bind_addr(id, at(own6, PORT)));
}
