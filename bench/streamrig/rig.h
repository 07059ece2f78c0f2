/* streamrig: a mock vendor and its clients, in one process and on one clock.
 *
 * The proxy under test sits between the two, on loopback. Every token is checked, and timed from the upstream's write
 * to the client's read. Either side can also run alone (see alone.c).
 * This file holds what the parts share; main.c says how a run goes.
 */
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    SECOND = 1000000, /* in microseconds */
    RING = 2048,      /* how many tokens a stream may fall behind before it counts as broken */
    BATCH_MAX = 64,   /* tokens in one upstream write */
    TOKEN_MAX = 16,   /* bytes in one token */
    READ_MAX = 262144 /* bytes in one read, and in one line of a response */
};

/* ---- options.c ---- */

typedef struct {
    const char *only; /* "upstream" or "clients", to run that side alone */
    bool has_upstream, has_clients;
    const char *proxy_host, *upstream_host;
    int proxy_port, upstream_port;
    int streams, rate, seconds; /* rate: tokens a second in each stream */
    int burst;                  /* events in each upstream write */
    int ramp;                   /* new streams a second */
    int most_joining;           /* if set, the ramp waits while so many have yet to get their first token */
    int probes, probe_rate;     /* one-token streams opened beside the load, to time first tokens */
    int uneven;                 /* gaps between a stream's writes are random, around the same mean */
    int turn_tokens;   /* if set, a paced answer is this long, and each client asks again */
    int answer_tokens; /* likewise, but it comes at once */
    int run_tokens;    /* for clients alone: the length of an answer that lasts the whole run */
    int reconnect;     /* ... on a new connection */
    int tickets;       /* each request is for a ticket, whose URL the client then opens */
    int arguments;     /* the text is a JSON object, as a tool's arguments are */
    int english, client_tls;
    int samples; /* how many responses to save in the folder, each beside the text that it should hold */
    const char *folder; /* where the script is */
    const char *upstream_pem;
    const char *text_key, *end_marker; /* what precedes text, and what marks a proper end, in the client's API */
    const char *probe_end_marker;      /* probes are always streamed, so theirs may be another */
} Options;

extern Options options;
void parse_options(char **arguments);
_Noreturn void die(const char *what);

/* ---- meter.c ---- */

enum { BUCKETS = 1000000, BUCKET_US = 10 };

typedef struct {
    uint32_t count[BUCKETS];
    uint64_t total;
} Histogram;

typedef struct {
    bool measuring, finishing;
    int asked, under_way, finished, whole;                       /* exchanges, over the whole run */
    uint64_t all_tokens_got;                                     /* likewise */
    uint64_t turns, tokens_sent, tokens_got, answers;            /* while measuring */
    Histogram delay, gap, first_token;
    Histogram joining; /* first tokens of the load itself, as it builds up */
} Meter;

extern Meter meter;
int64_t now_us(void);
void record(Histogram *histogram, int64_t us);
void print_quantiles(const char *name, const Histogram *histogram);

/* ---- streams ---- */

typedef enum { LOAD, WARM_UP, PROBE } Purpose;
typedef enum { HEAD, SIZED_BODY, SIZE_LINE, CHUNK, CHUNK_END, TRAILER, COMPLETE, MALFORMED } Framing;

typedef struct {
    char *data;
    size_t length, room;
} Buffer;

/* One request and its answer. */
typedef struct {
    bool open, under_way, wrong, saw_end_marker, must_close, awaits_ticket;
    int upstream;           /* the socket that the answer goes out on; 0 before the request and after the ending */
    uint32_t seed;          /* picks the text */
    bool english;           /* or else the text is Chinese */
    int rate;               /* tokens a second, or 0 for all at once */
    int sent, got, matched; /* tokens, tokens, and bytes of the next token */
    int turn_tokens;        /* how many it is to have; 0 for as many as the run lasts */
    int last_index;         /* of the token that closes the arguments, once that is known */
    int64_t asked_at, last_text_at;
    int64_t began_at; /* where one side runs alone: when the answer's schedule began */
    Framing framing;
    size_t chunk_left;
    Buffer framing_line, body_line; /* each as far as it has come */
    FILE *sample;
} Exchange;

typedef struct {
    Purpose purpose;
    int client;
    Exchange exchange;
    uint32_t sent_at[RING];
} Stream;

extern Stream *streams;
extern int stream_count;

/* ---- sockets.c ---- */

typedef enum { FREE, LISTENER, UPSTREAM, CLIENT } Role;

typedef struct {
    Role role;
    Stream *stream;
    Buffer request;       /* upstream: the start of the request that is coming in */
    size_t request_bytes; /* upstream: how much of it has come */
    bool saw_last_chunk;  /* upstream: what has come of it ends as a chunked body does */
    Buffer unsent;
    bool awaits_room;
    struct ssl_st *tls;
} Socket;

extern Socket sockets[];
void append(Buffer *buffer, const char *data, size_t length);
void clear(Buffer *buffer);
void start_sockets(void);
int dial(Stream *stream);
void put(int fd, const char *data, size_t length);
int get(int fd, char *into, int room);
void drop(int fd);
void poll_sockets(int timeout_ms);
uint32_t packets_in(int fd);

/* ---- text.c ---- */

int token_text(const Exchange *exchange, int index, char *out);
int escape(const char *text, int length, char *out);
int unescape(const char **cursor, const char *end, char *out);

/* ---- script.c ---- */

#define STREAM_MARK "rig-stream-" /* in a request, before the plan */
#define PLAN_FORMAT "%05u.%010u.%07d.%06d.%1d" /* the stream's number, and its answer's seed, tokens, rate and language */
enum { PLAN_LENGTH = 33 };
#define JSON_HEAD "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n\r\n"

typedef enum { TOKEN = 1, PADDING, BLANKS, COUNT, WHOLE_TEXT, FRAME_END } Hole;

typedef struct {
    Buffer request, probe;          /* whole requests, for the load and for the streams beside it */
    Buffer document;                /* an unstreamed answer, with holes; empty if the dialect has none */
    Buffer opening, token, closing; /* the answer's frames, with holes */
} Script;

extern Script script;
void read_script(void);
void append_document(Buffer *out, const Exchange *exchange);
void append_frames(Buffer *out, const Buffer *part, const Exchange *exchange);

/* ---- upstream.c ---- */

bool read_request(int fd);
void send_tokens(Stream *stream, int count);
void send_ending(Stream *stream);

/* ---- alone.c ---- */

Stream *stream_for_plan(const char *plan);
_Noreturn void serve_alone(void);

/* ---- framing.c ---- */

size_t strip_framing(Exchange *exchange, char *data, size_t length);

/* ---- client.c ---- */

void ask(Stream *stream);
bool read_response(int fd);
void conclude(Stream *stream);
