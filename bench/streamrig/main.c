/* One run, phase by phase. It prints these lines, so that its caller can meter the proxy in step:
 *
 *   ready    the upstream answers health checks; goes on after a line on standard input
 *   idle     the proxy is warm and has no streams; likewise
 *   start    the measured window opens
 *   stop     it closes; the load goes on, and the probes follow
 *   loaded   the load goes on until a line comes on standard input
 *   {...}    the figures
 *
 * With standard input at its end, nothing waits. The exit status is 1 unless every exchange was whole.
 */
#include "rig.h"

#include <poll.h>
#include <unistd.h>

enum {
    PATIENCE = 15 * SECOND, /* for a proxy to start or end the streams of one phase */
    SETTLING = SECOND / 2,
    CHANCES = 4, /* with uneven gaps, a stream gets this many times the turns, and takes as few of them */
    WARM_UPS = 3,
    TURNS_PER_STEP = 256 /* then the clients get to read */
};

Stream *streams;
int stream_count;
static int64_t epoch;

/* Streams take turns, evenly spread in time. A rig that falls behind skips turns, which `paced` shows. */
static bool pace(void) {
    static int64_t turn;
    if (options.answer_tokens || !options.has_upstream) return false;
    int chances = options.uneven ? CHANCES : 1;
    int64_t due = (double)(now_us() - epoch) / SECOND * chances * options.rate / options.burst * options.streams;
    if (due - turn > options.streams) turn = due - options.streams;
    for (int taken = 0; turn < due && taken < TURNS_PER_STEP; turn++, taken++) {
        Stream *stream = &streams[turn % options.streams];
        if (options.uneven && random() % CHANCES) continue;
        meter.turns += meter.measuring;
        if (!stream->exchange.upstream) continue;
        bool whole_turn = stream->exchange.turn_tokens && stream->exchange.sent >= stream->exchange.turn_tokens;
        if (meter.finishing || whole_turn) send_ending(stream);
        else send_tokens(stream, options.burst);
    }
    return turn < due;
}

static void step(void) {
    bool behind = pace();
    poll_sockets(behind ? 0 : 1);
}

static void run_until(int64_t deadline) {
    while (now_us() < deadline) step();
}

static void await_count(const int *counter, int count) {
    for (int64_t deadline = now_us() + PATIENCE; *counter < count && now_us() < deadline;) step();
}

static void await_caller(const char *phase) {
    char byte;
    puts(phase);
    while (poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, 0) == 0) step();
    if (read(STDIN_FILENO, &byte, 1) < 0) die("standard input");
}

/* Opens streams at a steady rate, and returns once each has had its first token or has failed. */
static void open_streams(Stream *first, int count, Purpose purpose, int per_second) {
    int64_t began = now_us();
    for (int i = 0; i < count; i++) {
        run_until(began + (int64_t)i * SECOND / per_second);
        if (options.most_joining) await_count(&meter.under_way, meter.asked - options.most_joining);
        first[i].purpose = purpose;
        ask(&first[i]);
    }
    await_count(&meter.under_way, meter.asked);
}

static int64_t packets_to_clients(void) {
    int64_t total = 0;
    for (int i = 0; i < options.streams; i++)
        if (streams[i].client) total += packets_in(streams[i].client);
    return total;
}

static void report(double seconds, double packets_per_token) {
    printf("{\"exchanges\":%d,\"whole\":%d", meter.asked, meter.whole);
    if (options.has_upstream) {
        printf(",\"paced\":%.1f", meter.turns * options.burst / seconds);
        printf(",\"offered\":%.1f", meter.tokens_sent / seconds);
    }
    printf(",\"delivered\":%.1f", meter.tokens_got / seconds);
    if (options.answer_tokens) printf(",\"requests_per_second\":%.1f", meter.answers / seconds);
    else printf(",\"packets_per_token\":%.4f", packets_per_token);
    print_quantiles("delay", &meter.delay);
    print_quantiles("gap", &meter.gap);
    print_quantiles("first_token", &meter.first_token);
    if (!options.answer_tokens) print_quantiles("joining", &meter.joining);
    puts("}");
}

int main(int argc, char **argv) {
    (void)argc;
    parse_options(argv + 1);
    setlinebuf(stdout);
    read_script();
    start_sockets();
    if (!options.has_clients) serve_alone();

    stream_count = options.streams + WARM_UPS + options.probes;
    if (!(streams = calloc(stream_count, sizeof *streams))) die("calloc");
    epoch = now_us();
    await_caller("ready");

    open_streams(streams + options.streams, WARM_UPS, WARM_UP, options.probe_rate);
    await_count(&meter.finished, meter.asked);
    await_caller("idle");
    open_streams(streams, options.streams, LOAD, options.ramp);
    run_until(now_us() + SETTLING / 2);

    /* Asking thousands of sockets for their counts holds the load up, so it is done outside the window. */
    int64_t tokens = meter.all_tokens_got, packets = packets_to_clients();
    run_until(now_us() + SETTLING / 2);
    puts("start");
    int64_t began = now_us();
    meter.measuring = true;
    run_until(began + (int64_t)options.seconds * SECOND);
    meter.measuring = false;
    int64_t ended = now_us();
    puts("stop");
    tokens = meter.all_tokens_got - tokens;
    packets = packets_to_clients() - packets;

    open_streams(streams + options.streams + WARM_UPS, options.probes, PROBE, options.probe_rate);
    await_caller("loaded");
    meter.finishing = true;
    await_count(&meter.finished, meter.asked);
    for (int i = 0; i < stream_count; i++)
        if (streams[i].exchange.open) conclude(&streams[i]);

    report((double)(ended - began) / SECOND, tokens ? (double)packets / tokens : 0);
    return meter.whole != meter.asked;
}
