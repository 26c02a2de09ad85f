// Stands in front of libibverbs, and answers as a card or a kernel that the guest lacks.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>

int shim_lacks_rc, shim_fork_status, shim_fork_inits;
// The last character of the name of a card that reports its lowest speed.
int shim_slow_card;

int ibv_is_fork_initialized(void) { return shim_fork_status; }

int ibv_fork_init(void) {
  shim_fork_inits++;
  return 0;
}

void *ibv_create_qp(void *domain, void *attributes) {
  if (shim_lacks_rc) {
    errno = EOPNOTSUPP;
    return 0;
  }
  void *(*create)(void *, void *) = dlsym(RTLD_NEXT, "ibv_create_qp");
  return create(domain, attributes);
}

// The device is a context's first field. The speed is byte 44 of a port's attributes.
int ibv_query_port(void **context, unsigned char port, unsigned char *attributes) {
  int (*query)(void *, unsigned char, void *) = dlsym(RTLD_NEXT, "ibv_query_port");
  const char *(*name_of)(void *) = dlsym(RTLD_NEXT, "ibv_get_device_name");
  int status = query(context, port, attributes);
  if (name_of(*context)[3] == shim_slow_card) attributes[44] = 1;
  return status;
}
