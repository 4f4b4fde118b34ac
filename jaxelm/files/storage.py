"""One safetensors file for a model, or for anything else that outlives a process."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxelm.basis.base import Basis
from jaxelm.core import checks
from jaxelm.files.description import describe, rebuild
from jaxelm.model import Model
from jaxelm.readout.uncertainty import Posterior
from jaxelm.stream.state import State
from jaxelm.table.encoding import Encoder
from jaxelm.training.descent import OptState

FORMAT, VERSION = "jaxelm", 2

Saved = Model | Basis | Encoder | Posterior | State | OptState | dict


def save(
    path: str | os.PathLike[str],
    model: Any,
    *,
    custom: Mapping[str, Any] | None = None,
    metadata: Any = None,
) -> None:
    """Writes a model, a basis, an encoder, a posterior, a stream's state or a stack of one of them.

    A dictionary may hold several, beside arrays, random keys and optimiser states:
    `{"model": model, "opt_state": info.opt_state}` keeps a training run. A save that fails leaves
    any earlier file whole.

    Args:
        path: the file, such as `"model.safetensors"`.
        model: what to save.
        custom: names for the caller's own callables and classes. The file records only the names,
            and `load` needs the same mapping.
        metadata: anything that JSON can hold, for `load_metadata`.
    """
    if not _is_saved(model):
        hint = " A fit returns (model, info): unpack it." if isinstance(model, tuple) else ""
        raise TypeError(
            f"model is a {type(model).__name__}; expected save(path, model), with a Model, a "
            "basis, an encoder, a posterior, a stream's state, or a dictionary such as "
            f'{{"model": model, "opt_state": info.opt_state}}.{hint}'
        )
    if checks.is_traced(model):
        raise TypeError("model is traced; expected concrete arrays. Save outside jit and vmap.")
    description, arrays = describe(model, custom or {})
    header = {"format": FORMAT, "version": str(VERSION), "description": json.dumps(description)}
    try:
        header["metadata"] = json.dumps(metadata, default=_as_json)
    except (TypeError, ValueError) as error:
        raise TypeError(f"metadata cannot be written as JSON: {error}. Convert it first.") from None
    header["sha256"] = _checksum(header, arrays)
    _write_atomically(Path(path).resolve(), safetensors.numpy.save(arrays, header))


def load(path: str | os.PathLike[str], *, custom: Mapping[str, Any] | None = None) -> Any:
    """What `save` wrote, bit for bit. Nothing in the file is run as code.

    Raises:
        ValueError: if the file is damaged, foreign or from a newer release, if it needs a name
            that `custom` lacks, or if it holds float64 while x64 is off.
    """
    with _opened(Path(path)) as (header, arrays):
        arrays = jax.tree.map(_on_device, arrays)
        loaded = rebuild(json.loads(header["description"]), arrays, custom or {})
        if not _is_saved(loaded):
            raise TypeError("it describes no model, nor anything else that save writes")
    return loaded


def load_metadata(path: str | os.PathLike[str]) -> Any:
    """The `metadata` given to `save`, or `None`. It needs neither `custom` nor x64."""
    with _opened(Path(path)) as (header, _):
        return json.loads(header.get("metadata", "null"))


def _is_saved(value: Any) -> bool:
    parts = value if type(value) in (tuple, list) and value else [value]
    return all(isinstance(part, Saved) for part in parts)


def _as_json(value: Any) -> Any:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[dict[str, str], dict[str, np.ndarray]]]:
    """The checked header and arrays. Whatever is wrong with them is reported with the path."""
    path.stat()  # A missing file is no damaged one.
    try:
        yield _read(path)
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}.") from None
    except (
        safetensors.SafetensorError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
    ) as e:
        cause = f"it is cut short, damaged or no jaxelm file ({e})"
        raise ValueError(f"Cannot load {path}: {cause}.") from None


def _read(path: Path) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    if not path.is_file():
        raise ValueError("it is not a file")
    path.open("rb").close()  # safetensors would report a file that it may not read as missing.
    # safetensors checks every size in the header against the file's own before it allocates.
    with safetensors.safe_open(path, "numpy") as file:
        header = file.metadata() or {}
        if header.get("format") != FORMAT:
            raise ValueError("it is a safetensors file, but jaxelm did not write it")
        if header["version"] not in map(str, range(1, VERSION + 1)):
            raise ValueError(
                f"it has format version {header['version']}, and this release reads up to "
                f"{VERSION}. Upgrade jaxelm to read a newer one"
            )
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if header["sha256"] != _checksum(header, arrays):
        raise ValueError("it is damaged: its contents do not match its checksum")
    return header, arrays


def _on_device(array: np.ndarray) -> jax.Array:
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise ValueError(
            f"it holds {array.dtype} numbers, which would be rounded because x64 is off. "
            'Call jax.config.update("jax_enable_x64", True) first'
        )
    return jax.device_put(array)


def _checksum(header: dict[str, str], arrays: dict[str, np.ndarray]) -> str:
    entries = sorted(entry for entry in header.items() if entry[0] != "sha256")
    text = header["description"] if header["version"] == "1" else json.dumps(entries)
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _write_atomically(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a file; expected the name of one.")
    path.parent.stat()  # A missing folder is reported under its own name.
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        # The caller has never heard of the draft.
        raise (OSError(error.errno, error.strerror, str(path)) if error.errno else error) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
