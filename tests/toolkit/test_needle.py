"""`dsv4-rocm needle` against a mock server, whose tokens are words."""

import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest

from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.toolkit.evaluation import client, needle
from vllm_dsv4_rocm.toolkit.servers import free_port

LIMIT = 20000


class Reader(BaseHTTPRequestHandler):
    def answer(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def do_GET(self):
        if self.path == "/metrics":
            return self.metrics()
        model = {"id": "v4", "root": self.server.source, "max_model_len": self.server.limit}
        self.answer({"object": "list", "data": [model]}, self.server.models_status)

    def metrics(self):
        """Each counter is shared out between two data-parallel ranks."""
        server = self.server
        server.keys_at_metrics.append(self.headers["Authorization"])
        counters = {("prefix_cache_hits", ""): server.hits}
        if server.drafted:
            counters["spec_decode_num_drafts", ""] = server.steps
            counters["spec_decode_num_accepted_tokens", ""] = server.accepted
            for n in range(server.drafted):
                counters["spec_decode_num_accepted_tokens_per_pos", f',position="{n}"'] = 0
        self.send_response(200 if server.has_metrics else 404)
        self.end_headers()
        for (name, labels), value in counters.items():
            self.wfile.write(f"# TYPE vllm:{name}_total counter\n".encode())
            for rank in range(2):
                line = f'vllm:{name}_total{{engine="{rank}"{labels}}} {value / 2}\n'
                self.wfile.write(line.encode())

    def think(self):
        with self.server.lock:
            self.server.steps += 100
            self.server.accepted += 100 * (self.server.acceptance - 1)
        self.answer({"choices": [{"message": {"content": "def f(): ..."}}]})

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "messages" in request:
            return self.think()
        words = request["prompt"].split()
        server.lengths.append(len(words) + request["max_tokens"])
        code = "".join(re.findall(r"\d{7}", " ".join(words[-server.memory :])))
        if len(server.lengths) > server.lifetime:
            return self.answer({"error": f"died under {self.headers['Authorization']}"}, 500)
        with server.lock:
            salts = server.salts.setdefault(request["prompt"], [])
            is_hit = server.caches and request["cache_salt"] in salts
            is_crowded = code and any(salt != request["cache_salt"] for salt in salts)
            salts.append(request["cache_salt"])
            server.hits += (hit := len(words) // 256 * 256 if is_hit else 0)
        if is_crowded and server.crowd:
            server.crowd.wait(60)
        fault = server.in_a_crowd if is_crowded else server.on_a_hit if is_hit else None
        code, logprob = fault(code) if fault else (code, -0.1)
        scores = {
            "tokens": list(code),
            "token_logprobs": [logprob] * len(code),
            "top_logprobs": [{digit: logprob, "?": -9.0} for digit in code],
        }
        choice = {"text": server.write(code), "logprobs": scores if server.scores else None}
        usage = {"prompt_tokens": server.count(len(words))}
        if server.tells_hits:
            usage["prompt_tokens_details"] = {"cached_tokens": hit}
        self.answer({"choices": [choice], "usage": usage})

    def log_message(self, *_):
        pass


class Patient(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def server():
    with Patient(("127.0.0.1", 0), Reader) as made:
        made.lock, made.salts, made.hits, made.keys_at_metrics = threading.Lock(), {}, 0, []
        made.caches = made.has_metrics = made.scores = True
        made.tells_hits = made.on_a_hit = made.in_a_crowd = made.crowd = None
        # Earlier traffic had every draft accepted.
        made.drafted, made.steps, made.accepted, made.source = 0, 10_000, 60_000, "/models/mine"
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
    server.lifetime = 12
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


def checked(server, capsys, *flags):
    """The exit status, each check's result, and all that was printed."""
    status = cli.main(["needle", server.url, "--lengths", "6000", *flags])
    out = capsys.readouterr().out
    return status, dict(re.findall(r"^(retrieval|cache|concurrency|draft) +(\w+)", out, re.M)), out


PASSED = {"retrieval": "passed", "cache": "passed", "concurrency": "passed", "draft": "none"}


def test_all_prompts_are_in_flight_together_and_the_next_run_is_cold_again(server, capsys):
    server.crowd = threading.Barrier(6)
    status, results, out = checked(server, capsys)
    assert (status, results) == (0, PASSED) and "6 of 6 concurrent answers" in out
    server.crowd, server.hits = None, 0
    checked(server, capsys, "--skip", "cache", "concurrency")
    assert server.hits == 0


@pytest.mark.parametrize(("where", "check"), [("on_a_hit", "cache"), ("in_a_crowd", "concurrency")])
@pytest.mark.parametrize(
    ("fault", "scores", "result"),
    [
        pytest.param(lambda _: ("7654321", -0.1), True, "failed", id="another passcode"),
        pytest.param(lambda _: ("7654321", -0.1), False, "failed", id="and no scores"),
        pytest.param(lambda code: (code, -0.9), True, "failed", id="unsure"),
        pytest.param(lambda code: (code, float("nan")), True, "failed", id="not a number"),
        pytest.param(lambda code: (code, -0.2), True, "passed", id="rounding"),
    ],
)
def test_an_answer_that_changes_fails_its_check(
    where, check, fault, scores, result, server, capsys
):
    setattr(server, where, fault)
    server.scores = scores
    status, results, _ = checked(server, capsys)
    assert (status, results) == (int(result == "failed"), PASSED | {check: result})


def test_answers_that_part_at_a_near_tie_agree():
    def reply(*tokens):
        return client.Reply("", 1, None, [client.Token(*token) for token in tokens])

    cold = reply(("a", -0.7, {"a": -0.7, "b": -0.8}), ("c", -0.1, {}))
    cold = needle.Trial("", "1234567", "", cold, True)
    tied = needle.Retrial(cold, reply(("b", -0.7, {"b": -0.7, "a": -0.8}), ("c", -5.0, {})))
    sure = needle.Retrial(cold, reply(("b", -0.7, {"b": -0.7, "d": -3.7})))
    assert (tied.difference, sure.difference) == pytest.approx((0.1, 3.0))


@pytest.mark.parametrize("tells_hits", [False, True])
def test_a_cache_that_is_off_fails_unless_skipped(tells_hits, server, capsys):
    server.caches, server.tells_hits, server.has_metrics = False, tells_hits, not tells_hits
    status, results, out = checked(server, capsys)
    assert (status, results["cache"]) == (1, "failed") and "had 0 cached" in out
    assert checked(server, capsys, "--skip", "cache")[0] == 0


@pytest.mark.parametrize(
    ("source", "drafted", "length", "published", "result"),
    [
        ("deepseek-ai/DeepSeek-V4-Pro-0813", 6, 3.5, "3.77", "passed"),
        ("deepseek-ai/DeepSeek-V4-Pro-0813", 6, 2.0, "3.77", "failed"),
        ("deepseek-ai/DeepSeek-V4.1-Flash", 5, 1.1, "3.51", "failed"),
        ("deepseek-ai/DeepSeek-V4.1-Flash", 3, 2.0, "2.49", "passed"),
        ("/models/mine", 10, 1.0, "2.58", "failed"),
    ],
)
def test_the_draft_is_judged_by_this_run(
    source, drafted, length, published, result, server, capsys
):
    server.source, server.drafted, server.acceptance = source, drafted, length
    status, results, out = checked(server, capsys)
    assert (status, results) == (int(result == "failed"), PASSED | {"draft": result})
    assert f"is {length:.2f}, with {drafted} drafted a step. Published: {published}" in out


def test_without_metrics_the_verdict_says_what_was_not_checked(server, capsys):
    server.has_metrics = False
    status, results, out = checked(server, capsys)
    assert (status, results) == (0, PASSED | {"cache": "unknown", "draft": "unknown"})
    assert "Not checked: the cache and the draft." in out
    assert cli.main(["needle", server.url, "--metrics", server.url]) == 1
    assert "Check --metrics" in capsys.readouterr().err


def test_the_key_does_not_go_to_the_metrics(server, capsys):
    os.environ["VLLM_API_KEY"] = "sesame"
    assert checked(server, capsys, "--metrics", f"{server.url}/metrics")[:2] == (0, PASSED)
    assert set(server.keys_at_metrics) == {None}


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
