"""Lightning's import, in half of its usual time.

Lightning imports torchmetrics, which imports transformers and `scipy.signal` wherever they are installed, for metrics
of text and sound. In a process that is our command's own, those metrics are then found only in their
own modules, such as `torchmetrics.text.bert`. A plugin that imports torchmetrics itself, earlier, gets all of it.
"""

import gc
import importlib
import sys

COMMANDS = ("rlt.train", "rlt.study")
UNWANTED = ("transformers", "scipy")


def import_lightning() -> None:
    """Call it before the first import of a learner or its data. In a user's own program, it does nothing."""
    program = getattr(sys.modules["__main__"], "__spec__", None)
    if program is None or program.name not in COMMANDS or "lightning" in sys.modules:
        return
    gc.disable()  # an import makes many objects that live for ever, and no garbage worth looking for
    try:
        _import_torchmetrics_alone()
        importlib.import_module("lightning")
    finally:
        gc.freeze()
        gc.enable()


def _import_torchmetrics_alone() -> None:
    """As on a machine without those libraries, where it works too. It asks for them by these two names."""
    from unittest.mock import patch

    from lightning_utilities.core import imports

    is_installed = imports.package_available

    class Requirement(imports.RequirementCache):
        def __bool__(self) -> bool:
            return not (self.requirement or "").startswith(UNWANTED) and super().__bool__()

    def package_available(name: str) -> bool:
        return name not in UNWANTED and is_installed(name)

    with patch.multiple(imports, RequirementCache=Requirement, package_available=package_available):
        importlib.import_module("torchmetrics")
    del Requirement.__bool__  # torchmetrics keeps these objects, and asks them again whenever a metric needs a library
