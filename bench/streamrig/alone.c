/* The mock vendor in a process of its own, which shares no memory and no clock with the clients.
 *
 * Each request states the answer that it wants (see PLAN_FORMAT), so the client can check it, and can tell from the
 * schedule when each token was due.
 */
#include "rig.h"

enum { MOST_ANSWERS = 30000, MOST_TOKENS = 1000000, MOST_RATE = 100000 };

static int highest; /* no stream from this index on has ever been used */

/* Takes a free stream for the answer that a request's plan describes. Returns NULL if the plan is bad. */
Stream *stream_for_plan(const char *plan) {
    unsigned number, seed;
    int tokens, rate, english;
    if (sscanf(plan, PLAN_FORMAT, &number, &seed, &tokens, &rate, &english) != 5) return NULL;
    if (tokens < 1 || tokens > (rate ? MOST_TOKENS : BATCH_MAX) || rate < 0 || rate > MOST_RATE) return NULL;

    int index = 0;
    while (index < highest && streams[index].exchange.upstream) index++;
    if (index == MOST_ANSWERS) return NULL;
    if (index == highest) highest++;
    streams[index].exchange = (Exchange){
        .seed = seed, .turn_tokens = tokens, .rate = rate, .english = english, .began_at = now_us()};
    return &streams[index];
}

static void send_what_is_due(Stream *stream, int64_t now) {
    Exchange *exchange = &stream->exchange;
    int64_t due = 1 + (now - exchange->began_at) * exchange->rate / SECOND;
    if (due > exchange->turn_tokens) due = exchange->turn_tokens;
    int count = due - exchange->sent < BATCH_MAX ? due - exchange->sent : BATCH_MAX;

    /* A gateway that has stopped reading must not make the queue grow. */
    if (count > 0 && !sockets[exchange->upstream].unsent.length) {
        exchange->got = exchange->sent;
        send_tokens(stream, count);
    }
    if (exchange->sent == exchange->turn_tokens) send_ending(stream);
}

_Noreturn void serve_alone(void) {
    if (!(streams = calloc(MOST_ANSWERS, sizeof *streams))) die("calloc");
    puts("ready");
    for (int64_t paced_at = 0;; poll_sockets(1)) {
        int64_t now = now_us();
        if (now - paced_at < SECOND / 2000) continue;
        paced_at = now;
        for (int i = 0; i < highest; i++)
            if (streams[i].exchange.upstream) send_what_is_due(&streams[i], now);
    }
}
