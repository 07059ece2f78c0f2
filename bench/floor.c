/* The floor: the least that a proxy can do and still deliver text once per window.
 *
 * It pairs each client with an upstream connection on loopback. The request and the first read of the response pass at
 * once. From then on a stream gets one recv and one send per window, and nothing is parsed.
 *
 * That wastes calls on slow streams, which often have nothing to read. With `poll`, it asks the kernel twice in each
 * window which streams have something, and reads only those.
 *
 *   floor PORT UPSTREAM_PORT [poll]
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

enum { WINDOW_MS = 50, SLOTS = 10, SLOT_MS = WINDOW_MS / SLOTS, MAX_FD = 65536, EVENTS_MAX = 256 };

static struct {
    int partner;
    bool is_upstream, ticking;
} ends[MAX_FD];
static int poller, stream_poller, highest_fd;

static void die(const char *what) {
    perror(what);
    exit(2);
}

static long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static struct sockaddr_in loopback(const char *port) {
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(atoi(port)), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static void watch(int fd, int partner, bool is_upstream) {
    if (fd >= MAX_FD) errno = EMFILE, die("socket");
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN, .data.fd = fd});
    ends[fd].partner = partner;
    ends[fd].is_upstream = is_upstream;
    if (fd > highest_fd) highest_fd = fd;
}

static void close_end(int fd) {
    ends[fd].partner = 0;
    ends[fd].ticking = false;
    close(fd);
}

static void accept_all(int listener, struct sockaddr_in address) {
    for (int client; (client = accept(listener, NULL, NULL)) >= 0;) {
        int upstream = socket(AF_INET, SOCK_STREAM, 0);
        if (connect(upstream, (void *)&address, sizeof address)) {
            close(upstream);
            close(client);
            continue;
        }
        watch(client, upstream, false);
        watch(upstream, client, true);
    }
}

/* Returns whether anything was passed on. The send may block, since the rig always reads. */
static bool relay(int fd) {
    static char data[262144];
    ssize_t count = recv(fd, data, sizeof data, MSG_DONTWAIT);
    if (count > 0 && send(ends[fd].partner, data, count, MSG_NOSIGNAL) == count) return true;
    if (count < 0 && errno == EAGAIN) return false;
    close_end(ends[fd].partner);
    close_end(fd);
    return false;
}

/* Descriptors are handed out in pairs, so a slot takes every tenth pair. */
static void tick(int slot) {
    for (int pair = 2 * slot; pair <= highest_fd; pair += 2 * SLOTS)
        for (int fd = pair; fd < pair + 2; fd++)
            if (ends[fd].ticking) relay(fd);
}

static void relay_ready_streams(void) {
    struct epoll_event ready[EVENTS_MAX];
    for (int count = EVENTS_MAX; count == EVENTS_MAX;) {
        count = epoll_wait(stream_poller, ready, EVENTS_MAX, 0);
        for (int i = 0; i < count; i++) relay(ready[i].data.fd);
    }
}

int main(int argc, char **argv) {
    if (argc != 3 && argc != 4) return fputs("usage: floor PORT UPSTREAM_PORT [poll]\n", stderr), 2;
    bool polls = argc == 4;
    long turn_ms = polls ? WINDOW_MS / 2 : SLOT_MS;
    struct sockaddr_in address = loopback(argv[1]);
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(listener, (void *)&address, sizeof address) || listen(listener, 65535)) die("listen");
    poller = epoll_create1(0);
    stream_poller = epoll_create1(0);
    watch(listener, 0, false);

    for (long turn = now_ms() / turn_ms;;) {
        struct epoll_event ready[EVENTS_MAX];
        long wait_ms = turn * turn_ms - now_ms();
        int count = epoll_wait(poller, ready, EVENTS_MAX, wait_ms > 0 ? wait_ms : 0);
        for (int i = 0; i < count; i++) {
            int fd = ready[i].data.fd;
            if (fd == listener) {
                accept_all(listener, loopback(argv[2]));
            } else if (ends[fd].partner && relay(fd) && ends[fd].is_upstream) {
                epoll_ctl(poller, EPOLL_CTL_DEL, fd, NULL);
                if (polls) epoll_ctl(stream_poller, EPOLL_CTL_ADD, fd, &ready[i]);
                ends[fd].ticking = true;
            }
        }
        if (now_ms() < turn * turn_ms) continue;
        if (polls) relay_ready_streams();
        else tick(turn % SLOTS);
        turn++;
    }
}
