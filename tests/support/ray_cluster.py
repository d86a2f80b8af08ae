"""A Ray cluster of two nodes on loopback, set up so that it contacts no other address."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

_REPOSITORY = Path(__file__).parents[2]


@contextlib.contextmanager
def local_cluster(store_bytes=200 << 20):
    """Connect this process to a new cluster. Children that call `ray.init()` join it too."""
    # A short folder, because socket paths are limited to about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without this file the head asks the clouds' metadata addresses where it runs, statistics or not.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "none:",  # Else it reports that statistics are off.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Use loopback, and probe no public route for an IP.
            "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
            # A busy machine must not look like a dead node, or like a worker that takes too much memory.
            "RAY_health_check_failure_threshold": "1000",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_agent_register_timeout_ms": "600000",
            "RAY_worker_register_timeout_seconds": "600",
            "RAY_gcs_server_port_wait_time_s": "600",
            "RAY_raylet_start_wait_time_s": "600",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_REPOSITORY), os.environ.get("PYTHONPATH")])),
        }
        with mock.patch.dict(os.environ, settings):
            import ray
            from ray._private import ray_constants
            from ray.cluster_utils import Cluster

            ray_constants.ENABLE_RAY_CLUSTER = False  # In case Ray was imported before the variable was set.
            node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": store_bytes}
            cluster = Cluster()
            try:
                cluster.add_node(wait=False, include_dashboard=False, **node)
                cluster.add_node(wait=False, **node)
                cluster.wait_for_nodes(timeout=600)
                os.environ["RAY_ADDRESS"] = cluster.address
                ray.init(log_to_driver=False, logging_level="ERROR")
                yield cluster
            finally:
                ray.shutdown()
                cluster.shutdown()
