// What the machine can do on a workload's scattered pages, with no engine in the way.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <limits.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define USAGE "usage: bare memcpy|process_vm_readv|tcp THREADS LAYERS PAGE_BYTES REQUEST_BLOCKS " \
              "POOL_BLOCKS RUNS_PER_PAGE RUN_BYTES PULLS\n"
enum { MAX_THREADS = 64, WARM_UPS = 2 };
// As in kvferry's transports: what one call moves, the runs that go through a buffer, and its size.
enum { TURN_BYTES = 512 << 10, SHORT_BYTES = 1024, BUFFER_BYTES = 256 << 10 };
enum { SOCKET_BUFFER_BYTES = 512 << 10 };

static enum { MEMCPY, PROCESS_VM_READV, TCP, METHODS } method;
static const char *method_names[METHODS] = {"memcpy", "process_vm_readv", "tcp"};
static long threads, layers, page_bytes, request_blocks, pool_blocks, runs_per_page, run_bytes, pulls;
static long runs;
static char *source, *target;
static struct iovec *from, *to;
static int sockets[MAX_THREADS];
static pid_t producer;
static pthread_barrier_t barrier;
static _Thread_local _Alignas(64) char buffer[BUFFER_BYTES];

static void check(bool ok, const char *what) {
    if (!ok) {
        perror(what);
        exit(1);
    }
}

static double now_s(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static char *allocate(long bytes) {
    char *start = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(start != MAP_FAILED, "mmap");
    madvise(start, bytes, MADV_HUGEPAGE);
    return start;
}

// Lists the runs of a request's blocks, which follow from the seed.
static void scatter(struct iovec *list, char *pool, long page, unsigned seed) {
    long blocks[pool_blocks];
    for (long i = 0; i < pool_blocks; i++) blocks[i] = i;
    for (long i = 0; i < request_blocks; i++) {
        long j = i + rand_r(&seed) % (pool_blocks - i), swapped = blocks[i];
        blocks[i] = blocks[j];
        blocks[j] = swapped;
    }
    for (long layer = 0; layer < layers; layer++)
        for (long i = 0; i < request_blocks; i++)
            for (long run = 0; run < runs_per_page; run++) {
                long offset = (layer * pool_blocks + blocks[i]) * page + run * (page / runs_per_page);
                *list++ = (struct iovec){pool + offset, run_bytes};
            }
}

static void scatter_source(struct iovec *list, unsigned pull) {
    scatter(list, source, page_bytes, 2 * pull + 1);
}

static void scatter_target(unsigned pull) {
    scatter(to, target, runs_per_page * run_bytes, 2 * pull + 2);
}

static long first_run(long thread) { return layers * request_blocks * thread / threads * runs_per_page; }
static long batch(long count) { return count < IOV_MAX ? count : IOV_MAX; }
static bool is_shredded(void) { return runs_per_page > 1 && run_bytes < SHORT_BYTES; }

static void tune(int socket) {
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &(int){SOCKET_BUFFER_BYTES}, sizeof(int));
    setsockopt(socket, SOL_SOCKET, SO_RCVBUF, &(int){SOCKET_BUFFER_BYTES}, sizeof(int));
}

typedef ssize_t Move(int, const struct iovec *, int);

// Moves all of the list, and uses it up.
static void move_all(Move *move, int socket, struct iovec *list, long count) {
    for (struct iovec *end = list + count; list < end;) {
        long bytes = move(socket, list, end - list);
        check(bytes > 0, "stream");
        while (list < end && bytes >= (long)list->iov_len) bytes -= list++->iov_len;
        if (list < end) *list = (struct iovec){(char *)list->iov_base + bytes, list->iov_len - bytes};
    }
}

// Moves a thread's share of the runs a turn at a time, and merges those that touch.
static void stream(Move *move, long thread, const struct iovec *list) {
    struct iovec turn[IOV_MAX];
    for (long i = first_run(thread), end = first_run(thread + 1); i < end;) {
        long count = 0;
        for (long bytes = 0; i < end && count < IOV_MAX && bytes < TURN_BYTES; bytes += run_bytes, i++) {
            if (count > 0 && (char *)list[i - 1].iov_base + run_bytes == list[i].iov_base)
                turn[count - 1].iov_len += run_bytes;
            else
                turn[count++] = list[i];
        }
        move_all(move, sockets[thread], turn, count);
    }
}

static void send_packed(long thread, const struct iovec *list) {
    for (long i = first_run(thread), end = first_run(thread + 1); i < end;) {
        long bytes = 0;
        for (; i < end && bytes + run_bytes <= BUFFER_BYTES; bytes += run_bytes, i++) {
            for (long line = 0; i + runs_per_page < end && line < run_bytes; line += 64)
                __builtin_prefetch((char *)list[i + runs_per_page].iov_base + line);
            memcpy(buffer + bytes, list[i].iov_base, run_bytes);
        }
        move_all(writev, sockets[thread], &(struct iovec){buffer, bytes}, 1);
    }
}

static void *serve(void *thread) {
    struct iovec *list = malloc(runs * sizeof *list);
    char request;
    for (unsigned pull = 0;; pull++) {
        scatter_source(list, pull);
        if (read(sockets[(long)thread], &request, 1) != 1) return 0;
        if (is_shredded())
            send_packed((long)thread, list);
        else
            stream(writev, (long)thread, list);
    }
}

static void produce(int listener) {
    pthread_t server = 0;
    for (long thread = 0; thread < threads; thread++) {
        sockets[thread] = accept(listener, 0, 0);
        tune(sockets[thread]);
        check(write(sockets[thread], "r", 1) == 1, "write");
        pthread_create(&server, 0, serve, (void *)thread);
    }
    pthread_join(server, 0);
    exit(0);
}

// Reads each page's runs as one range, gaps and all, and picks them out of the buffer.
static void read_across_gaps(long first, long end) {
    long span = page_bytes - page_bytes / runs_per_page + run_bytes, pitch = page_bytes / runs_per_page;
    struct iovec pages[IOV_MAX];
    while (first < end) {
        long count = 0;
        for (long i = first; i < end && count < batch(BUFFER_BYTES / span); i += runs_per_page)
            pages[count++] = (struct iovec){from[i].iov_base, span};
        long bytes = process_vm_readv(producer, &(struct iovec){buffer, count * span}, 1, pages, count, 0);
        check(bytes == count * span && count > 0, "process_vm_readv");
        for (long page = 0; page < count; page++)
            for (long run = 0; run < runs_per_page; run++)
                memcpy(to[first++].iov_base, buffer + page * span + run * pitch, run_bytes);
    }
}

static void pull_share(long thread) {
    long first = first_run(thread), end = first_run(thread + 1);
    pthread_barrier_wait(&barrier);
    if (method == MEMCPY) {
        for (long i = first; i < end; i++) memcpy(to[i].iov_base, from[i].iov_base, run_bytes);
    } else if (method == PROCESS_VM_READV && is_shredded()) {
        read_across_gaps(first, end);
    } else if (method == PROCESS_VM_READV) {
        for (long i = first, count; (count = batch(end - i)) > 0; i += count) {
            long bytes = process_vm_readv(producer, to + i, count, from + i, count, 0);
            check(bytes == count * run_bytes, "process_vm_readv");
        }
    } else {
        check(write(sockets[thread], "p", 1) == 1, "write");
        stream(readv, thread, to);
    }
    pthread_barrier_wait(&barrier);
}

static void *help(void *thread) {
    for (;;) pull_share((long)thread);
    return 0;
}

static void consume(const struct sockaddr_in *address) {
    long target_bytes = layers * pool_blocks * runs_per_page * run_bytes;
    target = memset(allocate(target_bytes), 1, target_bytes);
    from = malloc(runs * sizeof *from);
    to = malloc(runs * sizeof *to);
    pthread_barrier_init(&barrier, 0, threads);
    for (long thread = 0; thread < threads; thread++) {
        sockets[thread] = socket(AF_INET, SOCK_STREAM, 0);
        check(connect(sockets[thread], (void *)address, sizeof *address) == 0, "connect");
        tune(sockets[thread]);
        check(read(sockets[thread], &(char){0}, 1) == 1, "read");
        if (thread > 0) pthread_create(&(pthread_t){0}, 0, help, (void *)thread);
    }

    double times_s[WARM_UPS + pulls];
    for (long pull = 0; pull < WARM_UPS + pulls; pull++) {
        scatter_source(from, pull);
        scatter_target(pull);
        double start_s = now_s();
        pull_share(0);
        times_s[pull] = now_s() - start_s;
    }

    bool verified = true;
    for (long i = 0; i < runs; i++) verified &= !memcmp(to[i].iov_base, from[i].iov_base, run_bytes);
    qsort(times_s + WARM_UPS, pulls, sizeof *times_s, ascending);
    printf("{\"bytes\": %ld, \"median_ms\": %.4f, \"verified\": %s}\n", runs * run_bytes,
           times_s[WARM_UPS + pulls / 2] * 1e3, verified ? "true" : "false");
    for (long thread = 0; thread < threads; thread++) close(sockets[thread]);
    waitpid(producer, 0, 0);
}

static bool parse(int argc, char **argv) {
    long *numbers[] = {&threads, &layers, &page_bytes, &request_blocks,
                       &pool_blocks, &runs_per_page, &run_bytes, &pulls};
    if (argc != 10) return false;
    while (method < METHODS && strcmp(argv[1], method_names[method])) method++;
    for (int i = 0; i < 8; i++)
        if ((*numbers[i] = atol(argv[i + 2])) < 1) return false;
    runs = layers * request_blocks * runs_per_page;
    return method < METHODS && threads <= MAX_THREADS && request_blocks <= pool_blocks &&
           runs_per_page * run_bytes <= page_bytes;
}

int main(int argc, char **argv) {
    if (!parse(argc, argv)) {
        fputs(USAGE, stderr);
        return 2;
    }
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    check(!bind(listener, (void *)&address, sizeof address) && !listen(listener, MAX_THREADS) &&
              !getsockname(listener, (void *)&address, &(socklen_t){sizeof address}),
          "listen");

    long source_bytes = layers * pool_blocks * page_bytes;
    source = allocate(source_bytes);
    check((producer = fork()) >= 0, "fork");
    // Each process fills its own copy: pages that a fork shares are several times slower to read.
    for (long word = 0; word < source_bytes / 8; word++) ((uint64_t *)source)[word] = word;
    if (producer == 0) produce(listener);
    consume(&address);
    return 0;
}
