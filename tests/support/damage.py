"""Damages a model file one header field at a time, in ways that leave it readable."""

import shutil

import gguf
import numpy as np

NUMBERS = (0, 1, 3, 63, 1000, 2**20, 2**31 - 1, 2**32 - 1)


def all_damage(path):
    """Each is (what is damaged, which of that field's parts, the new value of that part's first element)."""
    reader = gguf.GGUFReader(path)
    for name, field in reader.fields.items():
        if field.types[-1] == gguf.GGUFValueType.STRING:
            yield from ((name, part, ord("?")) for part in {field.data[0], field.data[len(field.data) // 2]})
        elif not name.startswith("GGUF."):
            yield from ((name, field.data[len(field.data) // 2], number) for number in NUMBERS)
    for tensor in reader.tensors:
        if not tensor.name.startswith("blk.1"):
            yield from ((tensor.name, 3, number) for number in (0, 256, 2**40))  # its row's length
            yield from ((tensor.name, 4, number) for number in (1, 9, 15, 24, 26, 30, 99))  # its type


def write_damaged(path, destination, name, part, value):
    shutil.copyfile(path, destination)
    reader = gguf.GGUFReader(destination, "r+")
    field = reader.fields.get(name) or next(tensor.field for tensor in reader.tensors if tensor.name == name)
    field.parts[part][0] = np.array(value).astype(field.parts[part].dtype)
    reader.data.flush()
    return destination
