"""Copying the result of an owner's SQL query to a file, since the engine has no network.

Run as a module, this takes a data set's settings on its standard input, and writes the file to its
standard output.
"""

import asyncio
import decimal
import os
import sys
from asyncio.subprocess import PIPE
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow

from covey.errors import CoveyError
from covey.site.settings import DataSet
from covey.tabular.statistical_files import cell_of
from covey.wire import files

_BATCH = 2**14  # rows
_READ_ONLY = {
    "postgresql": "SET TRANSACTION READ ONLY",
    "oracle": "SET TRANSACTION READ ONLY",
    "mysql": "SET SESSION TRANSACTION READ ONLY",
    "mariadb": "SET SESSION TRANSACTION READ ONLY",
    "sqlite": "PRAGMA query_only = ON",
}


async def take_snapshot(data_set: DataSet, path: Path, seconds: float) -> None:
    """Copy the rows in a process of its own, which can be ended at any time."""
    with files.explaining(path):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with files.replacing(path, sync=False) as file:
        command = sys.executable, "-P", "-m", __name__
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=file, stderr=PIPE
        )
        try:
            _, said = await asyncio.wait_for(
                process.communicate(msgspec.json.encode(data_set)), seconds
            )
        except TimeoutError:
            raise CoveyError(f"its query took over engine.seconds, {seconds:g}") from None
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode:
            raise CoveyError(said.decode(errors="replace")[-2000:] or "its query's process ended")


def copy_rows(data_set: DataSet, file: IO[bytes]) -> None:
    """Write the query's rows as Parquet. Its transaction is read-only, and is never committed."""
    try:
        import sqlalchemy
    except ImportError:
        raise CoveyError("a database needs an extra. Run: pip install sqlalchemy") from None

    import pyarrow.parquet

    if data_set.sqlite_file and not Path(data_set.sqlite_file).exists():  # which it would create
        raise CoveyError(f"there is no database {data_set.sqlite_file}")
    password = _password(data_set)
    try:
        url = sqlalchemy.make_url(str(data_set.url)).set(password=password)
        engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
        with engine.connect().execution_options(no_parameters=True) as connection:
            if statement := _READ_ONLY.get(engine.dialect.name):
                connection.exec_driver_sql(statement)
            streaming = connection.execution_options(yield_per=_BATCH)
            with streaming.exec_driver_sql(str(data_set.query)) as result:
                names = list(result.keys())
                if len(set(names)) < len(names):
                    raise CoveyError("its query gives two columns one name. Rename one, with AS.")
                parts = [_table(names, rows) for rows in result.partitions(_BATCH)]
        table = pyarrow.concat_tables(parts or [_table(names, [])], promote_options="permissive")
    except ImportError as error:
        raise CoveyError(
            f"its database needs a driver. Run: pip install {_driver(error)}"
        ) from None
    except sqlalchemy.exc.SQLAlchemyError as error:
        cause = " ".join(str(getattr(error, "orig", None) or error).split())
        raise CoveyError(f"its database says: {cause:.500}") from None
    except pyarrow.ArrowException:
        raise CoveyError("its query gives numbers and texts in one column. CAST it.") from None
    pyarrow.parquet.write_table(table, file)


def _table(names: list[str], rows: Any) -> Any:
    columns = zip(*rows, strict=True) if rows else [()] * len(names)
    return pyarrow.table([pyarrow.array(list(map(_plain, cells))) for cells in columns], names)


def _plain(value: Any) -> Any:
    if isinstance(value, bool | decimal.Decimal):
        return float(value)
    return value if value is None or isinstance(value, int | float | str) else cell_of(value)


def _driver(error: ImportError) -> str:
    return "'psycopg[binary]'" if "psycopg" in str(error) else error.name or "its driver"


def _password(data_set: DataSet) -> str | None:
    if name := data_set.password_env:
        if name not in os.environ:
            raise CoveyError(f"its password is to be in the variable {name}, which is not set")
        return os.environ[name]
    if not data_set.password_file:
        return None
    with files.explaining(path := Path(data_set.password_file)):
        return path.read_text("utf-8-sig").rstrip("\r\n")


if __name__ == "__main__":
    try:
        copy_rows(msgspec.json.decode(sys.stdin.buffer.read(), type=DataSet), sys.stdout.buffer)
    except CoveyError as error:
        sys.exit(str(error))
