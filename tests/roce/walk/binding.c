/* Addresses, ports and options. */
#include "walk.h"

static Id *tcp(void)
{
    return new_id(clients, "id", RDMA_PS_TCP);
}

static void bind_and_show(const char *ip, int port)
{
    Id *id = tcp();
    printf("bind"), show_address("to", at(ip, port));
    show_result("", rdma_bind_addr(id, at(ip, port)));
    show_id(id);
    end(id);
}

static void resolve_from(const char *source, const char *peer)
{
    Id *id = tcp();
    MUST(rdma_bind_addr(id, at(source, 0)));
    int port = rdma_get_src_port(id);
    printf("resolve"), show_address("from", at(source, 0)), show_address("to", at(peer, PORT));
    int result = rdma_resolve_addr(id, NULL, at(peer, PORT), TIMEOUT);
    show_result("", result);
    if (result == 0)
        show_id(next(clients)), SHOW(rdma_get_src_port(id) == port);
    end(id);
}

SCENE(BOTH, binding)
{
    Id *id = tcp();
    show_id(id);
    TRY(rdma_listen(id, 0));
    show_id(id);
    const char *ips[] = { "0.0.0.0", "::", "127.0.0.1", "::1", own, own6, "192.0.2.99", "2001:db8::99" };
    for (size_t place = 0; place < sizeof ips / sizeof *ips; place++)
        bind_and_show(ips[place], place % 2 ? 0 : PORT);

    MUST(rdma_bind_addr(id = tcp(), at(own, PORT)));
    show_path(id);
    TRY(rdma_bind_addr(id, at(own, OTHER_PORT)));
    TRY(rdma_bind_addr(tcp(), at(own, PORT)));
    TRY(rdma_bind_addr(tcp(), at("0.0.0.0", PORT)));
    TRY(rdma_bind_addr(new_id(clients, "id", RDMA_PS_UDP), at(own, PORT)));
    end(id);
    TRY(rdma_bind_addr(tcp(), at(own, PORT)));
    MUST(rdma_bind_addr(id = tcp(), at("0.0.0.0", OTHER_PORT)));
    TRY(rdma_bind_addr(tcp(), at(own, OTHER_PORT)));
    TRY(rdma_bind_addr(tcp(), at("0.0.0.0", OTHER_PORT)));
    end(id);

    int count;
    struct ibv_context **devices = rdma_get_devices(&count), **again = rdma_get_devices(NULL);
    MUST(rdma_bind_addr(id = tcp(), at(own, 0)));
    SHOW(count), SHOW(devices[0] == id->verbs), SHOW(again[0] == id->verbs), SHOW(devices[count]);
    rdma_free_devices(devices), rdma_free_devices(again);
    SHOW(routed(RDMA_PS_TCP, PORT)->verbs == id->verbs);
    SHOW(routed(RDMA_PS_TCP, PORT)->pd == id->pd);

    resolve_from("0.0.0.0", own), resolve_from("::", own6), resolve_from(own, own);
    resolve_from("0.0.0.0", own6), resolve_from(own6, own);
    TRY(rdma_resolve_addr(tcp(), at(own, OTHER_PORT), at(own, PORT), TIMEOUT));
    show_id(next(clients));
    TRY(rdma_resolve_addr(tcp(), at("192.0.2.99", 0), at(own, PORT), TIMEOUT));
    TRY(rdma_resolve_addr(tcp(), NULL, at("198.51.100.1", PORT), TIMEOUT));
    show_rest(clients);
}

SCENE(BOTH, loopback)
{
    const char *ends[][2] = { { "127.0.0.1", "127.0.0.1" }, { "0.0.0.0", "127.0.0.1" }, { "0.0.0.0", "0.0.0.0" }, { "::", "::1" } };
    for (size_t place = 0; place < sizeof ends / sizeof *ends; place++) {
        Id *id = tcp();
        TRY(rdma_resolve_addr(id, at(ends[place][0], 0), at(ends[place][1], PORT), TIMEOUT));
        SHOW(next(clients)->port_num), SHOW(ntohs(rdma_get_dst_port(id)));
    }
}

SCENE(BOTH, options)
{
    Id *first = tcp(), *second = tcp(), *v6 = tcp(), *dual = tcp(), *client = tcp(), *server;
    MUST(OPTION(first, REUSEADDR, int, 1) || OPTION(second, REUSEADDR, int, 1));
    TRY(rdma_bind_addr(first, at(own, PORT)));
    TRY(rdma_bind_addr(second, at(own, PORT)));
    TRY(rdma_bind_addr(tcp(), at(own, PORT)));
    TRY(OPTION(first, REUSEADDR, int, 0));
    TRY(rdma_listen(first, 1));
    end(second);
    TRY(rdma_listen(first, 1));
    TRY(OPTION(first, REUSEADDR, int, 1));
    TRY(OPTION(first, AFONLY, int, 1));
    end(first);

    MUST(OPTION(v6, AFONLY, int, 1) || rdma_bind_addr(v6, at("::", PORT)) || rdma_listen(v6, 1));
    TRY(rdma_connect(routed(RDMA_PS_TCP, PORT), &(ConnParam){ .qp_num = 0xabcdef }));
    next(clients);
    TRY(rdma_bind_addr(first = tcp(), at("0.0.0.0", PORT)));
    end(first), end(v6);
    MUST(OPTION(dual, AFONLY, int, 0) || rdma_bind_addr(dual, at("::", PORT)));
    TRY(rdma_bind_addr(tcp(), at("0.0.0.0", PORT)));
    MUST(rdma_migrate_id(dual, servers) || rdma_listen(dual, 1));

    TRY(OPTION(client, TOS, int, 1));
    TRY(OPTION(client, REUSEADDR, uint8_t, 1));
    TRY(OPTION(client, ACK_TIMEOUT, int, 1));
    TRY(OPTION(new_id(clients, "id", RDMA_PS_UDP), ACK_TIMEOUT, uint8_t, 1));
    TRY(rdma_set_option(client, RDMA_OPTION_ID, 99, pattern, 1));
    TRY(rdma_set_option(client, 99, 0, pattern, 1));
    TRY(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, NULL, 1));
    TRY(rdma_set_option(client, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, pattern, 7));
    TRY(OPTION(client, TOS, uint8_t, 0x68));
    TRY(OPTION(client, ACK_TIMEOUT, uint8_t, 20));
    connect_pair(route(client, own, PORT), &server);
    show_id(server), show_path(client), show_qp(client), show_qp(server);
}
