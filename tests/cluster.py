"""A Ray cluster on loopback, steered by lines on standard input: `add JSON` and `kill INDEX`.

Run it with arena.offline's settings and a HOME that holds ray_bootstrap_config.yaml.
"""

import json
import os
import sys
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

from arena.engine.runners.ray_session import environment


def main():
    assert (Path.home() / "ray_bootstrap_config.yaml").exists()
    assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    common = {"resources": {"TPU": 0}, "object_store_memory": 2**27}
    cluster, nodes = Cluster(), []
    cluster.add_node(num_cpus=0, include_dashboard=False, **common)
    print("ready", cluster.address, flush=True)
    for line in sys.stdin:
        verb, _, argument = line.partition(" ")
        if verb == "add":
            options = json.loads(argument)
            with environment(options.pop("env")):
                nodes.append(cluster.add_node(**options, **common))
        else:
            node = nodes[int(argument)]
            workers = psutil.Process(node.all_processes["raylet"][0].process.pid).children(True)
            cluster.remove_node(node, allow_graceful=False)
            for worker in workers:
                if worker.is_running():
                    worker.kill()
        print("ready", flush=True)


if __name__ == "__main__":
    main()
