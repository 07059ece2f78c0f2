/* The mock vendor: reads requests, and answers from the script. */
#include "rig.h"

enum { HEAD_MAX = 8192 };

static const char RESPONSE_HEAD[] =
    "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
static const char MODELS[] = "{\"object\":\"list\",\"data\":[{\"id\":\"rig\",\"object\":\"model\"}],"
                             "\"model_path\":\"rig\",\"served_model_name\":\"rig\"}";

static Buffer output;

static void send_output(int fd) {
    put(fd, output.data, output.length);
    output.length = 0;
}

static void add_tokens(Stream *stream, int count, const Buffer *frame) {
    Exchange *exchange = &stream->exchange;
    uint32_t now = now_us();
    for (int i = 0; i < count; i++) {
        stream->sent_at[exchange->sent++ % RING] = now;
        if (frame) append_frames(&output, frame, exchange);
    }
    if (meter.measuring) meter.tokens_sent += count;
}

static void add_ending(Stream *stream) {
    if (options.arguments) {
        stream->exchange.last_index = stream->exchange.sent;
        add_tokens(stream, 1, &script.token);
    }
    append_frames(&output, &script.closing, &stream->exchange);
    append(&output, "0\r\n\r\n", 5);
}

static void release(Socket *socket) {
    if (socket->stream) socket->stream->exchange.upstream = 0;
    socket->stream = NULL;
}

void send_tokens(Stream *stream, int count) {
    Exchange *exchange = &stream->exchange;
    if (exchange->sent + count - exchange->got > RING) {
        exchange->wrong = true;
        return;
    }
    add_tokens(stream, count, &script.token);
    send_output(exchange->upstream);
}

void send_ending(Stream *stream) {
    add_ending(stream);
    send_output(stream->exchange.upstream);
    release(&sockets[stream->exchange.upstream]);
}

static void answer_with_document(int fd, Stream *stream) {
    add_tokens(stream, stream->exchange.turn_tokens, NULL);
    append_document(&output, &stream->exchange);
    send_output(fd);
}

static void answer_with_stream(int fd, Stream *stream) {
    bool at_once = !stream->exchange.rate;
    append(&output, RESPONSE_HEAD, strlen(RESPONSE_HEAD));
    append_frames(&output, &script.opening, &stream->exchange);
    add_tokens(stream, at_once ? stream->exchange.turn_tokens : 1, &script.token);
    if (at_once) {
        add_ending(stream);
    } else {
        sockets[fd].stream = stream;
        stream->exchange.upstream = fd;
    }
    send_output(fd);
}

/* A router sends nothing to a server until that has passed a health check and named its model. */
static void answer_get(int fd) {
    char response[512];
    put(fd, response, sprintf(response, JSON_HEAD "%s", strlen(MODELS), MODELS));
}

static bool request_is_complete(const Socket *socket) {
    const char *start = socket->request.data, *head_end = strstr(start, "\r\n\r\n");
    if (!head_end || !strncmp(start, "GET ", 4)) return head_end;
    const char *length = strcasestr(start, "\r\ncontent-length:");
    if (!length) return socket->saw_last_chunk;
    return socket->request_bytes >= head_end + 4 - start + strtoul(strchr(length, ':') + 1, NULL, 10);
}

/* The prompt opens with its stream's number and plan. A translation may put that behind the tools. */
static const char *stream_number_in(const Buffer *request) {
    const char *mark = request->data ? strstr(request->data, STREAM_MARK) : NULL;
    return mark && strnlen(mark + strlen(STREAM_MARK), PLAN_LENGTH) == PLAN_LENGTH ? mark + strlen(STREAM_MARK) : NULL;
}

static Stream *stream_named_in(const Buffer *request) {
    const char *number = stream_number_in(request);
    if (number && !options.has_clients) return stream_for_plan(number);
    int id = number ? atoi(number) : -1;
    return id >= 0 && id < stream_count && streams[id].exchange.open ? &streams[id] : NULL;
}

/* A gateway may stream from us for a client that does not. Only short calls go unstreamed, so those are held whole. */
static bool asks_for_document(const Socket *socket) {
    const char *request = socket->request.data;
    bool streamed = strstr(request, "\"stream\":true") || strstr(request, "\"stream\": true");
    return script.document.length && socket->request.length == socket->request_bytes && !streamed;
}

static void hang_up(int fd) {
    release(&sockets[fd]);
    drop(fd);
}

bool read_request(int fd) {
    static char data[READ_MAX];
    Socket *socket = &sockets[fd];
    int count = get(fd, data, READ_MAX);
    if (count == 0) hang_up(fd);
    if (count <= 0) return false;

    for (int at = 0; at < count && !stream_number_in(&socket->request); at += HEAD_MAX)
        append(&socket->request, data + at, count - at < HEAD_MAX ? count - at : HEAD_MAX);
    socket->request_bytes += count;
    socket->saw_last_chunk = count >= 5 && !memcmp(data + count - 5, "0\r\n\r\n", 5);
    if (!request_is_complete(socket)) return count == READ_MAX;

    bool is_get = !strncmp(socket->request.data, "GET ", 4);
    Stream *stream = stream_named_in(&socket->request);
    bool wants_document = stream && !stream->exchange.rate && asks_for_document(socket);
    clear(&socket->request);
    socket->request_bytes = 0;
    if (is_get) answer_get(fd);
    else if (wants_document) answer_with_document(fd, stream);
    else if (stream) answer_with_stream(fd, stream);
    else hang_up(fd);
    return false;
}
