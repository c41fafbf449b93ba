"""python -m benchmarks.commands: time every command and call, on a small and a 10x input.

The inputs are directories of Fashion-MNIST images with 30% wrong labels, and the model is `mlp`.
Commands that only read a study run three times, and give their median. The others run once. Calls
are timed after their imports. The cluster commands need root and PostgreSQL.
"""

import argparse
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import chdir
from functools import partial
from pathlib import Path

from PIL import Image

import tuner
from tests.cluster.machines import JOBS_URL, Cluster
from tuner.data.prepare import prepare_dataset

IMAGE_COUNTS = (1000, 10_000)
STUDY = "{data: {source: photos}, model: mlp, training: {epochs: 5}}"
CALLS = {
    "--help": None,
    "presets": None,
    "init photos": lambda: tuner.starter("photos"),
    "run study.yaml --dry-run": lambda: tuner.dry_run("study.yaml"),
    "status command": lambda: tuner.status("command"),
    "export command": lambda: tuner.export("command"),
    "export command --format csv": lambda: tuner.export("command", "csv"),
    "compare command call": lambda: tuner.compare(["command", "call"]),
    "labels command": lambda: tuner.labels("command"),
    "report command -o report.html": lambda: tuner.report_page("command"),
    "model command -o onnx --onnx": lambda: tuner.save_model("command", "onnx", onnx=True),
    "model command -o model": lambda: tuner.save_model("command", "model"),
    "predict model photos": lambda: tuner.predict("model", ["photos"]),
    "cache": tuner.cache,
}
# The command and the call each have a study of their own.
FINAL_CALLS = {
    "sweep command --rates 0.2 --seeds 1": lambda: tuner.sweep("call", [0.2], 1),
    "delete command": lambda: tuner.delete("call"),
}
CLUSTER_CALLS = {
    f"submit study.yaml --address {JOBS_URL}": f"submit('study.yaml', address='{JOBS_URL}')",
    "logs study": "print(*logs('study'), file=sys.stderr)",
    "stop study": "stop('study')",
}
TIMING_SCRIPT = """
import sys, time, tuner.cluster.submission
from tuner import logs, stop, submit
start_time = time.perf_counter()
{}
print(f"{{time.perf_counter() - start_time:.2f}}")
"""


def format_median_seconds(function, repeat_count=3):
    times = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return f"{statistics.median(times):.2f}"


def write_images(image_count, fashion_root):
    data = {"source": "fashion-mnist", "root": fashion_root, "limit": image_count}
    dataset = prepare_dataset(tuner.Study(data=data, noise={"rate": 0.3}), Path("cache").absolute())
    images = dataset.load_images()
    for index, label in zip(dataset.train.indices, dataset.train.labels, strict=True):
        (directory := Path("photos", str(label))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[index, :, :, 0]).save(directory / f"{index}.png")


def time_pair(arguments, call, repeat_count=3):
    """Return a table cell: the command's seconds, and the call's in brackets."""
    command = [sys.executable, "-m", "tuner", *shlex.split(arguments)]
    run_command = partial(subprocess.run, command, check=True, capture_output=True)
    cell = format_median_seconds(run_command, repeat_count)
    return f"{cell} ({format_median_seconds(call, repeat_count)})" if call else cell


def request_dashboard():
    """Start `tuner dashboard`, and stop it once it has served its first page."""
    command = [sys.executable, "-m", "tuner", "dashboard", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            url = re.search(r"http://\S+/", process.stdout.readline().decode())[0]
            urllib.request.urlopen(url).read()
        finally:
            process.terminate()


def time_cluster_commands():
    """Return the cells of CLUSTER_CALLS. The command and the call each get a new cluster."""
    cells = {}
    with Cluster() as cluster:
        run = partial(cluster.worker.run, cwd=Path.cwd(), TUNER_DB=cluster.postgres.new_database())
        for arguments in CLUSTER_CALLS:
            cells[arguments] = format_median_seconds(partial(run, "tuner", *arguments.split()), 1)
    with Cluster() as cluster:
        run = partial(cluster.worker.run, cwd=Path.cwd(), TUNER_DB=cluster.postgres.new_database())
        for arguments, call in CLUSTER_CALLS.items():
            cells[arguments] += f" ({run('python', '-c', TIMING_SCRIPT.format(call)).split()[-1]})"
    return cells


def measure_commands(image_count, fashion_root):
    """Return the table's column for one input size, by command."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ |= {"TUNER_HOME": str(Path("home").absolute()), "TUNER_DB": ""}
        write_images(image_count, fashion_root)
        Path("study.yaml").write_text(STUDY)
        run_call = partial(tuner.run, "study.yaml", ["name=call"])
        cells = {"run study.yaml": time_pair("run study.yaml --set name=command", run_call, 1)}
        cells |= {arguments: time_pair(arguments, call) for arguments, call in CALLS.items()}
        cells["dashboard"] = format_median_seconds(request_dashboard)
        cells |= {arguments: time_pair(arguments, c, 1) for arguments, c in FINAL_CALLS.items()}
        return cells | time_cluster_commands()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion-root", type=os.path.abspath, help="data.root of Fashion-MNIST")
    fashion_root = parser.parse_args().fashion_root
    columns = [measure_commands(count, fashion_root) for count in IMAGE_COUNTS]
    print("| Command | {:,} images | {:,} images |\n|---|---|---|".format(*IMAGE_COUNTS))
    for arguments in columns[0]:
        print(f"| `{arguments}` | {' | '.join(column[arguments] for column in columns)} |")


if __name__ == "__main__":
    main()
