"""List the recipes that `serve --recipe` takes."""

import argparse

from vllm_dsv4_rocm.toolkit.recipes.recipe import load_recipes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(args: argparse.Namespace) -> int:
    for name, recipe in load_recipes().items():
        print(f"{name:<15}{recipe.about}")
    return 0
