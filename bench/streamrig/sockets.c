/* Non-blocking sockets, plain or TLS, on one epoll. */
#include "rig.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <signal.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { MAX_FD = 65536, EVENTS_MAX = 1024 };

Socket sockets[MAX_FD];
static SSL_CTX *upstream_tls, *client_tls;
static struct addrinfo *proxy;
static int poller;

/* A buffer's data always ends in a NUL, so it can be searched as a string. */
void append(Buffer *buffer, const char *data, size_t length) {
    if (buffer->length + length >= buffer->room) {
        buffer->room = 2 * buffer->length + length + 1;
        if (!(buffer->data = realloc(buffer->data, buffer->room))) die("realloc");
    }
    memcpy(buffer->data + buffer->length, data, length);
    buffer->length += length;
    buffer->data[buffer->length] = 0;
}

void clear(Buffer *buffer) {
    free(buffer->data);
    *buffer = (Buffer){0};
}

/* A name such as localhost may stand for both families. IPv4 is taken then, since servers more often listen on it. */
static struct addrinfo *resolve(const char *host, int port) {
    char service[16];
    struct addrinfo *found;
    sprintf(service, "%d", port);
    int error = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (error) fprintf(stderr, "streamrig: %s: %s\n", host, gai_strerror(error)), exit(2);
    for (struct addrinfo *each = found; each; each = each->ai_next)
        if (each->ai_family == AF_INET) return each;
    return found;
}

static void watch(int fd, Role role, Stream *stream) {
    if (fd >= MAX_FD) errno = EMFILE, die("socket");
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    sockets[fd] = (Socket){.role = role, .stream = stream};
    epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN, .data.fd = fd});

    SSL_CTX *context = role == UPSTREAM ? upstream_tls : role == CLIENT ? client_tls : NULL;
    if (!context) return;
    SSL *tls = sockets[fd].tls = SSL_new(context);
    SSL_set_fd(tls, fd);
    SSL_set_read_ahead(tls, 1);
    SSL_set_mode(tls, SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
    if (role == UPSTREAM) SSL_set_accept_state(tls);
    else SSL_set_connect_state(tls);
    if (role == CLIENT && !inet_aton(options.proxy_host, NULL)) SSL_set_tlsext_host_name(tls, options.proxy_host);
}

void start_sockets(void) {
    signal(SIGPIPE, SIG_IGN);
    poller = epoll_create1(0);
    if (options.client_tls) client_tls = SSL_CTX_new(TLS_client_method());
    if (options.upstream_pem) {
        upstream_tls = SSL_CTX_new(TLS_server_method());
        if (SSL_CTX_use_certificate_chain_file(upstream_tls, options.upstream_pem) != 1 ||
            SSL_CTX_use_PrivateKey_file(upstream_tls, options.upstream_pem, SSL_FILETYPE_PEM) != 1)
            die(options.upstream_pem);
    }
    if (options.has_clients) proxy = resolve(options.proxy_host, options.proxy_port);
    if (!options.has_upstream) return;

    struct addrinfo *address = resolve(options.upstream_host, options.upstream_port);
    int listener = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(listener, address->ai_addr, address->ai_addrlen) || listen(listener, 65535)) die("listen");
    watch(listener, LISTENER, NULL);
}

/* A refused connection shows later, as an end with no response. */
int dial(Stream *stream) {
    int fd = socket(proxy->ai_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (fd < 0 || (connect(fd, proxy->ai_addr, proxy->ai_addrlen) && errno != EINPROGRESS)) die("connect");
    watch(fd, CLIENT, stream);
    return fd;
}

void drop(int fd) {
    clear(&sockets[fd].request);
    clear(&sockets[fd].unsent);
    SSL_free(sockets[fd].tls);
    ERR_clear_error();
    sockets[fd] = (Socket){0};
    close(fd);
}

/* Returns how much was taken. A failure takes nothing, and shows at the next read. */
static size_t write_some(int fd, const char *data, size_t length) {
    Socket *socket = &sockets[fd];
    ssize_t taken = socket->tls ? SSL_write(socket->tls, data, length) : send(fd, data, length, 0);
    bool handshaking = socket->tls && taken <= 0 && SSL_want_read(socket->tls);
    bool awaits_room = taken < (ssize_t)length && !handshaking;
    if (awaits_room != socket->awaits_room) {
        struct epoll_event event = {.events = EPOLLIN | (awaits_room ? EPOLLOUT : 0), .data.fd = fd};
        epoll_ctl(poller, EPOLL_CTL_MOD, fd, &event);
        socket->awaits_room = awaits_room;
    }
    return taken > 0 ? taken : 0;
}

void put(int fd, const char *data, size_t length) {
    size_t taken = sockets[fd].unsent.length ? 0 : write_some(fd, data, length);
    if (taken < length) append(&sockets[fd].unsent, data + taken, length - taken);
}

static void write_unsent(int fd) {
    Buffer unsent = sockets[fd].unsent;
    sockets[fd].unsent = (Buffer){0};
    if (unsent.length) put(fd, unsent.data, unsent.length);
    clear(&unsent);
}

/* Returns the bytes read, 0 at the end of the connection, or -1 when there is nothing yet. */
int get(int fd, char *into, int room) {
    SSL *tls = sockets[fd].tls;
    int count, total = 0;
    if (!tls) {
        count = recv(fd, into, room, 0);
        return count < 0 && errno != EAGAIN ? 0 : count;
    }
    do {
        if ((count = SSL_read(tls, into + total, room - total)) > 0) total += count;
    } while (count > 0 && total < room && SSL_has_pending(tls));
    if (total) return total;
    int error = SSL_get_error(tls, count);
    return error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE ? -1 : 0;
}

static void accept_all(int listener) {
    for (int fd; (fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK)) >= 0;) watch(fd, UPSTREAM, NULL);
    if (errno == EMFILE) die("accept");
}

void poll_sockets(int timeout_ms) {
    struct epoll_event ready[EVENTS_MAX];
    int count = epoll_wait(poller, ready, EVENTS_MAX, timeout_ms);
    for (int i = 0; i < count; i++) {
        int fd = ready[i].data.fd;
        if (sockets[fd].role == LISTENER) accept_all(fd);
        /* A reader returns true after a full read, which may have left data inside TLS, where epoll cannot see it. */
        while (sockets[fd].role == CLIENT && read_response(fd)) {}
        while (sockets[fd].role == UPSTREAM && read_request(fd)) {}
        write_unsent(fd);
    }
}

uint32_t packets_in(int fd) {
    struct tcp_info info = {0};
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_data_segs_in;
}
