"""`dsv4-rocm needle` against a mock server, whose tokens are words."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tools.data_parallel import free_port
from vllm_dsv4_rocm import cli

LIMIT = 20000


class Reader(BaseHTTPRequestHandler):
    def answer(self, content):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def do_GET(self):
        self.answer({"object": "list", "data": [{"id": "v4", "max_model_len": LIMIT}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        words = request["prompt"].split()
        self.server.lengths.append(len(words) + request["max_tokens"])
        codes = re.findall(r"\d{7}", " ".join(words[-self.server.memory :]))
        self.answer({"choices": [{"text": "".join(codes)}], "usage": {"prompt_tokens": len(words)}})

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Reader) as mock:
        mock.lengths, mock.memory, mock.url = [], LIMIT, f"http://127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        yield mock
        mock.shutdown()


def test_a_server_that_reads_everything_passes(server, capsys):
    assert cli.main(["needle", server.url + "/v1/"]) == 0
    out, err = capsys.readouterr()
    assert "Found 6 of 6." in out and "[6/6]" in err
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
