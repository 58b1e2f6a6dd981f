"""Installs the last commit as a stranger would, and runs jobs and the hospitals' first page.

`python tests/install.py python3.11 python3.13` tries a wheel and a git URL on each Python.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from test_hospitals_page import follow_the_page

ROOT = Path(__file__).resolve().parents[1]
OFFLINE = ROOT / "benchmarks/simulator/offline"
README = (ROOT / "README.md").read_text(encoding="utf-8")
URL = f"git+{ROOT.as_uri()}"


def try_install(python, source, folder):
    def run(program, *args, status=0, wrapper=(OFFLINE,)):
        command = [*wrapper, folder / "venv/bin" / program, *args]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
    run("pip", "install", source, wrapper=())
    assert not re.search(r"^(torch|ray) ", run("pip", "list", wrapper=()), re.MULTILINE)
    for site in ("north", "south", "west"):
        rows = "".join(f"{age},{'yes' if age > 50 else 'no'}\n" for age in range(20, 80))
        (folder / f"{site}.csv").write_text(f"age,outcome\n{rows}")
    job = re.search(r"```toml\n(.*?)```", README, re.DOTALL)[1]
    (folder / "job.toml").write_text(re.sub(r"\.(xlsx|parquet)", ".csv", job))
    run("covey", "rehearse", "job.toml", "--out", "run")
    last = json.loads((folder / "run/history.jsonl").read_text().splitlines()[-1])
    assert last["masked"]
    assert last["test_accuracy"] > 0.9
    (hospitals := folder / "hospitals").mkdir()
    follow_the_page(hospitals, folder / "venv/bin")
    assert "Hazard ratio" in (hospitals / "results/report.html").read_text()
    for example, package in {"digits.py": "scikit-learn", "digits_cnn.py": "torch"}.items():
        run("covey", "example", example)
        assert f"pip install {package}" in run("covey", "simulate", example, status=1)
    run("pip", "install", "scikit-learn", wrapper=())
    code = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
    assert run("python", "-c", code) == "True\n"
    run("covey", "simulate", "digits.py", "--out", "digits")
    assert "pip install ray" in run("covey", "simulate", "digits.py", "--ray", "local", status=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as built:
        subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", URL], cwd=built)
        (wheel,) = Path(built).glob("*.whl")
        for python in sys.argv[1:]:
            for kind, source in {"a wheel": wheel, "a git URL": URL}.items():
                with tempfile.TemporaryDirectory() as folder:
                    try_install(python, source, Path(folder))
                print(f"{python}: {kind} installs and runs", flush=True)
