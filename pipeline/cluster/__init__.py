"""The driver and its workers: handing out shards, and recovering from faults."""
