"""`dsv4-rocm split` with the real router, and with cheap servers in place of `serve`.

Each has a worker that ignores SIGTERM. `--fault` makes it crash, hang or ignore SIGTERM itself.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def answer(self, content, status=200):
        key = self.server.key
        if key and self.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {key}":
            content, status = {"error": "Unauthorized"}, 401
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def do_GET(self):
        self.answer({}, 503 if self.server.fault == "unhealthy" else 200)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        offer = {"remote_port": self.server.server_port}
        self.answer({"got": request["kv_transfer_params"], "kv_transfer_params": offer})

    def log_message(self, *_):
        pass


def serve():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--fault")
    args, _ = parser.parse_known_args()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    worker = subprocess.Popen(["sleep", "300"])
    print(f"pids {os.getpid()} {worker.pid}")
    if args.fault == "crash":
        sys.exit("out of memory")
    if args.fault != "stubborn":
        signal.signal(signal.SIGTERM, lambda *_: (worker.kill(), sys.exit("drained")))
    with ThreadingHTTPServer(("127.0.0.1", args.port), Handler) as server:
        server.fault = args.fault
        server.key = "its own" if args.fault == "locked" else os.environ.get("VLLM_API_KEY")
        server.serve_forever()


def split():
    import dataclasses

    from vllm_dsv4_rocm import cli
    from vllm_dsv4_rocm.toolkit import servers
    from vllm_dsv4_rocm.toolkit.split import layout

    def server(*args, real=layout.server):
        made = real(*args)
        flags = made.argv[made.argv.index("serve") :]
        return dataclasses.replace(made, argv=[sys.executable, "-m", __spec__.name, *flags])

    layout.server = server
    if any("stubborn" in word for word in sys.argv):
        servers.GRACE_S = 1
    sys.exit(cli.main(sys.argv[1:]))


if __name__ == "__main__":
    serve() if sys.argv[1] == "serve" else split()
