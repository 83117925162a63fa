"""Generators, exact solvers and the text form of programs. No model code."""

from rlt.tasks.addition import Addition
from rlt.tasks.base import Programs, Task, make_task
from rlt.tasks.brackets import Brackets
from rlt.tasks.examples import Examples
from rlt.tasks.lookup import Lookup
from rlt.tasks.mod5 import Mod5
from rlt.tasks.parity import Parity
from rlt.tasks.permutations import S5, S5Swaps
from rlt.tasks.recall import Recall
from rlt.tasks.register import Register
from rlt.tasks.text import Text

__all__ = [
    "S5",
    "Addition",
    "Brackets",
    "Examples",
    "Lookup",
    "Mod5",
    "Parity",
    "Programs",
    "Recall",
    "Register",
    "S5Swaps",
    "Task",
    "Text",
    "make_task",
]
