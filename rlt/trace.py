"""Decode the register after each token of a program, before and after writing a value."""

from rlt.commands import main

if __name__ == "__main__":
    main("trace")
