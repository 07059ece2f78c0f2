"""The proxies under test: whether each is installed, and how it is set up for a scenario."""

import functools
import http.client
import json
import re
import ssl
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.ports import free_port
from bench.processes import Command
from bench.scenarios import BY_TICKET, ON_A_PATH, WITH_RECONNECT, Scenario
from bench.tools import RELEASE, BenchError, compiled, make_certificate, output_of, program, release_folder, venv_of

TOKEN = "sk-rig-5f0c1d7e9a3b4c62d8e1f7a0b9c3d4e5"


@dataclass(frozen=True)
class Site:
    """The folder, ports and certificates of one run."""

    folder: Path
    port: int
    upstream_port: int
    admin_port: int
    pem: Path | None  # It is set if the upstream uses TLS.
    listener_pem: Path | None  # It is set if the clients use TLS too.

    @classmethod
    def prepare(cls, folder: Path, tls: bool, plain_clients: bool = False) -> "Site":
        port, upstream_port, admin_port = free_port(), free_port(), free_port()
        pem = make_certificate(folder) if tls else None
        return cls(folder, port, upstream_port, admin_port, pem, None if plain_clients else pem)

    @property
    def upstream(self) -> str:
        return f"{'https' if self.pem else 'http'}://127.0.0.1:{self.upstream_port}"

    @functools.cached_property
    def client_tls(self) -> ssl.SSLContext | None:
        return ssl.create_default_context(cafile=self.listener_pem) if self.listener_pem else None

    def write(self, name: str, text: str) -> str:
        (self.folder / name).write_text(text)
        return str(self.folder / name)


def _when(condition: object, text: str) -> str:
    return text if condition else ""


def _connections(scenario: Scenario) -> int:
    """Returns a peer's limit on connections.

    The limit is only a little above the load, since a peer sizes its tables by it and they count as its memory. It
    needs a sixteenth to spare, because nginx starts closing clients when less than that is free.
    """
    return scenario.streams * 16 // 15 + 256


def nginx(scenario: Scenario, site: Site) -> Command:
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    tls = f"""
        ssl_certificate {site.pem};
        ssl_certificate_key {site.pem};
        ssl_protocols TLSv1.3;
        proxy_ssl_protocols TLSv1.3;
        proxy_ssl_verify on;
        proxy_ssl_name localhost;
        proxy_ssl_trusted_certificate {site.pem};"""
    config = f"""
    daemon off;
    pid nginx.pid;
    worker_processes {scenario.workers};
    events {{ worker_connections {2 * _connections(scenario)}; }}
    http {{
        access_log {"access.log combined buffer=64k flush=1s" if scenario.operated else "off"};
        {" ".join(f"{kind}_temp_path {kind};" for kind in temporary)}
        keepalive_requests 1000000;
        upstream rig {{ server 127.0.0.1:{site.upstream_port}; keepalive 64; keepalive_requests 1000000; }}
        server {{
            listen 127.0.0.1:{site.port} backlog=4096 reuseport {_when(site.listener_pem, "ssl")};
            {_when(site.pem, tls)}
            location / {{
                {_when(scenario.operated, f'if ($http_authorization != "Bearer {TOKEN}") {{ return 401; }}')}
                proxy_pass {"https" if site.pem else "http"}://rig;
                proxy_http_version 1.1;
                proxy_set_header Connection "";
                proxy_buffering off;
                proxy_request_buffering off;
                client_body_buffer_size 256k;
            }}
        }}
    }}
    """
    return Command([program("nginx"), "-p", str(site.folder), "-e", "stderr", "-c", site.write("nginx.conf", config)])


def haproxy(scenario: Scenario, site: Site) -> Command:
    operated = f"""
        log stdout format raw local0
        option httplog
        http-request deny unless {{ req.fhdr(authorization) -m str "Bearer {TOKEN}" }}"""
    config = f"""
    global
        nbthread {scenario.workers}
        maxconn {_connections(scenario)}
    defaults
        mode http
        option http-no-delay
        http-reuse always
        timeout connect 5s
        timeout client 60s
        timeout server 60s
    listen rig
        bind 127.0.0.1:{site.port} {_when(site.listener_pem, f"ssl crt {site.pem}")}
        {_when(scenario.operated, operated)}
        server rig 127.0.0.1:{site.upstream_port} {_when(site.pem, f"ssl verify required ca-file {site.pem}")}
"""
    return Command([program("haproxy"), "-db", "-f", site.write("haproxy.cfg", config)])


def litellm(scenario: Scenario, site: Site) -> Command:
    model = {"model": "openai/rig", "api_base": f"{site.upstream}/v1", "api_key": "unused"}
    config = {
        "model_list": [{"model_name": "rig", "litellm_params": model}],
        "general_settings": {"master_key": TOKEN},
    }
    arguments = [str(venv_of("litellm") / "bin" / "litellm"), "--host", "127.0.0.1", "--port", str(site.port)]
    arguments += ["--telemetry", "False"]
    arguments += ["--config", site.write("litellm.yaml", json.dumps(config)), "--num_workers", str(scenario.workers)]
    # LiteLLM would fetch each of these from the internet, unless it is told to use its own copy.
    fetched = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
    environment = {f"LITELLM_LOCAL_{name}": "True" for name in fetched}
    environment |= {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR"}
    if site.listener_pem:
        arguments += ["--ssl_certfile_path", str(site.pem), "--ssl_keyfile_path", str(site.pem)]
    if site.pem:
        environment["SSL_CERT_FILE"] = str(site.pem)
    return Command(arguments, environment)


def router_command(name: str, site: Site, upstreams: Sequence[str], policy: str = "round_robin") -> Command:
    """Returns the command for vllm-router or smg, which take much the same flags.

    The hosts are given explicitly, because by default smg would listen on every address.
    """
    arguments = [str(venv_of(name) / "bin" / name)]
    if name == "smg":
        arguments += ["launch", "--disable-tokenizer-autoload"]
    arguments += ["--host", "127.0.0.1", "--port", str(site.port), "--worker-urls", *upstreams, "--policy", policy]
    arguments += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(site.admin_port)]
    arguments += ["--worker-startup-check-interval", "1", "--log-level", "error"]
    if site.listener_pem:
        arguments += ["--tls-cert-path", str(site.pem), "--tls-key-path", str(site.pem)]
    if site.pem:
        arguments += ["--ca-cert-paths", str(site.pem)]
    return Command(arguments, {"HF_HUB_OFFLINE": "1"}, site.folder, lambda: _says_ready(site))


def _says_ready(site: Site) -> bool:
    connection = (
        http.client.HTTPSConnection("127.0.0.1", site.port, timeout=5, context=site.client_tls)
        if site.listener_pem
        else http.client.HTTPConnection("127.0.0.1", site.port, timeout=5)
    )
    try:
        connection.request("GET", "/readiness")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def vllm_router(scenario: Scenario, site: Site) -> Command:
    if site.pem:
        raise BenchError("vllm-router does not serve TLS")
    return router_command("vllm-router", site, [site.upstream])


def smg(scenario: Scenario, site: Site) -> Command:
    return router_command("smg", site, [site.upstream])


def switchyard(scenario: Scenario, site: Site) -> Command:
    """Returns the command for NVIDIA's router. Its package has no command to start the server, so we use Python."""
    if site.pem:
        raise BenchError("switchyard is measured over plain TCP only")
    config = f"""
        schema_version = 1
        llm_clients.rig = {{format = "openai_chat", base_url = "{site.upstream}/v1"}}
        targets.rig = {{id = "rig", llm_client = "rig"}}
        routes.rig = {{id = "rig", type = "passthrough", target = "rig"}}
    """
    start = "import signal, sys; from switchyard_rust.server import Server\n"
    start += "with Server(sys.argv[1], int(sys.argv[2])): signal.pause()"
    python = str(venv_of("switchyard") / "bin" / "python")
    return Command([python, "-c", start, site.write("routes.toml", config), str(site.port)], {"RUST_LOG": "error"})


def floor(scenario: Scenario, site: Site) -> Command:
    if site.pem or scenario.answer_tokens:
        raise BenchError("the floor carries only paced streams over plain TCP")
    return Command([compiled("floor"), str(site.port), str(site.upstream_port)])


def polling_floor(scenario: Scenario, site: Site) -> Command:
    return Command([*floor(scenario, site).arguments, "poll"])


def rawproxy_config(site: Site, dialect: str = "openai") -> dict[str, Any]:
    """Returns a config with an admin listener, and the model `rig` and the path `/app/` routed to the upstream."""
    address = f"127.0.0.1:{site.port}"
    trust = {"ca_file": str(site.pem)} if site.pem else {}
    tls = {"cert": str(site.pem), "key": str(site.pem)}
    return {
        "listen": {"address": address, "tls": tls} if site.listener_pem else address,
        "admin": f"127.0.0.1:{site.admin_port}",
        "providers": {"rig": {"dialect": dialect, "base_url": f"{site.upstream}/v1", **trust}},
        "routes": [{"model": "rig", "to": "rig"}, {"path": "/app/", "to": site.upstream, **trust}],
    }


def rawproxy_command(config: dict[str, Any], site: Site) -> Command:
    return Command([sys.executable, "-m", "rawproxy", "serve", "-c", site.write("rawproxy.yaml", json.dumps(config))])


def rawproxy(scenario: Scenario, site: Site) -> Command:
    config = rawproxy_config(site, scenario.way.dialect)
    config["workers"] = scenario.workers
    if scenario.flush_off:
        config["defaults"] = {"flush": {"mode": "off"}}
    if scenario.kept:
        # These are the settings that the manual recommends for browsers.
        config["routes"][0] |= {"reconnect": "30s", "heartbeat": "2s"}
    if scenario.operated:
        # These quotas are counted against, but never reached.
        quota = {"requests_per_minute": 10**7, "tokens_per_day": 10**12, "streams": 10**5}
        config["clients"] = {"rig": {"token": TOKEN, "quota": quota}}
        config["store"] = "usage.db"
    return rawproxy_command(config, site)


def release(scenario: Scenario, site: Site) -> Command:
    # `python -m` looks in the current folder first, so it runs the old release.
    return replace(rawproxy(scenario, site), folder=release_folder())


def _version_of(name: str) -> str:
    return str(re.findall(r"\d+\.\d+\.\d+", output_of(program(name), "-v"))[0])


def _installed_version(peer: str) -> str:
    for record in venv_of(peer).glob(f"lib/*/site-packages/*{peer.replace('-', '_')}-*.dist-info"):
        return record.stem.partition("-")[2]
    raise BenchError(f"{peer} is not installed (python -m bench install {peer})")


def _release_version() -> str:
    release_folder()
    return RELEASE


def _rawproxy_version() -> str:
    try:
        return output_of(program("git"), "describe", "--always", "--dirty")
    except BenchError:
        return ""


@dataclass(frozen=True)
class Peer:
    title: str
    command: Callable[[Scenario, Site], Command] | None  # It is None for the direct run, which has no proxy.
    version: Callable[[], str] = str  # It raises BenchError if the peer is missing.
    repeated: bool = False  # Whether the peer's runs are repeated, as they are if its figures decide a target.


PEERS = {
    "direct": Peer("no proxy", None),
    "nginx": Peer("nginx", nginx, lambda: _version_of("nginx"), repeated=True),
    "haproxy": Peer("HAProxy", haproxy, lambda: _version_of("haproxy")),
    "vllm-router": Peer("vllm-router", vllm_router, lambda: _installed_version("vllm-router")),
    "smg": Peer("smg", smg, lambda: _installed_version("smg")),
    "switchyard": Peer("switchyard", switchyard, lambda: _installed_version("switchyard")),
    "litellm": Peer("LiteLLM", litellm, lambda: _installed_version("litellm")),
    "floor": Peer("floor", floor),
    "polling-floor": Peer("polling floor", polling_floor),
    "release": Peer("last release", release, _release_version),
    "rawproxy": Peer("rawproxy", rawproxy, _rawproxy_version, repeated=True),
    ON_A_PATH: Peer("rawproxy: a path route", rawproxy, repeated=True),
    BY_TICKET: Peer("rawproxy: a ticket", rawproxy, repeated=True),
    WITH_RECONNECT: Peer("rawproxy: a ticket with `reconnect`", rawproxy, repeated=True),
}


def peer_named(name: str) -> Peer:
    """Returns the peer with this name, which is a key of PEERS or was made by `Way.through`."""
    if name == "gateway":  # This peer is a gateway that the user has started, and measures with --url.
        return Peer("your gateway", None)
    plain_name, *way = name.split("/")
    peer = PEERS[plain_name]
    return replace(peer, title="{}: {} from {}, {}".format(peer.title, *way)) if way else peer
