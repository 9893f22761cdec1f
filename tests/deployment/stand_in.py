import os

from tests.harness import ROOT

STAND_IN = ROOT / "tests/stand_ins/deepep"
_PATHS = (str(STAND_IN), str(ROOT / "emulator"), os.environ.get("PYTHONPATH"))
WITH_STAND_IN = {"PYTHONPATH": os.pathsep.join(filter(None, _PATHS))}
