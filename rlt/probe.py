"""Read the register with probes and lenses, and find the subspace that carries it."""

from rlt.commands import main

if __name__ == "__main__":
    main("probe")
