"""Make a W&B workspace for training, interventions and sweeps."""

from rlt.commands import main

if __name__ == "__main__":
    main("dashboard")
