"""`vllm serve` as `compare` sees it, with no model. MOCK_OURS or MOCK_STOCK names a fault.

It adds each request to the file MOCK_RECORD, and prints what a real server's log would give away.
"""

import json
import os
import signal
import socket
import sys
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SIDE = "OURS" if os.environ["VLLM_DSV4_ROCM_ENABLE"] == "1" else "STOCK"
FAULT = os.environ.get(f"MOCK_{SIDE}", "")
SEEN, COUNTS = [], Counter()


def flag(name):
    return sys.argv[sys.argv.index(name) + 1]


def logprob(token):
    return -(token % 7) - (FAULT == "wrong")


def record(**entry):
    with Path(os.environ["MOCK_RECORD"]).open("a") as file:
        file.write(json.dumps({"side": SIDE, "pid": os.getpid(), **entry}) + "\n")


def metrics():
    lines = ['vllm:num_requests_running{engine="0"} 0', 'vllm:num_requests_running{engine="1"} 0']
    if (SIDE == "OURS") != (FAULT == "other class"):
        reason = "--monokernel" if FAULT == "handed over" else ""
        model_class = "vllm" if reason else "plugin"
        lines.append(f'dsv4_rocm_model_info{{model_class="{model_class}",reason="{reason}"}} 1')
    return "\n".join(lines + [f"vllm:{name}_total {n}" for name, n in COUNTS.items()]) + "\n"


def scores(prompt, length):
    reply = list(range(10, 10 + length))
    read = [{token: {"logprob": logprob(token)}} for token in prompt[1:]]
    decoded = [logprob(token) + (FAULT == "wrong decode") for token in reply]
    choice = {"token_ids": reply, "logprobs": {"token_logprobs": decoded}}
    return json.dumps({"choices": [choice | {"prompt_logprobs": [None, *read]}]})


def count(prompt):
    held = max((len(old) for old in SEEN if prompt[: len(old)] == old), default=0)
    SEEN.append(prompt)
    COUNTS["prefix_cache_hits"] += held * (FAULT != "no cache")
    length = json.loads(flag("--speculative-config"))["synthetic_acceptance_length"]
    COUNTS["spec_decode_num_drafts"] += 1000
    COUNTS["spec_decode_num_accepted_tokens"] += 1000 * (length - 1) * (FAULT != "no acceptance")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self, kind):
        is_known = self.headers["Authorization"] == f"Bearer {os.environ['VLLM_API_KEY']}"
        self.send_response(200 if is_known else 401)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def do_GET(self):
        self.begin("text/plain")
        self.wfile.write(metrics().encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt, length = body["prompt"], body["max_tokens"]
        if not body.get("stream"):
            self.begin("application/json")
            self.wfile.write(scores(prompt, length).encode())
            return
        rank = self.headers["X-data-parallel-rank"]
        record(prompt=prompt, rank=rank)
        if rank == "1" and FAULT.startswith("SIG"):
            os.kill(os.getppid(), signal.Signals[FAULT])
            time.sleep(600)
        if rank == "1" and FAULT == "crash":
            print("ERROR RuntimeError: HIP error: invalid device function")
            os._exit(1)
        count(prompt)
        self.begin("text/event-stream")
        for event in [{"choices": [{"text": "a"}]}] * 2 + [
            {"usage": {"completion_tokens": length}}
        ]:
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


record(argv=sys.argv[1:], key=os.environ["VLLM_API_KEY"])
print(sys.argv, dict(os.environ), socket.gethostname(), Path.cwd(), Path.home() / "x", __file__)
if FAULT == "no start":
    print("ERROR torch.OutOfMemoryError: HIP out of memory.")
    sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
ThreadingHTTPServer((flag("--host"), int(flag("--port"))), Handler).serve_forever()
