/* Preloaded, it keeps libibverbs from RDMA netlink. That then cannot learn that the kernel copies
 * registered pages at a fork, as kernels before 5.12 do not. */
int nl_connect(void *socket, int protocol)
{
    (void)socket, (void)protocol;
    return -1;
}
