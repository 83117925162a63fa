"""Patch the residual by layer and position, and attention by head, and name the heads that move the answer."""

from rlt.commands import main

if __name__ == "__main__":
    main("patch")
