"""Writing SAS's files with the C library inside pyreadstat, which has no Python call for them."""

import ctypes as c

from pyreadstat import _readstat_writer

STRING, DOUBLE = 0, 5


def _writing(path):
    library, parts = c.CDLL(_readstat_writer.__file__), []

    def call(function, *args):
        found = getattr(library, f"readstat_{function}")
        found.restype = c.c_void_p
        kinds = {str: str.encode, float: c.c_double, int: c.c_long}
        return c.c_void_p(found(*(kinds.get(type(x), lambda x: x)(x) for x in args)))

    @c.CFUNCTYPE(c.c_ssize_t, c.c_void_p, c.c_size_t, c.c_void_p)
    def keep(data, size, _):
        parts.append(c.string_at(data, size))
        return size

    def finish(_=keep):
        call("end_writing", writer)
        call("writer_free", writer)
        path.write_bytes(b"".join(parts))

    call("set_data_writer", writer := call("writer_init"), keep)
    return call, writer, finish


def write_table(path, columns, formats):
    """Each column has texts or floats. In a number, None is missing, and "a" is SAS's `.a`."""
    call, writer, finish = _writing(path)
    kinds = [STRING if isinstance(cells[0], str) else DOUBLE for cells in columns.values()]
    variables = [call("add_variable", writer, n, k, 8) for n, k in zip(columns, kinds, strict=True)]
    for name, variable in zip(columns, variables, strict=True):
        call("variable_set_format", variable, formats.get(name, ""))
    rows = list(zip(*columns.values(), strict=True))
    call("begin_writing_sas7bdat", writer, None, len(rows))
    for row in rows:
        call("begin_row", writer)
        for variable, kind, x in zip(variables, kinds, row, strict=True):
            if x is None:
                call("insert_missing_value", writer, variable)
            elif kind == DOUBLE and isinstance(x, str):
                call("insert_tagged_missing_value", writer, variable, ord(x.upper()))
            else:
                call(f"insert_{'double' if kind else 'string'}_value", writer, variable, x)
        call("end_row", writer)
    finish()


def write_catalog(path, formats):
    call, writer, finish = _writing(path)
    for name, labels in formats.items():
        is_text = name.startswith("$")
        found = call("add_label_set", writer, STRING if is_text else DOUBLE, name)
        for value, label in labels.items():
            call(f"label_{'string' if is_text else 'double'}_value", found, value, label)
    call("begin_writing_sas7bcat", writer, None)
    finish()
