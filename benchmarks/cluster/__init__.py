"""Measurements of the cluster: replication, scale, and the load on the driver and the relay."""
