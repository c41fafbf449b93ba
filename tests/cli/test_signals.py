import signal
import subprocess
import sys

import pytest

SCRIPT = """
import signal, sys, time
import tuner.cli

def wait_for_signal():
    print("ready", flush=True)
    time.sleep(600)

def catch_exception(**_):
    try:
        wait_for_signal()
    except BaseException:
        pass
    time.sleep(600)

def convert_exception(**_):
    try:
        wait_for_signal()
    except BaseException:
        raise ImportError("as a compiled module would") from None

def replace_handler(**_):
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), sys.exit(15)))
    wait_for_signal()

tuner.cli.app = globals()[sys.argv[1]]
tuner.cli.main()
"""


@pytest.mark.parametrize(
    ("function_name", "signal_number"),
    [
        ("catch_exception", signal.SIGINT),
        ("convert_exception", signal.SIGINT),
        ("replace_handler", signal.SIGTERM),
    ],
)
def test_signal_sets_the_exit_code_when_a_library_intercepts_it(function_name, signal_number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT, function_name], **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal_number)
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal_number
    assert stderr == "Interrupted. The same command continues from here.\n"
