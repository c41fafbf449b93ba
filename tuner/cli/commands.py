"""The commands. A function's docstring is its command's help."""

import io
import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

import tuner
from tuner.errors import InputError

app = typer.Typer(
    help="Find the robust loss, and its parameters, for an image classifier with noisy labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

StudyName = Annotated[str, typer.Argument(metavar="NAME", help="A stored study.")]
StudyFile = Annotated[str, typer.Argument(metavar="STUDY", help="A YAML file or a preset's name.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as noise.rate=0.2."),
]
Address = Annotated[str | None, typer.Option(metavar="RAY", help="A Ray cluster to run on.")]
DatabaseUrl = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help="A SQLite or PostgreSQL URL. Default: TUNER_DB, or TUNER_HOME/studies.db.",
    ),
]
Output = Annotated[
    Path | None, typer.Option("-o", "--output", help="A file to write. Default: standard output.")
]


def check_output(output: Path | None, db: str | None, command: str) -> None:
    """Raise InputError if writing `output` would lose data. Call it before any long work."""
    if output is not None:
        from tuner.store.database import Database
        from tuner.store.outputs import check_output_file

        check_output_file(output, Database(db), command)


def write_output(text: str, output: Path | None) -> None:
    """Write `text` atomically to `output`, or to standard output if that is None."""
    if output is None:
        # Redirected output is a file, which is UTF-8 in any locale.
        if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        sys.stdout.write(text)
        return
    from tuner.fileio import atomic_write

    try:
        if output.exists() and not output.is_file():
            output.write_bytes(text.encode())  # A device or a pipe cannot be replaced.
            return
        with atomic_write(output.resolve()) as temporary_path:
            temporary_path.write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"-o {output} cannot be written: {error.strerror}") from None


@app.command("run")
def run_study(
    study: StudyFile,
    overrides: Overrides = None,
    address: Address = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan and its time.")] = False,
    db: DatabaseUrl = None,
) -> None:
    """Run a study, or continue it."""
    if dry_run:
        print(tuner.dry_run(study, overrides or (), db=db))
        return
    result = tuner.run(study, overrides or (), address=address, db=db)
    from tuner.report.console import render_result

    print(render_result(result))


@app.command("presets")
def list_presets() -> None:
    """List the shipped studies."""
    from tuner.spec import presets

    width = max(map(len, presets.list_names()))
    for name in presets.list_names():
        print(f"{name:{width}}  {presets.read_description(name)}")


@app.command("status")
def show_status(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Default: all.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    db: DatabaseUrl = None,
) -> None:
    """Show stages, trials, the best so far and the time left."""
    from tuner.report.console import render_status

    names = [name] if name else tuner.names(db=db)
    statuses = [tuner.status(study_name, db=db) for study_name in names]
    if as_json:
        print(json.dumps(statuses[0] if name else statuses, indent=2))
    else:
        text = "\n\n".join(map(render_status, statuses))
        print(text or "No studies yet. Try: tuner run quickstart")


@app.command("export")
def export_result(
    name: StudyName,
    format: Annotated[
        Literal["json", "yaml", "csv"] | None,
        typer.Option(help="csv lists every trial. Default: by the file's name, or json."),
    ] = None,
    output: Output = None,
    db: DatabaseUrl = None,
) -> None:
    """Write the best parameters, the gain and the study that gave them."""
    if format is None:
        suffix = output.suffix if output else ""
        format = "csv" if suffix == ".csv" else "yaml" if suffix in (".yaml", ".yml") else "json"
    check_output(output, db, "export")
    write_output(tuner.export(name, format, db=db), output)


@app.command("compare")
def compare_studies(
    names: Annotated[
        list[str],
        typer.Argument(metavar="NAME NAME...", help="Studies, or revisions such as NAME@2."),
    ],
    db: DatabaseUrl = None,
) -> None:
    """Compare winners on the test samples that their studies share."""
    from tuner.report.console import render_comparison

    print(render_comparison(tuner.compare(names, db=db)))


@app.command("report")
def write_report(name: StudyName, output: Output = None, db: DatabaseUrl = None) -> None:
    """Write the answer and every figure as one HTML page that works offline."""
    if output is None and sys.stdout.isatty():
        raise InputError(f"the page is megabytes of HTML; name a file, such as -o {name}.html")
    check_output(output, db, "report")
    write_output(tuner.report_page(name, db=db), output)
    if output:
        print(f"Wrote {output}.", file=sys.stderr)


@app.command("dashboard")
def serve_dashboard(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    host: Annotated[
        str, typer.Option(help="A non-loopback address opens it to the network.")
    ] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also accept this host name, such as an ingress's."),
    ] = None,
    db: DatabaseUrl = None,
) -> None:
    """Serve optuna-dashboard, read-only, with the figures and the winner in each study."""
    from tuner.report.dashboard.server import is_loopback

    with tuner.dashboard(port, host, allowed_hosts=allow_host or (), db=db) as server:
        if not is_loopback(host):
            warning = f"There is no login: anyone who can reach {host} can read every study."
            print(warning, file=sys.stderr)
        print(server.url, flush=True)
        print("Read-only. Ctrl-C stops it.", file=sys.stderr)
        server.serve_forever()


@app.command("init")
def write_study_file(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A directory, table, .npz or name.")],
    output: Output = None,
    overrides: Overrides = None,
) -> None:
    """Write a commented study file for a data set."""
    if output and output.is_file():
        raise InputError(f"-o {output} exists; remove it, or give another name")
    check_output(output, None, "init")
    write_output(tuner.starter(data, output.parent if output else ".", overrides or ()), output)
    if output:
        print(f"Wrote {output}. Next: tuner run {output} --dry-run", file=sys.stderr)


@app.command("sweep", context_settings={"allow_extra_args": True})
def run_sweep(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A stored study, or a preset.")],
    rates: Annotated[
        list[str] | None,
        typer.Option(metavar="RATE...", help="Such as 0 0.2 0.4. Default: sweep.rates."),
    ] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="Default: search.confirm_seeds.")] = None,
    retune: Annotated[bool, typer.Option("--retune", help="Search again at each rate.")] = False,
    format: Annotated[Literal["markdown", "csv", "latex"], typer.Option()] = "markdown",
    output: Output = None,
    overrides: Overrides = None,
    address: Address = None,
    db: DatabaseUrl = None,
) -> None:
    """Test the winners across noise rates, beside the published figures."""
    rates_text = " ".join([*(rates or ()), *context.args])
    try:
        numbers = [float(text) for text in rates_text.replace(",", " ").split()]
    except ValueError:
        raise InputError(f"--rates is {rates_text}; give fractions, such as 0 0.2 0.4") from None
    check_output(output, db, "sweep")
    results = tuner.sweep(name, numbers, seeds, retune, overrides or (), address=address, db=db)
    from tuner.report.sweep import render_sweep

    write_output(render_sweep(results, format), output)


@app.command("labels")
def list_label_issues(
    name: StudyName,
    output: Output = None,
    everything: Annotated[bool, typer.Option("--all", help="List the other labels too.")] = False,
    db: DatabaseUrl = None,
) -> None:
    """List likely wrong labels as CSV, most likely first."""
    from tuner.report.export import format_label_issues_csv

    check_output(output, db, "labels")
    issues = tuner.labels(name, everything, db=db)
    write_output(format_label_issues_csv(issues), output)
    if output:
        print(f"Wrote {len(issues):,} labels to {output}.", file=sys.stderr)


@app.command("model")
def export_model(
    name: StudyName,
    output: Annotated[Path, typer.Option("-o", "--output", help="A directory to write.")],
    retrain: Annotated[bool, typer.Option("--retrain", help="Train it on all the data.")] = False,
    family: Annotated[
        str | None, typer.Option(metavar="NAME", help="A loss family. Default: the winner.")
    ] = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Write model.onnx too.")] = False,
    db: DatabaseUrl = None,
) -> None:
    """Write the winner's weights, classes and preprocessing."""
    trained = tuner.save_model(name, output, retrain, family=family, onnx=onnx, db=db).trained
    line = f"Wrote {output}: {trained['loss']}, seed {trained['seed']}, epoch {trained['epoch']}"
    if trained["test"] is not None:
        metric = trained["metric"].replace("_", " ")
        line += f"; test {metric} {trained['test']:.2f}% ({trained['test_labels']} labels)"
    print(f"{line}.")


@app.command("predict")
def predict_files(
    model_directory: Annotated[Path, typer.Argument(help="What `tuner model` wrote.")],
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Images, directories or .npy arrays.")
    ],
    output: Output = None,
) -> None:
    """Classify files with an exported model, as CSV."""
    from tuner.report.text import format_csv

    check_output(output, None, "predict")
    predictions = tuner.predict(model_directory, paths)
    rows = ((row.file, row.prediction, row.probability) for row in predictions)
    write_output(format_csv(["file", "prediction", "probability"], rows), output)


JobsApiUrl = Annotated[
    str | None, typer.Option(metavar="URL", help="Ray's Jobs API. Default: where it was submitted.")
]


@app.command("submit")
def submit_study(
    study: StudyFile,
    address: Annotated[
        str, typer.Option(metavar="URL", help="Ray's Jobs API, such as http://head:8265.")
    ],
    overrides: Overrides = None,
    db: DatabaseUrl = None,
) -> None:
    """Start a study on a Ray cluster, or continue it, and leave it running."""
    name = tuner.submit(study, overrides or (), address=address, db=db)
    print(f"Submitted {name}. Watch it with: tuner logs {name} --follow")


@app.command("logs")
def print_logs(
    name: StudyName,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Continue until the job ends.")
    ] = False,
    address: JobsApiUrl = None,
) -> None:
    """Print the output of a submitted study."""
    for text in tuner.logs(name, follow, address=address):
        print(text, end="", flush=True)


@app.command("stop")
def stop_study(name: StudyName, address: JobsApiUrl = None, db: DatabaseUrl = None) -> None:
    """Stop a submitted study. Submitting it again continues it."""
    stopped = tuner.stop(name, address=address, db=db)
    print(f"Stopped {name}." if stopped else f"{name} is not running.")


@app.command("delete")
def delete_study(name: StudyName, db: DatabaseUrl = None) -> None:
    """Remove a study's trials, sweeps and files."""
    tuner.delete(name, db=db)
    print(f"Deleted {name}.")


@app.command("cache")
def manage_cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete what no study uses.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="With --clear: all that can be rebuilt.")
    ] = False,
    db: DatabaseUrl = None,
) -> None:
    """List the cached images and features, or free them."""
    from tuner.report.console import format_table

    if everything and not clear:
        raise InputError("--all needs --clear")
    entries = tuner.cache(clear, everything, db=db)
    rows = [
        [e.path.name, e.kind, f"{e.size_bytes / 1e6:,.1f}", ", ".join(e.studies)] for e in entries
    ]
    if rows:
        print(format_table(["entry", "kind", "MB", "used by"], rows))
    total_megabytes = sum(entry.size_bytes for entry in entries) / 1e6
    print(f"{'Freed' if clear else 'Total:'} {total_megabytes:,.1f} MB.")
