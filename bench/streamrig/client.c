/* The clients: ask, pick the text out of each response, and check and time every token of it. */
#include "rig.h"

#include <limits.h>

static FILE *open_sample(const Stream *stream, const char *extension) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%d.%s", options.folder, (int)(stream - streams), extension);
    FILE *file = fopen(path, "w");
    if (!file) die(path);
    return file;
}

static void close_sample(Stream *stream) {
    char token[TOKEN_MAX];
    FILE *text = open_sample(stream, "txt");
    for (int i = 0; i < stream->exchange.sent; i++) fwrite(token, 1, token_text(&stream->exchange, i, token), text);
    fclose(text);
    fclose(stream->exchange.sample);
}

/* Samples are spread evenly over the load, and each is the first exchange of its stream. */
static bool is_sampled(const Stream *stream) {
    bool chosen = (stream - streams) * options.samples % options.streams < options.samples;
    return chosen && stream->purpose == LOAD && !stream->exchange.seed;
}

static void send_request(Stream *stream) {
    const Buffer *request = stream->purpose == LOAD ? &script.request : &script.probe;
    const Exchange *exchange = &stream->exchange;
    char plan[2 * PLAN_LENGTH];
    unsigned number = stream - streams;
    snprintf(plan, sizeof plan, PLAN_FORMAT, number, exchange->seed, exchange->turn_tokens, exchange->rate,
             exchange->english);
    memcpy(strstr(request->data, STREAM_MARK) + strlen(STREAM_MARK), plan, PLAN_LENGTH);
    put(stream->client, request->data, request->length);
}

/* Returns the length of a stream's next answer, or 0 if it ends when the rig says so. */
static int turn_tokens(const Stream *stream) {
    if (stream->purpose != LOAD) return options.has_upstream ? 0 : 1;
    if (options.answer_tokens) return options.answer_tokens;
    if (!options.turn_tokens) return options.run_tokens;
    if (stream->exchange.seed) return options.turn_tokens;
    /* First turns are of every length, so that later ones start evenly spread in time. */
    return 1 + (stream - streams) * options.turn_tokens / options.streams;
}

void ask(Stream *stream) {
    FILE *sample = is_sampled(stream) ? open_sample(stream, "http") : NULL;
    stream->exchange = (Exchange){
        .open = true,
        .awaits_ticket = options.tickets,
        .seed = ++meter.asked,
        .english = options.english,
        .rate = stream->purpose != LOAD ? 1 : options.answer_tokens ? 0 : options.rate,
        .turn_tokens = turn_tokens(stream),
        .asked_at = now_us(),
        .sample = sample,
    };
    if (!options.has_upstream) stream->exchange.sent = stream->exchange.turn_tokens;
    if (!stream->client) stream->client = dial(stream);
    send_request(stream);
}

/* Nothing more is to be learnt by waiting for this exchange to start. */
static void count_as_under_way(Exchange *exchange) {
    meter.under_way += !exchange->under_way;
    exchange->under_way = true;
}

/* Gives an exchange its verdict. If answers have a set length, its client then asks again. */
void conclude(Stream *stream) {
    Exchange *exchange = &stream->exchange;
    bool whole = exchange->framing == COMPLETE && exchange->saw_end_marker && !exchange->wrong && exchange->sent &&
                 exchange->got == exchange->sent && !exchange->upstream;
    bool again = whole && exchange->turn_tokens && stream->purpose == LOAD && !meter.finishing;
    exchange->open = false;
    meter.finished++;
    meter.whole += whole;
    count_as_under_way(exchange);
    meter.answers += whole && meter.measuring;
    clear(&exchange->framing_line);
    clear(&exchange->body_line);
    if (exchange->sample) close_sample(stream);
    if (exchange->upstream) send_ending(stream);
    if (!again || options.reconnect || exchange->must_close) {
        drop(stream->client);
        stream->client = 0;
    }
    if (again) ask(stream);
}

/* With no vendor on our clock, a token's delay is how much further behind its schedule it is than the promptest was. */
static int64_t delay_of_next_token(Stream *stream, int64_t at) {
    Exchange *exchange = &stream->exchange;
    if (options.has_upstream) return (uint32_t)at - stream->sent_at[exchange->got % RING];
    int64_t began_at = at - (exchange->rate ? (int64_t)exchange->got * SECOND / exchange->rate : 0);
    if (!exchange->got || began_at < exchange->began_at) exchange->began_at = began_at;
    return began_at - exchange->began_at;
}

static void got_token(Stream *stream, int64_t at) {
    Exchange *exchange = &stream->exchange;
    bool timed = stream->purpose == PROBE || (options.answer_tokens && meter.measuring);
    if (timed && !exchange->got) record(&meter.first_token, at - exchange->asked_at);
    if (stream->purpose == LOAD && !exchange->got) record(&meter.joining, at - exchange->asked_at);
    int64_t delay = delay_of_next_token(stream, at);
    if (meter.measuring) {
        record(&meter.delay, delay);
        if (exchange->got && at != exchange->last_text_at) record(&meter.gap, at - exchange->last_text_at);
        meter.tokens_got++;
    }
    exchange->last_text_at = at;
    exchange->matched = 0;
    exchange->got++;
    meter.all_tokens_got++;
}

/* Compares a JSON string, from just after its opening quote, with what the upstream sent. */
static void check_text(Stream *stream, const char *cursor, const char *end, int64_t at) {
    Exchange *exchange = &stream->exchange;
    char expected[TOKEN_MAX], bytes[4];
    while (cursor < end && *cursor != '"' && !exchange->wrong) {
        int length = token_text(exchange, exchange->got, expected);
        int count = unescape(&cursor, end, bytes);
        count_as_under_way(exchange);
        exchange->wrong = exchange->got >= exchange->sent || exchange->saw_end_marker ||
                          exchange->matched + count > length || memcmp(bytes, expected + exchange->matched, count);
        if (!exchange->wrong && (exchange->matched += count) == length) got_token(stream, at);
    }
    if (stream->purpose != LOAD && exchange->under_way && exchange->upstream) send_ending(stream);
}

static void read_line(Stream *stream, const char *line, const char *end, int64_t at) {
    size_t key_length = strlen(options.text_key);
    const char *value = memmem(line, end - line, options.text_key, key_length);
    if (value) {
        for (value += key_length; value < end && *value == ' ';) value++;
        if (value < end && *value == '"') check_text(stream, value + 1, end, at);
    }
    /* Before the upstream has ended, a marker could only be a false one. */
    const char *marker = stream->purpose == LOAD ? options.end_marker : options.probe_end_marker;
    if (!stream->exchange.upstream && memmem(line, end - line, marker, strlen(marker)))
        stream->exchange.saw_end_marker = true;
}

static void read_body(Stream *stream, const char *data, const char *end, int64_t at) {
    Buffer *held = &stream->exchange.body_line;
    for (const char *newline; (newline = memchr(data, '\n', end - data)); data = newline + 1) {
        if (held->length) {
            append(held, data, newline - data);
            read_line(stream, held->data, held->data + held->length, at);
            clear(held);
        } else if (newline > data) {
            read_line(stream, data, newline, at);
        }
    }
    if (data < end) append(held, data, end - data);
    if (held->length > READ_MAX) stream->exchange.framing = MALFORMED;
}

/* Opens the URL of the ticket in a response, which is small enough to come in one read. Returns false if it has none. */
static bool redeem_ticket(Stream *stream, const char *response, int length) {
    static const char KEY[] = "\"url\":\"";
    const char *url = memmem(response, length, KEY, strlen(KEY));
    if (!url) return false;
    url += strlen(KEY);
    const char *end = memchr(url, '"', response + length - url);
    if (!end) return false;
    char request[512];
    int size = snprintf(request, sizeof request, "GET %.*s HTTP/1.1\r\nHost: %s\r\n\r\n", (int)(end - url), url,
                        options.proxy_host);
    if (size >= (int)sizeof request) return false;
    stream->exchange.awaits_ticket = false;
    put(stream->client, request, size);
    return true;
}

bool read_response(int fd) {
    static const char NEWLINE[] = "\n";
    static char data[READ_MAX];
    Stream *stream = sockets[fd].stream;
    Exchange *exchange = &stream->exchange;
    int count = get(fd, data, READ_MAX);
    if (count < 0) return false;
    if (exchange->awaits_ticket && redeem_ticket(stream, data, count)) return false;
    int64_t at = now_us();
    if (exchange->sample) fwrite(data, 1, count, exchange->sample);
    read_body(stream, data, data + strip_framing(exchange, data, count), at);
    /* A document need not end in a newline. */
    if (exchange->framing == COMPLETE) read_body(stream, NEWLINE, NEWLINE + 1, at);
    if (!count || exchange->framing == COMPLETE || exchange->framing == MALFORMED) conclude(stream);
    return count == READ_MAX;
}
