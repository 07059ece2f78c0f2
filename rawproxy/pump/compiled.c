/* The pump in C. `__init__.py` says what it is for, and `compiled.pyi` describes the interface.
 *
 * This process holds every vendor's key, so the code keeps to three rules:
 *
 *   - Bytes are read only through a Span, by functions that check its length first.
 *   - Bytes are written only through a Buffer, by `append`, which checks its capacity first.
 *   - It uses Python's stable ABI and libc, and nothing else. TLS is driven through the `ssl` module's own objects.
 *
 * It knows no API format and decides nothing. A read that is not exactly what the lane expects goes back untouched.
 */

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <structmember.h>

#include <errno.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>

#define READ_BYTES (32 * 1024)
#define SLICE_BYTES (256 * 1024) /* As in net/tls.py, which is left to cut anything larger into slices. */
#define UNSEEN_BYTES 1024     /* A lane declines reads while its decoder is this far behind. */
#define MAX_WRITES 128       /* How many writes may wait for the end of the reads. */

enum outcome { FAILED = -1, DECLINED, DONE }; /* FAILED means that a Python exception is set. */

/* The kinds of step in a template's program, as wire/template.py numbers them. */
enum step { LITERAL, MAYBE, MAYBE_LINE, TEXT, STRING, NUMBER, BLANKS, SEQUENCE, OFFSET };

/* ---- Reading and writing bytes ---- */

typedef struct {
    const unsigned char *at;
    size_t size;
} Span;

typedef struct {
    unsigned char *bytes;
    size_t size, capacity;
    bool failed; /* Memory ran out, so some bytes are missing. It is checked once, when the bytes are used. */
} Buffer;

#define SPAN(literal) ((Span){(const unsigned char *)(literal), sizeof(literal) - 1})

/* Returns the next byte, or -1 at the end. */
static int peek(const Span *span) { return span->size ? span->at[0] : -1; }

/* Moves the next `size` bytes into `taken`, if there are so many. */
static bool take(Span *span, size_t size, Span *taken) {
    if (size > span->size) return false;
    *taken = (Span){span->at, size};
    *span = (Span){span->at + size, span->size - size};
    return true;
}

/* Takes the next byte, or returns -1 at the end. */
static int next(Span *span) {
    Span byte;
    return take(span, 1, &byte) ? byte.at[0] : -1;
}

/* Takes the next bytes if they are `expected`. */
static bool skip(Span *span, Span expected) {
    Span taken;
    if (expected.size > span->size || memcmp(span->at, expected.at, expected.size) != 0) return false;
    return take(span, expected.size, &taken);
}

/* Takes everything up to and including the next `byte`, if there is one. */
static bool skip_past(Span *span, int byte) {
    const unsigned char *found = memchr(span->at, byte, span->size);
    Span taken;
    return found && take(span, (size_t)(found - span->at) + 1, &taken);
}

/* Returns what has been taken from `start` to leave `rest`. */
static Span taken_since(Span start, Span rest) { return (Span){start.at, start.size - rest.size}; }

static void append(Buffer *buffer, Span span) {
    if (span.size > buffer->capacity - buffer->size) {
        size_t capacity = 2 * (buffer->size + span.size);
        unsigned char *bytes = PyMem_Realloc(buffer->bytes, capacity);
        if (!bytes) {
            buffer->failed = true;
            return;
        }
        buffer->bytes = bytes;
        buffer->capacity = capacity;
    }
    if (span.size) memcpy(buffer->bytes + buffer->size, span.at, span.size);
    buffer->size += span.size;
}

static void append_byte(Buffer *buffer, unsigned byte) { append(buffer, (Span){&(unsigned char){byte & 0xFF}, 1}); }

static void append_number(Buffer *buffer, unsigned long long number, unsigned base) {
    if (number >= base) append_number(buffer, number / base, base);
    append_byte(buffer, (unsigned char)"0123456789abcdef"[number % base]);
}

static Span span_of(const Buffer *buffer) { return buffer->size ? (Span){buffer->bytes, buffer->size} : SPAN(""); }

/* Anything but a bytes object gives an empty span and sets a TypeError. */
static bool span_of_bytes(PyObject *bytes, Span *span) {
    char *at;
    Py_ssize_t size;
    *span = SPAN("");
    if (PyBytes_AsStringAndSize(bytes, &at, &size) < 0) return false;
    *span = (Span){(const unsigned char *)at, (size_t)size};
    return true;
}

static PyObject *bytes_of(Span span) { return PyBytes_FromStringAndSize((const char *)span.at, (Py_ssize_t)span.size); }

/* Appends the bytes that a call returned, and releases them. Returns their number, or -1 if the call failed. */
static Py_ssize_t append_result(Buffer *buffer, PyObject *result) {
    Span span;
    bool is_bytes = result && span_of_bytes(result, &span);
    if (is_bytes) append(buffer, span);
    Py_XDECREF(result);
    return is_bytes ? (Py_ssize_t)span.size : -1;
}

/* ---- JSON strings ---- */

static int hex_value(int digit) {
    if (digit >= '0' && digit <= '9') return digit - '0';
    if (digit >= 'a' && digit <= 'f') return digit - 'a' + 10;
    return digit >= 'A' && digit <= 'F' ? digit - 'A' + 10 : -1;
}

static long take_four_hex_digits(Span *span) {
    long value = 0;
    for (int count = 0; count < 4; count++) {
        int digit = hex_value(next(span));
        if (digit < 0) return -1;
        value = value * 16 + digit;
    }
    return value;
}

static const char ESCAPE_LETTERS[] = "\"\\bfnrt", ESCAPED_CHARS[] = "\"\\\b\f\n\r\t";

/* Takes what follows a backslash. Returns its code point, or -1 if it is malformed or half of a surrogate pair. */
static long take_escape(Span *span) {
    int letter = next(span);
    if (letter == '/') return letter;
    if (letter != 'u') {
        const char *found = letter > 0 ? strchr(ESCAPE_LETTERS, letter) : NULL;
        return found ? ESCAPED_CHARS[found - ESCAPE_LETTERS] : -1;
    }
    long high = take_four_hex_digits(span);
    if (high < 0xD800 || high > 0xDFFF) return high;
    long low = high <= 0xDBFF && skip(span, SPAN("\\u")) ? take_four_hex_digits(span) : -1;
    return low >= 0xDC00 && low <= 0xDFFF ? 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00) : -1;
}

/* Takes the rest of a UTF-8 character that began with `first`. Returns whether it is valid (RFC 3629 section 4). */
static bool take_utf8_tail(Span *span, int first) {
    if (first < 0xC2 || first > 0xF4) return false;
    int lowest = first == 0xE0 ? 0xA0 : first == 0xF0 ? 0x90 : 0x80;
    int highest = first == 0xED ? 0x9F : first == 0xF4 ? 0x8F : 0xBF;
    for (int left = first < 0xE0 ? 1 : first < 0xF0 ? 2 : 3; left; left--, lowest = 0x80, highest = 0xBF) {
        int byte = next(span);
        if (byte < lowest || byte > highest) return false;
    }
    return true;
}

/* Writes a character as the slow path's JSON encoder would: as UTF-8, with only the escapes that JSON requires. */
static void append_char(Buffer *text, unsigned code) {
    const char *found = code && code < 0x80 ? strchr(ESCAPED_CHARS, (int)code) : NULL;
    if (found) {
        append_byte(text, '\\');
        append_byte(text, (unsigned char)ESCAPE_LETTERS[found - ESCAPED_CHARS]);
    } else if (code < 0x20) {
        append(text, code < 0x10 ? SPAN("\\u000") : SPAN("\\u00"));
        append_number(text, code, 16);
    } else if (code < 0x80) {
        append_byte(text, code);
    } else {
        unsigned tail = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
        append_byte(text, (0xFF80u >> tail) | (code >> 6 * tail));
        while (tail--) append_byte(text, 0x80 | ((code >> 6 * tail) & 0x3F));
    }
}

/* Takes a JSON string, and appends what is between its quotes. Returns its characters, or 0 if it is malformed. */
static size_t take_text(Span *span, Buffer *text) {
    if (next(span) != '"') return 0;
    Span run = *span; /* The bytes from here on can be copied as they are. */
    for (size_t chars = 0;; chars++) {
        Span before = *span;
        int byte = next(span);
        if (byte < 0x20 || (byte >= 0x80 && !take_utf8_tail(span, byte))) return 0;
        if (byte != '"' && byte != '\\') continue;
        append(text, taken_since(run, before));
        if (byte == '"') return chars;
        long code = take_escape(span);
        if (code < 0) return 0;
        append_char(text, (unsigned)code);
        run = *span;
    }
}

/* ---- Chunks and frames ---- */

typedef struct {
    Span whole, before, text, after; /* The text is its JSON string, as the vendor wrote it. */
    size_t chars;
} Frame;

/* Takes one whole HTTP chunk that has a payload and no extensions. */
static bool take_chunk(Span *read, Span *payload) {
    size_t size = 0;
    for (int digits = 0; digits < 8 && hex_value(peek(read)) >= 0; digits++)
        size = size * 16 + (size_t)hex_value(next(read));
    return size && skip(read, SPAN("\r\n")) && take(read, size, payload) && skip(read, SPAN("\r\n"));
}

/* Takes a program's next step, and returns its kind. At the program's end it returns -1. */
static int take_step(Span *program, Span *literal) {
    int kind = next(program), high = next(program), low = next(program);
    return low >= 0 && take(program, (size_t)(high * 256 + low), literal) ? kind : -1;
}

static bool is_printable(int byte) { return byte >= ' ' && byte <= '~'; }

static bool is_digit(int byte) { return byte >= '0' && byte <= '9'; }

/* Takes whatever one step describes, other than the text. */
static bool take_part(Span *span, int kind, Span literal) {
    Span line = *span;
    switch (kind) {
    case LITERAL:
        return skip(span, literal);
    case MAYBE:
        skip(span, literal);
        return true;
    case MAYBE_LINE:
        if (!skip(&line, literal)) return true;
        while (is_printable(peek(&line))) next(&line);
        if (skip(&line, SPAN("\n")) || skip(&line, SPAN("\r\n"))) *span = line;
        return true;
    case STRING:
        if (next(span) != '"') return false;
        while (is_printable(peek(span)) && peek(span) != '"' && peek(span) != '\\') next(span);
        return next(span) == '"';
    case NUMBER:
        if (!is_digit(peek(span))) return false;
        if (next(span) == '0') return true;
        for (int digits = 1; digits < 18 && is_digit(peek(span)); digits++) next(span);
        return true;
    case BLANKS:
        while (peek(span) == ' ') next(span);
        return true;
    default:
        return false;
    }
}

/* Takes the next frame of a read, and appends its text. `chunk` is what is left of the current chunk's payload. */
static bool take_frame(Span *read, Span *chunk, Span program, Frame *frame, Buffer *text) {
    if (!chunk->size && !take_chunk(read, chunk)) return false;
    Span start = *chunk, rest = start, after_text = start, literal;
    frame->chars = 0;
    for (int kind; (kind = take_step(&program, &literal)) >= 0;) {
        if (kind != TEXT) {
            if (!take_part(&rest, kind, literal)) return false;
        } else if (frame->chars) {
            if (!skip(&rest, frame->text)) return false;
        } else {
            Span at_text = rest;
            if (!(frame->chars = take_text(&rest, text))) return false;
            frame->before = taken_since(start, at_text);
            frame->text = taken_since(at_text, rest);
            after_text = rest;
        }
    }
    frame->after = taken_since(after_text, rest);
    frame->whole = taken_since(start, rest);
    *chunk = rest;
    return frame->chars > 0;
}

/* ---- The objects ---- */

typedef struct {
    PyObject_HEAD
    long long value;
} Counter;

typedef struct {
    PyObject_HEAD
    long long frames, chars, writes;
    double byte_at, output_at, written_at, longest_gap;
    PyObject *last_frame;
} StreamStats;

/* A lane's references to Python objects, any of which may be NULL. They are an array so that a loop can free them.
 * Each leg has its `Tls`, and beside it the OpenSSL object and the memory buffers that `Tls` would itself call.
 * REPLIES is the source's `outgoing`, into which a read may put an alert. */
enum reference {
    STATS, PROGRAM, FORBIDDEN, UNWRAP, CLIENT_PROGRAM, ENCODE, SOURCE_TLS, CLIENT_TLS, SOURCE_ENGINE, CLIENT_ENGINE,
    INCOMING, REPLIES, OUTGOING, COUNTER, CHARS, KEPT, KEPT_BYTES, WATCHED, UNSEEN, OWNER, REFERENCES
};

typedef struct {
    PyObject_HEAD
    int source, client, lines_per_event, merges, keeps_last_frame;
    Py_ssize_t max_bytes, room;
    double review_at;
    long long review_frames;
    PyObject *refs[REFERENCES];
} Lane;

typedef struct {
    PyObject_HEAD
    PyObject *lanes, *hand_over, *unsent, *leftovers;
    bool running;
    Buffer plaintext, text, payload, outgoing; /* Each is emptied before it is used, and keeps its memory. */
    size_t write_count;
    struct {
        Lane *lane;
        size_t size; /* Its bytes follow those of the write before it in `outgoing`. */
    } writes[MAX_WRITES];
    unsigned char received[READ_BYTES];
} Pump;

static PyTypeObject *counter_type, *stats_type, *lane_type;
static PyObject *want_read_error, *zero_return_error, *record_bytes;
static PyObject *read_name, *write_name, *pending_name, *unsent_replies_name;

/* Returns the exception that is set, and clears it. */
static PyObject *take_exception(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback) PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return value;
}

/* Appends an entry that was just built to a list, and releases it. */
static enum outcome add_entry(PyObject *list, PyObject *entry) {
    int status = entry ? PyList_Append(list, entry) : -1;
    Py_XDECREF(entry);
    return status < 0 ? FAILED : DONE;
}

/* Leaves something for the lane's owner: a read or NULL, and the exception that is set, if there is one. */
static enum outcome leave(Pump *pump, Lane *lane, const Span *read) {
    PyObject *problem = PyErr_Occurred() ? take_exception() : Py_NewRef(Py_None);
    PyObject *data = read ? bytes_of(*read) : Py_NewRef(Py_None);
    return add_entry(pump->leftovers, Py_BuildValue("(ONN)", lane->refs[OWNER], data, problem));
}

/* ---- TLS ---- */

/* Calls a method with one bytes argument, and returns its result. */
static PyObject *call_with(PyObject *object, PyObject *name, Span data) {
    PyObject *bytes = bytes_of(data);
    PyObject *result = bytes ? PyObject_CallMethodObjArgs(object, name, bytes, NULL) : NULL;
    Py_XDECREF(bytes);
    return result;
}

/* Returns 1 or 0, or -1 if `result` is NULL because a call failed. It releases `result`. */
static int truth_of(PyObject *result) {
    int truth = result ? PyObject_IsTrue(result) : -1;
    Py_XDECREF(result);
    return truth;
}

/* Has a `Tls` empty the buffers that all connections share. An exception that is set already is kept. */
static enum outcome empty_buffers(PyObject *tls) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyObject_CallMethod(tls, "empty_buffers", NULL));
    if (type) PyErr_Restore(type, value, traceback);
    return PyErr_Occurred() ? FAILED : DONE;
}

/* Appends the plaintext that `data` completes. It does what `Tls.decrypt` does, without running any Python. */
static enum outcome decrypt(Lane *lane, Span data, Buffer *plaintext) {
    int closed = 0;
    int pending = truth_of(call_with(lane->refs[INCOMING], write_name, data));
    while (pending > 0 && !closed) { /* Each read takes one record. Asking first spares an exception. */
        PyObject *record = PyObject_CallMethodObjArgs(lane->refs[SOURCE_ENGINE], read_name, record_bytes, NULL);
        Py_ssize_t size = append_result(plaintext, record);
        closed = size == 0;
        pending = size < 0 ? -1 : truth_of(PyObject_GetAttr(lane->refs[INCOMING], pending_name));
    }
    /* If the read ended inside a record, OpenSSL keeps that part. */
    if (pending < 0 && PyErr_ExceptionMatches(want_read_error)) PyErr_Clear();
    if (closed) PyErr_SetNone(zero_return_error);
    bool are_empty = !pending && !closed && !truth_of(PyObject_GetAttr(lane->refs[REPLIES], pending_name));
    return are_empty ? DONE : empty_buffers(lane->refs[SOURCE_TLS]);
}

/* Returns the ciphertext of `data`, as `Tls.encrypt` would. */
static PyObject *encrypt(Lane *lane, Span data) {
    PyObject *tls = lane->refs[CLIENT_TLS], *ciphertext = NULL;
    int has_replies = truth_of(PyObject_GetAttr(tls, unsent_replies_name));
    if (has_replies < 0) return NULL;
    if (has_replies || data.size > SLICE_BYTES) return PyObject_CallMethod(tls, "encrypt", "N", bytes_of(data));
    if (truth_of(call_with(lane->refs[CLIENT_ENGINE], write_name, data)) >= 0)
        ciphertext = PyObject_CallMethodObjArgs(lane->refs[OUTGOING], read_name, NULL);
    if (!ciphertext) empty_buffers(tls);
    return ciphertext;
}

/* ---- Writing ---- */

static enum outcome write_to_client(Pump *pump, Lane *lane, Span data) {
    PyObject *ciphertext = NULL;
    if (lane->refs[CLIENT_TLS] && (!(ciphertext = encrypt(lane, data)) || !span_of_bytes(ciphertext, &data))) {
        Py_XDECREF(ciphertext);
        return leave(pump, lane, NULL);
    }
    /* After an error the owner queues the bytes, and meets the error again when it sends them. */
    ssize_t sent = send(lane->client, data.at, data.size, 0);
    Span gone;
    take(&data, sent > 0 ? (size_t)sent : 0, &gone);
    enum outcome outcome = DONE;
    if (data.size) outcome = add_entry(pump->unsent, Py_BuildValue("(ON)", lane->refs[OWNER], bytes_of(data)));
    Py_XDECREF(ciphertext);
    return outcome;
}

/* Makes the writes that have been waiting. Made between the reads, each would have to wake its client again: with 100
 * streams at 20 tokens a second, a token then takes 28 microseconds in place of 21. */
static enum outcome flush(Pump *pump) {
    enum outcome outcome = DONE;
    Span outgoing = span_of(&pump->outgoing), data;
    for (size_t index = 0; index < pump->write_count; index++) {
        Lane *lane = pump->writes[index].lane;
        if (outcome == DONE && take(&outgoing, pump->writes[index].size, &data))
            outcome = write_to_client(pump, lane, data);
        Py_DECREF(lane);
    }
    pump->write_count = pump->outgoing.size = 0;
    return outcome;
}

/* Adds a write to those that wait. Unless `is_chunked`, it makes a chunk of the bytes. */
static enum outcome add_write(Pump *pump, Lane *lane, Span data, bool is_chunked, double now) {
    Buffer *outgoing = &pump->outgoing;
    size_t start = outgoing->size;
    if (!is_chunked) {
        append_number(outgoing, data.size, 16);
        append(outgoing, SPAN("\r\n"));
    }
    append(outgoing, data);
    if (!is_chunked) append(outgoing, SPAN("\r\n"));
    if (outgoing->failed || pump->payload.failed || pump->write_count >= MAX_WRITES) {
        outgoing->size = start;
        outgoing->failed = false;
        PyErr_NoMemory();
        return FAILED;
    }
    pump->writes[pump->write_count].lane = (Lane *)Py_NewRef((PyObject *)lane);
    pump->writes[pump->write_count++].size = outgoing->size - start;
    StreamStats *stats = (StreamStats *)lane->refs[STATS];
    stats->writes++;
    stats->written_at = now;
    return DONE;
}

/* Adds to a counter that may be NULL, and returns what it was before. */
static unsigned long long count(PyObject *counter, size_t amount) {
    if (!counter) return 0;
    unsigned long long before = (unsigned long long)((Counter *)counter)->value;
    ((Counter *)counter)->value = (long long)(before + amount);
    return before;
}

static void append_quoted(Buffer *buffer, Span text) {
    append_byte(buffer, '"');
    append(buffer, text);
    append_byte(buffer, '"');
}

static bool extend(PyObject *bytearray, Span span) {
    Py_ssize_t size = PyByteArray_Size(bytearray);
    if (PyByteArray_Resize(bytearray, size + (Py_ssize_t)span.size) < 0) return false;
    memcpy(PyByteArray_AsString(bytearray) + size, span.at, span.size);
    return true;
}

/* Appends a client's frame from its template, and keeps the encoder's records as the encoder itself would. */
static enum outcome fill_template(Lane *lane, Span text, size_t chars, Buffer *payload) {
    Span program, literal;
    if (!span_of_bytes(lane->refs[CLIENT_PROGRAM], &program)) return FAILED;
    if (lane->refs[KEPT]) {
        if (!extend(lane->refs[KEPT], text)) return FAILED;
        lane->room -= (Py_ssize_t)text.size;
        count(lane->refs[KEPT_BYTES], text.size + 2);
    }
    count(lane->refs[CHARS], chars);
    for (int kind; (kind = take_step(&program, &literal)) >= 0;) {
        if (kind == TEXT) append_quoted(payload, text);
        else if (kind == SEQUENCE) append_number(payload, count(lane->refs[COUNTER], 1), 10);
        else if (kind == OFFSET) append_number(payload, count(lane->refs[COUNTER], text.size) + text.size, 10);
        else append(payload, literal);
    }
    return DONE;
}

/* Appends the client's frame for `pump->text`, which has `chars` characters and ended in the vendor's `frame`. */
static enum outcome append_frame(Pump *pump, Lane *lane, const Frame *frame, size_t chars) {
    Buffer *payload = &pump->payload;
    if (lane->refs[CLIENT_PROGRAM]) return fill_template(lane, span_of(&pump->text), chars, payload);
    size_t start = payload->size;
    if (!lane->refs[ENCODE]) append(payload, frame->before);
    append_quoted(payload, span_of(&pump->text));
    if (!lane->refs[ENCODE]) {
        append(payload, frame->after);
        return DONE;
    }
    Span string = span_of(payload), earlier;
    take(&string, start, &earlier);
    PyObject *result = PyObject_CallFunction(
        lane->refs[ENCODE], "NNN", bytes_of(frame->before), bytes_of(string), bytes_of(frame->after));
    payload->size = start;
    return append_result(payload, result) < 0 ? FAILED : DONE;
}

/* ---- Forwarding one read ---- */

/* For a path route. A read that ends a line also ends a character, so it may be passed on. */
static enum outcome forward_lines(Pump *pump, Lane *lane, Span read, double now) {
    Span chunk = SPAN("");
    long long lines = 0;
    while (read.size) {
        if (!take_chunk(&read, &chunk)) return DECLINED;
        append(&pump->payload, chunk);
        while (skip_past(&chunk, '\n')) lines++;
    }
    if (!lines || chunk.size) return DECLINED;
    StreamStats *stats = (StreamStats *)lane->refs[STATS];
    stats->frames += lines / lane->lines_per_event;
    stats->byte_at = now;
    return add_write(pump, lane, span_of(&pump->payload), false, now);
}

/* Notes text for the decoder to catch up with later, unless it has something that the decoder must see at once. */
static enum outcome pass_unseen(Lane *lane, Span text) {
    if (PyByteArray_Size(lane->refs[UNSEEN]) >= UNSEEN_BYTES) return DECLINED;
    for (Py_ssize_t index = 0; index < PyTuple_Size(lane->refs[WATCHED]); index++) {
        Span watched;
        if (!span_of_bytes(PyTuple_GetItem(lane->refs[WATCHED], index), &watched)) return FAILED;
        if (memmem(text.at, text.size, watched.at, watched.size)) return DECLINED;
    }
    return extend(lane->refs[UNSEEN], text) ? DONE : FAILED;
}

static enum outcome forward_frames(Pump *pump, Lane *lane, Span read, double now) {
    Span program, forbidden, rest = read, chunk = SPAN("");
    if (!span_of_bytes(lane->refs[PROGRAM], &program)) return FAILED;
    if (lane->refs[FORBIDDEN]) {
        if (!span_of_bytes(lane->refs[FORBIDDEN], &forbidden)) return FAILED;
        if (memmem(read.at, read.size, forbidden.at, forbidden.size)) return DECLINED;
    }

    /* Nothing is changed until the whole read has been found to fit. */
    Frame frame;
    size_t frames = 0, chars = 0;
    do {
        if (!take_frame(&rest, &chunk, program, &frame, &pump->text)) return DECLINED;
        frames++;
        chars += frame.chars;
    } while (rest.size || chunk.size);
    if (pump->text.failed || (lane->refs[KEPT] && (Py_ssize_t)pump->text.size > lane->room)) return DECLINED;
    enum outcome outcome = lane->refs[WATCHED] && lane->refs[UNSEEN] ? pass_unseen(lane, span_of(&pump->text)) : DONE;
    if (outcome != DONE) return outcome;

    StreamStats *stats = (StreamStats *)lane->refs[STATS];
    if (lane->keeps_last_frame) {
        PyObject *earlier = stats->last_frame;
        stats->last_frame = bytes_of(frame.whole);
        Py_XDECREF(earlier);
        if (!stats->last_frame) return FAILED;
    }
    stats->frames += (long long)frames;
    stats->chars += (long long)chars;
    if (now - stats->output_at > stats->longest_gap) stats->longest_gap = now - stats->output_at;
    stats->byte_at = stats->output_at = now;

    bool relays = !lane->refs[CLIENT_PROGRAM] && !lane->refs[ENCODE];
    if (relays && (frames == 1 || !lane->merges)) return add_write(pump, lane, read, true, now);
    if (frames == 1 || lane->merges) {
        outcome = append_frame(pump, lane, &frame, chars); /* The last is kept, since numbers in frames only rise. */
    } else {
        for (rest = read; outcome == DONE && (rest.size || chunk.size);) {
            pump->text.size = 0;
            if (!take_frame(&rest, &chunk, program, &frame, &pump->text)) break;
            outcome = append_frame(pump, lane, &frame, frame.chars);
        }
    }
    /* The frames before one that the encoder refused are still written. */
    if (pump->payload.size && add_write(pump, lane, span_of(&pump->payload), false, now) == FAILED) return FAILED;
    return outcome;
}

/* Forwards a read, and tells the owner of any exception, or that a review is due. */
static enum outcome forward(Pump *pump, Lane *lane, Span read, double now) {
    if (read.size > (size_t)lane->max_bytes) return DECLINED;
    pump->text.size = pump->payload.size = 0;
    pump->text.failed = pump->payload.failed = false;
    enum outcome outcome = FAILED;
    if (lane->lines_per_event) {
        outcome = forward_lines(pump, lane, read, now);
    } else if (!lane->refs[UNWRAP]) {
        outcome = forward_frames(pump, lane, read, now);
    } else {
        PyObject *unwrapped = PyObject_CallFunction(lane->refs[UNWRAP], "N", bytes_of(read));
        if (unwrapped && span_of_bytes(unwrapped, &read)) outcome = forward_frames(pump, lane, read, now);
        Py_XDECREF(unwrapped);
    }
    bool is_due = now >= lane->review_at && ((StreamStats *)lane->refs[STATS])->frames >= lane->review_frames;
    return outcome == FAILED || (outcome == DONE && is_due) ? leave(pump, lane, NULL) : outcome;
}

static enum outcome read_and_forward(Pump *pump, Lane *lane, double now) {
    ssize_t size = recv(lane->source, pump->received, sizeof pump->received, 0);
    if (size <= 0) {
        if (size == 0) PyErr_SetNone(PyExc_EOFError);
        else if (errno != EAGAIN && errno != EINTR) PyErr_SetFromErrno(PyExc_OSError);
        return leave(pump, lane, &SPAN(""));
    }
    Span read = {pump->received, (size_t)size};
    if (lane->refs[SOURCE_TLS]) {
        pump->plaintext.size = 0;
        pump->plaintext.failed = false;
        enum outcome decrypted = decrypt(lane, read, &pump->plaintext);
        read = pump->plaintext.failed ? SPAN("") : span_of(&pump->plaintext);
        if (pump->plaintext.failed) PyErr_NoMemory();
        if (decrypted == FAILED || pump->plaintext.failed) return leave(pump, lane, &read);
    }
    enum outcome outcome = forward(pump, lane, read, now);
    return outcome == DECLINED ? leave(pump, lane, &read) : outcome;
}

/* ---- The pump's methods ---- */

/* Claims the pump's buffers for one call. */
static bool begin(Pump *pump) {
    if (pump->running) {
        PyErr_SetString(PyExc_RuntimeError, "the pump was called from one of its own callbacks");
        return false;
    }
    pump->running = true;
    return true;
}

/* Makes the last writes, and gives the owners what was left for them. They may call the pump again. */
static enum outcome end(Pump *pump, enum outcome outcome, double now) {
    PyObject *error = outcome == FAILED ? take_exception() : NULL;
    outcome = flush(pump);
    pump->running = false;
    Py_ssize_t unsent_count = PyList_Size(pump->unsent), leftover_count = PyList_Size(pump->leftovers);
    if (outcome == DONE && (unsent_count || leftover_count)) {
        PyObject *unsent = PyList_GetSlice(pump->unsent, 0, unsent_count);
        PyObject *arguments = Py_BuildValue("(NNd)", unsent, PyList_GetSlice(pump->leftovers, 0, leftover_count), now);
        if (!arguments || PyList_SetSlice(pump->unsent, 0, unsent_count, NULL) < 0 ||
            PyList_SetSlice(pump->leftovers, 0, leftover_count, NULL) < 0 ||
            truth_of(PyObject_CallObject(pump->hand_over, arguments)) < 0)
            outcome = FAILED;
        Py_XDECREF(arguments);
    }
    if (!error) return outcome;
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_DECREF(error);
    return FAILED;
}

static enum outcome serve(Pump *pump, PyObject *descriptor, PyObject *others, double now) {
    Py_ssize_t index = PyLong_AsSsize_t(descriptor);
    if (index == -1 && PyErr_Occurred()) return FAILED;
    PyObject *lane = index >= 0 && index < PyList_Size(pump->lanes) ? PyList_GetItem(pump->lanes, index) : Py_None;
    if (Py_TYPE(lane) != lane_type) return PyList_Append(others, descriptor) < 0 ? FAILED : DONE;
    if (pump->write_count == MAX_WRITES && flush(pump) == FAILED) return FAILED;
    Py_INCREF(lane); /* A callback could take it out of the list. */
    enum outcome outcome = read_and_forward(pump, (Lane *)lane, now);
    Py_DECREF(lane);
    return outcome;
}

static PyObject *pump_run(PyObject *self, PyObject *arguments) {
    Pump *pump = (Pump *)self;
    PyObject *descriptors, *descriptor;
    double now;
    if (!PyArg_ParseTuple(arguments, "Od", &descriptors, &now) || !begin(pump)) return NULL;
    PyObject *others = PyList_New(0), *iterator = others ? PyObject_GetIter(descriptors) : NULL;
    enum outcome outcome = iterator ? DONE : FAILED;
    while (outcome == DONE && (descriptor = PyIter_Next(iterator))) {
        outcome = serve(pump, descriptor, others, now);
        Py_DECREF(descriptor);
    }
    Py_XDECREF(iterator);
    if (end(pump, PyErr_Occurred() ? FAILED : DONE, now) == FAILED) Py_CLEAR(others);
    return others;
}

static PyObject *pump_feed(PyObject *self, PyObject *arguments) {
    Pump *pump = (Pump *)self;
    PyObject *lane, *data;
    Span read;
    double now;
    if (!PyArg_ParseTuple(arguments, "O!Sd", lane_type, &lane, &data, &now)) return NULL;
    if (!span_of_bytes(data, &read) || !begin(pump)) return NULL;
    enum outcome outcome = forward(pump, (Lane *)lane, read, now);
    return end(pump, outcome, now) == FAILED ? NULL : PyBool_FromLong(outcome == DONE);
}

/* ---- Making and freeing the objects ---- */

static void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    if (PyType_IS_GC(type)) PyObject_GC_Del(self);
    else PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *stats_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    StreamStats *stats = (StreamStats *)PyType_GenericNew(type, arguments, keywords);
    if (stats) stats->byte_at = stats->output_at = stats->written_at = -INFINITY;
    return (PyObject *)stats;
}

static void stats_free(PyObject *self) {
    Py_XDECREF(((StreamStats *)self)->last_frame);
    free_object(self);
}

/* Stores a reference, with None as NULL. If a `type` is given, the object must have it. */
static bool hold(Lane *lane, enum reference slot, PyObject *object, PyTypeObject *type) {
    if (object == Py_None) return true;
    if (type && Py_TYPE(object) != type) {
        PyErr_Format(PyExc_TypeError, "expected %R, not %R", type, Py_TYPE(object));
        return false;
    }
    lane->refs[slot] = Py_NewRef(object);
    return true;
}

static bool hold_attribute(Lane *lane, enum reference slot, PyObject *object, const char *name) {
    return object == Py_None || (lane->refs[slot] = PyObject_GetAttrString(object, name));
}

static PyObject *lane_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {
        "owner", "source", "client", "stats", "max_bytes", "lines_per_event", "template", "forbidden", "unwrap",
        "merges", "keeps_last_frame", "encode", "client_program", "counter", "chars", "kept", "kept_bytes", "room",
        "watched", "unseen", NULL};
    PyObject *owner, *source, *source_tls, *client, *client_tls, *stats;
    PyObject *template = Py_None, *forbidden = Py_None, *unwrap = Py_None, *encode = Py_None, *program = Py_None;
    PyObject *counter = Py_None, *chars = Py_None, *kept = Py_None, *kept_bytes = Py_None;
    PyObject *watched = Py_None, *unseen = Py_None;
    Lane *lane = (Lane *)PyType_GenericAlloc(type, 0);
    if (!lane) return NULL;
    lane->review_at = INFINITY;
    bool made =
        PyArg_ParseTupleAndKeywords(
            arguments, keywords, "O(OO)(OO)O!n|$iOOOppOOOOOOnOO", names, &owner, &source, &source_tls, &client,
            &client_tls, stats_type, &stats, &lane->max_bytes, &lane->lines_per_event, &template, &forbidden, &unwrap,
            &lane->merges, &lane->keeps_last_frame, &encode, &program, &counter, &chars, &kept, &kept_bytes,
            &lane->room, &watched, &unseen) &&
        (lane->source = PyObject_AsFileDescriptor(source)) >= 0 &&
        (lane->client = PyObject_AsFileDescriptor(client)) >= 0 &&
        (lane->refs[OWNER] = Py_NewRef(owner)) && hold(lane, STATS, stats, NULL) &&
        hold(lane, SOURCE_TLS, source_tls, NULL) && hold(lane, CLIENT_TLS, client_tls, NULL) &&
        hold_attribute(lane, SOURCE_ENGINE, source_tls, "engine") &&
        hold_attribute(lane, INCOMING, source_tls, "incoming") &&
        hold_attribute(lane, REPLIES, source_tls, "outgoing") &&
        hold_attribute(lane, CLIENT_ENGINE, client_tls, "engine") &&
        hold_attribute(lane, OUTGOING, client_tls, "outgoing") &&
        hold_attribute(lane, PROGRAM, template, "program") && hold(lane, FORBIDDEN, forbidden, &PyBytes_Type) &&
        hold(lane, UNWRAP, unwrap, NULL) && hold(lane, ENCODE, encode, NULL) &&
        hold(lane, CLIENT_PROGRAM, program, &PyBytes_Type) && hold(lane, KEPT, kept, &PyByteArray_Type) &&
        hold(lane, COUNTER, counter, counter_type) && hold(lane, CHARS, chars, counter_type) &&
        hold(lane, KEPT_BYTES, kept_bytes, counter_type) && hold(lane, WATCHED, watched, &PyTuple_Type) &&
        hold(lane, UNSEEN, unseen, &PyByteArray_Type);
    bool is_valid = lane->max_bytes >= 0 && (lane->refs[PROGRAM] ? !lane->lines_per_event : lane->lines_per_event > 0);
    if (made && !is_valid) PyErr_SetString(PyExc_ValueError, "a lane needs either a template or lines_per_event");
    if (!made || !is_valid) Py_CLEAR(lane);
    return (PyObject *)lane;
}

/* Lanes and pumps have no `tp_clear`, so their references stay valid. Any cycle has a Python object in it that has. */
static int lane_traverse(PyObject *self, visitproc visit, void *arg) {
    for (int slot = 0; slot < REFERENCES; slot++) Py_VISIT(((Lane *)self)->refs[slot]);
    Py_VISIT(Py_TYPE(self));
    return 0;
}

static void lane_free(PyObject *self) {
    PyObject_GC_UnTrack(self);
    for (int slot = 0; slot < REFERENCES; slot++) Py_XDECREF(((Lane *)self)->refs[slot]);
    free_object(self);
}

static PyObject *pump_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"lanes", "hand_over", NULL};
    PyObject *lanes, *hand_over;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O!O", names, &PyList_Type, &lanes, &hand_over)) return NULL;
    Pump *pump = (Pump *)PyType_GenericAlloc(type, 0);
    if (!pump) return NULL;
    pump->lanes = Py_NewRef(lanes);
    pump->hand_over = Py_NewRef(hand_over);
    if (!(pump->unsent = PyList_New(0)) || !(pump->leftovers = PyList_New(0))) Py_CLEAR(pump);
    return (PyObject *)pump;
}

static int pump_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Pump *)self)->lanes);
    Py_VISIT(((Pump *)self)->hand_over);
    Py_VISIT(Py_TYPE(self));
    return 0;
}

static void pump_free(PyObject *self) {
    Pump *pump = (Pump *)self;
    PyObject_GC_UnTrack(self);
    PyObject *references[] = {pump->lanes, pump->hand_over, pump->unsent, pump->leftovers};
    Buffer *buffers[] = {&pump->plaintext, &pump->text, &pump->payload, &pump->outgoing};
    for (size_t index = 0; index < 4; index++) {
        Py_XDECREF(references[index]);
        PyMem_Free(buffers[index]->bytes);
    }
    free_object(self);
}

/* ---- The module ---- */

#define MEMBER(object, name, type) {#name, type, offsetof(object, name), 0, NULL}

static PyMemberDef counter_members[] = {MEMBER(Counter, value, T_LONGLONG), {0}};
static PyMemberDef lane_members[] = {MEMBER(Lane, review_at, T_DOUBLE), MEMBER(Lane, review_frames, T_LONGLONG), {0}};
static PyMemberDef stats_members[] = {
    MEMBER(StreamStats, frames, T_LONGLONG),    MEMBER(StreamStats, chars, T_LONGLONG),
    MEMBER(StreamStats, writes, T_LONGLONG),    MEMBER(StreamStats, byte_at, T_DOUBLE),
    MEMBER(StreamStats, output_at, T_DOUBLE),   MEMBER(StreamStats, written_at, T_DOUBLE),
    MEMBER(StreamStats, longest_gap, T_DOUBLE), MEMBER(StreamStats, last_frame, T_OBJECT),
    {0}};
static PyMethodDef pump_methods[] = {
    {"run", pump_run, METH_VARARGS, NULL}, {"feed", pump_feed, METH_VARARGS, NULL}, {0}};

static PyType_Slot counter_slots[] = {{Py_tp_dealloc, free_object}, {Py_tp_members, counter_members}, {0}};
static PyType_Slot stats_slots[] = {
    {Py_tp_new, stats_new}, {Py_tp_dealloc, stats_free}, {Py_tp_members, stats_members}, {0}};
static PyType_Slot lane_slots[] = {
    {Py_tp_new, lane_new}, {Py_tp_dealloc, lane_free}, {Py_tp_traverse, lane_traverse},
    {Py_tp_members, lane_members}, {0}};
static PyType_Slot pump_slots[] = {
    {Py_tp_new, pump_new}, {Py_tp_dealloc, pump_free}, {Py_tp_traverse, pump_traverse},
    {Py_tp_methods, pump_methods}, {0}};

static PyTypeObject *add_type(PyObject *module, const char *name, size_t size, unsigned flags, PyType_Slot *slots) {
    PyType_Spec spec = {name, (int)size, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | flags, slots};
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(&spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

PyMODINIT_FUNC PyInit_compiled(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "rawproxy.pump.compiled", .m_size = -1};
    PyObject *ssl = PyImport_ImportModule("ssl"), *module = ssl ? PyModule_Create(&definition) : NULL;
    bool made =
        module && (want_read_error = PyObject_GetAttrString(ssl, "SSLWantReadError")) &&
        (zero_return_error = PyObject_GetAttrString(ssl, "SSLZeroReturnError")) &&
        (record_bytes = PyLong_FromLong(16 * 1024)) && (read_name = PyUnicode_InternFromString("read")) &&
        (write_name = PyUnicode_InternFromString("write")) && (pending_name = PyUnicode_InternFromString("pending")) &&
        (unsent_replies_name = PyUnicode_InternFromString("unsent_replies")) &&
        (counter_type = add_type(module, "rawproxy.pump.compiled.Counter", sizeof(Counter), 0, counter_slots)) &&
        (stats_type = add_type(module, "rawproxy.pump.compiled.StreamStats", sizeof(StreamStats), 0, stats_slots)) &&
        (lane_type = add_type(module, "rawproxy.pump.compiled.Lane", sizeof(Lane), Py_TPFLAGS_HAVE_GC, lane_slots)) &&
        add_type(module, "rawproxy.pump.compiled.Pump", sizeof(Pump), Py_TPFLAGS_HAVE_GC, pump_slots);
    Py_XDECREF(ssl);
    if (!made) Py_CLEAR(module);
    return module;
}
