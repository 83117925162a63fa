"""Put finished runs of one experiment in one table and figure."""

from rlt.commands import main

if __name__ == "__main__":
    main("compare")
