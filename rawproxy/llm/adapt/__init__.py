"""Every change that is made to a client's request.

A request for a target that speaks another API takes four steps, which `llm/call.py` calls in turn:

1. `read(body)`, in the client's format, gives the common request.
2. `adapt.adapt(request, target)` changes it: a sound history, cache marks, server tools and how much to reason.
3. `write(request)`, in the target's format, spells it as JSON. A writer may refuse a request, and decides nothing else.
4. `fit.fit(json, traits)` changes that JSON to what the model takes, and returns what must be undone in the answer.

A request in the target's own dialect skips those. It gets only the few changes in `relay.py`, until the vendor refuses
it. A repair then sends it through step 4, with just the traits that the refusal has revealed. So a rule belongs in
`fit` if a repair may need it, and in `adapt` otherwise.

Last come a provider's `body` setting (`provider_body.py`) and, for an answer that was cut, `continuation.py`.
"""
