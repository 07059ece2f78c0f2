/* Takes the head and the chunked coding off a response. Only a 200 that is chunked or has a length is sound. */
#include "rig.h"

#include <ctype.h>

enum { HEAD_MAX = 16384 };

static Framing after_head(Exchange *exchange, const char *head) {
    exchange->must_close = strcasestr(head, "\r\nconnection: close");
    if (strncmp(head, "HTTP/1.1 200", 12)) return MALFORMED;
    if (strcasestr(head, "\r\ntransfer-encoding: chunked")) return SIZE_LINE;
    const char *length = strcasestr(head, "\r\ncontent-length:");
    exchange->chunk_left = length ? strtoul(strchr(length, ':') + 1, NULL, 10) : 0;
    return exchange->chunk_left ? SIZED_BODY : MALFORMED;
}

static Framing after_line(Exchange *exchange, const char *line) {
    bool blank = line[0] == '\r' && line[1] == '\n';
    switch (exchange->framing) {
    case SIZE_LINE:
        exchange->chunk_left = strtoul(line, NULL, 16);
        return !isxdigit((unsigned char)line[0]) ? MALFORMED : exchange->chunk_left ? CHUNK : TRAILER;
    case CHUNK_END:
        return blank ? SIZE_LINE : MALFORMED;
    case TRAILER:
        return blank ? COMPLETE : TRAILER;
    default:
        return MALFORMED;
    }
}

/* Takes up to one line of the framing, and returns its length. */
static size_t take_line(Exchange *exchange, const char *data, size_t length) {
    Buffer *held = &exchange->framing_line;
    const char *newline = memchr(data, '\n', length);
    if (newline) length = newline + 1 - data;
    if (newline && !held->length && exchange->framing != HEAD) {
        exchange->framing = after_line(exchange, data);
        return length;
    }
    append(held, data, length);
    if (held->length > HEAD_MAX) {
        exchange->framing = MALFORMED;
    } else if (exchange->framing == HEAD ? strstr(held->data, "\r\n\r\n") : newline) {
        exchange->framing = (exchange->framing == HEAD ? after_head : after_line)(exchange, held->data);
        clear(held);
    }
    return length;
}

/* Moves the body's bytes to the front of `data`, and returns how many they are. */
size_t strip_framing(Exchange *exchange, char *data, size_t length) {
    size_t taken = 0, kept = 0;
    while (taken < length && exchange->framing != MALFORMED) {
        size_t left = length - taken;
        if (exchange->framing != CHUNK && exchange->framing != SIZED_BODY) {
            taken += take_line(exchange, data + taken, left);
            continue;
        }
        size_t count = left < exchange->chunk_left ? left : exchange->chunk_left;
        memmove(data + kept, data + taken, count);
        kept += count;
        taken += count;
        if (!(exchange->chunk_left -= count)) exchange->framing = exchange->framing == CHUNK ? CHUNK_END : COMPLETE;
    }
    return kept;
}
