"""`rawproxy demo` as a real process."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rawproxy.net.address import Address
from rawproxy.tools.demo.answers import CHINESE, ENGLISH
from rawproxy.tools.demo.config import load_demo
from rawproxy.tools.demo.habits import VENDORS
from tests.support import needs
from tests.support.harness import HELLO, events, text_of
from tests.support.process import ROOT, Process, run, write_config
from tests.support.vendor import wait_until

ANY_PORT = ("--listen", "127.0.0.1:0")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """With no key and no file."""
    with Process("demo", *ANY_PORT, cwd=tmp_path_factory.mktemp("empty"), hurried=True).ready() as process:
        yield process


@pytest.fixture
def start_demo(cleanup, tmp_path):
    def start(config, hurried=True, **options):
        write_config(tmp_path, config)
        return cleanup.enter_context(Process("demo", cwd=tmp_path, hurried=hurried, **options).ready())

    return start


def ask_all(demo, models, **options):
    with ThreadPoolExecutor(len(models)) as pool:
        return list(pool.map(lambda model: list(events(demo.stream(model, **options))), models))


def run_printed_curl(demo):
    needs.program("curl")
    line = demo.said(r"curl .*")[0] + " --noproxy '*'"
    output = subprocess.run(line, shell=True, capture_output=True, timeout=60, check=True).stdout
    return [json.loads(line[5:]) for line in output.splitlines() if line.startswith(b"data:")]


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def models_of(demo, headers=()):
    return [model["id"] for model in json.load(demo.request("GET", "/v1/models", None, headers))["data"]]


def test_the_printed_curl_line_streams_an_answer(demo):
    answer = run_printed_curl(demo)
    assert text_of(answer) == ENGLISH and answer[-1]["type"] == "done"
    assert demo.said(r"Open (\S+)")[1] == f"{demo.url}/"


def test_a_fresh_clone_is_greeted_with_the_link_and_one_line_about_keys():
    with Process("demo", *ANY_PORT, cwd=ROOT).ready() as demo:
        demo.said("To add a real model, set OPENAI_API_KEY")
    starts = [line.split()[0] for line in demo.err if line and " info: " not in line]
    assert starts == ["Open", "Or", "curl", "To", "listening"]


def test_every_vendor_comes_out_as_the_same_events(demo):
    answers = ask_all(demo, list(VENDORS), messages=[{"role": "user", "content": "你好"}])
    for name, answer in zip(VENDORS, answers, strict=True):
        assert text_of(answer) == CHINESE
        assert (answer[-1]["type"], answer[-1]["finish"], answer[-1]["target"]) == ("done", "stop", f"{name}/{name}")


@pytest.mark.parametrize("model", VENDORS)
def test_the_sdk_gets_a_whole_answer(demo, model):
    with demo.openai() as client:
        assert client.chat.completions.create(model=model, messages=HELLO).choices[0].message.content == ENGLISH


def test_faults_look_the_same_each_time_and_spoil_nothing(demo):
    """Four failures at once are enough to make a target cool down before the second round."""
    faults = {"limit": "RATE_LIMIT", "cut": "TRUNCATED", "silence": "TIMEOUT", "other": "MODEL_NOT_FOUND"}
    models = [f"{name}:{fault}" for name in VENDORS for fault in faults] * 4
    first, second = ask_all(demo, models), ask_all(demo, models)
    for model, one, other in zip(models, first, second, strict=True):
        assert one[-1]["code"] == faults[model.partition(":")[2]]
        assert (text_of(one), one[-1]) == (text_of(other), other[-1])
        assert bool(text_of(one)) == (one[-1]["code"] in ("TRUNCATED", "TIMEOUT"))
    assert [text_of(answer) for answer in ask_all(demo, list(VENDORS))] == [ENGLISH] * 4


def test_the_failover_really_asks_the_first_target_each_time(demo):
    for number in range(3):
        name = f"failover-{number}"
        with demo.stream("demo-failover", {"X-Request-Id": name}) as response:
            assert response.headers["X-Rawproxy-Target"] == "demo-d/demo-d"
        line = wait_until(lambda name=name: next((line for line in demo.out if name in line), None))
        refused, _ = json.loads(line)["attempts"]
        assert (refused["status"], refused["code"]) == (200, "RATE_LIMIT")


def test_with_workers_the_vendors_outlast_a_drain_and_then_end(start_demo):
    demo = start_demo("workers: 2", hurried=False, start_new_session=True)
    answers = [events(demo.stream("demo-a")) for _ in range(4)]
    os.killpg(demo.pid, signal.SIGINT)  # as Ctrl-C does; the group is the demo's own
    assert [text_of(answer) for answer in answers] == [ENGLISH] * 4
    assert demo.wait() == 0
    assert not any(reader.is_alive() for reader in demo._readers)  # the vendors shared its pipes


def test_the_demos_routes_come_first_and_the_users_get_twins(start_demo, vendor):
    demo = start_demo(f"""
        providers: {{real: {{base_url: "{vendor.url}/v1"}}, unset: {{base_url: "{vendor.url}", keys: [""]}}}}
        routes: [{{model: kept, to: real}}, {{model: keyless, to: unset}}, {{model: "*", to: real/other}}]
    """)
    assert text_of(events(demo.stream("kept@off"))) == text_of(events(demo.stream("kept@smooth"))) == "Hello"
    assert demo.stream("demo-a:limit").status == demo.stream("demo-a:limit@off").status == 429
    assert [request.json["model"] for request in vendor.requests] == ["kept", "kept"]
    assert not [name for name in models_of(demo) if "keyless" in name]


def test_with_clients_the_printed_token_opens_the_simulated_vendors_only(start_demo, vendor):
    demo = start_demo(f"""
        providers: {{real: {{base_url: "{vendor.url}/v1"}}}}
        routes: [{{model: chat, to: real/m}}, {{model: costly, to: real/m}}, {{model: "*", to: real}}]
        clients: {{web: {{token: web-token, models: [chat, named]}}}}
    """)
    token = demo.said(r"#token=(\S+)")[1]
    assert text_of(run_printed_curl(demo)) == ENGLISH
    assert demo.stream("demo-a").status == demo.stream("demo-a@off").status == 401
    for model in ("chat", "chat@off", "demo-other", "demo-a@other"):
        assert demo.stream(model, bearer(token)).status == 403
    for model in ("costly@off", "demo-a", "demo-a:cut@off"):
        assert demo.stream(model, bearer("web-token")).status == 403
    assert not vendor.requests
    own = {name + twin for name in ("chat", "named") for twin in ("", "@off", "@smooth")}
    assert set(models_of(demo, bearer("web-token"))) == own
    assert token not in "".join(demo.out) and token.encode() not in demo.request("GET", "/").read()


def loaded(path):
    return load_demo(path, True, None, dict.fromkeys(VENDORS, Address("127.0.0.1", 1)), "token", {})


def test_twins_differ_from_their_model_in_the_flush_mode_alone():
    routes = {route.model: route.targets[0][0] for route in loaded(ROOT / "config.yaml").model_routes if route.targets}
    for name in VENDORS:
        for mode in ("off", "smooth"):
            flush = replace(routes[name].settings.flush, mode=mode)
            assert routes[f"{name}@{mode}"] == replace(
                routes[name], settings=replace(routes[name].settings, flush=flush)
            )


def test_no_twin_is_made_that_a_clients_pattern_would_let_it_into(tmp_path):
    config = """
        providers: {real: {base_url: "http://127.0.0.1:1/v1"}}
        routes: [{model: costly, to: real/m}, {model: "*@*", to: real}]
        clients: {web: {token: web-token, models: ["*@*"]}}
    """
    names = [route.model for route in loaded(write_config(tmp_path, config)).model_routes]
    assert "costly@off" not in names and "demo-a@off" in names


def test_on_a_socket_file_the_curl_line_still_works(start_demo, tmp_path_factory):
    demo = start_demo(f"listen: unix:{tmp_path_factory.mktemp('s')}/s")
    assert text_of(run_printed_curl(demo)) == ENGLISH


def test_a_busy_port_is_answered_with_the_fix(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = run("demo", "--listen", f"127.0.0.1:{busy.getsockname()[1]}", cwd=tmp_path)
    assert result.returncode == 1 and "rawproxy demo --listen" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--listen", "0.0.0.0:0"], "could spend your vendors' keys"),
        (["--listen", "8081"], "write 127.0.0.1:8081"),
        (["-c", "absent.yaml"], "cannot read the file"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, complaint):
    result = run("demo", *arguments, cwd=tmp_path)
    assert result.returncode == 2 and complaint in result.stderr


def test_a_reload_keeps_the_vendors_and_adds_twins_in_every_worker(start_demo, tmp_path, vendor):
    settings = "workers: 2\nadmin: 127.0.0.1:0\n"
    demo = start_demo(settings)
    added = f'providers: {{real: {{base_url: "{vendor.url}/v1"}}}}\nroutes: [{{model: chat, to: real/m}}]'
    write_config(tmp_path, settings + added)
    demo.reloaded(1)
    assert len(demo.workers()) == 2
    assert text_of(events(demo.stream("chat@smooth"))) == "Hello"
    assert demo.stream("demo-b:limit").status == 429
