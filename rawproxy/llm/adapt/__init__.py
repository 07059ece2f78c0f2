"""Every change that is made to a client's request. `llm/call.py` calls these steps in turn.

For any target, `choice.py` first picks the dialect, and `server_tools.without_tools` applies the route's `drop`.

A request for a target that speaks another API is translated, in four steps:

1. `read(body)`, in the client's format, gives the common request. It drops a few fields, as listed below.
2. `adapt.adapt(request, target)` changes it: a sound history, cache marks, server tools and how much to reason.
3. `write(request)`, in the target's format, spells it as JSON. A writer may refuse a request, and decides nothing else.
4. `fit.fit(json, traits)` changes that JSON to what the model takes, and returns what must be undone in the answer.

A request in the target's own dialect skips those. It gets only the few changes in `relay.py`, until the vendor refuses
it. A repair then sends it through step 4, with just the traits that `rules.py` has read from the refusal. So a rule
belongs in `fit` if a repair may need it, and in `adapt` otherwise. Both list their passes, in order, as `PASSES`.
If the server knows only the basics of its API, `basic_form.py` has the request translated into its own dialect.

Last, for any request, come `streaming.py`, the provider's `body` setting (`provider_body.py`), and the dialect's
`address`, which may move the model into the URL. For an answer that was cut, `continuation.py` then adds the text.

A few changes are made outside this package:

- `formats/responses/stored.py` fills in the responses that we have stored, before anything else reads the request. It
  also asks for a summary where a target cannot compact.
- The readers (`formats/*/read_request.py`) drop Gemini's `safetySettings`, the `citations` switch on Anthropic's
  documents, and the billing line that opens Claude Code's system prompt. Each of these is named in `adapted`. Optional
  fields that the common request has no place for, such as `user` and `metadata`, are dropped without a name.
- The clouds' `address` functions edit the body. For Anthropic's API, `formats/messages/clouds.py` adds
  `anthropic_version` and moves `model` into the URL. At Bedrock it also removes `stream`, and moves the beta flags from
  their header into `anthropic_beta`. For Converse, `formats/bedrock/description.py` turns the answer's schema into
  a string.
- Calls that ask for no answer in text have a `prepare` of their own, in `llm/endpoints/`: token counts, embeddings,
  audio, images and Realtime.
- `gateway/model/vendor_http.py` writes the HTTP head, with the key and the provider's `headers`.
- A path route's body is never changed. `gateway/relay/heads.py` rewrites its head.
"""
