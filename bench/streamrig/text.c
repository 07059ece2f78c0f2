/* What each stream says, and JSON's escapes. Both ends work a token out from the stream's seed and its index. */
#include "rig.h"

static const char *const WORDS[] = {
    " the",  " of",    " and",  " a",     " to",     " in",     " is",    " that",  " it",    " for",     " you",
    " with", " as",    " can",  " this",  " model",  " stream", " which", " each",  " when",  " request", " server",
    " time", " first", " more", " small", " answer", " reads",  "ing",    "ed",     "s",      "'s",       " example",
    " The",  " 2",     " \"",   "\"",     " (",      ")",       " over",  " every", " would", " because", " between",
};
static const char *const ENGLISH_STOPS[] = {",", ",", ".", ".\n\n"};

static int encode_utf8(unsigned code, char *out) {
    if (code < 0x80) {
        out[0] = code;
        return 1;
    }
    out[0] = 0xE0 | code >> 12; /* right for U+0800 to U+FFFF; no other code is sent, so none could match */
    out[1] = 0x80 | (code >> 6 & 63);
    out[2] = 0x80 | (code & 63);
    return 3;
}

/* A token is one CJK character, or one English word or part of one. One in twelve is punctuation. */
int token_text(const Exchange *exchange, int index, char *out) {
    if (options.arguments && index == 0) return stpcpy(out, "{\"text\":\"") - out;
    if (options.arguments && index == exchange->last_index) return stpcpy(out, "\"}") - out;
    uint32_t hash = (exchange->seed * 7919u + index) * 2654435761u;
    hash = (hash ^ hash >> 15) * 2246822519u;
    hash ^= hash >> 13;
    bool stop = index && hash % 12 == 0;
    uint32_t pick = hash >> 8;
    if (!exchange->english) return encode_utf8(stop ? (pick & 1 ? 0xFF0C : 0x3002) : 0x4E00 + pick % 0x5000, out);
    return stpcpy(out, stop ? ENGLISH_STOPS[pick % 4] : WORDS[pick % (sizeof WORDS / sizeof *WORDS)]) - out;
}

int escape(const char *text, int length, char *out) {
    int written = 0;
    for (int i = 0; i < length; i++) {
        if (text[i] == '"' || text[i] == '\n') out[written++] = '\\';
        out[written++] = text[i] == '\n' ? 'n' : text[i];
    }
    return written;
}

/* Takes one byte or one escape of a JSON string, and returns the length of what it stands for. */
int unescape(const char **cursor, const char *end, char *out) {
    const char *at = *cursor;
    if (at[0] != '\\' || end - at < 2) {
        *cursor += 1;
        *out = at[0];
        return 1;
    }
    if (at[1] == 'u' && end - at >= 6) {
        *cursor += 6;
        return encode_utf8(strtoul((char[]){at[2], at[3], at[4], at[5], 0}, NULL, 16), out);
    }
    *cursor += 2;
    *out = at[1] == 'n' ? '\n' : at[1];
    return 1;
}
