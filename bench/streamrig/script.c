/* What is said on both legs. The caller writes it into files (bench/script.py), so the rig knows no dialect. */
#include "rig.h"

#include <limits.h>

static const char MARKS[] = {TOKEN, PADDING, BLANKS, COUNT, WHOLE_TEXT, FRAME_END, 0};

Script script;

static Buffer read_part(const char *name) {
    char path[PATH_MAX], block[65536];
    snprintf(path, sizeof path, "%s/%s.script", options.folder, name);
    FILE *file = fopen(path, "r");
    if (!file) die(path);
    Buffer part = {0};
    append(&part, "", 0);
    for (size_t count; (count = fread(block, 1, sizeof block, file));) append(&part, block, count);
    fclose(file);
    return part;
}

void read_script(void) {
    script.request = read_part("request");
    script.probe = read_part("probe");
    script.document = read_part("document");
    script.opening = read_part("opening");
    script.token = read_part("token");
    script.closing = read_part("closing");
}

static void append_token(Buffer *out, const Exchange *exchange, int index) {
    char token[TOKEN_MAX], escaped[2 * TOKEN_MAX];
    append(out, escaped, escape(token, token_text(exchange, index, token), escaped));
}

static void fill_hole(Buffer *out, char hole, const Exchange *exchange) {
    static const char LETTERS[] = "q7Lx0WcT9bNf3KpZs5YhD2mVe8RjA4uG", SPACES[] = "                ";
    uint32_t pick = (exchange->seed + exchange->sent) * 2654435761u >> 24;
    char number[16];
    if (hole == TOKEN) append_token(out, exchange, exchange->sent - 1);
    if (hole == PADDING) append(out, LETTERS + pick / 16, pick % 16);
    if (hole == BLANKS) append(out, SPACES, pick % 16);
    if (hole == COUNT) append(out, number, sprintf(number, "%d", exchange->sent));
    for (int i = 0; hole == WHOLE_TEXT && i < exchange->sent; i++) append_token(out, exchange, i);
}

/* Appends a whole response that holds the answer as one JSON document. */
void append_document(Buffer *out, const Exchange *exchange) {
    static Buffer body;
    char head[128];
    body.length = 0;
    for (const char *at = script.document.data, *mark; (mark = strpbrk(at, MARKS)); at = mark + 1) {
        append(&body, at, mark - at);
        fill_hole(&body, *mark, exchange);
    }
    append(out, head, sprintf(head, JSON_HEAD, body.length));
    append(out, body.data, body.length);
}

/* Appends the frames of one part of the answer, each in a chunk of its own. */
void append_frames(Buffer *out, const Buffer *part, const Exchange *exchange) {
    static Buffer frame;
    char size[32];
    for (const char *at = part->data, *mark; (mark = strpbrk(at, MARKS)); at = mark + 1) {
        append(&frame, at, mark - at);
        fill_hole(&frame, *mark, exchange);
        if (*mark != FRAME_END) continue;
        append(out, size, sprintf(size, "%zx\r\n", frame.length));
        append(out, frame.data, frame.length);
        append(out, "\r\n", 2);
        frame.length = 0;
    }
}
