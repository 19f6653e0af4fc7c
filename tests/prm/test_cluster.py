import json
import os
import subprocess
import sys

TWICE = """
import json, os, pathlib, ray
from prm.cluster import local_ray
for _ in range(2):
    with local_ray(num_cpus=1):
        folder = pathlib.Path(ray.nodes()[0]["RayletSocketName"]).parents[3]
        home = ray.get(ray.remote(lambda: os.environ["HOME"]).remote())
        print(json.dumps([ray.util.get_node_ip_address(), home, oct(folder.stat().st_mode)]))
"""


def test_the_private_ray_starts_after_an_import_and_twice_with_the_user_s_home(tmp_path, survivors):
    environment = os.environ | {"HOME": str(tmp_path)}
    lines = subprocess.check_output([sys.executable, "-c", TWICE], env=environment, timeout=300).splitlines()
    assert list(map(json.loads, lines)) == [["127.0.0.1", str(tmp_path), "0o40700"]] * 2
    assert survivors() == list(tmp_path.iterdir()) == []
