"""Statistics and training on one large CSV file, beside pandas and scikit-learn on the pooled rows.

Each time is of a whole process, and memory is its peak. covey and its peer take turns, and the run
with the median time is shown. The file is made in the working directory.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

JOB = '[data]\nfile = "rows.csv"\nclient = "site"\nlabel = "y"\n[model]\nkind = "{}"\n'
READ = "import pandas as pd; rows = pd.read_csv('rows.csv', engine='pyarrow'); del rows['site']\n"
DESCRIBE = READ + "print(rows.agg(['count', 'mean', 'std', 'min', 'max']))"
FIT = (
    READ
    + """
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale
y, x, cut = rows.pop("y"), scale(rows), len(rows) // 5
print("test_accuracy", LogisticRegression().fit(x[cut:], y[cut:]).score(x[:cut], y[:cut]))
"""
)


def write(path, rows):
    """A site, 48 numbers of six digits and a label."""
    rng, size, writer = np.random.default_rng(0), 50_000, None
    weights = rng.normal(size=48)
    for start in range(0, rows, size):
        x = rng.uniform(0, 100, (48, min(size, rows - start))).round(4)
        y = weights @ (x - 50) / 100 + rng.logistic(size=x.shape[1]) > 0
        columns = {"site": rng.integers(4, size=len(y)), "y": y.astype(int)}
        table = pa.table(columns | {f"x{i}": column for i, column in enumerate(x)})
        writer = writer or pyarrow.csv.CSVWriter(path, table.schema)
        writer.write(table)
    writer.close()


def measured(folder, *arguments):
    shutil.rmtree(Path(folder) / "run", ignore_errors=True)
    with tempfile.TemporaryFile("w+") as out:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=out)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0)
        last = out.read().splitlines()[-1:]
    if process.returncode:
        sys.exit(f"{arguments} failed")
    accuracy = "".join(last).partition("test_accuracy")[2].split()[:1]
    return seconds, f"{seconds:6.1f} s {usage.ru_maxrss * 1024e-9:6.2f} GB  {''.join(accuracy):6.6}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--alone", action="store_true", help="where pandas would not fit in memory")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print(f"{'':20}{'covey':27}{'pooled':27}covey over pooled")
    for rows in options.rows:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            write(Path(folder) / "rows.csv", rows)
            for kind in ("logistic", "mlp"):
                (Path(folder) / f"{kind}.toml").write_text(JOB.format(kind))
            for name, command, peer in (
                ("stats", "stats logistic.toml --json", DESCRIBE),
                ("logistic", "simulate logistic.toml --out run", FIT),
                ("mlp", "simulate mlp.toml --out run", None),
            ):
                commands = [["-m", "covey", *command.split()]]
                commands += [["-c", peer]] if peer and not options.alone else []
                runs = [[measured(folder, *c) for c in commands] for _ in range(options.repeats)]
                seconds, parts = zip(
                    *map(statistics.median_low, zip(*runs, strict=True)), strict=True
                )
                line = "".join(parts) + "".join(
                    f"  {seconds[0] / each:6.2f}" for each in seconds[1:]
                )
                print(f"{rows:>10,} {name:9}{line}", flush=True)


if __name__ == "__main__":
    main()
