"""`dsv4-rocm needle` against a mock server, whose tokens are words."""

import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest

from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.toolkit.evaluation import needle
from vllm_dsv4_rocm.toolkit.servers import free_port

LIMIT = 20000


class Reader(BaseHTTPRequestHandler):
    def answer(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def do_GET(self):
        listed = {"object": "list", "data": [{"id": "v4", "max_model_len": self.server.limit}]}
        self.answer(listed, self.server.models_status)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        words = request["prompt"].split()
        self.server.lengths.append(len(words) + request["max_tokens"])
        codes = re.findall(r"\d{7}", " ".join(words[-self.server.memory :]))
        if len(self.server.lengths) > self.server.lifetime:
            return self.answer({"error": f"died under {self.headers['Authorization']}"}, 500)
        text, count = self.server.write("".join(codes)), self.server.count(len(words))
        self.answer({"choices": [{"text": text}], "usage": {"prompt_tokens": count}})

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Reader) as made:
        made.lengths, made.memory, made.url = [], LIMIT, f"http://127.0.0.1:{made.server_port}"
        made.limit, made.models_status, made.lifetime = LIMIT, 200, 100
        made.write, made.count = str, int
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.shutdown()


def test_a_server_that_reads_everything_passes(server, capsys):
    assert cli.main(["needle", server.url + "/v1/"]) == 0
    out, err = capsys.readouterr()
    assert "Found 6 of 6." in out and "[6/6]" in err
    verdict, step = out.splitlines()[-2:]
    assert verdict.startswith("Verdict: every passcode was found") and step.startswith("Next: ")
    assert 0.9 * LIMIT < max(server.lengths) <= LIMIT


def test_a_server_that_forgets_fails_where_it_forgets(server, capsys):
    server.memory = 4096
    assert cli.main(["needle", server.url, "--lengths", "6000", "16000"]) == 1
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[1:3] == [["6000", "MISSED", "ok", "ok"], ["16000", "MISSED", "MISSED", "ok"]]


@pytest.mark.parametrize(
    ("flags", "message"), [("--lengths 30000", "allows 20000"), ("--model v3", "no model 'v3'")]
)
def test_a_request_that_cannot_work_is_refused(server, flags, message, capsys):
    assert cli.main(["needle", server.url, *flags.split()]) == 1
    assert message in capsys.readouterr().err and not server.lengths


def test_a_wrong_url_gets_one_line(capsys):
    for url in (f"http://127.0.0.1:{free_port()}", "127.0.0.1"):
        assert cli.main(["needle", url]) == 1
        assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("count", [lambda words: min(words, 2048), lambda _: 2048])
def test_a_server_that_cuts_prompts_fails_with_the_true_length(server, count, capsys):
    server.count = count
    assert cli.main(["needle", server.url, "--lengths", "8192", "--depths", "90"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split()[0] == "2048"
    assert "counted 2048 tokens in a prompt of about 8192" in lines[-2]


def test_a_count_that_is_far_too_low_does_not_blow_the_prompt_up(server):
    server.count = lambda _: 1
    assert cli.main(["needle", server.url, "--lengths", "8192", "--depths", "90"]) == 1
    assert max(server.lengths) < 3 * 8192


@pytest.mark.parametrize(("part", "cause"), [("write", "has no text"), ("count", "does not count")])
def test_a_null_in_a_reply_is_named(server, part, cause, capsys):
    setattr(server, part, lambda _: None)
    assert cli.main(["needle", server.url]) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_an_error_in_mid_run_keeps_the_grid_and_hides_the_key(server, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sk-secret")
    server.lifetime = 8
    assert cli.main(["needle", server.url, "--lengths", "6000", "16000"]) == 1
    out, err = capsys.readouterr()
    rows = [line.split() for line in out.splitlines()]
    assert rows[1:3] == [["6000", "ok", "ok", "ok"], ["16000", "ok", "-", "-"]]
    assert "500" in err.splitlines()[-1] and "REDACTED" in err and "sk-secret" not in err


def test_a_server_that_lists_no_models_needs_one_named(server, capsys):
    server.models_status = 404
    assert cli.main(["needle", server.url]) == 1
    assert capsys.readouterr().err.endswith("add --model.\n")
    assert cli.main(["needle", server.url, "--model", "v4", "--lengths", "6000"]) == 0


def test_a_limit_that_is_no_number_is_no_limit(server):
    server.limit = "auto"
    assert cli.main(["needle", server.url, "--lengths", "6000", "--depths", "50"]) == 0


def test_a_passcode_counts_however_its_digits_are_grouped(server):
    server.write = lambda code: code and f" {int(code):,}."
    assert cli.main(["needle", server.url, "--lengths", "6000"]) == 0
    assert all(needle.repeats(reply, "1234567") for reply in ("123 4567", "**1.234.567**"))
    assert not any(needle.repeats(reply, "1234567") for reply in ("12345678", "1,234,568", ""))


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ, {"NO_PROXY": "", "no_proxy": ""}):
        yield


@pytest.mark.parametrize("key", ["", "sesame"])
def test_a_server_on_this_machine_is_not_asked_through_a_proxy(key, server):
    # Nothing listens there, so whatever goes through it fails.
    os.environ.update(HTTP_PROXY=f"http://127.0.0.1:{free_port()}", VLLM_API_KEY=key)
    assert cli.main(["needle", server.url, "--lengths", "512"]) == 0


@pytest.mark.parametrize("key", ["sesame\r\n", "ses\name", "ses\\a'm\"e", "s\u00e9same"])
def test_no_error_shows_a_key_however_it_was_pasted(key, server, capsys):
    os.environ["VLLM_API_KEY"], server.lifetime = key, 0
    assert cli.main(["needle", server.url]) == 1
    error = capsys.readouterr().err
    assert "ses" not in error and "same" not in error
    assert ("died under Bearer REDACTED" in error) == (key.strip().isprintable() and key.isascii())


def test_a_key_in_the_url_is_not_repeated(capsys):
    assert cli.main(["needle", "http://me:sesame@127.0.0.1:1"]) == 1
    assert "sesame" not in capsys.readouterr().err
