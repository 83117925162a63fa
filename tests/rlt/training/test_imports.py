"""Lightning's quick import, in a process of its own."""

import subprocess
import sys

PROGRAM = """
import sys
from importlib.machinery import ModuleSpec
from rlt.training.imports import import_lightning

__spec__ = ModuleSpec("rlt.train", None)
import_lightning()
assert "lightning" in sys.modules and not {"transformers", "scipy.signal"} & set(sys.modules)

from torchmetrics.utilities import imports

assert imports._SCIPY_AVAILABLE and imports._TRANSFORMERS_GREATER_EQUAL_4_4
"""


def test_the_libraries_that_were_left_out_are_still_there_for_a_metric():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
