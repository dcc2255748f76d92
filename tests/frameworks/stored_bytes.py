"""Runs a module as `python -m` does, and prints how much this process's TensorStore moved."""

import atexit
import json
import runpy
import sys

import tensorstore


@atexit.register
def report():
    metrics = tensorstore.experimental_collect_matching_metrics("/tensorstore/kvstore/file/bytes_")
    totals = {m["name"].rpartition("_")[2]: m["values"][0]["value"] for m in metrics}
    print("STORED", json.dumps({"read": 0, "written": 0} | totals))


del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
