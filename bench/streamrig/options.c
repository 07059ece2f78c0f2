/* The command line: NAME=VALUE for any field of Options. */
#include "rig.h"

Options options = {
    .streams = 1,
    .rate = 80,
    .seconds = 1,
    .burst = 1,
    .ramp = 1000,
    .probe_rate = 100,
    .only = "",
    .proxy_host = "127.0.0.1",
    .upstream_host = "127.0.0.1",
    .text_key = "\"content\":",
    .end_marker = "[DONE]",
    .probe_end_marker = "[DONE]",
};

#define NUMBER(name) {#name, &options.name, NULL}
#define TEXT(name) {#name, NULL, &options.name}

static const struct {
    const char *name;
    int *number;
    const char **text;
} fields[] = {
    NUMBER(proxy_port), NUMBER(upstream_port), NUMBER(streams),    NUMBER(rate),       NUMBER(seconds),
    NUMBER(burst),      NUMBER(ramp),          NUMBER(probes),     NUMBER(probe_rate), NUMBER(turn_tokens),
    NUMBER(reconnect),  NUMBER(answer_tokens), NUMBER(english),    NUMBER(client_tls), NUMBER(samples),
    TEXT(folder),       TEXT(upstream_pem),    TEXT(only),         TEXT(proxy_host),   TEXT(text_key),
    TEXT(end_marker),   NUMBER(uneven),        NUMBER(arguments),  NUMBER(most_joining),
    NUMBER(run_tokens), TEXT(upstream_host),   TEXT(probe_end_marker), NUMBER(tickets),
};

void die(const char *what) {
    perror(what);
    exit(2);
}

static void require(bool condition, const char *message) {
    if (condition) return;
    fprintf(stderr, "streamrig: %s\n", message);
    exit(2);
}

static bool set_option(const char *argument) {
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) {
        size_t length = strlen(fields[i].name);
        if (strncmp(argument, fields[i].name, length) || argument[length] != '=') continue;
        if (fields[i].number) *fields[i].number = atoi(argument + length + 1);
        else *fields[i].text = argument + length + 1;
        return true;
    }
    return false;
}

void parse_options(char **arguments) {
    for (; *arguments; arguments++) require(set_option(*arguments), "arguments are NAME=VALUE: see Options in rig.h");
    options.has_upstream = strcmp(options.only, "clients");
    options.has_clients = strcmp(options.only, "upstream");
    require(options.proxy_port || !options.has_clients, "proxy_port is needed");
    require(options.upstream_port || !options.has_upstream, "upstream_port is needed");
    require(options.streams > 0 && options.seconds > 0, "streams and seconds must be above 0");
    require(options.ramp > 0 && options.probe_rate > 0, "ramp and probe_rate must be above 0");
    require(options.burst > 0 && options.burst <= BATCH_MAX, "burst is 1 to 64");
    require(options.answer_tokens >= 0 && options.answer_tokens <= BATCH_MAX, "answer_tokens is 0 to 64");
    require(options.folder, "a folder with the script is needed");
    require(!(options.arguments && options.english), "English has quotes, which would end the arguments");
}
