"""Run `dsv4-rocm` in this process, and read the commands that it prints as vLLM would."""

import functools
import json

from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.toolkit.recipes import session

FLASH, PRO = "deepseek-ai/DeepSeek-V4-Flash", "deepseek-ai/DeepSeek-V4-Pro"
FLASH_0731, PRO_0813 = f"{FLASH}-0731", f"{PRO}-0813"
V41 = "deepseek-ai/DeepSeek-V4.1-Flash"


def folder_with(content, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(content))
    return str(folder)


def run(capsys, *words):
    """The status, stdout and stderr."""
    return cli.main(list(map(str, words))), *capsys.readouterr()


def dry_run(capsys, *words):
    status, out, err = run(capsys, "serve", *words, "--json")
    # The published recipe has notices, which its own test reads.
    assert status == 0 and (err == "" or "mi355x-agentx" in words), err
    return json.loads(out)


def refusal(capsys, *words):
    status, out, err = run(capsys, *words)
    assert (status, out, err.count("\n")) == (1, "", 1), err
    return err


@functools.cache
def _vllm():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    return parser, serve


def parse(command):
    parser, serve = _vllm()
    args = parser.parse_args(command["argv"][1:])
    # It logs its choice of a frontend to stdout, and sets a variable.
    with session.with_vllm():
        serve.validate(args)
    return args
