"""Dashboard latency while a study uses every core: `python -m benchmarks.dashboard [--db URL]`.

The dashboard starts on an empty database. A client then requests each kind of page in turn,
pausing 2 s between rounds, from before `tuner run quickstart` until its figures are complete.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from urllib.request import ProxyHandler, build_opener

TUNER = [sys.executable, "-m", "tuner"]
OPENER = build_opener(ProxyHandler({}))


def request_pages(url, durations):
    """Request one page of each kind, and return whether the study page has the loss shapes."""

    def fetch_page(kind, path):
        start_time = time.perf_counter()
        with OPENER.open(url + path) as response:
            body = response.read()
        durations[kind].append(time.perf_counter() - start_time)
        return body

    fetch_page("overview", "")
    summaries = json.loads(fetch_page("list", "api/studies"))["study_summaries"]
    if not summaries:
        return False
    study_id = summaries[-1]["study_id"]
    fetch_page("status bar", f"tuner/status/{study_id}")
    fetch_page("importances", f"api/studies/{study_id}/param_importances")
    return b'"loss-shapes"' in fetch_page("study", f"api/studies/{study_id}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", help="an empty PostgreSQL database; the default is SQLite")
    database_url, durations, loads = parser.parse_args().db, defaultdict(list), []
    with tempfile.TemporaryDirectory() as home:
        environment = {key: value for key, value in os.environ.items() if key != "TUNER_DB"}
        environment |= {"TUNER_HOME": home} | ({"TUNER_DB": database_url} if database_url else {})
        options = {"env": environment, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*TUNER, "dashboard", "--port", "0"], **options) as dashboard:
            try:
                url = dashboard.stdout.readline().strip()
                request_pages(url, durations)
                with subprocess.Popen([*TUNER, "run", "quickstart"], **options) as study:
                    while not request_pages(url, durations) and not study.poll():
                        loads.append(os.getloadavg()[0])
                        time.sleep(2)
                    study.communicate()
            finally:
                dashboard.send_signal(signal.SIGINT)
    print(f"{os.process_cpu_count()} cores, mean load {statistics.fmean(loads):.1f}")
    for kind, values in durations.items():
        median, longest = statistics.median(values), max(values)
        print(f"{kind:12} {len(values):3} requests: median {median:.2f} s, maximum {longest:.2f} s")
    sys.exit(study.returncode)


if __name__ == "__main__":
    main()
