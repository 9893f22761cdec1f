"""`dsv4-rocm tune` on an emulated GPU, for one small op. A wave counts as a microsecond.

The tuner's processes import this module too, and so get the same clock.
"""

import sys

import torch

from amdsim import Launch
from dsv4_kernels.device import detect
from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.toolkit.bench import timing
from vllm_dsv4_rocm.toolkit.tune import inputs


def count_waves(patch):
    """Graphs are still captured and replayed, under the emulator's rules."""
    waves, execute = [0], Launch.execute

    def counted(launch):
        waves[0] += launch.waves * torch.Size(launch.grid).numel()
        execute(launch)

    def replay(graph):
        waves[0] = 0
        graph.replay()
        return float(waves[0])

    patch(Launch, "execute", counted)
    patch(timing, "replay_microseconds", replay)
    patch(timing, "_flush_buffer", lambda: torch.zeros(1))
    patch(timing, "_REPLAYS", 1)
    patch(inputs, "_MAX_COPIES", 2)


def main():
    from vllm_dsv4_rocm.toolkit.tune import deployment, session

    # A line after every candidate, so that a test can stop the search at its first gain.
    session._PROGRESS_SECONDS = 0

    def top_k_alone(*args, works=deployment.works, **options):
        return [x for x in works(*args, **options) if x.launch.op == "top_k"]

    deployment.works = top_k_alone
    cli.tune.hardware = lambda: (torch.device("cpu"), detect(torch.device("cuda", 0)))
    return cli.main(["tune", *sys.argv[1:]])


if __name__ in ("__main__", "__mp_main__"):
    count_waves(setattr)
if __name__ == "__main__":
    sys.exit(main())
