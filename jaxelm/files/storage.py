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

FORMAT, VERSION = "jaxelm", 3

Saved = Model | Basis | Encoder | Posterior | State | OptState | dict


def save(
    path: str | os.PathLike[str],
    model: Any,
    *,
    custom: Mapping[str, Any] | None = None,
    metadata: Any = None,
) -> None:
    """Writes a model, or anything else that must outlive the process, to one file.

    A save that fails leaves any earlier file whole. Whatever it accepts, `load` gives back.

    Args:
        path: the file, such as `"model.safetensors"`.
        model: a model, a basis, an encoder, a posterior, a stream's state, or a stack of one of
            them. A dictionary may hold several, beside arrays, numbers, text, random keys and
            optimiser states: `{"model": model, "opt_state": info.opt_state}` keeps a training run.
        custom: names for your own callables and classes. The file records only the names, so
            `load` needs the same mapping.
        metadata: anything that JSON can hold, for `load_metadata`. Arrays become lists.

    Raises:
        TypeError: if `model` or `metadata` holds something that a file cannot.
        ValueError: if `model` holds code that `custom` does not name.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     je.save(f"{folder}/run", {"basis": je.basis.constant(), "losses": np.ones(2)})
        ...     print(je.load(f"{folder}/run"))
        {'basis': Constant(), 'losses': array([1., 1.])}
    """
    if not _is_saved(model):
        raise TypeError(
            f"model is a {type(model).__name__}; expected save(path, model), with a Model, a "
            "basis, an encoder, a posterior, a stream's state, or a dictionary such as "
            '{"model": model, "opt_state": info.opt_state}. A fit returns (model, info): unpack it.'
        )
    if checks.is_traced(model):
        raise TypeError("model is traced; expected concrete arrays. Save outside jit and vmap.")
    description, arrays = describe(model, custom or {})
    header = {
        "format": FORMAT,
        "version": str(VERSION),
        "description": json.dumps(description),
        "metadata": json.dumps(metadata, default=_as_json),
    }
    header["sha256"] = _checksum(header, arrays)
    _write_atomically(Path(path).resolve(), safetensors.numpy.save(arrays, header))


def load(path: str | os.PathLike[str], *, custom: Mapping[str, Any] | None = None) -> Any:
    """Reads what `save` wrote, bit for bit. Nothing in the file is run as code.

    Args:
        path: the file.
        custom: the callables and classes that were named to `save`, under the same names.

    Returns:
        What was saved. JAX arrays come back as JAX arrays, and NumPy's as NumPy's. An optimiser's
        state whose class optax no longer has comes back as a dictionary of its fields.

    Raises:
        ValueError: if the file is damaged, foreign or from a newer release, if it needs a name
            that `custom` lacks, or if it holds a 64-bit JAX array while x64 is off.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     je.save(f"{folder}/waves", je.basis.functions(jnp.cos), custom={"cos": jnp.cos})
        ...     basis = je.load(f"{folder}/waves", custom={"cos": jnp.cos})
        >>> print(je.features(basis, [0.0]))
        [[1.]]
    """
    with _opened(Path(path)) as (header, arrays):
        loaded = rebuild(json.loads(header["description"]), arrays, custom or {})
        if not _is_saved(loaded):
            raise TypeError("it describes no model, nor anything else that save writes")
    return loaded


def load_metadata(path: str | os.PathLike[str]) -> Any:
    """Reads a file's metadata alone, which needs neither `custom` nor x64.

    Args:
        path: the file.

    Returns:
        The `metadata` that was given to `save`, as JSON gives it back, or `None`.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     je.save(f"{folder}/mean", je.basis.constant(), metadata={"rows": 240})
        ...     print(je.load_metadata(f"{folder}/mean"))
        {'rows': 240}
    """
    with _opened(Path(path)) as (header, _):
        return json.loads(header.get("metadata", "null"))


def _is_saved(value: Any) -> bool:
    parts = value if type(value) in (tuple, list) and value else [value]
    return all(isinstance(part, Saved) for part in parts)


def _as_json(value: Any) -> Any:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"metadata is no JSON: it holds a {type(value).__name__}. Convert it first.")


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
    if header.pop("sha256") != _checksum(header, arrays):
        raise ValueError("it is damaged: its contents do not match its checksum")
    return header, arrays


def _checksum(header: dict[str, str], arrays: dict[str, np.ndarray]) -> str:
    text = header["description"] if header["version"] == "1" else json.dumps(sorted(header.items()))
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
