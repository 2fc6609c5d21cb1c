/* Printing, with what is random or particular to the host put into words. */
#include "walk.h"
#include <infiniband/ib.h>

/* The scenes take their made-up queue pair numbers from here on. */
enum { MADE_UP = 0xab0000 };

void show_result(const char *call, long result)
{
    if (result == -1 && !strerrorname_np(errno))
        printf("%s: errno %d\n", call, errno);
    else if (result == -1)
        printf("%s: %s\n", call, strerrorname_np(errno));
    else
        printf(result ? "%s: %ld\n" : "%s: ok\n", call, result);
}

static void show_ip(const char *name, int family, const void *ip)
{
    char text[INET6_ADDRSTRLEN];
    inet_ntop(family, ip, text, sizeof text);
    bool is_mapped = !strncmp(text, "::ffff:", 7) && !strcmp(text + 7, own);
    printf(" %s=%s", name, !strcmp(text, own) ? "own" : !strcmp(text, own6) ? "own6" : is_mapped ? "::ffff:own" : text);
}

void show_address(const char *name, const struct sockaddr *address)
{
    const struct sockaddr_in *v4 = (void *)address;
    const struct sockaddr_in6 *v6 = (void *)address;
    const struct sockaddr_ib *ib = (void *)address;
    if (!address || address->sa_family == AF_UNSPEC) {
        printf(" %s=none", name);
    } else if (address->sa_family == AF_IB) {
        show_ip(name, AF_INET6, &ib->sib_addr);
        printf(" pkey=%x sid=%lx/%lx", ntohs(ib->sib_pkey), be64toh(ib->sib_sid), be64toh(ib->sib_sid_mask));
    } else {
        show_ip(name, address->sa_family, address->sa_family == AF_INET ? (void *)&v4->sin_addr : (void *)&v6->sin6_addr);
        printf(ntohs(v4->sin_port) >= 32768 ? ":picked" : ":%d", ntohs(v4->sin_port));
    }
}

void show_id(Id *id)
{
    printf("%s: device=%s pd=%d", (char *)id->context, id->verbs ? id->verbs->device->name : "none", !!id->pd);
    FIELD(*id, port_num), FIELD(*id, ps), FIELD(*id, qp_type), FIELD(id->route, num_paths);
    show_address("local", rdma_get_local_addr(id));
    show_address("peer", rdma_get_peer_addr(id));
    putchar('\n');
    MUST(rdma_get_src_port(id) != id->route.addr.src_sin.sin_port);
    MUST(rdma_get_dst_port(id) != id->route.addr.dst_sin.sin_port);
}

/* Not the LIDs, which mean nothing on RoCE, and where Linux leaves other bytes. */
void show_path(Id *id)
{
    struct rdma_ib_addr *ends = &id->route.addr.addr.ibaddr;
    struct ibv_sa_path_rec *path = id->route.path_rec;
    printf("%s's GIDs:", (char *)id->context);
    show_ip("sgid", AF_INET6, &ends->sgid);
    if (rdma_get_dst_port(id))
        show_ip("dgid", AF_INET6, &ends->dgid);
    putchar('\n');
    if (!path)
        return;
    printf("%s's path:", (char *)id->context);
    show_ip("sgid", AF_INET6, &path->sgid), show_ip("dgid", AF_INET6, &path->dgid);
    FIELD(*path, rate), FIELD(*path, hop_limit), FIELD(*path, traffic_class);
    FIELD(*path, reversible), FIELD(*path, numb_path), FIELD(*path, pkey), FIELD(*path, sl);
    FIELD(*path, mtu_selector), FIELD(*path, mtu), FIELD(*path, rate_selector);
    FIELD(*path, packet_life_time_selector), FIELD(*path, packet_life_time), FIELD(*path, preference);
    putchar('\n');
}

static void show_handle(const struct ibv_ah_attr *handle)
{
    show_ip("dgid", AF_INET6, &handle->grh.dgid);
    FIELD(*handle, is_global), FIELD(*handle, port_num), FIELD(*handle, dlid), FIELD(*handle, sl);
    FIELD(handle->grh, sgid_index), FIELD(handle->grh, hop_limit), FIELD(handle->grh, traffic_class);
}

void show_event(const struct rdma_cm_event *event)
{
    const ConnParam *terms = &event->param.conn;
    const unsigned char *data = terms->private_data;
    int sent = 0;
    printf("%s: %s status=%d", (char *)event->id->context, rdma_event_str(event->event) + strlen("RDMA_CM_EVENT_"), event->status);
    if (event->listen_id)
        printf(" from=%s", (char *)event->listen_id->context);
    while (sent < terms->private_data_len && data[sent] == pattern[sent])
        sent++;
    if (event->event == RDMA_CM_EVENT_MULTICAST_JOIN || event->event == RDMA_CM_EVENT_MULTICAST_ERROR)
        printf(" context=%s", data);
    else if (data)
        printf(" data=%d/%d", sent, terms->private_data_len);
    if (event->id->qp_type == IBV_QPT_UD && event->param.ud.qp_num) {
        printf(" qkey=%x", event->param.ud.qkey);
        printf(event->param.ud.qp_num >= MADE_UP ? " qp_num=%x" : " qp_num=real", event->param.ud.qp_num);
        show_handle(&event->param.ud.ah_attr);
    } else if (event->id->qp_type != IBV_QPT_UD && terms->qp_num) {
        FIELD(*terms, responder_resources), FIELD(*terms, initiator_depth), FIELD(*terms, flow_control);
        FIELD(*terms, retry_count), FIELD(*terms, rnr_retry_count), FIELD(*terms, srq);
        printf(terms->qp_num >= MADE_UP ? " qp_num=%x" : " qp_num=real", terms->qp_num);
    }
    putchar('\n');
}

void show_attributes(const struct ibv_qp_attr *qp)
{
    printf(" access=%x qkey=%x", qp->qp_access_flags, qp->qkey);
    FIELD(*qp, qp_state), FIELD(*qp, port_num), FIELD(*qp, pkey_index), FIELD(*qp, path_mtu);
    FIELD(*qp, max_dest_rd_atomic), FIELD(*qp, max_rd_atomic), FIELD(*qp, min_rnr_timer);
    FIELD(*qp, timeout), FIELD(*qp, retry_cnt), FIELD(*qp, rnr_retry);
    if (qp->path_mtu)
        show_handle(&qp->ah_attr);
    putchar('\n');
}

struct ibv_qp_attr query(struct ibv_qp *qp)
{
    struct ibv_qp_attr attributes;
    MUST(ibv_query_qp(qp, &attributes, (IBV_QP_DEST_QPN << 1) - 1, &(struct ibv_qp_init_attr){ 0 }));
    return attributes;
}

void show_qp(Id *id)
{
    struct ibv_qp_attr attributes = query(id->qp);
    printf("%s's QP:", (char *)id->context);
    show_attributes(&attributes);
}

void show_state(Id *id)
{
    printf("%s's QP is in state %d\n", (char *)id->context, query(id->qp).qp_state);
}

void show_step(Id *id, enum ibv_qp_state state)
{
    struct ibv_qp_attr attributes = { .qp_state = state };
    int mask;
    printf("%s to state %d", (char *)id->context, state);
    if (rdma_init_qp_attr(id, &attributes, &mask))
        return show_result("", -1);
    printf(": mask=%x", mask);
    show_attributes(&attributes);
}
