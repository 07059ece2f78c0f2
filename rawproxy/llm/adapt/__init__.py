"""Every change that is made to a client's request. `llm/call.py` calls these steps in turn.

For any target, `choice.py` first picks the dialect, and `server_tools.without_tools` applies the route's `drop`.

A request for a target that speaks another API is translated, in four steps:

1. `read(body)`, in the client's format, gives the common request.
2. `adapt.adapt(request, target)` changes it: a sound history, cache marks, server tools and how much to reason.
3. `write(request)`, in the target's format, spells it as JSON. A writer may refuse a request, and decides nothing else.
4. `fit.fit(json, traits)` changes that JSON to what the model takes, and returns what must be undone in the answer.

A request in the target's own dialect skips those. It gets only the few changes in `relay.py`, until the vendor refuses
it. A repair then sends it through step 4, with just the traits that `rules.py` has read from the refusal. So a rule
belongs in `fit` if a repair may need it, and in `adapt` otherwise. Both list their passes, in order, as `PASSES`.
If even that would not do, `basic_form.py` has the request translated into its own dialect.

Last, for any request, come `streaming.py`, the provider's `body` setting (`provider_body.py`), and the dialect's
`address`, which may move the model into the URL. For an answer that was cut, `continuation.py` then adds the text.

A few changes are made outside this package:

- `formats/responses/stored.py` fills in the responses that we have stored, before anything else reads the request. It
  also asks for a summary where a target cannot compact.
- Calls that ask for no answer in text have a `prepare` of their own, in `llm/endpoints/`: token counts, embeddings,
  audio, images and Realtime.
- `gateway/model/vendor_http.py` writes the HTTP head, with the key and the provider's `headers`.
- A path route's body is never changed. `gateway/relay/heads.py` rewrites its head.
"""
