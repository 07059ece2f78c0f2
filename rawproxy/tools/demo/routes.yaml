# What `rawproxy demo` puts before the user's own providers and routes. Each ${...} is a vendor's address.
providers:
  demo-a: {base_url: "http://${demo-a}/v1"}
  demo-b: {base_url: "http://${demo-b}/v1"}
  demo-c: {base_url: "http://${demo-c}/v1"}
  demo-d:
    dialect: custom
    base_url: "http://${demo-d}/generate"
    stream:
      text: output.text
      done: {event: done}
      usage: {input: usage.in, output: usage.out}
    errors:
      code: code
      message: msg
      ok: [0]
      map: {1001: BAD_REQUEST, 1002: RATE_LIMIT, 1003: MODEL_NOT_FOUND}
    flush: {mode: smooth}

routes:
  - {model: demo-a, to: demo-a/demo-a, reconnect: 30s}
  - {model: demo-b, to: demo-b/demo-b, reconnect: 30s}
  - {model: demo-c, to: demo-c/demo-c, reconnect: 30s}
  - {model: demo-d, to: demo-d/demo-d, reconnect: 30s}
  - {model: demo-failover, to: ["demo-b/demo-b:limit", demo-d/demo-d]}

  # A name such as demo-a:cut asks for a fault. These routes have targets of their own, so that a fault never makes an
  # ordinary target cool down. A route's last target is tried even in its cooldown, so a fault looks the same each time.
  - {model: "demo-a:*", to: demo-a, strip_prefix: false, retries: 0, timeouts: &impatient {idle: 3s, response: 3s}}
  - {model: "demo-b:*", to: demo-b, strip_prefix: false, retries: 0, timeouts: *impatient}
  - {model: "demo-c:*", to: demo-c, strip_prefix: false, retries: 0, timeouts: *impatient}
  - {model: "demo-d:*", to: demo-d, strip_prefix: false, retries: 0, timeouts: *impatient}

  # The page asks here what a vendor writes for a question, to show that beside what rawproxy sent.
  - {path: /demo/transcript/demo-a, to: "http://${demo-a}/transcript"}
  - {path: /demo/transcript/demo-b, to: "http://${demo-b}/transcript"}
  - {path: /demo/transcript/demo-c, to: "http://${demo-c}/transcript"}
  - {path: /demo/transcript/demo-d, to: "http://${demo-d}/transcript"}
