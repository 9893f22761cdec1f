import os

from tests.engine.harness import ROOT

STAND_IN = ROOT / "tests/stand_ins/deepep"
WITH_STAND_IN = {
    "PYTHONPATH": os.pathsep.join(filter(None, (str(STAND_IN), os.environ.get("PYTHONPATH"))))
}
