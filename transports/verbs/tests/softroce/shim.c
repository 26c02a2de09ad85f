// Stands in front of libibverbs, and answers as a card or a kernel that the guest lacks.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>

int shim_lacks_rc, shim_fork_status, shim_fork_inits;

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
