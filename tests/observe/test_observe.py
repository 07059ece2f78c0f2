"""The parts of the logs, the metrics and the history, each by itself."""

import json
import os
import pickle
import subprocess
import sys

import msgspec
import pytest

from rawproxy.credentials.redactor import Redactor
from rawproxy.observe import history, metrics, series
from rawproxy.observe.access import access_line
from rawproxy.observe.log_writer import LogWriter
from rawproxy.observe.record import AttemptRecord, Record
from tests.support.process import environment, sum_of

read_line = msgspec.json.Decoder(Record).decode

FAULTS = """
import asyncio, gc, json, logging, sys, threading, uvloop
from rawproxy.observe.logger import log, send_logs_to

PROMPT = "the-" + "prompt"

def choke(text):
    try:
        int(text)
    except ValueError as error:
        raise KeyError(text) from error

async def choke_later():
    choke(PROMPT)

class Doomed:
    def __del__(self):
        choke(PROMPT)

async def main():
    send_logs_to(sys.stdout.buffer.write, lambda text: text.replace("sk-key", "[redacted]"))
    log.warning("key %s\\nforged line", "sk-key")
    asyncio.get_running_loop().call_soon(choke, PROMPT)
    asyncio.create_task(choke_later())
    thread = threading.Thread(target=choke, args=(PROMPT,))
    thread.start()
    thread.join()
    Doomed()
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    gc.collect()

uvloop.run(main())
"""


def test_a_traceback_shows_types_and_places_but_no_text():
    done = subprocess.run([sys.executable, "-c", FAULTS], env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "warning: key [redacted]\\nforged line\n" in done.stdout
    assert done.stdout.count("  KeyError\n    at <string>:11 in choke") == done.stdout.count("after ValueError") == 4
    assert "the-prompt" not in done.stdout


@pytest.mark.parametrize("code", ["OK", "TIMEOUT"])
def test_a_line_has_a_time_and_one_code(code):
    record = Record("id", "GET", '/a"\n你', code=code)
    line = access_line(record, 86400.25)
    assert line.count(b"\n") == line.count(b'"code"') == 1
    assert json.loads(line)["time"] == "1970-01-02T00:00:00.250Z"
    assert read_line(line) == record


def test_a_record_from_a_worker_has_its_code_once():
    assert access_line(pickle.loads(pickle.dumps(Record("id", "GET", "/"))), 0).count(b'"code"') == 1


def test_a_lone_surrogate_does_not_cost_the_line():
    record = Record("id", "POST", "/", attempts=[AttemptRecord("p/m", vendor_code="a\ud800")])
    assert read_line(access_line(record, 0)).attempts[0].vendor_code == "a?"


@pytest.mark.parametrize("blocking", [True, False])
def test_each_line_is_written_whole_or_counted(blocking):
    unread, written = os.pipe()
    os.set_blocking(written, blocking)
    writer = LogWriter(written, capacity=100_000)
    for number in range(1000):
        writer.write(b"%999d\n" % number)
    with open(unread, "rb") as reader:
        numbers = [int(reader.readline()) for _ in range(1000 - writer.dropped)]
        writer.close(30)
        os.close(written)
        assert reader.read() == b""
    assert 100 <= len(numbers) < 1000 and numbers == sorted(set(numbers))


def test_a_batch_larger_than_the_queue_is_written_if_the_reader_keeps_up(tmp_path):
    """The end of a drain ends every stream in one turn of the loop, so their lines come as one batch."""
    lines = b"".join(b"%999d\n" % number for number in range(1000))
    with open(tmp_path / "log", "wb") as file:
        writer = LogWriter(file.fileno(), capacity=100_000)
        writer.write(lines)
        writer.close(30)
    assert (writer.dropped, (tmp_path / "log").read_bytes()) == (0, lines)


def test_a_failover_is_counted_against_the_right_targets():
    counted = metrics.Metrics()
    attempts = [AttemptRecord("a/m", "TIMEOUT"), AttemptRecord("b/org/m", first_token_s=0.5, longest_gap_s=0.25)]
    times = {"duration_s": 12, "first_token_s": 10, "events_in": 21}
    counted.add(Record("id", "POST", "/v1/messages", "web", attempts=attempts, output_tokens=21, **times))
    text = counted.render().decode()
    of_b = {"gen_ai_provider_name": "b", "gen_ai_request_model": "org/m"}
    assert sum_of(text, "rawproxy_attempts_total", target="a/m", code="TIMEOUT") == 1
    assert sum_of(text, "gen_ai_server_time_to_first_token_seconds_sum", **of_b) == 0.5
    assert sum_of(text, "gen_ai_server_time_per_output_token_seconds_sum", **of_b) == 0.1
    assert sum_of(text, "rawproxy_longest_gap_seconds_sum", target="b/org/m") == 0.25
    assert sum_of(text, "rawproxy_tokens_total", client="web", type="output") == 21


def test_series_are_bounded_and_still_add_up(monkeypatch):
    monkeypatch.setattr(series, "MAX_SERIES", 5)
    counted = metrics.Metrics()
    for number in range(50):
        counted.add(Record("id", "GET", "/", client=f"client{number}"))
    text = counted.render().decode()
    assert text.count("\nrawproxy_exchanges_total") == 6
    assert sum_of(text, "rawproxy_exchanges_total") == 50


def test_history_moves_on_and_forgets():
    kept = history.History(0)
    attempts = [AttemptRecord("p/m", first_token_s=1, longest_gap_s=gap) for gap in (1, 3)]
    kept.add(Record("id", "POST", "/", attempts=attempts), 0)
    first, *later = kept.targets.steps(3 * history.STEP_S)
    assert (first["p/m"].gap_sum, first["p/m"].gap_max, later) == (4, 3, [{}] * 3)
    assert kept.targets.steps(1e9) == [{}] * history.STEPS


def test_a_retired_secret_stays_hidden():
    secrets = Redactor()
    secrets.learn(["old/key", "x"])
    secrets.learn(["old/key-longer"])
    assert secrets.hide("x old/key old%2Fkey old/key-longer") == "x [redacted] [redacted] [redacted]"
