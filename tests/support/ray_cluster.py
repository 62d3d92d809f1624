"""A real two-node Ray cluster on loopback, run as `python -m tests.support.ray_cluster`.

It prints its address, kills its second node at the first line of input, and ends with the input.
"""

import os
import sys

# Without the first, Ray finds its address by opening a socket toward a public DNS server.
STAY_LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
NODE = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 2**27, "node_ip_address": "127.0.0.1"}


def main():
    os.environ.update(STAY_LOCAL)
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and usage stats off, this process asks cloud metadata addresses
    # where it is, and tells Ray's makers that usage stats are off.
    assert callable(Node.start_api_server)
    Node.start_api_server = lambda *_, **__: None
    cluster = Cluster()
    try:
        cluster.add_node(include_dashboard=False, no_monitor=True, **NODE)
        second = cluster.add_node(**NODE)
        print(cluster.address, flush=True)
        if sys.stdin.readline():
            cluster.remove_node(second, allow_graceful=False)
            sys.stdin.read()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
